"""The preprocessing steps of volumes, and their order. Each takes a `Scan` and the recipe's `image` section.

They come in three groups: on the scan's own voxels, onto the recipe's grid, and on the intensities there.
"""

from collections.abc import Callable
from dataclasses import replace

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from nibabel.processing import resample_from_to
from scipy.ndimage import gaussian_filter

from medkdu.data.cache import cached_arrays, digest
from medkdu.data.preprocessing import ANATOMY_VERSION, Channel, Prepared, Scan, Step, Warp
from medkdu.errors import InputError
from medkdu.images.mri import brain_checks, intensity, registration
from medkdu.images.mri.resampling import SIGMAS_IN_A_FWHM, resampled, resampled_antialiased, volume_ml
from medkdu.images.mri.segmentation import brain_mask, stripped_mask, tissue_shares
from medkdu.images.mri.template import centred_grid
from medkdu.recipe.data_keys import Image

# The shares of a scan's signal outside the grid from which it gets a warning, and is refused.
_LOST_WITH_WARNING = 0.05
_MOST_LOST = 0.5

# As a multiple of the brain's 99th percentile. One hot voxel would otherwise decide the registration.
_BRIGHTEST = 3


def steps(image: Image) -> list[Step]:
    """Return the steps that a recipe asks for, in the order in which they run."""
    return [*native_space_steps(image), *grid_steps(image), *intensity_steps(image)]


def native_space_steps(image: Image) -> list[Step]:
    chosen: list[Step] = [inspect]
    if image.finds_brain:
        chosen.append(find_brain)
    if image.is_registered:
        chosen.append(register)
    if image.n4:
        chosen.append(correct_with_n4)
    if image.brain_mask or image.tissues:
        chosen.append(strip_skull)
    if image.tissues:
        if image.flatten_mm:
            chosen.append(flatten_bias_field)
        chosen.append(split_tissues)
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


def inspect(scan: Scan, image: Image) -> Scan:
    """Record whether the scan has a skull, and whether it lies in the template's space."""
    if brain_checks.field_of_view_ml(scan.channels[0]) < brain_checks.SMALLEST_BRAIN_ML:
        return scan
    volume = brain_checks.thumbnail(scan.channels[0])
    if not scan.has_position:
        volume = replace(volume, affine=from_matvec(np.eye(3), image.centre) @ volume.affine)
    has_skull = brain_checks.has_skull(volume)
    in_template = brain_checks.is_in_template(volume)
    return replace(scan, facts=scan.facts._replace(has_skull=has_skull, in_template=in_template))


def find_brain(scan: Scan, image: Image) -> Scan:
    """Find the first channel's brain and how it lies, and refuse a scan in which either fails."""
    head = scan.channels[0]
    brain_checks.require_possible_head(head)
    own_mask = None if scan.facts.has_skull else stripped_mask(head, image.trim_halo)
    if own_mask is not None:
        mask = replace(head, values=own_mask)
    else:
        packed = _cached(scan, "mask", [head.values, head.affine], lambda: np.packbits(brain_mask(head)))
        mask = replace(head, values=np.unpackbits(packed, count=head.values.size).reshape(head.values.shape) > 0)
    brain_checks.require_brain_size(mask)

    brain = _to_register(head, mask)
    pose = _cached(scan, "affine", [brain.values, brain.affine], lambda: registration.affine_to_template(brain))
    scan = replace(scan, mask=mask, pose=pose, facts=scan.facts._replace(tiv_ml=round(volume_ml(mask), 1)))
    return brain_checks.check_alignment(scan, brain, mask, pose)


def register(scan: Scan, image: Image) -> Scan:
    """Find the warp that `resample` then takes every channel through."""
    mask, pose = _mask_and_pose(scan)
    shifts = None
    if image.registration == "deformable":
        brain = _to_register(scan.channels[0], mask)
        inputs = [brain.values, brain.affine, pose]
        shifts = _cached(scan, "shifts", inputs, lambda: registration.displacement_to_template(brain, pose))
    return replace(scan, warp=Warp(pose, shifts))


