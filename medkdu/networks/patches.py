"""Faster ways to run the layers of medkdu's own networks. They leave weights and results as they are.

A long training times each of `PATCHES` on its machine, and goes without those that lose: see `training.tuning`.
"""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import batch_norm, conv2d, conv3d, pad

from medkdu.networks import winograd
from medkdu.networks.layout import layout_of, own_layers, stages, submodules

# So many values of a dense block stay in the CPU's cache.
_VALUES_AT_ONCE = 2**19
# cuDNN and several of torch's CUDA kernels index with 32 bits. Beyond that they fail, or take a slow way.
_TOO_MANY_VALUES_FOR_CUDA = 2**31 - 1
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class _PatchedForward(partial):
    """A `forward` that a patch has set, as opposed to that of checkpointing."""


def speed_up(module: nn.Module, device: torch.device, precision: str, without: Collection[str] = ()) -> list[str]:
    """Patch the layers of `module` that are medkdu's own, and return the names of the patches that changed any.

    Earlier patches are taken off first. A foreign network is left as it is.
    """
    if device.type == "mps":  # which has no channels-last in 3D
        return []
    layers = list(own_layers(module))
    for layer in layers:
        _take_patches_off(layer)
        if device.type == "cpu" and precision == "bf16" and isinstance(layer, nn.Conv3d):
            _replace_forward(layer, _guarded_convolution)
        if device.type == "cuda" and layout_of(layer).has_stem:
            _replace_forward(layer, _with_stem_in_parts)

    applied = []
    for name, patch in PATCHES.items():
        is_for_this_device = device.type == "cpu" or name not in _FOR_THE_CPU_ALONE
        if is_for_this_device and name not in without and sum(patch(layer, precision) for layer in layers):
            applied.append(name)
    return applied


def _take_patches_off(layer: Any) -> None:
    if isinstance(vars(layer).get("forward"), _PatchedForward):
        del layer.forward
    if isinstance(layer, _CONVOLUTIONS):
        layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)


def _replace_forward(layer: Any, forward: Any) -> None:
    layer.forward = _PatchedForward(forward, layer)


def _use_channels_last(layer: Any, precision: str) -> bool:
    if not isinstance(layer, _CONVOLUTIONS):
        return False
    # Channels-last weights make every activation channels-last too.
    layer.weight.data = layer.weight.data.to(memory_format=_channels_last(layer.weight))
    return True


def _use_winograd(layer: Any, precision: str) -> bool:
    if precision != "fp32" or not winograd.suits(layer):
        return False
    _replace_forward(layer, winograd.convolve)
    return True


def _fold_grey_stem(layer: Any, precision: str) -> bool:
    if isinstance(layer, nn.Conv3d) and precision == "fp32":  # where it gains nothing
        return False
    is_grey = isinstance(layer, nn.Conv2d | nn.Conv3d) and layer.in_channels == 1
    if not is_grey or (layer.kernel_size[0], layer.stride[0], layer.padding[0]) != (7, 2, 3):
        return False
    _replace_forward(layer, _folded_stem)
    return True


def _pool_before_transitions(network: Any, precision: str) -> bool:
    transitions: list[Any] = submodules(network, layout_of(network).transitions)
    for transition in transitions:
        _replace_forward(transition.conv, _pool_and_convolve)
        _replace_forward(transition.pool, nn.Identity.forward)
    return bool(transitions)


def _share_dense_statistics(network: Any, precision: str) -> bool:
    blocks = submodules(network, layout_of(network).dense_blocks)
    # Layers that are checkpointed have a `forward` of their own, which must be called.
    plain_blocks = [block for block in blocks if "forward" not in vars(next(block.children()))]
    for block in plain_blocks:
        _replace_forward(block, _dense_block)
    return bool(plain_blocks)


# Each is given every layer, and says whether it has changed it. Where two replace one `forward`, the later one holds.
PATCHES = {
    "channels-last": _use_channels_last,
    "Winograd": _use_winograd,
    "folded stem": _fold_grey_stem,
    "pooling first": _pool_before_transitions,
    "dense block": _share_dense_statistics,
}
SAVES_MEMORY = "dense block"
_FOR_THE_CPU_ALONE = ("Winograd", "dense block")


