"""The MONAI encoders, each mapping (n, 1, X, Y, Z) to (n, width), and the projection head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from medkdu.errors import InputError


def conv_stack(channels: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    """MONAI blocks of 3×3×3 convolution, batch norm and ReLU: the `encode` half of its AutoEncoder."""
    from monai.networks.nets import AutoEncoder

    return AutoEncoder(3, 1, 1, channels, strides, act="relu", norm="batch", bias=False).encode


def _convnet() -> nn.Module:
    encoder = conv_stack((16, 32, 64, 128, 256), (2, 2, 2, 2, 1))
    encoder.add_module("pool", nn.AdaptiveAvgPool3d(1))
    encoder.add_module("flatten", nn.Flatten())
    return encoder


def _densenet121() -> nn.Module:
    from monai.networks.nets import DenseNet121

    encoder = DenseNet121(spatial_dims=3, in_channels=1, out_channels=1)
    encoder.class_layers.out = nn.Identity()
    return encoder


@dataclass(frozen=True)
class Architecture:
    """`multiple`: sides that it does not divide lose their far edge to pooling."""

    build: Callable[[], nn.Module]
    width: int
    smallest_side: int = 1
    multiple: int = 1


ENCODERS = {
    "densenet121": Architecture(_densenet121, 1024, smallest_side=29, multiple=32),
    "convnet": Architecture(_convnet, 256),
}


def check_shape(name: str, shape: Sequence[int]) -> list[str]:
    """Refuse a grid that the encoder cannot take, and warn of one that it takes badly."""
    encoder = ENCODERS[name]
    if min(shape) < encoder.smallest_side:
        raise InputError(
            f"{name} needs at least {encoder.smallest_side} voxels a side, and image.shape is {list(shape)}. "
            "Raise it, or set model.encoder=convnet."
        )
    if any(side % encoder.multiple for side in shape):
        return [f"{name} loses the far edge of a {list(shape)} grid. Use multiples of {encoder.multiple}."]
    return []


def projection_head(width: int, hidden: int, out: int) -> nn.Sequential:
    """The paper's head: two layers with batch norm between them."""
    return nn.Sequential(
        nn.Linear(width, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, out)
    )
