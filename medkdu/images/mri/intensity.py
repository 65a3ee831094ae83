"""Takes a scanner's shading and contrast out of a volume. Each step looks at that one volume alone."""

import numpy as np
from scipy.ndimage import gaussian_filter


def background(voxels: np.ndarray) -> float:
    """Return what to pad a volume with: 0, unless its faces are mostly negative, or mostly its one lowest value."""
    faces = np.concatenate([voxels.take([0, -1], axis).ravel() for axis in range(3)])
    level = float(np.median(faces))
    return level if level < 0 or (level > 0 and level == voxels.min()) else 0.0


def _tissue(voxels: np.ndarray) -> np.ndarray:
    return voxels > 0.2 * voxels[voxels > voxels.mean(dtype=float)].mean(dtype=float)


def flatten(voxels: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """Divides by the level of the brightest tissue nearby. In a plain local mean, a ventricle would count as shade."""
    tissue = _tissue(voxels)
    unit = voxels / np.float32(voxels[tissue].mean(dtype=float))
    weights = tissue * np.square(np.square(unit))
    level = gaussian_filter(unit * weights, sigmas) / (gaussian_filter(weights, sigmas) + np.float32(1e-9))
    return unit / level.clip(0.3)


def equalise(voxels: np.ndarray) -> np.ndarray:
    """Tissue goes to 0.1..1 by its rank, and what is darker to 0..0.1."""
    quantiles = np.quantile(voxels[_tissue(voxels)], np.linspace(0, 1, 33))
    return np.interp(voxels, [0, *quantiles], [0, *np.linspace(0.1, 1, 33)]).astype(np.float32)


def zscore(voxels: np.ndarray) -> np.ndarray:
    return ((voxels - voxels.mean(dtype=float)) / voxels.std(dtype=float)).astype(np.float32)