def _channels_last(like: Tensor) -> torch.memory_format:
    return torch.channels_last_3d if like.ndim == 5 else torch.channels_last


def is_faulty_in_bf16(images: Tensor, weight: Tensor) -> bool:
    """Say whether a 3D convolution's input has a side of 1 or 2.

    On CPUs with AVX-512 BF16, torch 2.14 can then return garbage weight gradients.
    """
    return min(images.shape[-3:]) <= 2 and max(weight.shape[2:]) > 1


def _guarded_convolution(layer: nn.Conv3d, images: Tensor) -> Tensor:
    """Keep a convolution out of that fault. This is for right gradients, and so is never left out."""
    if not is_faulty_in_bf16(images, layer.weight):
        return nn.Conv3d.forward(layer, images)
    with torch.autocast("cpu", enabled=False):
        return nn.Conv3d.forward(layer, images.float())


def _with_stem_in_parts(network: nn.Module, images: Tensor) -> Tensor:
    """Run a network whose stem's maps may be too large for CUDA, as those of 128 views at 128³ are.

    They are then made a few channels at a time, and joined after the pooling. Batch norm treats each channel by itself,
    so it still sees the whole batch.
    """
    all_stages: list[Any] = stages(network)
    convolution, norm, activation, pooling, *rest = all_stages
    sides = [math.ceil(side / stride) for side, stride in zip(images.shape[2:], convolution.stride, strict=True)]
    values = len(images) * convolution.out_channels * math.prod(sides)
    if values < _TOO_MANY_VALUES_FOR_CUDA or torch.compiler.is_compiling():  # whose own kernels take 64 bits
        return type(network).forward(network, images)

    width = max(1, convolution.out_channels // (values // _TOO_MANY_VALUES_FOR_CUDA + 1))
    parts = []
    for first in range(0, convolution.out_channels, width):
        channels = slice(first, first + width)
        maps = _for_channels(norm, channels, _for_channels(convolution, channels, images))
        parts.append(pooling(activation(maps)))
    maps = torch.cat(parts, dim=1)
    for stage in rest:
        maps = stage(maps)
    return maps.mean(dim=tuple(range(2, maps.ndim)))


def _for_channels(layer: nn.Module, channels: slice, images: Tensor) -> Tensor:
    """Run a convolution or a batch norm for some of its output channels."""
    parameters = {name: tensor[channels] for name, tensor in layer.named_parameters()}
    statistics = {name: tensor.data[channels] for name, tensor in layer.named_buffers() if tensor.ndim}
    return functional_call(layer, parameters | statistics, images)


def _folded_stem(layer: nn.Conv2d | nn.Conv3d, images: Tensor) -> Tensor:
    """Run a stem of stride 2 at stride 1, with each 2×2(×2) cell as channels. One channel wastes a vector register."""
    if torch.is_autocast_enabled(images.device.type):
        images = images.to(torch.get_autocast_dtype(images.device.type))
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


def _pool_and_convolve(layer: Any, images: Tensor) -> Tensor:
    """Do the pooling of DenseNet's transition before its 1×1 convolution. The two commute, and that shrinks it."""
    return type(layer).forward(layer, _Halve.apply(images))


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
        whole = torch.empty(
            ctx.shape, dtype=gradient.dtype, device=gradient.device, memory_format=_channels_last(gradient)
        )
        if any(side % 2 for side in ctx.shape[2:]):  # the far edge is in no cell
            whole.zero_()
        cells = whole
        share = gradient / 2 ** (gradient.ndim - 2)
        for axis in reversed(range(2, gradient.ndim)):
            cells = cells.narrow(axis, 0, 2 * gradient.shape[axis]).unflatten(axis, (-1, 2))
            share = share.unsqueeze(axis + 1)
        cells.copy_(share)
        return whole


def _dense_block(block: Any, images: Tensor) -> Tensor:
    """Run a DenseNet block in training, without its concatenations and its repeated normalising.

    Every layer of a block normalises all earlier channels, and finds the same batch statistics as the layers
    before it. Here each channel is normalised once, into one buffer. A layer's own scale, ReLU and 1×1 convolution
    then run on a few rows of it at a time, which stay in the CPU's cache and are not kept for the backward pass.
    """
    layers = [layer.layers for layer in block]
    # A frozen layer normalises by its stored statistics, also while the block trains.
    uses_batch_statistics = all(layer.norm1.training for layer in layers)
    if not uses_batch_statistics or torch.compiler.is_compiling():
        return nn.Sequential.forward(block, images)
    voxels = (len(images), *images.shape[2:])
    buffer = images.new_empty(images[:, 0].numel(), layers[-1].norm1.num_features)
    pieces = [images]
    known = buffer[:, :0]
    statistics = torch.empty(2, 0)  # the mean and the variance of every channel so far
    for layer in layers:
        norm = layer.norm1
        # With a momentum of 1, batch norm leaves the batch's own statistics in these two.
        mean = torch.zeros(pieces[-1].shape[1])
        variance = torch.zeros_like(mean)
        normalised = batch_norm(pieces[-1], mean, variance, training=True, momentum=1, eps=norm.eps)
        statistics = torch.cat([statistics, torch.stack([mean, variance])], dim=1)
        norm.running_mean.data.lerp_(statistics[0], norm.momentum)
        norm.running_var.data.lerp_(statistics[1], norm.momentum)
        norm.num_batches_tracked.add_(1)
        new = normalised.movedim(1, -1).flatten(0, -2)
        narrow, known = _Bottleneck.apply(known, new, norm.weight, norm.bias, layer.conv1.weight.flatten(1), buffer)
        maps = narrow.unflatten(0, voxels).movedim(-1, 1)
        pieces.append(layer.conv2(layer.relu2(layer.norm2(maps))))
    return torch.cat(pieces, dim=1)


class _Bottleneck(torch.autograd.Function):
    """Appends `new` to the `known` columns of `buffer`. Returns relu(x · scale + shift) @ weightᵀ, and that x.

    x goes to the next layer and nowhere else, so its gradient can be added to in place.
    """

    @staticmethod
    def forward(
        ctx: Any, known: Tensor, new: Tensor, scale: Tensor, shift: Tensor, weight: Tensor, buffer: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.known = known.shape[1]
        x = buffer.data[:, : len(scale)]  # later columns are filled afterwards, which is no change to these
        x[:, ctx.known :] = new
        scale, shift, weight = (part.to(x.dtype) for part in (scale, shift, weight))
        ctx.save_for_backward(x, scale, shift, weight)
        narrow = x.new_empty(len(x), len(weight))
        step = _VALUES_AT_ONCE // len(scale)
        for rows, out in zip(x.split(step), narrow.split(step), strict=True):
            torch.mm(torch.addcmul(shift, rows, scale).relu_(), weight.T, out=out)
        return narrow, x

    @staticmethod
    def backward(ctx: Any, outer: Tensor, total: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, shift, weight = ctx.saved_tensors
        scale_gradient = torch.zeros(scale.shape)
        shift_gradient = torch.zeros(shift.shape)
        weight_gradient = torch.zeros(weight.shape)
        step = _VALUES_AT_ONCE // len(scale)
        for rows, gradient, sums in zip(x.split(step), outer.split(step), total.split(step), strict=True):
            active = torch.addcmul(shift, rows, scale).relu_()
            weight_gradient += gradient.T @ active
            inner = torch.ops.aten.threshold_backward(gradient @ weight, active, 0)
            sums.addcmul_(inner, scale)
            shift_gradient += inner.sum(0)
            scale_gradient += inner.mul_(rows).sum(0)
        return total[:, : ctx.known], total[:, ctx.known :], scale_gradient, shift_gradient, weight_gradient, None
