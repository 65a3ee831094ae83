"""`Method`, which describes a way to train an encoder, and the `Parts` that its objective is built from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from medkdu.data.augmentation import Augmentation
from medkdu.data.scans import Scans
from medkdu.errors import InputError
from medkdu.losses.kernels import kernel_matrix
from medkdu.networks.encoders import pretraining_encoder
from medkdu.networks.heads import projection_head
from medkdu.plugins import code_digest
from medkdu.recipe.fields import Section, validate
from medkdu.recipe.schema import FREE_TRAIN, Config
from medkdu.seeds import seeded
from medkdu.training import loop
from medkdu.training.batches import Batches
from medkdu.training.hardware import Hardware
from medkdu.training.objectives import Objective

# The keys of `model` that change no training. They say how features are read afterwards, or where a file lies.
_NOT_TRAINED = {"layers", "grid", "mirror", "weights"}

# Takes the network, a finished epoch's number and where it is trained, and returns figures for that epoch's log.
Monitor = Callable[[nn.Module, int, Hardware], dict[str, float]]


@dataclass(frozen=True)
class Parts:
    """What `Method.build` is given to make its objective from.

    Attributes:
        config: The recipe.
        network: The network that is stored after training. Train it through `encoder`.
        sigma: The kernel's bandwidth, already solved.
        classes: The number of classes of each target, 0 if it is continuous.
        options: The method's options, with the recipe's `loss.options` over their defaults.
        prior: The prior's row for every training scan, if the method needs one.
    """

    config: Config
    network: nn.Module
    sigma: float = 1.0
    classes: tuple[int, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    prior: Tensor | None = None

    @cached_property
    def _read_out(self) -> tuple[nn.Module, int]:
        return pretraining_encoder(self.network, self.config.model, self.config.input_shape)

    @property
    def encoder(self) -> nn.Module:
        """The network to train, from images (n, C, ...) to features (n, width)."""
        return self._read_out[0]

    @property
    def width(self) -> int:
        """The number of features that `encoder` gives."""
        return self._read_out[1]

    def head(self, width: int | None = None) -> nn.Sequential:
        """Return a new projection head, as the recipe describes it."""
        model = self.config.model
        return projection_head(width or self.width, model.head_hidden, model.head_out, model.head_dropout)

    def kernel(self, prior: Tensor, like: Tensor) -> Tensor:
        """Return the kernel matrix (n, n) of a batch's prior, on the device of `like`."""
        return kernel_matrix(prior, self.config.loss.kernel, self.sigma, like)


class LossOptions(Section):
    """A subclass declares a method's `loss.options` as its fields, with their defaults and limits."""

    @classmethod
    def check(cls, config: Config) -> None:
        validate(cls, config.loss.options, "loss.options")


