"""Builds the networks that a recipe describes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from medkdu.networks.autoencoder import VAE
from medkdu.networks.encoders import build_network
from medkdu.recipe.schema import Config
from medkdu.seeds import seeded


def random_network(config: Config) -> nn.Module:
    """Return the encoder with its read-out, as the seed draws it. It is the `random` baseline."""
    with seeded(config.seed, "encoder"):
        return build_network(config.model, config.input_shape)


def empty_network(config: Config, vae: Mapping[str, Any] | None) -> nn.Module:
    """Return the network that trained weights are loaded into. `vae` is what `Method.vae` gives."""
    if vae is None:
        return random_network(config)
    return VAE(torch.zeros(config.input_shape), torch.ones(()), vae["dim"], vae["network"])
