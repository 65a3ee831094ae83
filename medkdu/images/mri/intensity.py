"""Takes a scanner's bias field and contrast out of a volume. Each function looks at that one volume alone.

There are two corrections of the bias field. `flatten` needs no mask. N4 (Tustison et al., 2010) needs the brain's.
"""

from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter

from medkdu.data.preprocessing import Channel
from medkdu.images.mri.resampling import from_itk, resampled, to_itk
from medkdu.images.mri.template import template_grid

_N4_SPACING_MM = 8.0
# A fourth level follows the cortex, and turns a fifth of the grey matter white.
_N4_ITERATIONS_BY_LEVEL = [50, 50, 50]


def background(voxels: np.ndarray) -> float:
    """Return what to pad a volume with: 0, unless its faces are mostly negative, or mostly its one lowest value."""
    faces = np.concatenate([voxels.take([0, -1], axis).ravel() for axis in range(3)])
    level = float(np.median(faces))
    return level if level < 0 or (level > 0 and level == voxels.min()) else 0.0


def has_negative_values(voxels: np.ndarray) -> bool:
    """Return whether a volume goes well below zero, as one that is normalised already does."""
    return bool(voxels.min() < -0.1 * voxels.max())


def _tissue(voxels: np.ndarray) -> np.ndarray:
    """Return a rough mask of all that is not background."""
    return voxels > 0.2 * voxels[voxels > voxels.mean(dtype=float)].mean(dtype=float)


def flatten(voxels: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """Divide by the level of the brightest tissue nearby. In a plain local mean, a ventricle would count as shade."""
    tissue = _tissue(voxels)
    unit = voxels / np.float32(voxels[tissue].mean(dtype=float))
    weights = tissue * np.square(np.square(unit))
    level = gaussian_filter(unit * weights, sigmas) / (gaussian_filter(weights, sigmas) + np.float32(1e-9))
    return unit / level.clip(0.3)


def log_bias_field(image: Channel, mask: Channel, matrix: np.ndarray) -> np.ndarray:
    """Return the logarithm of N4's field in the brain, on a coarse grid that `matrix` carries from the template.

    The spline then lies on the brain's own axes, and a head gives the same field however it is turned.
    """
    import SimpleITK as sitk

    grid = template_grid(_N4_SPACING_MM)
    voxels = resampled(image, grid, matrix)
    inside = (resampled(mask, grid, matrix) > 0.99) & (voxels > 0)
    coarse = to_itk(voxels / voxels[inside].mean(), grid[1])

    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetNumberOfWorkUnits(1)
    n4.SetMaximumNumberOfIterations(_N4_ITERATIONS_BY_LEVEL)
    n4.Execute(coarse, sitk.Cast(to_itk(inside, grid[1]), sitk.sitkUInt8))
    log_field = from_itk(n4.GetLogBiasFieldAsImage(coarse))
    return log_field - log_field[inside].mean()


def without_bias_field(image: Channel, log_field: np.ndarray, matrix: np.ndarray) -> Channel:
    """Divide an image by the field of `log_bias_field`, which is continued outward from its edge."""
    import SimpleITK as sitk

    field = to_itk(log_field, matrix @ template_grid(_N4_SPACING_MM)[1])
    on_own_voxels = sitk.Resample(field, to_itk(image.values, image.affine), useNearestNeighborExtrapolator=True)
    return replace(image, values=image.values / np.exp(from_itk(on_own_voxels)))


def equalise(voxels: np.ndarray) -> np.ndarray:
    """Equalise the histogram: tissue goes to 0.1..1 by its rank, and what is darker to 0..0.1."""
    quantiles = np.quantile(voxels[_tissue(voxels)], np.linspace(0, 1, 33))
    return np.interp(voxels, [0, *quantiles], [0, *np.linspace(0.1, 1, 33)]).astype(np.float32)


def zscore(voxels: np.ndarray) -> np.ndarray:
    return ((voxels - voxels.mean(dtype=float)) / voxels.std(dtype=float)).astype(np.float32)
