"""Small pictures of single scans, for the private pages: thumbnails, and overlays of a mask and a registration."""

import base64
import io

import numpy as np
from nibabel.affines import apply_affine
from PIL import Image
from scipy import ndimage

from medkdu.data.preprocessing import Channel, Scan
from medkdu.images.mri.template import template, template_grid

_HEIGHT = 96
# The axis of an overlay's slices, and their place on it in the template's mm: two sagittal, two coronal and one axial.
_SLICES = ((0, -6), (0, 38), (1, -58), (1, 4), (2, 12))
_PIXEL_MM = 1.2
_MASK_COLOUR = (255, 110, 0)
_TEMPLATE_COLOUR = (0, 200, 255)
_TISSUE_GREYS = {"csf": 0.2, "gm": 0.55, "wm": 1.0}


def cuts(volume: np.ndarray, at: tuple[int, ...] | None = None) -> list[np.ndarray]:
    """Return sagittal, coronal and axial slices of an RAS volume, upright and with left on the left."""
    at = at or tuple(side // 2 for side in volume.shape)
    return [np.rot90(volume.take(place, axis)) for axis, place in enumerate(at)]


def thumbnail(stored: np.ndarray) -> str:
    """Return a cached image as a data URI."""
    return data_uri(jpeg(stored))


def data_uri(content: bytes, media_type: str = "image/jpeg") -> str:
    """Return a picture as a page holds it."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def jpeg(stored: np.ndarray) -> bytes:
    """Return a cached image as a JPEG. That is (C, H, W) in 8 bits, or (C, X, Y, Z), which gets a strip a channel."""
    if stored.ndim == 4:
        picture = Image.fromarray(np.vstack([_strip(volume) for volume in stored]))
        picture.thumbnail((4 * _HEIGHT, len(stored) * _HEIGHT))
    else:
        picture = Image.fromarray(stored[0] if len(stored) == 1 else stored.transpose(1, 2, 0))
        picture.thumbnail((4 * _HEIGHT, _HEIGHT))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def _strip(volume: np.ndarray) -> np.ndarray:
    """Return the three middle slices side by side, in 8 bits."""
    low = volume.min()
    high = np.percentile(volume[::2, ::2, ::2], 99.5)
    slices = [((cut - low) / max(high - low, 1e-6) * 255).clip(0, 255).astype(np.uint8) for cut in cuts(volume)]
    tallest = max(map(len, slices))
    padded = []
    for cut in slices:
        above = (tallest - len(cut)) // 2
        padded.append(np.pad(cut, ((above, tallest - len(cut) - above), (0, 0))))
    return np.hstack(padded)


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
        in_template = _slice_points(axis, place)
        in_scan = apply_affine(found.pose, in_template)
        above = _outlined(_sampled(head, in_scan) / head_white, _sampled(mask, in_scan), _MASK_COLOUR)
        shown = _sampled(result, in_template if placed.warp else in_scan) / result_white
        below = _outlined(shown, _sampled(template("wm", 2.0), in_template), _TEMPLATE_COLOUR)
        columns.append(np.vstack([above, below]))
    buffer = io.BytesIO()
    Image.fromarray(np.hstack(columns)).save(buffer, "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()


def _slice_points(axis: int, place: float) -> np.ndarray:
    """Return the positions of a square slice's pixels, upright and with left on the left."""
    shape, affine = template_grid(_PIXEL_MM, enlarged=1.05)
    middle = apply_affine(affine, (np.array(shape) - 1) / 2)
    offsets = (np.arange(max(shape)) - max(shape) / 2) * _PIXEL_MM
    across, up = (other for other in range(3) if other != axis)
    points = np.full((len(offsets), len(offsets), 3), float(place))
    points[..., across] = middle[across] + offsets
    points[..., up] = middle[up] - offsets[:, None]
    return points


def _sampled(channel: Channel, points: np.ndarray) -> np.ndarray:
    indices = apply_affine(np.linalg.inv(channel.affine), points)
    return ndimage.map_coordinates(channel.values, np.moveaxis(indices, -1, 0), order=1, mode="grid-constant")


def _outlined(grey: np.ndarray, share: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
    picture = np.repeat((255 * grey.clip(0, 1)).astype(np.uint8)[..., None], 3, axis=-1)
    inside = share > 0.5
    picture[inside & ~ndimage.binary_erosion(inside)] = colour
    return picture