@dataclass(frozen=True)
class Method:
    """A way to train an encoder, which a recipe takes as its `method`.

    `Method.from_loss` makes one from a loss function alone. For anything else, write an `Objective`.

    Args:
        name: Its name in results and folders, of small letters, digits and underscores.
        label: What a sentence calls the trained encoder, as in "the SimCLR encoder".
        build: Takes `parts`, and returns the `Objective` that is trained. `parts.encoder` maps images (n, C, ...) to
            features (n, `parts.width`), and `parts.head()` makes a projection head. `parts.options` are the method's
            options, and `parts.config` is the recipe.
        needs_prior: The objective gets the prior's row of each sample, and σ is solved for it.
        needs_labels: The objective gets the targets of each sample.
        options: The names that `loss.options` may give, with their defaults.
        least_views: The fewest `train.views` that it works with.
        views: The number of views, if it does not follow `train.views`.
        augmented: False if the method distorts its images by itself.
        kernel_by_rows: It weighs samples by the kernel's own rows, not by their ridge regression. σ is solved for that.
        follows_progress: Its objective has a schedule over the whole training, so more epochs cannot follow fewer.
        check: Raises `InputError` for a recipe that the method cannot use.
        revision: Raise it when the method's objective changes. A run folder records it, so that no training
            is begun with one objective and finished with another.

    Example:
        >>> class Invariance(medkdu.Objective):
        ...     def __init__(self, parts):
        ...         super().__init__()
        ...         self.encoder = parts.encoder
        ...     def encode(self, views):
        ...         return self.encoder(views.flatten(0, 1)).unflatten(0, views.shape[:2])
        ...     def losses(self, rows, guidance):
        ...         return {"loss": rows.var(1).mean() / rows.var(0).mean()}
        >>> INVARIANCE = medkdu.Method("invariance", "the invariant encoder", Invariance)
        >>> folder = medkdu.pretrain("recipe.yaml", "runs/invariance", {"method": INVARIANCE}, fold=0)
    """

    name: str
    label: str
    build: Callable[[Parts], Objective]
    needs_prior: bool = False
    needs_labels: bool = False
    options: dict[str, Any] | None = None
    least_views: int = 2
    views: int | None = None
    augmented: bool = True
    kernel_by_rows: bool = False
    follows_progress: bool = False
    check: Callable[[Config], None] | None = None
    revision: int = 1

    # False for a method that takes its prior as it is.
    uses_kernel: ClassVar[bool] = True
    # True for one that can also be trained without its kernel, as `loss.share=auto` may choose.
    kernel_is_optional: ClassVar[bool] = False

    @classmethod
    def from_loss(cls, name: str, loss: Callable[..., Tensor], label: str = "", **fields: Any) -> "Method":
        """Make the method that trains one encoder and one projection head by a loss over the batch.

        Args:
            name: Its name in results and folders.
            loss: Takes the projections (n, views, d), which are not normalised, and returns a scalar. With
                `needs_prior` it also gets the prior's kernel matrix (n, n). The method's `options` follow by name.
            label: By default, "the NAME encoder".
            fields: Any other argument of `Method`.

        Example:
            >>> def spread(z, weight):
            ...     return z.var(1).mean() - weight * z.mean(1).std(0).mean()
            >>> SPREAD = medkdu.Method.from_loss("spread", spread, options={"weight": 1.0})
        """
        from medkdu.methods.contrastive import from_loss  # that module imports this one

        return cls(name, label or f"the {name} encoder", partial(from_loss, loss), **fields)

    @property
    def has_kernel(self) -> bool:
        """Whether it is given a prior and makes a kernel of it."""
        return self.needs_prior and self.uses_kernel

    def uses_prior(self, config: Config) -> bool:
        """Say whether the prior shapes the encoder, through the loss or through the batches."""
        return self.needs_prior or config.train.pair_sites

    def check_recipe(self, config: Config) -> None:
        """Refuse a recipe that the method cannot be trained by."""
        if self.needs_prior and config.prior.is_none:
            raise InputError(f"method={self.name} needs a prior. Choose a prior.kind, or set method=du.")
        if self.has_kernel and config.loss.share == "auto" and not self.kernel_is_optional:
            raise InputError(f"loss.share=auto may choose no kernel, which method={self.name} needs. Give a number.")
        if config.train.views < self.least_views:
            raise InputError(f"method={self.name} compares views with each other. Set train.views to 2 or more.")
        defaults = self.options or {}
        for name, value in config.loss.options.items():
            if name not in defaults:
                known = f"Its options are: {', '.join(defaults)}." if defaults else "It has none."
                raise InputError(f"method={self.name} has no option loss.options.{name}. {known}")
            if isinstance(defaults[name], int | float) and not isinstance(value, int | float):
                raise InputError(f'loss.options.{name} is "{value}". Give a number.')
        if self.check:
            self.check(config)

    def vae(self, config: Config) -> dict[str, Any] | None:
        """Return the VAE's settings, if the method trains that in place of `model.encoder`."""
        return None

    def folder_name(self, config: Config) -> str:
        """Return the name of the folder that holds its checkpoints."""
        return self.name

    def training_inputs(self, config: Config) -> dict[str, Any]:
        """Return the part of a recipe that decides a training. Epochs count where the schedule depends on them.

        Keys at their default are left out, so that a key that is added later changes no stored run's inputs.
        """
        train = config.train
        inputs = {
            "method": [self.name, self.revision, code_digest(config.method)],
            "seed": config.seed,
            "image": config.image.model_dump(exclude_defaults=True),
            "augment": [config.augment, [code_digest(name) for entry in config.augment for name in entry]],
            "model": [
                config.model.model_dump(exclude=_NOT_TRAINED, exclude_defaults=True),
                code_digest(config.model.encoder),
            ],
            "loss": config.loss.model_dump(exclude_defaults=True),
            "train": train.model_dump(exclude={*FREE_TRAIN, "epochs"}, exclude_defaults=True),
        }
        if train.schedule == "cosine" or train.warmup_epochs > train.epochs or self.follows_progress:
            inputs["epochs"] = train.epochs
        return inputs

    def epochs(self, config: Config) -> int:
        """Return the number of epochs that it trains for."""
        return config.train.epochs

    def failure(self, folder: Path) -> str | None:
        """Return what went wrong in the training whose log is in `folder`, if anything did."""
        return None

    def batches(self, scans: Scans, config: Config, augmentation: Augmentation) -> Batches:
        """Return the batches of `scans` that it trains on."""
        views = self.views or config.train.views
        if not self.augmented:
            augmentation = Augmentation()
        return Batches(scans, config.train.batch_size, config.seed, views, augmentation)

    def parts(self, config: Config, network: nn.Module, sigma: float = 1.0, classes: tuple[int, ...] = ()) -> Parts:
        """Return what `build` and `train` take."""
        return Parts(config, network, sigma, classes, (self.options or {}) | config.loss.options)

    def network_in_training(self, parts: Parts) -> nn.Module:
        """Return what gives a scan's features while the network is being trained."""
        return parts.network

    def train(
        self, parts: Parts, batches: Batches, guidance: Tensor | None, folder: Path, monitor: Monitor | None = None
    ) -> nn.Module:
        """Return the trained network. `guidance` has each scan's prior or labels, if the method needs them."""
        if self.needs_prior:
            parts = replace(parts, prior=guidance)
        with seeded(parts.config.seed, "head"):
            objective = self.build(parts)
        after_epoch = partial(monitor, self.network_in_training(parts)) if monitor else None
        loop.train(objective, batches, parts.config.train, folder, guidance, after_epoch)
        return parts.network
