"""Models Genesis (Zhou et al., 2019): a U-Net on the encoder restores a distorted image."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from medkdu.methods.base import Method
from medkdu.methods.distortions import distort, flip
from medkdu.methods.parts import Parts
from medkdu.networks.encoders import feature_maps, require_inner_maps
from medkdu.networks.layout import Layout, child_names, declare
from medkdu.networks.readout import encoder_of
from medkdu.recipe.schema import Config
from medkdu.training.objectives import Objective


class Genesis(Objective):
    separable = True

    def __init__(self, parts: Parts) -> None:
        from monai.networks.blocks import Convolution

        super().__init__()
        self.encoder = encoder_of(parts.network)
        channels, *sides = parts.config.input_shape
        with torch.no_grad():
            maps = feature_maps(self.encoder.eval(), torch.zeros(1, channels, *sides))
        deepest, *skips = [feature_map.shape[1] for feature_map in reversed(maps)]
        self.blocks = nn.ModuleList()
        width = deepest
        for level, skip in zip(reversed(range(len(skips))), skips, strict=True):
            inputs = width + skip
            width = min(128, 16 * 2**level)
            self.blocks.append(Convolution(len(sides), inputs, width, act="relu", norm="batch", bias=False))
        declare(self.blocks, Layout(blocks=child_names(self.blocks)))  # so that `train.checkpointing` covers them
        self.out = Convolution(len(sides), width, channels, conv_only=True)

    def encode(self, views: Tensor) -> Tensor:
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        images = flip(views[:, 0].clone(), random)
        distorted = distort(images, random)
        *skips, restored = feature_maps(self.encoder, distorted)
        for block, skip in zip(self.blocks, reversed(skips), strict=True):
            upsampled = interpolate(restored, skip.shape[2:])
            restored = block(torch.cat([upsampled, skip], dim=1))
        restored = self.out(interpolate(restored, images.shape[2:]))
        return (restored.float() - images).square().flatten(1).mean(1)

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        return {"loss": rows.mean()}


def _check(config: Config) -> None:
    require_inner_maps(config.model, "method=genesis")


GENESIS = Method(
    "genesis", "the Models Genesis encoder", Genesis, least_views=1, views=1, augmented=False, check=_check, revision=2
)
