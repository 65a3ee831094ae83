"""Reads 2D images (JPEG, PNG, TIFF and the like) into 0..1, and resizes them. Radiographs and photographs share this.

An image of more than 8 bits is scaled by its own range, in which padding and burnt-in markers do not count.
"""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ImageOps, UnidentifiedImageError

from medkdu import limits
from medkdu.data.preprocessing import Channel, Scan
from medkdu.errors import InputError
from medkdu.files import require_fetched
from medkdu.images import itk_files
from medkdu.images.quiet import no_warnings
from medkdu.recipe.data_keys import Image

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".ppm", ".pgm", ".jp2")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM", "JPEG2000", "GIF")
_TIFF_PHOTOMETRIC_TAG = 262
LUMA = np.array([0.299, 0.587, 0.114], np.float32)

_MOST_SAMPLED = 2**16
_FEWEST_LEVELS = 8
# Beside the highest value, markers and their blended edges may take up these shares of a picture.
_MARKED_SHARES = (0.005, 0.02, 0.05, 0.1)
# A gap lies between these distances beyond the usual values, in multiples of their own span.
_GAP = (0.4, 1.5)
_MOST_IN_A_GAP = 0.005


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_picture(path: Path, content: bytes | None = None) -> np.ndarray:
    """Return an upright float32 picture in 0..1: (1, H, W) if it is grey, however it is stored, and else (3, H, W).

    If the file's `content` is given, `path` only names it in messages.
    """
    require_fetched(path)
    try:
        return _read_with_itk(path) if itk_files.is_itk_file(path) else _read_with_pillow(path, content)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not a whole picture, {_why_unknown(path)}") from error
    except Exception as error:  # Pillow passes on whatever its decoders raise
        raise InputError(f"{path}: not a whole picture ({error}). Export or copy it again.") from error


def _read_with_pillow(path: Path, content: bytes | None) -> np.ndarray:
    """Read a file by its content, whatever its suffix says."""
    with no_warnings, PIL.Image.open(path if content is None else io.BytesIO(content), formats=_FORMATS) as file:
        limits.check_image(path, file.size, limits.PIXELS)
        if file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
            raise ValueError("it has several pages")
        white_is_zero = file.format == "TIFF" and file.getexif().get(_TIFF_PHOTOMETRIC_TAG) == 0
        upright = ImageOps.exif_transpose(file)
        if upright.mode[0] in "IF":  # which convert() would saturate, and Pillow does not invert
            return _from_high_bit_depth(np.asarray(upright), white_is_zero)[None]
        pixels = np.asarray(upright if upright.mode == "L" else upright.convert("RGBA"))
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)[:3]
    is_grey = all(np.array_equal(planes[0], plane) for plane in planes[1:])
    return np.divide(planes[:1] if is_grey else planes, 255, dtype=np.float32, order="C")


def _read_with_itk(path: Path) -> np.ndarray:
    if not itk_files.is_flat(path):
        raise InputError(f"{path}: this is a volume, not one picture. Use modality=mri, or remove its row.")
    values = itk_files.read_itk_file(path)[0]
    planes = values.reshape(*values.shape[:2], -1).T
    if values.dtype == np.uint8:
        return np.divide(planes[: 1 if len(planes) < 3 else 3], 255, dtype=np.float32, order="C")
    if len(planes) > 1:
        raise ValueError(f"it has {len(planes)} components of {values.dtype}")
    return _from_high_bit_depth(np.ascontiguousarray(planes), white_is_zero=False)


def _why_unknown(path: Path) -> str:
    if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz", ".tar", ".tgz"):
        return "but a packed file. Unpack it first."
    return "or in a format that medkdu does not read. Copy it again, or export it as PNG, DICOM or NIfTI."


def _from_high_bit_depth(pixels: np.ndarray, white_is_zero: bool) -> np.ndarray:
    """Bring floats, or integers of over 8 bits, to 0..1."""
    if not np.isfinite(pixels).all():
        raise ValueError("some pixels are not finite")
    is_float = pixels.dtype.kind == "f"
    top = 1 if is_float else 65535
    unit = stretch(pixels) if pixels.min() < 0 or pixels.max() > top else pixels / np.float32(top)
    if not is_float:
        unit = fill_bit_depth(1 - unit if white_is_zero else unit)
    return unit.astype(np.float32)


def stretch(values: np.ndarray, unpadded: np.ndarray | None = None) -> np.ndarray:
    """Scale values that have no nominal range to 0..1. `unpadded` are those that are not declared as padding."""
    low, high = robust_range(values if unpadded is None else unpadded)
    return ((values.astype(np.float32) - np.float32(low)) / np.float32(high - low or 1)).clip(0, 1)


def fill_bit_depth(unit: np.ndarray, unpadded: np.ndarray | None = None) -> np.ndarray:
    """Rescale a 16-bit picture in 0..1 to its true depth, if it never rises above 8, 10, 12 or 14 bits."""
    highest = round(robust_range(unit if unpadded is None else unpadded)[1] * 65535)
    top = next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if highest < 2**bits)
    return (unit * np.float32(65535 / top)).clip(0, 1)


def robust_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and highest value, without those that a wide gap parts from all the rest."""
    values = values.ravel().astype(np.float32)
    low, high = float(values.min()), float(values.max())
    between = values[(values > low) & (values < high)]
    sample = between[:: 1 + len(between) // _MOST_SAMPLED]
    if len(np.unique(sample)) < _FEWEST_LEVELS:
        return low, high
    return -_top(-values, -sample), _top(values, sample)


def _top(values: np.ndarray, sample: np.ndarray) -> float:
    """Return the highest value below any gap.

    A picture's own bright tail thins out, so more of it lies in the gap than beyond. A marker's pixels lie beyond.
    """
    highest = float(values.max())
    for share in _MARKED_SHARES:
        usual_low, usual_high = np.quantile(sample, [share, 1 - share])
        start, end = usual_high + np.array(_GAP) * (usual_high - usual_low)
        if highest <= end or usual_high == usual_low:
            continue
        beyond = np.count_nonzero(values > end)
        in_the_gap = np.count_nonzero(values > start) - beyond
        if in_the_gap <= min(_MOST_IN_A_GAP * len(values), beyond / 2):
            is_blended = len(np.unique(values[values > start])) > 2
            own = values[values <= start]
            return float(np.quantile(own, 1 - _MARKED_SHARES[0]) if is_blended else own.max())
    return highest


def as_scan(source: object, pixels: np.ndarray) -> Scan:
    """Wrap a (C, H, W) picture in 0..1 for the preprocessing steps."""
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


def resize(pixels: np.ndarray, shape: tuple[int, ...], crop: bool) -> np.ndarray:
    """Resize (C, H, W) in 0..1 to uint8. With `crop` the middle is cut out, and otherwise the picture is squeezed."""
    if pixels.shape[1:] != shape:
        resize_plane = ImageOps.fit if crop else PIL.Image.Image.resize
        size = (shape[1], shape[0])
        planes = [resize_plane(PIL.Image.fromarray(plane), size, PIL.Image.Resampling.BILINEAR) for plane in pixels]
        pixels = np.stack([np.asarray(plane) for plane in planes])
    return np.rint(pixels * 255).clip(0, 255).astype(np.uint8)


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


def picture(view: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Return an augmented view as the report shows it: channels last, and on the original's scale."""
    low = original.min((1, 2), keepdims=True)
    high = original.max((1, 2), keepdims=True)
    return ((view - low) / (high - low).clip(1e-6)).clip(0, 1).transpose(1, 2, 0).squeeze()
