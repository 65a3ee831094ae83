"""The preprocessing steps of pictures."""

from dataclasses import replace

import numpy as np

from medkdu.data.preprocessing import Channel, Scan
from medkdu.errors import InputError
from medkdu.images.image2d.pictures import resize
from medkdu.recipe.sections.image import Image


def as_scan(source: object, pixels: np.ndarray) -> Scan:
    """Take a (C, H, W) picture in 0..1, as its file has it."""
    affine = np.eye(3)
    channels = tuple(Channel(str(source), plane, affine) for plane in pixels)
    return Scan(channels, own_grid=(pixels.shape[1:], affine))


def squeeze_to_shape(scan: Scan, image: Image) -> Scan:
    """Resize the whole picture to the cached shape, in 8 bits."""
    return _resized(scan, image.stored, crop=False)


def crop_to_shape(scan: Scan, image: Image) -> Scan:
    """Resize the largest middle part that has the cached shape's proportions, in 8 bits."""
    return _resized(scan, image.stored, crop=True)


def refuse_blank(scan: Scan, image: Image) -> Scan:
    if all(channel.values.min() == channel.values.max() for channel in scan.channels):
        source = scan.channels[0].source
        raise InputError(f"{source}: the image is blank. Check its window, export it again, or remove its row.")
    return scan


def _resized(scan: Scan, shape: tuple[int, ...], crop: bool) -> Scan:
    first = scan.channels[0]
    affine = first.affine @ _to_old_pixels(first.values.shape, shape, crop)
    planes = resize(scan.stacked(), shape, crop)
    channels = tuple(
        replace(channel, values=plane, affine=affine) for channel, plane in zip(scan.channels, planes, strict=True)
    )
    if scan.mask is None:
        return replace(scan, channels=channels)
    inside = resize(scan.mask.values[None].astype(np.float32), shape, crop)[0] > 127
    return replace(scan, channels=channels, mask=replace(scan.mask, values=inside, affine=affine))


def _to_old_pixels(old: tuple[int, ...], new: tuple[int, ...], crop: bool) -> np.ndarray:
    """Return the affine from the new indices to the old. The middles of both pictures coincide."""
    scales = [before / after for before, after in zip(old, new, strict=True)]
    if crop:
        scales = [min(scales)] * 2
    affine = np.eye(3)
    for axis, scale in enumerate(scales):
        affine[axis, axis] = scale
        affine[axis, 2] = (old[axis] - 1) / 2 - scale * (new[axis] - 1) / 2
    return affine
