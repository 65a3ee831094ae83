"""Registers a brain to MNI152, by an affine transform and then diffeomorphic demons, and applies the warp.

A transform leads from the template to the scan, as ITK's do. A `brain` is zero outside its mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.ndimage import binary_dilation, center_of_mass
from scipy.spatial.transform import Rotation

from medkdu.data.preprocessing import Channel, Grid, Warp
from medkdu.errors import InputError
from medkdu.images.mri import intensity
from medkdu.images.mri.resampling import from_itk, resampled, smoothed, to_itk, to_matrix, to_transform, volume_ml
from medkdu.images.mri.template import FINE_MM, MIDDLE, in_field_of_view, template, template_grid

if TYPE_CHECKING:  # each function imports it, so that `doctor` and `bench` run without it
    import SimpleITK as sitk

_COARSE_MM = 8.0
# Shading would pull a brain toward its bright side, so both images are flattened at this width.
_FLATTEN_MM = 12.0
# The search starts from the best of these turns about each axis.
_DEGREES = (-30, 0, 30)
# How far a change of 1 in the matrix moves a typical voxel.
_LEVER_MM = 45.0
# For each level of the demons: its spacing, and its iterations.
_DEMONS = ((_COARSE_MM, 20), (FINE_MM, 25))
_DEMONS_SIGMA_VOXELS = 1.0

# A voxel whose neighbours' paths cross would otherwise get a negative volume.
_LEAST_JACOBIAN = 0.01


def affine_to_template(brain: Channel, precise: bool = True) -> np.ndarray:
    """Return the 4×4 matrix from the template's millimetres to the scan's, wherever and however the head lies."""
    turns = Rotation.from_euler("xyz", list(itertools.product(_DEGREES, repeat=3)), degrees=True)
    matrix = _coarse_affine(brain, turns)
    if not precise:
        return matrix
    # Flattened again on the template's own axes, so that the head's pose leaves no trace.
    return _refined(_flattened(brain, matrix), matrix, FINE_MM, in_field_of_view(brain, matrix, FINE_MM))


def displacement_to_template(brain: Channel, matrix: np.ndarray) -> np.ndarray:
    """Return the smooth (X, Y, Z, 3) shifts that come before `matrix`, in mm on `template_grid(FINE_MM)`."""
    import SimpleITK as sitk

    flat = _flattened(brain, matrix)
    field = None
    for spacing, iterations in _DEMONS:
        grid = template_grid(spacing)
        # Where a scan is cut off, so is the template. The brain would otherwise be stretched to fill it.
        fixed = to_itk(_flat_template(spacing) * in_field_of_view(brain, matrix, spacing), grid[1])
        moving = to_itk(resampled(smoothed(flat, spacing), grid, matrix), grid[1])
        # Demons take equal intensities for equal tissue.
        moving = sitk.HistogramMatching(moving, fixed, numberOfHistogramLevels=256, numberOfMatchPoints=7)
        demons = sitk.DiffeomorphicDemonsRegistrationFilter()
        demons.SetNumberOfWorkUnits(1)
        demons.SetNumberOfIterations(iterations)
        demons.SetMaximumRMSError(0)
        demons.SetStandardDeviations(_DEMONS_SIGMA_VOXELS)
        if field is None:
            field = demons.Execute(fixed, moving)
        else:
            field = demons.Execute(fixed, moving, sitk.Resample(field, fixed, useNearestNeighborExtrapolator=True))
    return from_itk(field).astype(np.float32)


def template_fit(brain: Channel, matrix: np.ndarray) -> float:
    """Return the correlation of the aligned brain with the template, inside the template's brain."""
    inside = in_field_of_view(brain, matrix, FINE_MM) & (template("brain", FINE_MM).values > 0.5)
    aligned = resampled(_flattened(brain, matrix), template_grid(FINE_MM), matrix)
    return _correlation(aligned[inside], _flat_template(FINE_MM)[inside])


def fit_on_other_axes(brain: Channel) -> float:
    """Return the `template_fit` that the brain would have, were its header to name other axes than it does."""
    quarter_turns = [turn for turn in Rotation.create_group("O") if turn.magnitude() > 1]
    tilts = Rotation.from_euler("x", [[-20], [0], [20]], degrees=True)
    try:
        return template_fit(brain, _coarse_affine(brain, [turn * tilt for turn in quarter_turns for tilt in tilts]))
    except InputError:
        return 0.0


def _coarse_affine(brain: Channel, turns: Iterable[Rotation]) -> np.ndarray:
    """Align the brain's centre and size, take the best of `turns`, and refine that on a coarse grid."""
    start = _by_centre_and_size(brain)
    coarse = smoothed(_flattened(brain, start), _COARSE_MM)

    def correlation(matrix: np.ndarray) -> float:
        return _correlation(resampled(coarse, template_grid(_COARSE_MM), matrix), _flat_template(_COARSE_MM))

    rotations = [turn.as_matrix() for turn in turns]
    best = max((start @ from_matvec(rotation, MIDDLE - rotation @ MIDDLE) for rotation in rotations), key=correlation)
    return _refined(coarse, best, _COARSE_MM, in_field_of_view(brain, best, _COARSE_MM))


