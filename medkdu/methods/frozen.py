"""No pretraining: with `train.epochs=0`, the weights of `model.weights` are scored as they are."""

from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from medkdu.errors import InputError
from medkdu.evaluation.model_ids import INITIAL
from medkdu.methods.base import Method, Monitor, Parts
from medkdu.plugins import code_digest, is_built_network
from medkdu.recipe.schema import Config
from medkdu.training.batches import Batches


class _Frozen(Method):
    def uses_prior(self, config: Config) -> bool:
        return False

    def check_recipe(self, config: Config) -> None:
        if not config.model.weights and not is_built_network(config.model.encoder):
            raise InputError("train.epochs=0 scores given weights as they are. Add model.weights, or train an epoch.")

    def training_inputs(self, config: Config) -> dict[str, Any]:
        return {"model": [code_digest(config.model.encoder), config.model.options, config.model.stem]}

    def train(
        self, parts: Parts, batches: Batches, guidance: Tensor | None, folder: Path, monitor: Monitor | None = None
    ) -> nn.Module:
        return parts.network


def _no_objective(parts: Parts) -> NoReturn:
    raise InputError("train.epochs=0 has no training step to time. Raise it.")


FROZEN = _Frozen(INITIAL.base, "the given encoder", _no_objective)
