"""The model `raw`: its features in a study, and the layers that give them for a new scan."""

import math
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.data.scans import Scans, block_means
from medkdu.evaluation.linear_models import as_sums_of_scans, coordinates, equalising_factors
from medkdu.evaluation.model_ids import RAW
from medkdu.recipe.schema import Config
from medkdu.study.gram import gram_matrix
from medkdu.study.splits import Split
from medkdu.training.hardware import choose_hardware

_MOST_PIXELS = 1024
# This share of a channel's usual spread is added to each voxel's, so that one which hardly varies stays small.
_LEAST_SPREAD = 0.25
# Voxels with less than this share of the greatest spread do not count toward the usual one.
_BACKGROUND = 0.005


class BlockMeans(nn.Module):
    """A picture's own channels, averaged over blocks."""

    def __init__(self, colours: int) -> None:
        super().__init__()
        self.colours = colours

    def forward(self, images: Tensor) -> Tensor:
        return block_means(images[:, : self.colours], _MOST_PIXELS)


class Projection(nn.Module):
    """A volume's difference from `mean`, along a few `directions` (count, C, X, Y, Z)."""

    mean: Tensor
    directions: Tensor

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("directions", torch.zeros(count, *shape))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean).flatten(1) @ self.directions.flatten(1).T


class Pixels:
    def __init__(self, scans: Scans) -> None:
        self.scans = scans

    @cached_property
    def _values(self) -> np.ndarray:
        return self.scans.coarse(_MOST_PIXELS)

    def features(self, split: Split) -> np.ndarray:
        return self._values


class Voxels:
    """Every voxel, as coordinates in a basis of the training scans.

    Args:
        mirror: Take the mean of each scan and its mirror image.
        standardise: Divide each voxel by its spread among the training scans, which costs a Gram matrix a fold.
    """

    def __init__(self, scans: Scans, mirror: bool, standardise: bool, device: torch.device) -> None:
        self.scans = scans
        self.mirror = mirror
        self.standardise = standardise
        self.device = device
        self._size = math.prod(scans.shape[1:])
        self._opposite = np.arange(self._size).reshape(scans.shape[1:])[::-1].ravel()

    def features(self, split: Split) -> np.ndarray:
        gram, _ = self._gram(split.train)
        return coordinates(gram, split.train)

    def projection(self, split: Split, weights: np.ndarray) -> Projection:
        """Return the layer that gives a volume's `features(split) @ weights.T`."""
        gram, factors = self._gram(split.train)
        of_each_scan = as_sums_of_scans(gram, split.train, weights)
        of_each_scan -= of_each_scan.mean(0)  # as if the scans were centred
        total = np.zeros((self.scans.shape[0], self._size))
        directions = np.zeros((len(weights), *total.shape))
        for volume, amounts in zip(self._volumes(split.train), of_each_scan, strict=True):
            total += volume
            directions += np.multiply.outer(amounts, volume)
        # Mirrored scans give mirrored directions, so a new scan need not be mirrored.
        layer = Projection(len(weights), self.scans.shape)
        layer.mean.copy_(torch.from_numpy(total / split.train.sum()).view_as(layer.mean))
        layer.directions.copy_(torch.from_numpy(directions * factors).view_as(layer.directions))
        return layer

    def _gram(self, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Gram matrix of all channels, and what each voxel's products (C, voxels) count for in it."""
        scales = self._inverse_spreads(train) if self.standardise else self._unscaled
        grams = self._grams(scales) if self.standardise else self._plain_grams
        factors = equalising_factors(grams, train)
        total = grams[0]
        for factor, gram in zip(factors[1:], grams[1:], strict=True):
            total = total + factor * gram
        return total, np.array(factors)[:, None] * scales**2

    @property
    def _unscaled(self) -> np.ndarray:
        return np.ones((self.scans.shape[0], self._size))

    @cached_property
    def _plain_grams(self) -> list[np.ndarray]:
        return self._grams(self._unscaled)

    def _grams(self, scales: np.ndarray) -> list[np.ndarray]:
        def read(channel: int, row: int, voxels: slice) -> np.ndarray:
            return self._voxels(channel, row, voxels) * scales[channel, voxels]

        channels = range(len(scales))
        return [gram_matrix(partial(read, channel), len(self.scans), self._size, self.device) for channel in channels]

    def _inverse_spreads(self, train: np.ndarray) -> np.ndarray:
        count = train.sum()
        mean = sum(self._volumes(train), np.zeros(())) / count
        spreads = np.sqrt(sum((volume - mean) ** 2 for volume in self._volumes(train)) / count)
        inverses = np.ones_like(spreads)
        for inverse, spread in zip(inverses, spreads, strict=True):
            if spread.any():
                usual = spread[spread > _BACKGROUND * spread.max()].mean()
                inverse /= spread + _LEAST_SPREAD * usual
        return inverses

    def _volumes(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield (C, voxels) for each scan in the mask `rows`."""
        channels = range(self.scans.shape[0])
        for row in np.flatnonzero(rows).tolist():
            yield np.array([self._voxels(channel, row, slice(None)) for channel in channels], float)

    def _voxels(self, channel: int, row: int, voxels: slice) -> np.ndarray:
        volume = np.asarray(self.scans.mapped(row)[channel]).reshape(-1)
        return (volume[voxels] + volume[self._opposite[voxels]]) / 2 if self.mirror else volume[voxels]


def raw_of(scans: Scans, config: Config) -> Pixels | Voxels | None:
    settings = config.eval
    if not scans.has_images or str(RAW) in settings.skip:
        return None
    if not config.traits.is_volume:
        return Pixels(scans)
    return Voxels(scans, settings.mirror_raw, settings.standardise_raw, choose_hardware(config.train).device)
