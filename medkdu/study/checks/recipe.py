"""What can be refused from the recipe alone."""

from importlib.util import find_spec

from medkdu.data.preprocessing import Modality
from medkdu.errors import InputError, listing
from medkdu.methods import Method
from medkdu.networks.checks import check_network
from medkdu.networks.encoders import check_shape
from medkdu.recipe.schema import Config
from medkdu.study.checks.memory import require_gpu_memory
from medkdu.training.hardware import choose_hardware


def check_recipe(config: Config, method: Method, modality: Modality) -> list[str]:
    """Return warnings."""
    warnings = []
    if config.eval.skip:
        warnings.append(f"eval.skip leaves out {listing(config.eval.skip)}, so nothing shows that these are beaten.")
    if not config.traits.has_images:
        return warnings
    hardware = choose_hardware(config.train)
    check_network(config)
    method.check_recipe(config)
    trains_on_labels = method.needs_labels or (config.prior.supervised and config.train.epochs)
    if trains_on_labels and config.eval.label_budgets:
        raise InputError(
            f"{config.eval.budget_key} would mislead, since this encoder is trained on all labels. Unset it."
        )
    if config.train.tensorboard and not find_spec("tensorboard"):
        raise InputError("train.tensorboard needs a package that is not installed. Run: pip install tensorboard")
    modality.augmentation(config)
    require_gpu_memory(config, method, hardware)
    if not config.eval.targets:
        _check_pretraining_alone(config, method)
    return [*warnings, *check_shape(config.model, config.image.shape)]


def require_images(config: Config, command: str) -> None:
    if not config.traits.has_images:
        raise InputError(f"medkdu {command} is for an encoder, and modality=table has none. Use medkdu run.")


def _check_pretraining_alone(config: Config, method: Method) -> None:
    if method.needs_labels:
        raise InputError(f"method={method.name} trains on the targets. Name them in eval.targets, or choose another.")
    if config.pretrain_data.given:
        raise InputError(
            "Without eval.targets nothing is scored, and the encoder is pretrained on data. Name the cohort there, "
            "and set pretrain_data=null."
        )
