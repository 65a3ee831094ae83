"""A picture by which to judge one scan's brain mask and registration."""

import io

import numpy as np
from nibabel.affines import apply_affine
from PIL import Image
from scipy import ndimage

from medkdu.data.preprocessing import Channel, Scan
from medkdu.images.mri.template import template, template_grid

# Each slice's axis, and its place on that axis in the template's mm: two sagittal, two coronal and one axial.
_SLICES = ((0, -6), (0, 38), (1, -58), (1, 4), (2, 12))
_PIXEL_MM = 1.2
_MASK_COLOUR = (255, 110, 0)
_TEMPLATE_COLOUR = (0, 200, 255)
_TISSUE_GREYS = {"csf": 0.2, "gm": 0.55, "wm": 1.0}


def overlay(head: Channel, found: Scan, placed: Scan, tissues: tuple[str, ...]) -> bytes:
    """Return a JPEG: the head with its mask's outline, and below it the prepared image with the template's.

    Args:
        head: The first channel as it was read.
        found: The scan once its brain is found.
        placed: The scan once it is on the recipe's grid.
    """
    assert found.mask is not None
    assert found.pose is not None
    maps = placed.stacked()
    mask = Channel("", found.mask.values.astype(np.float32), found.mask.affine)
    if len(tissues) > 1:
        greys = np.tensordot([_TISSUE_GREYS[name] for name in tissues], maps, 1)
        # Dividing by all three maps' sum undoes the modulation.
        voxels = greys / maps.sum(0).clip(0.3) if len(tissues) == len(_TISSUE_GREYS) else greys
    else:
        voxels = maps[0] - maps[0].min()
    result = Channel("", voxels, placed.channels[0].affine)
    head_white = np.quantile(head.values[found.mask.values], 0.99)
    result_white = np.quantile(voxels, 0.995)

    columns = []
    for axis, place in _SLICES:
        in_template = _points(axis, place)
        in_scan = apply_affine(found.pose, in_template)
        above = _outlined(_at(head, in_scan) / head_white, _at(mask, in_scan), _MASK_COLOUR)
        shown = _at(result, in_template if placed.warp else in_scan) / result_white
        below = _outlined(shown, _at(template("wm", 2.0), in_template), _TEMPLATE_COLOUR)
        columns.append(np.vstack([above, below]))
    buffer = io.BytesIO()
    Image.fromarray(np.hstack(columns)).save(buffer, "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()


def _points(axis: int, place: float) -> np.ndarray:
    """Return the positions of a square slice's pixels, upright and with left on the left."""
    shape, affine = template_grid(_PIXEL_MM, enlarged=1.05)
    middle = apply_affine(affine, (np.array(shape) - 1) / 2)
    offsets = (np.arange(max(shape)) - max(shape) / 2) * _PIXEL_MM
    across, up = (other for other in range(3) if other != axis)
    points = np.full((len(offsets), len(offsets), 3), float(place))
    points[..., across] = middle[across] + offsets
    points[..., up] = middle[up] - offsets[:, None]
    return points


def _at(channel: Channel, points: np.ndarray) -> np.ndarray:
    indices = apply_affine(np.linalg.inv(channel.affine), points)
    return ndimage.map_coordinates(channel.values, np.moveaxis(indices, -1, 0), order=1, mode="grid-constant")


def _outlined(grey: np.ndarray, share: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
    picture = np.repeat((255 * grey.clip(0, 1)).astype(np.uint8)[..., None], 3, axis=-1)
    inside = share > 0.5
    picture[inside & ~ndimage.binary_erosion(inside)] = colour
    return picture
