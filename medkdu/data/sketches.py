"""Reduces an image to a sketch: 256 numbers that stand for its fine detail.

The dot product of two sketches estimates the correlation of the two images' detail. It does not
change with the scale or offset of the intensities, and changes little with rounding or resampling.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from medkdu.console import progress
from medkdu.data.scans import Scans
from medkdu.errors import InputError
from medkdu.files import open_array, read_tensors, write_tensors

# Part of the names of cached files. Raise it whenever `sketch` changes its output.
VERSION = 1
LENGTH = 256

# Detail is taken on a grid of at most this many points a side, by the number of axes.
_LONGEST_SIDE = {2: 64, 3: 48}
# Detail is the difference of two Gaussian blurs, with these widths in points of that grid.
_FINE_SIGMA = 0.7
_COARSE_SIGMA = 2.0
# JPEG keeps this mix of red, green and blue at full resolution, and much less of the rest.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FEWEST_DETAILED_POINTS = 24
_FEWEST_INNER_POINTS = 100


def detail_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the grid that the detail of a (C, ...) image is taken on."""
    sides = shape[1:]
    return tuple(min(side, _LONGEST_SIDE[len(sides)]) for side in sides)


def sketched_channels(shape: tuple[int, ...]) -> range:
    """Return the channels of a (C, ...) image that get a sketch each. A picture's colours share one.

    The channels of a volume are scans of their own, and a copy of any one of them is a leak.
    """
    return range(shape[0] if len(shape) == 4 else 1)


def sketch(image: np.ndarray, nudge: np.ndarray | float = 0.0) -> np.ndarray:
    """Return the sketch of a (C, H, W) picture, or of the first channel of a (C, X, Y, Z) volume.

    It has length 1, or is all zeros where the image has too little detail to be recognised by.
    A volume is centred on its tissue, and then moved by `nudge` voxels.
    """
    is_colour_picture = image.ndim == 3 and len(image) == 3
    grey = np.tensordot(_LUMA, image, 1) if is_colour_picture else image[0].astype(np.float32)
    shift = np.zeros(grey.ndim)
    if grey.ndim == 3:
        grey = _without_background(grey)
        shift = _off_centre(grey) + nudge
    grey = grey - grey.min()
    grid = detail_shape(image.shape)
    detail = _blurred(grey, grid, _FINE_SIGMA, shift) - _blurred(grey, grid, _COARSE_SIGMA, shift)
    if _is_plain(detail):
        return np.zeros(LENGTH, np.float16)

    # Otherwise a few strong edges, such as a frame or burnt-in text, would outweigh the anatomy.
    detail = np.tanh(detail / detail.std())
    buckets, signs = _count_sketch(detail.size)
    projected = np.bincount(buckets, signs * detail.ravel(), LENGTH)
    return (projected / np.linalg.norm(projected)).astype(np.float16)


def resampling_effects(volumes: Iterable[np.ndarray]) -> np.ndarray:
    """Return (7, LENGTH): how a blur and a shift along each axis, and a gamma, change these volumes' mean sketch.

    Among well registered brains, those changes are as large as the differences between people.
    """
    effects = []
    for volume in volumes:
        changed = [sketch(ndimage.correlate1d(volume, [0.2, 0.6, 0.2], axis)) for axis in (1, 2, 3)]
        changed += [sketch(volume, nudge) for nudge in 0.25 * np.eye(3)]
        changed.append(sketch((volume - volume.min()) ** 0.8))
        effects.append(np.array(changed, float) - sketch(volume))
    return np.mean(effects, axis=0)


