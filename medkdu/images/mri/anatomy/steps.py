"""The steps that work on a scan's own voxels, before it is put on the recipe's grid."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from nibabel.affines import from_matvec

from medkdu.data.cache import digest, remembered
from medkdu.data.preprocessing import ANATOMY_VERSION, Channel, Scan, Warp
from medkdu.images.mri.anatomy import appearance, bias, fit, registration
from medkdu.images.mri.anatomy.itk import sampled, volume_ml
from medkdu.images.mri.anatomy.mask import brain_mask, stripped_mask
from medkdu.images.mri.anatomy.tissues import tissue_shares
from medkdu.recipe.sections.image import Image

# As a multiple of the brain's 99th percentile. One hot voxel would otherwise decide the registration.
_BRIGHTEST = 3


def inspect(scan: Scan, image: Image) -> Scan:
    """Record whether the scan has a skull, and whether it lies in the template's space."""
    if appearance.field_of_view_ml(scan.channels[0]) < appearance.SMALLEST_BRAIN_ML:
        return scan
    volume = appearance.glance(scan.channels[0])
    if not scan.has_position:
        volume = replace(volume, affine=from_matvec(np.eye(3), image.centre) @ volume.affine)
    facts = scan.facts._replace(has_skull=appearance.has_skull(volume), in_template=appearance.is_in_template(volume))
    return replace(scan, facts=facts)


def find_brain(scan: Scan, image: Image) -> Scan:
    """Find the first channel's brain and how it lies, and refuse a scan in which either fails."""
    head = scan.channels[0]
    fit.require_possible_head(head)
    own_mask = None if scan.facts.has_skull else stripped_mask(head, image.trim_halo)
    if own_mask is not None:
        mask = replace(head, values=own_mask)
    else:
        packed = _remembered(scan, "mask", [head.values, head.affine], lambda: np.packbits(brain_mask(head)))
        mask = replace(head, values=np.unpackbits(packed, count=head.values.size).reshape(head.values.shape) > 0)
    fit.require_brain_size(mask)

    brain = _to_register(head, mask)
    pose = _remembered(scan, "affine", [brain.values, brain.affine], lambda: registration.affine_to_template(brain))
    scan = replace(scan, mask=mask, pose=pose, facts=scan.facts._replace(tiv_ml=round(volume_ml(mask), 1)))
    return fit.judged(scan, brain, mask, pose)


def register(scan: Scan, image: Image) -> Scan:
    """Find the warp that `resample` then takes every channel through."""
    mask, pose = _found(scan)
    shifts = None
    if image.registration == "deformable":
        brain = _to_register(scan.channels[0], mask)
        inputs = [brain.values, brain.affine, pose]
        shifts = _remembered(scan, "shifts", inputs, lambda: registration.displacement_to_template(brain, pose))
    return replace(scan, warp=Warp(pose, shifts))


def correct_with_n4(scan: Scan, image: Image) -> Scan:
    mask, pose = _found(scan)

    def corrected(channel: Channel) -> Channel:
        inputs = [channel.values, channel.affine, mask.values, pose]
        log_field = _remembered(scan, "n4", inputs, lambda: bias.log_bias_field(channel, mask, pose))
        return bias.corrected(channel, log_field, pose)

    return replace(scan, channels=tuple(map(corrected, scan.channels)))


def strip_skull(scan: Scan, image: Image) -> Scan:
    mask, _ = _found(scan)
    return replace(scan, channels=tuple(_masked(channel, mask) for channel in scan.channels))


def split_tissues(scan: Scan, image: Image) -> Scan:
    """Replace the image by the recipe's tissue maps."""
    mask, pose = _found(scan)
    (brain,) = scan.channels
    shares = tissue_shares(brain, mask.values, pose)
    return replace(scan, channels=tuple(replace(brain, values=shares[name], name=name) for name in image.tissues))


def _found(scan: Scan) -> tuple[Channel, np.ndarray]:
    assert scan.mask is not None, "find_brain has run"
    assert scan.pose is not None
    return scan.mask, scan.pose


def _masked(channel: Channel, mask: Channel) -> Channel:
    if channel.values.shape == mask.values.shape and np.array_equal(channel.affine, mask.affine):
        inside = mask.values
    else:
        inside = sampled(mask, (channel.values.shape, channel.affine)) > 0.5
    return replace(channel, values=channel.values.clip(0) * inside)


def _to_register(channel: Channel, mask: Channel) -> Channel:
    brain = _masked(channel, mask)
    limit = _BRIGHTEST * float(np.quantile(brain.values[mask.values], 0.99))
    return replace(brain, values=brain.values.clip(max=limit))


def _remembered(scan: Scan, name: str, inputs: list[np.ndarray], compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `compute()`, from the cache if it was computed for the same inputs before.

    Each result is a small file of its own, so a kill loses only the scans in hand, and many jobs can fill one cache.
    """
    if scan.cache is None:
        return compute()
    key = digest(ANATOMY_VERSION, [array.shape for array in inputs], *inputs)
    return remembered(scan.cache, f"anatomy/{name}/{key[:32]}", lambda: {name: compute()})[name]
