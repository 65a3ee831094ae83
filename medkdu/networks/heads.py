"""Layers around an encoder: the projection head of pretraining, read-outs of its maps, and fitted probes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize, one_hot

from medkdu.networks.architectures import conv_stack as conv_stack
from medkdu.networks.layout import stage_outputs
from medkdu.recipe.data_keys import Image


def projection_head(width: int, hidden: int, out: int, dropout: float = 0.0) -> nn.Sequential:
    """Return the paper's head, two layers with batch norm between them, or without `hidden` only its first half."""
    head = nn.Sequential()
    if dropout:
        head.append(nn.Dropout(dropout))
    head.append(nn.Linear(width, hidden or out, bias=False))
    head.append(nn.BatchNorm1d(hidden or out))
    if hidden:
        head.append(nn.ReLU())
        head.append(nn.Linear(hidden, out))
    return head


class Readout(nn.Module):
    """Gives features that keep where things are: an encoder's maps, at one or more depths, averaged over a grid.

    `taps` has the shape of the map at each stage that is read. The stages after the last tap are not run. Without
    any taps, the encoder's own output is read. With `mirror`, the features are averaged with the mirrored image's.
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


class WithOwnInput(nn.Module):
    """A network that takes pictures at another size and normalisation, `own`, than those that it is `given`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, network: nn.Module, given: Image, own: Image) -> None:
        super().__init__()
        self.network = network
        self.shape = own.shape
        scale = np.divide(given.std, own.std)
        shift = np.subtract(given.mean, own.mean) / own.std
        self.register_buffer("scale", torch.tensor(scale).float()[:, None, None], persistent=False)
        self.register_buffer("shift", torch.tensor(shift).float()[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.shape:
            images = interpolate(images, self.shape, mode="bicubic")
        return self.network(images * self.scale + self.shift)


class Head(nn.Module):
    """A fitted probe as a layer. It gives a value, or a logit for each class: ((x - mean) / scale) @ weight.T + bias.

    A probe that is not linear has a `feature_map` before its weight.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: np.ndarray, scale: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float())
        self.register_buffer("scale", torch.tensor(scale).float())
        self.weight = nn.Parameter(torch.tensor(weight).float())
        self.bias = nn.Parameter(torch.tensor(bias).float())
        self.feature_map: nn.Module = nn.Identity()

    @classmethod
    def projecting(cls, mean: np.ndarray, directions: np.ndarray) -> Self:
        """Return the layer that gives (x - mean) @ directions.T."""
        return cls(mean, np.ones_like(mean), directions, np.zeros(len(directions)))

    @classmethod
    def empty(cls, outputs: int, inputs: int) -> Self:
        """Return a layer to load weights into."""
        return cls.projecting(np.zeros(inputs, np.float32), np.zeros((outputs, inputs), np.float32))

    def forward(self, features: Tensor) -> Tensor:
        return self.feature_map((features - self.mean) / self.scale) @ self.weight.T + self.bias


class RbfFeatureMap(nn.Module):
    """Gives exp(-|x - v|²) for each support vector v."""

    vectors: Tensor

    def __init__(self, vectors: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.tensor(vectors).float())

    def forward(self, scaled: Tensor) -> Tensor:
        lengths = scaled.square().sum(1, keepdim=True) + self.vectors.square().sum(1)
        return torch.exp(2 * scaled @ self.vectors.T - lengths)


class NeighbourFeatureMap(nn.Module):
    """Gives the log of each class's share of the vote of the nearest `rows`, each weighted by exp(cosine / τ)."""

    rows: Tensor
    labels: Tensor

    def __init__(self, rows: np.ndarray, labels: np.ndarray, classes: int, voters: int, temperature: float) -> None:
        super().__init__()
        self.register_buffer("rows", normalize(torch.tensor(rows).float()))
        self.register_buffer("labels", torch.tensor(labels).long())
        self.classes = classes
        self.voters = voters
        self.temperature = temperature

    def forward(self, features: Tensor) -> Tensor:
        cosines, nearest = (normalize(features) @ self.rows.T).topk(min(self.voters, len(self.rows)))
        weights = (cosines / self.temperature).softmax(1)
        shares = (weights[..., None] * one_hot(self.labels[nearest], self.classes)).sum(1)
        return torch.log(shares + 0.5 / self.voters)


class NumpyFeatureMap(nn.Module):
    """Calls a function of arrays. It has no gradient, and cannot be exported."""

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__()
        self.function = function

    def forward(self, scaled: Tensor) -> Tensor:
        return torch.tensor(self.function(scaled.numpy(force=True)), dtype=scaled.dtype, device=scaled.device)


class Scorer(nn.Module):
    """Scores images: one column for a value or for the log odds of two classes, and one for each of more classes.

    `parts` are networks, each with a head for every target. Their outputs are added up.
    """

    def __init__(self, parts: Sequence[tuple[nn.Module, Sequence[Head]]]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(network for network, _ in parts)
        self.heads = nn.ModuleList(nn.ModuleList(heads) for _, heads in parts)

    def forward(self, images: Tensor) -> Tensor:
        columns = []
        for network, heads in zip(self.networks, self.heads, strict=True):
            features = network(images)
            columns.append(torch.cat([_scores(head(features)) for head in heads.children()], dim=1))
        return torch.stack(columns).sum(0)


def _scores(outputs: Tensor) -> Tensor:
    """Take out what the logits share, since they count only against each other."""
    if outputs.shape[1] == 1:
        return outputs
    if outputs.shape[1] == 2:
        return outputs.diff(dim=1)
    return outputs - outputs.mean(1, keepdim=True)
