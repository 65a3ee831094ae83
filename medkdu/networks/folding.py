"""Embeds faster on a CPU, with each batch norm folded into the weights of the convolution before it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from medkdu.networks.layout import blocks, layout_of, own_layers

_Forward = Callable[[Tensor], Tensor]


@contextmanager
def with_norms_folded(module: nn.Module) -> Iterator[None]:
    """Within this block, medkdu's own networks in `module` run as in eval mode, and give no gradients."""
    forwards: dict[nn.Module, _Forward] = {}
    for network in own_layers(module):
        if layout_of(network).is_conv_stack and torch.backends.mkldnn.is_available():
            forwards |= _forwards_of_a_stack(network)
        elif layout_of(network).has_stem:
            forwards |= _forwards_within_blocks(network)

    before = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer, earlier in before.items():
            del layer.forward
            if earlier:
                layer.forward = earlier


def _forwards_within_blocks(network: nn.Module) -> dict[nn.Module, _Forward]:
    """Fold the pairs of a ResNet or a DenseNet, whose blocks list their layers in the order in which they run."""
    forwards: dict[nn.Module, _Forward] = {}
    for block in blocks(network):
        for first, second in pairwise(block.modules()):
            if isinstance(first, nn.Conv2d | nn.Conv3d) and isinstance(second, nn.BatchNorm2d | nn.BatchNorm3d):
                weight, bias = _fold(first, second)
                forwards[first] = partial(first._conv_forward, weight=weight, bias=bias)
                forwards[second] = nn.Identity().forward
    return forwards


def _forwards_of_a_stack(stack: Any) -> dict[nn.Module, _Forward]:
    """Fold a stack of convolutions, and keep its maps in oneDNN's own layout. Channels-last is slow on small maps."""
    forwards: dict[nn.Module, _Forward] = {}
    convolutions = []
    block: Any
    for block in blocks(stack):
        weight, bias = (tensor.contiguous().to_mkldnn() for tensor in _fold(block.conv, block.adn.N))
        convolutions.append(partial(block.conv._conv_forward, weight=weight, bias=bias))
        forwards[block] = partial(_run_stack, convolutions[-1:], [])  # a read-out runs the blocks one by one
    forwards[stack] = partial(_run_stack, convolutions, list(stack)[len(convolutions) :])
    return forwards


def _run_stack(convolutions: Sequence[_Forward], pooling: Sequence[nn.Module], images: Tensor) -> Tensor:
    maps = images.contiguous().to_mkldnn()
    for convolve in convolutions:
        maps = convolve(maps).relu_()
    maps = maps.to_dense()
    for layer in pooling:
        maps = layer(maps)
    return maps


def _fold(convolution: Any, norm: Any) -> tuple[Tensor, Tensor]:
    weight, bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    return weight.detach(), bias.detach()
