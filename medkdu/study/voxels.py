"""Every voxel of a cohort as features, for the linear baseline `raw`. They are held as a Gram matrix."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import torch

from medkdu.data.scans import Scans
from medkdu.evaluation.linear_models import as_sums_of_scans, coordinates, equalising_factors
from medkdu.evaluation.splits import Split
from medkdu.model.saved import Projection
from medkdu.recipe.schema import Config
from medkdu.training.hardware import choose_hardware

# This share of a channel's usual spread is added to each voxel's, so that one which hardly varies stays small.
_LEAST_SPREAD = 0.25
# Voxels with less than this share of the greatest spread do not count toward the usual one.
_BACKGROUND = 0.005

_VALUES_AT_ONCE = 2**25


class Voxels:
    """Every voxel, as coordinates in a basis of the training scans.

    Attributes:
        mirror: Take the mean of each scan and its mirror image.
        standardise: Divide each voxel by its spread among the training scans, which costs a Gram matrix a fold.
    """

    def __init__(self, scans: Scans, config: Config) -> None:
        self.scans = scans
        self.mirror = config.eval.mirror_raw
        self.standardise = config.eval.standardise_raw
        self.device = choose_hardware(config.train).device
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


def gram_matrix(read: Callable[[int, slice], np.ndarray], count: int, size: int, device: torch.device) -> np.ndarray:
    """Return the scans' inner products. Centring will cancel most of their digits, so sums are in fp64.

    `read(row, voxels)` gives some of a scan's `size` voxels.
    """
    if device.type != "cuda":  # MPS has no fp64
        gram = np.zeros((count, count))
        for slab in _slabs(read, count, size):
            gram += slab @ slab.T
        return gram
    total = torch.zeros(count, count, dtype=torch.float64, device=device)
    for slab in _slabs(read, count, size):
        values = torch.from_numpy(slab).to(device)
        total.addmm_(values, values.T)
    return total.cpu().numpy()


def _slabs(read: Callable[[int, slice], np.ndarray], count: int, size: int) -> Iterator[np.ndarray]:
    """Yield some voxels of all scans at a time. Each slab opens every file, so a large cohort's are large."""
    width = max(count, _VALUES_AT_ONCE // count)
    for start in range(0, size, width):
        voxels = slice(start, min(start + width, size))
        slab = np.empty((count, voxels.stop - start))
        for row in range(count):
            slab[row] = read(row, voxels)
        yield slab
