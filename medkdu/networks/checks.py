"""Tries a recipe's encoder before any training."""

import torch
from torch import nn

from medkdu.errors import InputError
from medkdu.networks.encoders import build_encoder, check_shape
from medkdu.networks.foreign import is_foreign
from medkdu.networks.freezing import freeze
from medkdu.networks.layout import stages
from medkdu.networks.readout import tapped
from medkdu.recipe.schema import Config
from medkdu.seeds import seeded


def check_network(config: Config) -> None:
    """Refuse a recipe whose encoder cannot be built, take its images, be read out or be frozen as it says."""
    model = config.model
    check_shape(model, config.image.shape)
    if model.layers or model.head_layer:
        tapped(model, config.input_shape, model.layers)
    if not is_foreign(model.encoder) and not model.freeze:
        return
    with seeded("trial"):
        encoder = build_encoder(model, config.input_shape)
        if is_foreign(model.encoder):
            _require_independent_rows(encoder, config)
        if model.freeze:
            freeze(encoder, model.freeze)
    if config.train.epochs or config.eval.finetune_epochs:
        _require_something_to_train(encoder, config)


@torch.no_grad()
def _require_independent_rows(encoder: nn.Module, config: Config) -> None:
    """Features that depend on the other scans of a batch would carry what those scans are, such as their site."""
    scan, other, another = torch.randn(3, *config.input_shape)
    first = encoder.eval()(torch.stack([scan, other]))[0]
    second = encoder(torch.stack([scan, 3 * another + 1]))[0]
    if not (first - second).norm() <= 1e-3 * first.norm():
        raise InputError(
            f"model.encoder={config.model.encoder} gives one image different or non-finite features, in evaluation "
            "mode. Remove what is random there, or what mixes the images of a batch, as batch norm does without "
            "running statistics."
        )


def _require_something_to_train(encoder: nn.Module, config: Config) -> None:
    trained = [encoder]
    if config.model.head_layer:
        (last_stage,) = tapped(config.model, config.input_shape)
        trained = stages(encoder)[: last_stage + 1]
    if not any(parameter.requires_grad for module in trained for parameter in module.parameters()):
        raise InputError(
            f"model.encoder={config.model.encoder} has no weights that the loss could change. Freeze less, or raise "
            "model.head_layer if it is set."
        )
