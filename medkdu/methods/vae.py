"""The VAE's code as the features: the method trains the network of the VAE prior, and not `model.encoder`.

Kingma and Welling, "Auto-Encoding Variational Bayes", 2013.
"""

from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from medkdu.errors import InputError
from medkdu.methods.base import Method, Monitor, Parts
from medkdu.priors import PRIORS
from medkdu.priors.base import training_inputs
from medkdu.priors.vae import VAEPrior, describe_collapse, train_vae
from medkdu.recipe.schema import Config
from medkdu.training.batches import Batches


class _VAEMethod(Method):
    def vae(self, config: Config) -> dict[str, Any]:
        return config.prior.model_dump(include={"dim", "network"})

    def folder_name(self, config: Config) -> str:
        # A VAE prior that sees what this sees is the same network, so the two share one training.
        is_the_prior = PRIORS.get(config.prior.kind) is VAEPrior and (config.prior.sees_bits or not config.image.bits)
        return "vae" if is_the_prior else "vae-encoder"

    def training_inputs(self, config: Config) -> dict[str, Any]:
        return training_inputs(config) | {"bits": config.image.bits}

    def epochs(self, config: Config) -> int:
        return config.prior.epochs or config.train.epochs

    def failure(self, folder: Path) -> str | None:
        return describe_collapse(folder)

    def train(
        self, parts: Parts, batches: Batches, guidance: Tensor | None, folder: Path, monitor: Monitor | None = None
    ) -> nn.Module:
        return train_vae(parts.config, batches.scans, folder)


def _no_objective(parts: Parts) -> NoReturn:
    raise InputError("method=vae has no encoder step to time. Choose another.")


def _check(config: Config) -> None:
    if config.train.pair_sites or not config.model.is_plain:
        raise InputError("method=vae has neither paired batches nor a read-out. Unset those keys.")
    if config.model.weights or config.model.freeze:
        raise InputError(
            "method=vae always starts anew. Unset model.weights and model.freeze, or choose another method."
        )


VAE = _VAEMethod("vae", "the VAE's code", _no_objective, least_views=1, check=_check)
