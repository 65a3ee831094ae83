"""Faster ways to run some layers. Each replaces a `forward`, and leaves weights and results as they are."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv3d, pad

from medkdu.networks import winograd
from medkdu.networks.dense import dense_block
from medkdu.networks.layout import layout_of, own_layers, submodules


def speed_up(module: nn.Module, device: torch.device, precision: str) -> None:
    """Patch the layers of `module` that are medkdu's own. A foreign network is left as it is."""
    if device.type == "mps":  # which has no channels-last in 3D
        return
    for layer in own_layers(module):
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            # Channels-last weights make every activation channels-last too.
            layer.weight.data = layer.weight.data.to(memory_format=_channels_last(layer.weight))
        if device.type == "cpu":
            _patch(layer, precision)


def _patch(layer: Any, precision: str) -> None:
    if _is_grey_stem(layer):
        layer.forward = partial(_folded_stem, layer)
    elif isinstance(layer, nn.Conv3d) and precision == "bf16":
        layer.forward = partial(_guarded_convolution, layer)  # type: ignore[method-assign]
    elif winograd.suits(layer) and precision == "fp32":
        layer.forward = partial(winograd.convolve, layer)
    for transition in submodules(layer, layout_of(layer).transitions):
        transition.forward = partial(_pool_first, transition)
    for block in submodules(layer, layout_of(layer).dense_blocks):
        # Layers that are checkpointed have a `forward` of their own, which must be called.
        is_checkpointed = "forward" in vars(next(block.children()))
        if not is_checkpointed:
            block.forward = partial(dense_block, block)


def _is_grey_stem(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d | nn.Conv3d):
        return False
    return layer.in_channels == 1 and (layer.kernel_size[0], layer.stride[0], layer.padding[0]) == (7, 2, 3)


def _channels_last(like: Tensor) -> torch.memory_format:
    return torch.channels_last_3d if like.ndim == 5 else torch.channels_last


def is_faulty_in_bf16(images: Tensor, weight: Tensor) -> bool:
    """With AVX-512 BF16, torch 2.14 can return garbage weight gradients for a volume with a side of 1 or 2."""
    return min(images.shape[-3:]) <= 2 and max(weight.shape[2:]) > 1


def _guarded_convolution(layer: nn.Conv3d, images: Tensor) -> Tensor:
    if not is_faulty_in_bf16(images, layer.weight):
        return nn.Conv3d.forward(layer, images)
    with torch.autocast("cpu", enabled=False):
        return nn.Conv3d.forward(layer, images.float())


def _folded_stem(layer: nn.Conv2d | nn.Conv3d, images: Tensor) -> Tensor:
    """One channel wastes most of a vector register. With each 2×2(×2) cell as channels, the stride becomes 1."""
    if torch.is_autocast_enabled("cpu"):
        images = images.to(torch.get_autocast_dtype("cpu"))
    margins = [margin for side in reversed(images.shape[2:]) for margin in (4, 2 + side % 2)]
    images = pad(images, margins)
    weight = pad(layer.weight, (1, 0) * (images.ndim - 2))
    convolve = conv3d if images.ndim == 5 else conv2d
    return convolve(_fold(images), _fold(weight), layer.bias)


def _fold(x: Tensor) -> Tensor:
    """(n, 1, 2a, 2b, ...) -> (n, 2·2·…, a, b, ...), channels-last."""
    axes = x.ndim - 2
    cells = x.reshape(len(x), *(part for side in x.shape[2:] for part in (side // 2, 2)))
    between_cells = range(1, 2 * axes, 2)
    within_cells = range(2, 2 * axes + 1, 2)
    return cells.permute(0, *between_cells, *within_cells).flatten(axes + 1).movedim(-1, 1)


def _pool_first(transition: Any, images: Tensor) -> Tensor:
    """DenseNet's transition. Averaging commutes with its 1×1 convolution, which then has far less to do."""
    return transition.conv(_Halve.apply(transition.relu(transition.norm(images))))


class _Halve(torch.autograd.Function):
    """Average pooling by 2 that stays channels-last, which torch's own does not in 3D."""

    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        ctx.shape = images.shape
        for axis, side in enumerate(images.shape[2:], start=2):
            pairs = images.narrow(axis, 0, side - side % 2).unflatten(axis, (-1, 2))
            images = torch.add(*pairs.unbind(axis + 1))
        return images.div_(2 ** (images.ndim - 2))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        whole = torch.empty(ctx.shape, dtype=gradient.dtype, memory_format=_channels_last(gradient))
        if any(side % 2 for side in ctx.shape[2:]):  # the far edge is in no cell
            whole.zero_()
        cells = whole
        share = gradient / 2 ** (gradient.ndim - 2)
        for axis in reversed(range(2, gradient.ndim)):
            cells = cells.narrow(axis, 0, 2 * gradient.shape[axis]).unflatten(axis, (-1, 2))
            share = share.unsqueeze(axis + 1)
        cells.copy_(share)
        return whole