def correct_with_n4(scan: Scan, image: Image) -> Scan:
    mask, pose = _mask_and_pose(scan)

    def corrected(channel: Channel) -> Channel:
        inputs = [channel.values, channel.affine, mask.values, pose]
        log_field = _cached(scan, "n4", inputs, lambda: intensity.log_bias_field(channel, mask, pose))
        return intensity.without_bias_field(channel, log_field, pose)

    return replace(scan, channels=tuple(map(corrected, scan.channels)))


def strip_skull(scan: Scan, image: Image) -> Scan:
    mask, _ = _mask_and_pose(scan)
    return replace(scan, channels=tuple(_masked(channel, mask) for channel in scan.channels))


def split_tissues(scan: Scan, image: Image) -> Scan:
    """Replace the image by the recipe's tissue maps."""
    mask, pose = _mask_and_pose(scan)
    (brain,) = scan.channels
    shares = tissue_shares(brain, mask.values, pose)
    return replace(scan, channels=tuple(replace(brain, values=shares[name], name=name) for name in image.tissues))


def _mask_and_pose(scan: Scan) -> tuple[Channel, np.ndarray]:
    assert scan.mask is not None, "find_brain has run"
    assert scan.pose is not None
    return scan.mask, scan.pose


def _masked(channel: Channel, mask: Channel) -> Channel:
    if channel.values.shape == mask.values.shape and np.array_equal(channel.affine, mask.affine):
        inside = mask.values
    else:
        inside = resampled(mask, (channel.values.shape, channel.affine)) > 0.5
    return replace(channel, values=channel.values.clip(0) * inside)


def _to_register(channel: Channel, mask: Channel) -> Channel:
    """Return the masked brain, with its brightest voxels clipped."""
    brain = _masked(channel, mask)
    limit = _BRIGHTEST * float(np.quantile(brain.values[mask.values], 0.99))
    return replace(brain, values=brain.values.clip(max=limit))


def _cached(scan: Scan, name: str, inputs: list[np.ndarray], compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `compute()`, from the cache if it was computed for the same inputs before.

    Each result is a small file of its own, so a kill loses only the scans in hand, and many jobs can fill one cache.
    """
    if scan.cache is None:
        return compute()
    key = digest(ANATOMY_VERSION, [array.shape for array in inputs], *inputs)
    return cached_arrays(scan.cache, f"anatomy/{name}/{key[:32]}", lambda: {name: compute()})[name]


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
            return registration.to_template(channel, scan.warp, (image.shape, grid))
        return resampled_antialiased(channel, (image.shape, grid))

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
    jacobian = registration.jacobian(scan.warp, (image.shape, scan.channels[0].affine))
    return scan.map_channels(lambda shares: shares * jacobian)


def to_native_space(values: np.ndarray, prepared: Prepared) -> nib.Nifti1Image:
    """Undo `resample` for a map on the recipe's grid: put it on the voxels of the scan's first file."""
    assert prepared.affine is not None
    assert prepared.own_grid is not None
    if prepared.warp:
        voxels = registration.to_scan(Channel("map", values, prepared.affine), prepared.warp, prepared.own_grid)
        placed = nib.Nifti1Image(voxels, prepared.own_grid[1])
    else:
        placed = resample_from_to(nib.Nifti1Image(values, prepared.affine), prepared.own_grid, order=1)
    placed.header.set_xyzt_units("mm")
    return placed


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
    """Return the share of a channel's signal that lies outside a grid."""
    stride = max(1, max(channel.values.shape) // 64)
    weights = np.abs(channel.values[::stride, ::stride, ::stride] - background)
    points = apply_affine(np.linalg.solve(grid, channel.affine), np.argwhere(weights) * stride)
    outside = ((points < -0.5) | (points > np.array(shape) - 0.5)).any(1)
    return float(weights[weights != 0][outside].sum() / (weights.sum() or 1))


def _remedy_for_lost_signal(is_centred_by_recipe: bool, is_first_channel: bool) -> str:
    if not is_first_channel:
        return "Register it to the first channel, or raise image.shape or image.spacing."
    if is_centred_by_recipe:
        return "If it is not in the recipe's space, register it or set image.centre=null."
    return "Check its voxel size, or raise image.shape or image.spacing."


def refuse_negative_values(scan: Scan, image: Image) -> Scan:
    """Refuse a scan that is normalised already. The steps that look for tissue take the background to be near zero."""
    for channel in scan.channels:
        if intensity.has_negative_values(channel.values):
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