def _by_centre_and_size(brain: Channel) -> np.ndarray:
    """Return the shift and scale that give the template's brain the centre and the volume of this one."""
    centres = []
    volumes = []
    for mask in (template("brain", FINE_MM), replace(brain, values=brain.values != 0)):
        centres.append(apply_affine(mask.affine, center_of_mass(mask.values)))
        volumes.append(volume_ml(mask))
    scale = (volumes[1] / volumes[0]) ** (1 / 3)
    return from_matvec(scale * np.eye(3), centres[1] - scale * centres[0])


def _refined(brain: Channel, matrix: np.ndarray, spacing: float, seen: np.ndarray) -> np.ndarray:
    """Raise the correlation with the `seen` part of the template, by gradient descent on all twelve parameters."""
    import SimpleITK as sitk

    # The optimiser's steps have one length in all parameters. In this unit, each then moves a voxel about equally far.
    to_levers = np.diag([1 / _LEVER_MM] * 3 + [1])
    affine = to_levers @ template_grid(spacing)[1]
    near_the_brain = binary_dilation(template("brain", spacing).values > 0.5, iterations=2)
    change = sitk.AffineTransform(3)
    change.SetCenter((MIDDLE / _LEVER_MM).tolist())

    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(to_itk(near_the_brain & seen, affine))
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        learningRate=spacing / 4 / _LEVER_MM,
        minStep=spacing / 400 / _LEVER_MM,
        numberOfIterations=100,
        relaxationFactor=0.7,
        gradientMagnitudeTolerance=1e-9,
    )
    method.SetInitialTransform(change)
    moving = to_itk(brain.values, to_levers @ np.linalg.solve(matrix, brain.affine))
    failure = InputError(f"{brain.source}: the registration failed. Check that it is a T1-weighted head.")
    try:
        method.Execute(to_itk(_flat_template(spacing), affine), moving)
    except RuntimeError as error:  # the two no longer overlap
        raise failure from error
    refined = matrix @ np.linalg.solve(to_levers, to_matrix(change) @ to_levers)
    if not np.linalg.det(refined) > 0:
        raise failure
    return refined


def _flattened(brain: Channel, matrix: np.ndarray) -> Channel:
    """Return the brain without shading, on voxels that `matrix` carries from the template into the scan's space."""
    shape, affine = template_grid(FINE_MM, enlarged=1.25)
    scale = np.linalg.det(matrix) ** (1 / 3)
    voxels = resampled(smoothed(brain, scale * FINE_MM), (shape, affine), matrix)
    return replace(brain, values=intensity.flatten(voxels, np.full(3, _FLATTEN_MM / FINE_MM)), affine=matrix @ affine)


@cache
def _flat_template(spacing: float) -> np.ndarray:
    return intensity.flatten(template("t1", spacing).values, np.full(3, _FLATTEN_MM / spacing))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's r, or 0 where either is constant."""
    if first.size < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0.0
    return float(np.corrcoef(first.ravel(), second.ravel())[0, 1])


def to_template(channel: Channel, warp: Warp, grid: Grid) -> np.ndarray:
    """Return a scan's volume on a grid in the template's space, smoothed first where it shrinks."""
    import SimpleITK as sitk

    transforms = [to_transform(warp.matrix)]
    if warp.shifts is not None:
        transforms.append(sitk.DisplacementFieldTransform(_field(warp.shifts)))
    # One width for all axes, since the scan's need not be the template's.
    voxel_in_the_scan_mm = abs(np.linalg.det(warp.matrix @ grid[1])) ** (1 / 3)
    # ITK applies the last of a composite's transforms first.
    return resampled(smoothed(channel, voxel_in_the_scan_mm), grid, sitk.CompositeTransform(transforms))


def to_scan(channel: Channel, warp: Warp, grid: Grid) -> np.ndarray:
    """Return a volume of the template's space on a grid in the scan's."""
    import SimpleITK as sitk

    transforms = [to_transform(np.linalg.inv(warp.matrix))]
    if warp.shifts is not None:
        inverse = sitk.InvertDisplacementField(_field(warp.shifts), maximumNumberOfIterations=50)
        transforms.insert(0, sitk.DisplacementFieldTransform(inverse))
    return resampled(channel, grid, sitk.CompositeTransform(transforms))


def jacobian(warp: Warp, grid: Grid) -> np.ndarray:
    """Return how many ml of the scan each ml of the grid stands for."""
    import SimpleITK as sitk

    scale = np.float32(np.linalg.det(warp.matrix))
    if warp.shifts is None:
        return np.full(grid[0], scale)
    local = from_itk(sitk.DisplacementFieldJacobianDeterminant(_field(warp.shifts))).clip(_LEAST_JACOBIAN)
    # Beyond the field nothing is deformed.
    change = Channel("Jacobian", local - 1, template_grid(FINE_MM)[1])
    return scale * (1 + resampled(change, grid))


def _field(shifts: np.ndarray) -> sitk.Image:
    return to_itk(shifts, template_grid(FINE_MM)[1])
