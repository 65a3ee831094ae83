"""Smooths volumes and resamples them onto other grids, with SimpleITK.

ITK does not care which way its axes point, so positions stay in nibabel's RAS millimetres throughout.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import from_matvec, voxel_sizes
from scipy.ndimage import gaussian_filter

from medkdu.data.preprocessing import Channel, Grid

if TYPE_CHECKING:  # each function imports it, so that `doctor` and `bench` run without it
    import SimpleITK as sitk

SIGMAS_IN_A_FWHM = 2.355


def resampled(channel: Channel, grid: Grid, transform: np.ndarray | sitk.Transform | None = None) -> np.ndarray:
    """Interpolate a volume linearly at each voxel of `grid`. Outside the volume the result is zero.

    `transform`, which may be a 4×4 matrix, leads from the grid's millimetres to the volume's.
    """
    if isinstance(transform, np.ndarray):
        transform = to_transform(transform)
    return from_itk(_interpolated(to_itk(channel.values, channel.affine), grid, transform))


def resampled_antialiased(channel: Channel, grid: Grid) -> np.ndarray:
    """As `resampled`, but first smooth along each axis on which the grid is coarser.

    The result is that of TorchIO's `Resample` with `antialias`, which takes seconds to import.
    """
    import SimpleITK as sitk

    image = to_itk(channel.values, channel.affine)
    own_mm = voxel_sizes(channel.affine)
    new_mm = voxel_sizes(grid[1])
    if (new_mm > 1.01 * own_mm).any():
        # The Gaussian that widens a voxel's full width at half maximum to the new size.
        variances = ((new_mm / own_mm) ** 2 - 1).clip(0) * np.sqrt(8 * np.log(2)) ** -2
        sigmas = np.where(variances > 0, own_mm * np.sqrt(variances), 1e-9)  # ITK takes no sigma of 0
        image = sitk.SmoothingRecursiveGaussian(image, sigmas.tolist())
    # Left in ITK's memory order. In another, later sums would round differently, and change a scan's stored digest.
    return sitk.GetArrayFromImage(_interpolated(image, grid)).T


def _interpolated(image: sitk.Image, grid: Grid, transform: sitk.Transform | None = None) -> sitk.Image:
    import SimpleITK as sitk

    shape, affine = grid
    reference = to_itk(np.zeros(shape, np.float32), affine)
    return sitk.Resample(image, reference, transform or sitk.Transform())


def smoothed(channel: Channel, width_mm: float) -> Channel:
    """Blur a volume to the resolution of voxels of this width. Where its own are as wide, nothing is added."""
    own_mm = voxel_sizes(channel.affine)
    added_mm = np.sqrt((np.square(width_mm) - np.square(own_mm)).clip(0))
    sigmas = added_mm / own_mm / SIGMAS_IN_A_FWHM
    return replace(channel, values=gaussian_filter(channel.values.astype(np.float32), sigmas, truncate=3))


def volume_ml(share: Channel) -> float:
    """Return the volume of a mask, or of a map of each voxel's share."""
    return float(share.values.sum(dtype=float) * abs(np.linalg.det(share.affine)) / 1000)


def to_itk(values: np.ndarray, affine: np.ndarray) -> sitk.Image:
    """Return (X, Y, Z) voxels as a float32 image, or (X, Y, Z, 3) vectors as a float64 one."""
    import SimpleITK as sitk

    if values.ndim == 4:
        image = sitk.GetImageFromArray(values.transpose(2, 1, 0, 3).astype(float), isVector=True)
    else:
        image = sitk.GetImageFromArray(values.T.astype(np.float32), isVector=False)
    spacing = voxel_sizes(affine)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def from_itk(image: sitk.Image) -> np.ndarray:
    import SimpleITK as sitk

    return np.ascontiguousarray(sitk.GetArrayFromImage(image).swapaxes(0, 2))


def to_transform(matrix: np.ndarray) -> sitk.AffineTransform:
    import SimpleITK as sitk

    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())


def to_matrix(transform: sitk.Transform) -> np.ndarray:
    """Return a linear transform as a 4×4 matrix."""
    origin = np.array(transform.TransformPoint((0.0, 0.0, 0.0)))
    axes = [np.array(transform.TransformPoint(axis)) - origin for axis in np.eye(3).tolist()]
    return from_matvec(np.column_stack(axes), origin)
