"""3×3 and 3×3×3 convolutions by Winograd's minimal filtering (Lavin and Gray, 2016), for training in fp32 on the CPU.

A tile of 4×4 outputs takes 36 products for each pair of channels, where a direct convolution takes 144. Results differ
from the direct ones by rounding: a few parts in a million. Maps here are (n, height, width, channels).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

_TILE = 4
_PATCH = _TILE + 2
_POINTS = _PATCH**2

# With fewer channels or tiles, or with tiles that are more padding, the transforms cost more than they save.
_FEWEST_CHANNELS = 64
_FEWEST_TILES = 100
_LEAST_FILLED = 0.7
_VALUES_A_THREAD = 2**19
_TILES_AT_ONCE = 256


def _for_both_axes(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float32, device="cpu")
    return torch.kron(matrix, matrix)


# The paper's Bᵀ, G and Aᵀ for F(4×4, 3×3).
_FROM_PATCH = _for_both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_FROM_FILTER = _for_both_axes(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_TO_TILE = _for_both_axes(
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ]
)


def suits(layer: nn.Module) -> bool:
    """Say whether a layer is a wide 3×3 or 3×3×3 convolution that keeps its input's size."""
    if not isinstance(layer, nn.Conv2d | nn.Conv3d) or layer.bias is not None or layer.groups != 1:
        return False
    keeps_its_size = set(layer.kernel_size) == {3} and {*layer.stride, *layer.padding, *layer.dilation} == {1}
    outputs = layer.out_channels * math.prod(layer.kernel_size[:-2])
    return keeps_its_size and min(layer.in_channels, outputs) >= _FEWEST_CHANNELS


def convolve(layer: nn.Conv2d | nn.Conv3d, images: Tensor) -> Tensor:
    """Run a layer that `suits`. Outside training, and where that is faster, torch's own convolution is used."""
    if not layer.training or torch.compiler.is_compiling() or not _pays(images):
        return layer._conv_forward(images, layer.weight, None)
    maps = images.movedim(1, -1)
    if isinstance(layer, nn.Conv2d):
        return _Convolution.apply(maps, layer.weight.permute(2, 3, 1, 0)).movedim(-1, 1)
    # Each slice goes through the filter's three planes at once, and the results are added to its neighbours.
    filters = layer.weight.permute(3, 4, 1, 2, 0).flatten(3)
    by_plane = _Convolution.apply(maps.flatten(0, 1), filters).view(*maps.shape[:-1], 3, -1)
    return _SumOfPlanes.apply(by_plane).movedim(-1, 1)


def _pays(images: Tensor) -> bool:
    height, width = images.shape[-2:]
    tiles = _tiles(height) * _tiles(width)
    is_filled = height * width >= _LEAST_FILLED * tiles * _TILE**2
    planes = images[:, 0, ..., 0, 0].numel()
    return images.dtype == torch.float32 and is_filled and planes * tiles >= _FEWEST_TILES


class _Convolution(torch.autograd.Function):
    """Convolves maps with `filters` (3, 3, inputs, outputs), padded by one pixel."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(maps, filters)
        transformed = _transformed_filters(filters)
        outputs = maps.new_empty(*maps.shape[:-1], filters.shape[-1])
        for some in _pieces(maps):
            _write_tiles(torch.bmm(_transformed_patches(maps[some]), transformed), outputs[some])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The maps' gradient is a convolution of `gradient` with the flipped filters, and both share its patches."""
        maps, filters = ctx.saved_tensors
        flipped = _transformed_filters(filters.flip(0, 1).mT)
        of_maps = maps.new_empty(maps.shape)
        of_flipped = torch.zeros_like(flipped)
        for some in _pieces(maps):
            patches = _transformed_patches(gradient[some])
            _write_tiles(torch.bmm(patches, flipped), of_maps[some])
            of_flipped.baddbmm_(patches.mT, _transformed_tiles(maps[some]))
        of_filters = (_FROM_FILTER.T @ of_flipped.flatten(1)).view(3, 3, *flipped.shape[1:])
        return of_maps, of_filters.flip(0, 1).mT


class _SumOfPlanes(torch.autograd.Function):
    """(n, depth, height, width, 3, channels) -> (n, depth, height, width, channels), with one copy each way."""

    @staticmethod
    def forward(ctx: Any, by_plane: Tensor) -> Tensor:
        first, middle, last = by_plane.unbind(-2)
        total = middle.clone(memory_format=torch.contiguous_format)
        total[:, 1:] += first[:, :-1]
        total[:, :-1] += last[:, 1:]
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        padded = pad(gradient, (0, 0, 0, 0, 0, 0, 1, 1))
        return torch.stack([padded[:, 2:], gradient, padded[:, :-2]], dim=-2)


def _tiles(side: int) -> int:
    return math.ceil(side / _TILE)


def _pieces(maps: Tensor) -> list[slice]:
    """Return slices of the maps that are small enough to stay in the CPU's cache."""
    count, height, width, channels = maps.shape
    tiles_at_once = max(_TILES_AT_ONCE, _VALUES_A_THREAD * torch.get_num_threads() // (_POINTS * channels))
    step = max(1, tiles_at_once // (_tiles(height) * _tiles(width)))
    return [slice(start, start + step) for start in range(0, count, step)]


def _transformed_filters(filters: Tensor) -> Tensor:
    return (_FROM_FILTER @ filters.reshape(9, -1)).view(_POINTS, *filters.shape[2:])


def _transformed_patches(maps: Tensor) -> Tensor:
    """Return (points, tiles, channels), of each tile with the pixels around it."""
    return (_FROM_PATCH @ _windows(maps, margin=1)).view(_POINTS, -1, maps.shape[-1])


def _transformed_tiles(maps: Tensor) -> Tensor:
    return (_TO_TILE.T @ _windows(maps, margin=0)).view(_POINTS, -1, maps.shape[-1])


def _windows(maps: Tensor, margin: int) -> Tensor:
    """Return a row for each pixel of a tile and its margin, and a column for each tile and channel."""
    height, width = maps.shape[1:3]
    padding = (0, 0, margin, margin + -width % _TILE, margin, margin + -height % _TILE)
    padded = pad(maps, padding) if any(padding) else maps
    side = _TILE + 2 * margin
    windows = padded.unfold(1, side, _TILE).unfold(2, side, _TILE)
    return windows.permute(4, 5, 0, 1, 2, 3).reshape(side**2, -1)


def _write_tiles(products: Tensor, out: Tensor) -> None:
    count, height, width, channels = out.shape
    rows, columns = _tiles(height), _tiles(width)
    tiles = (_TO_TILE @ products.flatten(1)).view(_TILE, _TILE, count, rows, columns, channels)
    in_place = tiles.permute(2, 3, 0, 4, 1, 5)
    if height % _TILE or width % _TILE:
        out.copy_(in_place.reshape(count, rows * _TILE, columns * _TILE, channels)[:, :height, :width])
    else:
        out.view(in_place.shape).copy_(in_place)
