"""The preprocessing steps of volumes, and their order."""

from dataclasses import replace

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy.ndimage import gaussian_filter

from medkdu.data.preprocessing import Channel, Scan, Step
from medkdu.errors import InputError
from medkdu.images.mri import intensity
from medkdu.images.mri.anatomy import steps as anatomy
from medkdu.images.mri.anatomy import warps
from medkdu.images.mri.anatomy.itk import SIGMAS_IN_A_FWHM
from medkdu.images.mri.anatomy.template import centred_grid
from medkdu.recipe.sections.image import Image

# The shares of a scan's signal outside the grid from which it gets a warning, and is refused.
_LOST_WITH_WARNING = 0.05
_MOST_LOST = 0.5


def steps(image: Image) -> list[Step]:
    """Return the steps that a recipe asks for, in the order in which they run."""
    return [*own_space_steps(image), *grid_steps(image), *intensity_steps(image)]


def own_space_steps(image: Image) -> list[Step]:
    chosen: list[Step] = [anatomy.inspect]
    if image.finds_brain:
        chosen.append(anatomy.find_brain)
    if image.is_registered:
        chosen.append(anatomy.register)
    if image.n4:
        chosen.append(anatomy.correct_with_n4)
    if image.brain_mask or image.tissues:
        chosen.append(anatomy.strip_skull)
    if image.tissues:
        if image.flatten_mm:
            chosen.append(flatten_bias_field)
        chosen.append(anatomy.split_tissues)
    return chosen


def grid_steps(image: Image) -> list[Step]:
    return [resample, modulate] if image.modulate else [resample]


def intensity_steps(image: Image) -> list[Step]:
    flattens = image.flatten_mm and not image.tissues
    chosen: list[Step] = []
    if flattens or image.normalise == "equalise":
        chosen.append(refuse_negative_values)
    if flattens:
        chosen.append(flatten_bias_field)
    if image.smooth_mm:
        chosen.append(smooth)
    if image.normalise == "equalise":
        chosen.append(equalise_histogram)
    if image.normalise != "none":
        chosen.append(zscore)
    return chosen


def resample(scan: Scan, image: Image) -> Scan:
    """Put every channel and the mask on the recipe's grid, each by its own affine and then any registration."""
    centre = image.centre if scan.has_position or scan.warp else None
    if scan.warp and centre is None:
        grid = centred_grid(image.shape, image.spacing)[1]
    else:
        grid = _grid_affine(scan.channels[0], image, centre)
    grid_in_the_scan = scan.warp.matrix @ grid if scan.warp else grid

    def on_the_grid(channel: Channel) -> np.ndarray:
        if scan.warp:
            return warps.to_template(channel, scan.warp, (image.shape, grid))
        return _resampled(channel, grid, image.shape)

    channels = []
    for channel in scan.channels:
        background = intensity.background(channel.values)
        lost = _share_outside(channel, background, grid_in_the_scan, image.shape)
        if lost > _MOST_LOST:
            remedy = _remedy_for_lost_signal(centre is not None and not scan.warp, channel is scan.channels[0])
            raise InputError(f"{channel.source}: {lost:.0%} of the signal lies outside the recipe's grid. {remedy}")
        if lost > _LOST_WITH_WARNING:
            note = "part of the signal lies outside the grid and was cut. Check the image keys."
            scan = scan.with_note(note, f"{lost:.0%}", channel)
        voxels = on_the_grid(channel)
        if background:
            uncovered = 1 - on_the_grid(replace(channel, values=np.ones_like(channel.values)))
            voxels = np.where(uncovered > 1e-3, voxels + np.float32(background) * uncovered, voxels)
        if voxels.min() == voxels.max():
            raise InputError(
                f"{channel.source}: nothing of the scan is left on the recipe's grid. Check the image keys."
            )
        channels.append(replace(channel, values=voxels, affine=grid))
    scan = replace(scan, channels=tuple(channels))
    if scan.mask is None:
        return scan
    share_inside = on_the_grid(replace(scan.mask, values=scan.mask.values.astype(np.float32)))
    return replace(scan, mask=replace(scan.mask, values=share_inside > 0.5, affine=grid))


def modulate(scan: Scan, image: Image) -> Scan:
    """Scale the maps by how far the registration shrank each place, so that they keep the scan's own volumes."""
    assert scan.warp is not None, "the recipe registers"
    jacobian = warps.jacobian(scan.warp, (image.shape, scan.channels[0].affine))
    return scan.map_channels(lambda shares: shares * jacobian)


def refuse_negative_values(scan: Scan, image: Image) -> Scan:
    """The steps that look for tissue take the background to be near zero."""
    for channel in scan.channels:
        if channel.values.min() < -0.1 * channel.values.max():
            raise InputError(
                f"{channel.source}: it has negative values, so its tissue cannot be found. Give the scan unnormalised."
            )
    return scan


def flatten_bias_field(scan: Scan, image: Image) -> Scan:
    sigmas = image.flatten_mm / voxel_sizes(scan.channels[0].affine)
    return scan.map_channels(lambda voxels: intensity.flatten(voxels, sigmas))


def smooth(scan: Scan, image: Image) -> Scan:
    sigmas = image.smooth_mm / np.array(image.spacing) / SIGMAS_IN_A_FWHM
    return scan.map_channels(lambda voxels: gaussian_filter(voxels, sigmas))


def equalise_histogram(scan: Scan, image: Image) -> Scan:
    return scan.map_channels(intensity.equalise)


def zscore(scan: Scan, image: Image) -> Scan:
    return scan.map_channels(intensity.zscore)


def _remedy_for_lost_signal(is_centred_by_recipe: bool, is_first_channel: bool) -> str:
    if not is_first_channel:
        return "Register it to the first channel, or raise image.shape or image.spacing."
    if is_centred_by_recipe:
        return "If it is not in the recipe's space, register it or set image.centre=null."
    return "Check its voxel size, or raise image.shape or image.spacing."


def _grid_affine(channel: Channel, image: Image, centre: tuple[float, ...] | None) -> np.ndarray:
    """Return the affine of an RAS grid whose voxel `shape // 2` lies at `centre`, or at the channel's middle."""
    spacing = np.array(image.spacing)
    if centre is None:
        shape = np.array(channel.values.shape)
        # At equal spacing the middle is put on a voxel, so that nothing needs interpolating.
        is_equal = np.isclose(voxel_sizes(channel.affine), spacing, rtol=1e-3)
        centre = apply_affine(channel.affine, np.where(is_equal, shape // 2, (shape - 1) / 2))
    return from_matvec(np.diag(spacing), np.array(centre) - spacing * (np.array(image.shape) // 2))


def _share_outside(channel: Channel, background: float, grid: np.ndarray, shape: tuple[int, ...]) -> float:
    stride = max(1, max(channel.values.shape) // 64)
    weights = np.abs(channel.values[::stride, ::stride, ::stride] - background)
    points = apply_affine(np.linalg.solve(grid, channel.affine), np.argwhere(weights) * stride)
    outside = ((points < -0.5) | (points > np.array(shape) - 0.5)).any(1)
    return float(weights[weights != 0][outside].sum() / (weights.sum() or 1))


def _resampled(channel: Channel, grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate linearly, after smoothing where it shrinks. Outside the scan the result is zero."""
    import torchio as tio

    scan = tio.ScalarImage(tensor=torch.from_numpy(channel.values)[None], affine=channel.affine)
    shrinks = bool((voxel_sizes(grid) > 1.01 * voxel_sizes(channel.affine)).any())
    return tio.Resample((shape, grid), antialias=shrinks, copy=False)(scan).numpy()[0]