def inner_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two (X, Y, Z) volumes' detail away from their outline, or NaN if too little is left.

    On a coarse grid, most of a stripped brain's sketch is that outline, which all registered brains share.
    """
    first, second = _without_background(first), _without_background(second)
    grid = detail_shape((1, *first.shape))
    if grid != first.shape:
        first, second = (_blurred(volume, grid, 0.5, np.zeros(3)) for volume in (first, second))
    halfway = (_off_centre(second) - _off_centre(first)) / 2
    first, second = ndimage.shift(first, halfway), ndimage.shift(second, -halfway)
    tissue = ndimage.binary_fill_holes((first > first.mean()) & (second > second.mean()))
    inside = ndimage.binary_erosion(tissue, iterations=2)
    if inside.sum() < _FEWEST_INNER_POINTS:
        return math.nan

    def local_mean(volume: np.ndarray, sigma: float) -> np.ndarray:
        weights = ndimage.gaussian_filter(inside.astype(float), sigma)
        return ndimage.gaussian_filter(volume * inside, sigma)[inside] / weights[inside]

    details = [local_mean(volume, 0.5) - local_mean(volume, 1.0) for volume in (first, second)]
    if min(detail.std() for detail in details) <= 1e-4 * first[inside].mean():  # as inside a mask or a phantom
        return math.nan
    return float(np.corrcoef(details)[0, 1])


def read_sketches(cohorts: Sequence[Scans], rows: np.ndarray, channel: int = 0, title: str = "") -> np.ndarray:
    """Return the sketches of some rows, which count through one cohort after another."""
    places = pd.concat([pd.DataFrame({"file": scans.files, "offset": scans.offsets}) for scans in cohorts])
    places = places.iloc[rows].reset_index(drop=True)
    image_bytes = cohorts[0].image_bytes
    found = np.empty((len(rows), LENGTH), np.float16)
    shards = places.groupby("file", sort=False)["offset"]
    with progress(title or f"Looking for copies among {len(rows)} scans", shards.ngroups) as advance:
        for shard, offsets in shards:
            stored = _shard_sketches(shard, channel)
            header_bytes = shard.stat().st_size - len(stored) * image_bytes
            found[offsets.index] = stored[(offsets.to_numpy() - header_bytes) // image_bytes]
            advance("")
    return found


def _shard_sketches(shard: Path, channel: int = 0) -> np.ndarray:
    """Return a sketch for each image of a shard of the cache. They are kept beside it, so it is read once.

    `channel` chooses among those of a volume.
    """
    name = f"sketches-{VERSION}-{channel}" if channel else f"sketches-{VERSION}"
    file = shard.with_suffix(f".{name}.safetensors")
    with suppress(OSError, InputError):
        return read_tensors(file)[0]["sketches"]
    sketches = np.stack([sketch(np.asarray(image[channel:])) for image in open_array(shard)])
    with suppress(OSError):  # a full or read-only cache only costs time
        write_tensors(file, {"sketches": sketches}, {})
    return sketches


def _without_background(volume: np.ndarray) -> np.ndarray:
    """Put the background at zero, and with it the padding around the scan, which an offset sets apart from it."""
    padding = np.zeros(volume.shape, bool)
    for corner in itertools.product([slice(2), slice(-2, None)], repeat=3):
        block = volume[corner]
        if block.min() == block.max():
            padding |= volume == block.min()
    if padding.all():
        return volume
    background, dark, bright = np.quantile(volume[~padding], [0.02, 0.1, 0.98])
    is_only_tissue = dark - background > 0.01 * (bright - background)
    if is_only_tissue and padding.any():  # a masked scan, whose background is the padding
        background = volume[padding].min()
    return np.where(padding, 0, volume - background).clip(0)


def _off_centre(volume: np.ndarray) -> np.ndarray:
    """Return how far the tissue lies from the middle, in voxels. A copy on another grid may lie elsewhere."""
    tissue = (volume - volume.mean()).clip(0)
    if not tissue.any():
        return np.zeros(3)
    middle = (np.array(volume.shape) - 1) / 2
    return np.array(ndimage.center_of_mass(tissue)) - middle


def _blurred(grey: np.ndarray, grid: tuple[int, ...], sigma: float, shift: np.ndarray) -> np.ndarray:
    """Blur, move and shrink an image to `grid`, one axis at a time."""
    for side, points, moved in zip(grey.shape, grid, shift, strict=True):
        grey = np.tensordot(grey, _gaussian_weights(side, points, sigma, moved), (0, 1))
    return grey


@lru_cache(16)
def _gaussian_weights(side: int, points: int, sigma: float, shift: float) -> np.ndarray:
    """Return (points, side) weights, each row a Gaussian around one point of the smaller grid."""
    step = side / points
    centres = (np.arange(points) + 0.5) * step - 0.5 + shift
    reach = math.ceil(4 * sigma * step)
    taps = np.rint(centres).astype(int)[:, None] + np.arange(-reach, reach + 1)
    gaussians = np.exp(-0.5 * ((taps - centres[:, None]) / (sigma * step)) ** 2)
    gaussians /= gaussians.sum(axis=1, keepdims=True)
    # Past its edge, the image goes on as it ends.
    weights = np.zeros((points, side), np.float32)
    np.add.at(weights, (np.arange(points)[:, None], taps.clip(0, side - 1)), gaussians)
    return weights


def _is_plain(detail: np.ndarray) -> bool:
    """Return whether the image is blank, a ramp, a few bands or a spot. Two of those agree by chance."""
    varying = detail
    for axis in range(detail.ndim):
        varying = varying - varying.mean(axis, keepdims=True)
    energy = np.square(detail, dtype=float)
    if np.square(varying, dtype=float).sum() <= 0.05 * energy.sum():
        return True
    detailed_points = energy.sum() ** 2 / np.square(energy).sum()
    return bool(detailed_points < _FEWEST_DETAILED_POINTS)


@lru_cache(4)
def _count_sketch(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a bucket and a sign for each point: a random projection that keeps dot products."""
    # NumPy promises never to change this generator's numbers, and cached sketches depend on them.
    random = np.random.RandomState(0)
    return random.permutation(size) % LENGTH, random.choice([-1.0, 1.0], size)
