"""Features that keep where things are: an encoder's maps, at one or more depths, averaged over a grid of cells."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from medkdu.errors import InputError
from medkdu.networks.encoders import build_encoder, require_inner_maps
from medkdu.networks.foreign import is_foreign
from medkdu.networks.layout import stage_outputs, width_of
from medkdu.recipe.sections.training import Model


class Readout(nn.Module):
    """The encoder's maps, pooled and concatenated, and with `mirror` averaged with those of the mirrored image.

    `taps` has the shape of the map at each stage that is read. The stages after the last tap are not run. Without
    any taps, the encoder's own output is read.
    """

    def __init__(self, encoder: nn.Module, taps: Mapping[int, torch.Size], grid: Sequence[int], mirror: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.taps = sorted(taps)
        self.mirror = mirror
        self.pools = nn.ModuleList(_GridPool(taps[stage][1:], grid) for stage in self.taps)

    def forward(self, images: Tensor) -> Tensor:
        if not self.mirror:
            return self._read(images)
        left_to_right = 2 if images.ndim == 5 else 3
        both = self._read(torch.cat([images, images.flip(left_to_right)]))
        return both.unflatten(0, (2, -1)).mean(0)

    def _read(self, images: Tensor) -> Tensor:
        if not self.taps:
            return self.encoder(images)
        pools = dict(zip(self.taps, self.pools, strict=True))
        outputs = islice(stage_outputs(self.encoder, images), self.taps[-1] + 1)
        return torch.cat([pools[stage](maps) for stage, maps in enumerate(outputs) if stage in pools], dim=1)


class _GridPool(nn.Module):
    """Adaptive average pooling as a product on each axis, which stays channels-last and which ONNX has."""

    def __init__(self, sides: Sequence[int], grid: Sequence[int]) -> None:
        super().__init__()
        self.axes = []
        for axis, (side, cells) in enumerate(zip(sides, grid, strict=True), start=1):
            if cells < side:
                self.axes.append(axis)
                self.register_buffer(f"weights{axis}", _cell_weights(side, cells), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps.movedim(1, -1)
        for axis in self.axes:
            weights = getattr(self, f"weights{axis}").to(maps.dtype)
            maps = (weights @ maps.flatten(axis + 1)).unflatten(-1, maps.shape[axis + 1 :])
        return maps.flatten(1)


def _cell_weights(side: int, cells: int) -> Tensor:
    """Return (cells, side): the share of each position in each cell's average."""
    edges = torch.arange(cells + 1) * side / cells
    positions = torch.arange(side)
    inside = (positions >= edges[:-1, None].floor()) & (positions < edges[1:, None].ceil())
    return inside / inside.sum(1, keepdim=True)


def build_network(model: Model, shape: Sequence[int]) -> nn.Module:
    """The encoder with the read-out that the probes get. `shape` is one input's, channels first."""
    encoder = build_encoder(model, shape)
    if model.is_plain:
        return encoder
    only_mirrored = model.model_copy(update={"mirror": False}).is_plain
    taps = {} if is_foreign(model.encoder) and only_mirrored else tapped(model, shape, model.layers)
    return Readout(encoder, taps, _cells(model.grid, shape), model.mirror)


def encoder_of(network: nn.Module) -> nn.Module:
    return network.encoder if isinstance(network, Readout) else network


def for_the_head(network: nn.Module, model: Model, shape: Sequence[int]) -> tuple[nn.Module, int]:
    """The same encoder with the read-out that pretraining uses, and that one's width."""
    encoder = encoder_of(network)
    if not model.head_layer and math.prod(model.head_grid) == 1:
        return encoder, width_of(encoder, shape)
    taps = tapped(model, shape)
    cells = _cells(model.head_grid, shape)
    ((channels, *sides),) = taps.values()
    width = channels * math.prod(map(min, sides, cells))
    return Readout(encoder, taps, cells, mirror=False), width


def _cells(grid: tuple[int, ...], shape: Sequence[int]) -> tuple[int, ...]:
    """One number stands for every axis."""
    return grid * ((len(shape) - 1) // len(grid))


def tapped(model: Model, shape: Sequence[int], layers: Sequence[int] = ()) -> dict[int, torch.Size]:
    """Stage -> its map's shape. Layer n is the last stage at the nth resolution, by default the deepest trained."""
    require_inner_maps(model, "A grid read-out")
    with torch.device("meta"):
        outputs = stage_outputs(build_encoder(model, shape).eval(), torch.empty(1, *shape))
        by_resolution = {maps.shape[2:]: (stage, maps.shape[1:]) for stage, maps in enumerate(outputs)}
    trained = list(by_resolution.values())[: model.head_layer]
    if max([*layers, model.head_layer or 0]) > len(trained):
        raise InputError(
            f"{model.encoder} has {len(by_resolution)} resolutions on this grid, and none beyond model.head_layer is "
            "trained. Lower model.layers or model.head_layer."
        )
    return dict(trained[layer - 1] for layer in layers or [len(trained)])
