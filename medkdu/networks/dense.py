"""A DenseNet block in training, without its concatenations and its repeated normalising.

Every layer of a block normalises all earlier channels, and finds the same batch statistics as the layers
before it. Here each channel is normalised once, into one buffer. A layer's own scale, ReLU and 1×1 convolution
then run on a few rows of it at a time, which stay in the CPU's cache and are not kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

_VALUES_AT_ONCE = 2**19


def dense_block(block: Any, images: Tensor) -> Tensor:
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
