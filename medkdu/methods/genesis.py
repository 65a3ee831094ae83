"""Models Genesis (Zhou et al., 2019): a U-Net on the encoder restores a distorted image."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from medkdu.methods.parts import Parts
from medkdu.models.encoders import feature_maps
from medkdu.models.readout import encoder_of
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
        skips = [found.shape[1] for found in reversed(maps)]
        widths = [skips[0], *(min(128, 16 * 2**level) for level in reversed(range(len(skips) - 1)))]
        self.blocks = nn.ModuleList(
            Convolution(len(sides), deep + skip, width, act="relu", norm="batch", bias=False)
            for (deep, width), skip in zip(pairwise(widths), skips[1:], strict=True)
        )
        self.out = Convolution(len(sides), widths[-1], channels, conv_only=True)

    def encode(self, views: Tensor) -> Tensor:
        images = views[:, 0]
        *skips, restored = feature_maps(self.encoder, torch.stack([distort(image) for image in images]))
        for block, skip in zip(self.blocks, reversed(skips), strict=True):
            restored = block(torch.cat([interpolate(restored, skip.shape[2:]), skip], dim=1))
        restored = self.out(interpolate(restored, images.shape[2:]))
        return (restored.float() - images).square().flatten(1).mean(1)

    def losses(self, rows: Tensor, prior: Tensor | None) -> dict[str, Tensor]:
        return {"loss": rows.mean()}


def distort(image: Tensor) -> Tensor:
    """The paper's four distortions, at the rates of its authors' code. They work on the image scaled to 0..1."""
    low, span = image.min(), (image.max() - image.min()).clamp_min(1e-6)
    unit, (shuffle, curve, paint, inside) = (image - low) / span, torch.rand(4).tolist()
    if shuffle < 0.5:
        unit = _shuffled_locally(unit)
    if curve < 0.9:
        unit = _through_a_curve(unit)
    if paint < 0.9:
        boxes = _boxes(unit.shape[1:], *((1 / 6, 1 / 3) if inside < 0.2 else (3 / 7, 4 / 7)))
        noise = torch.rand(unit.shape).to(unit.device)
        unit = torch.where((boxes if inside < 0.2 else ~boxes).to(unit.device), noise, unit)
    return unit * span + low


def _shuffled_locally(image: Tensor) -> Tensor:
    """Pixels change places inside windows of up to a tenth of each side."""
    windows = torch.zeros((), dtype=torch.long)
    for side in image.shape[1:]:
        windows = windows[..., None] * side + torch.arange(side) // int(torch.randint(2, max(2, side // 10) + 1, ()))
    windows = windows.flatten()
    source = (windows + torch.rand(len(windows), dtype=torch.float64)).argsort()
    return image.flatten(1)[:, source[windows.argsort().argsort()]].view_as(image)


def _through_a_curve(image: Tensor) -> Tensor:
    """A cubic Bézier curve from (0, 0) to (1, 1), through two random control points. It always rises."""
    t = torch.linspace(0, 1, 1024)[:, None]
    first, second = torch.rand(2, 2)
    x, y = (3 * (1 - t) ** 2 * t * first + 3 * (1 - t) * t**2 * second + t**3).sort(0).values.T.to(image.device)
    return y[torch.bucketize(image.contiguous(), x.contiguous()).clamp_max(len(y) - 1)]


def _boxes(sides: torch.Size, least: float, most: float) -> Tensor:
    mask = torch.zeros(sides, dtype=torch.bool)
    for _ in range(5):
        sizes = [math.ceil(side * (least + (most - least) * float(torch.rand(())))) for side in sides]
        starts = [int(torch.randint(side - size + 1, ())) for side, size in zip(sides, sizes, strict=True)]
        mask[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))] = True
    return mask
