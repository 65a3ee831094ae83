"""Reads JPEG, PNG, TIFF and the like by their content, and brings them to the recipe's size."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from medkdu import limits
from medkdu.errors import InputError
from medkdu.files import require_fetched
from medkdu.images import itk_files
from medkdu.images.chatter import no_warnings
from medkdu.images.image2d.ranges import fill_depth, stretch

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".ppm", ".pgm", ".jp2")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM", "JPEG2000", "GIF")
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def read_picture(path: Path) -> np.ndarray:
    """Float32 in 0..1, upright: (1, H, W) if the picture is grey, however it is stored, and else (3, H, W)."""
    require_fetched(path)
    try:
        if itk_files.is_itk_file(path):
            return _from_itk_file(path)
        with no_warnings, Image.open(path, formats=_FORMATS) as file:
            limits.check_image(path, file.size, limits.PIXELS)
            if file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
                raise ValueError("it has several pages")
            white_is_zero = file.format == "TIFF" and file.getexif().get(262) == 0
            picture = ImageOps.exif_transpose(file)
            if picture.mode[0] in "IF":  # which convert() would saturate, and Pillow does not invert
                return _deep(np.asarray(picture), white_is_zero)[None]
            pixels = np.atleast_3d(np.asarray(picture if picture.mode == "L" else picture.convert("RGBA"))).transpose(
                2, 0, 1
            )
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not a whole picture, {_why_unknown(path)}") from error
    except Exception as error:  # Pillow passes on whatever its decoders raise
        raise InputError(f"{path}: not a whole picture ({error}). Export or copy it again.") from error
    grey = len(pixels) == 1 or (np.array_equal(pixels[0], pixels[1]) and np.array_equal(pixels[0], pixels[2]))
    return np.divide(pixels[: 1 if grey else 3], 255, dtype=np.float32, order="C")


def _why_unknown(path: Path) -> str:
    if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz", ".tar", ".tgz"):
        return "but a packed file. Unpack it first."
    return "or in a format that medkdu does not read. Copy it again, or export it as PNG, DICOM or NIfTI."


def _from_itk_file(path: Path) -> np.ndarray:
    if not itk_files.is_flat(path):
        raise InputError(f"{path}: this is a volume, not one picture. Use modality=mri, or remove its row.")
    values = itk_files.read_itk_file(path)[0]
    planes = values.reshape(*values.shape[:2], -1).T
    if values.dtype == np.uint8:
        return np.divide(planes[: 1 if len(planes) < 3 else 3], 255, dtype=np.float32, order="C")
    if len(planes) > 1:
        raise ValueError(f"it has {len(planes)} components of {values.dtype}")
    return _deep(np.ascontiguousarray(planes), white_is_zero=False)


def _deep(pixels: np.ndarray, white_is_zero: bool) -> np.ndarray:
    if not np.isfinite(pixels).all():
        raise ValueError("some pixels are not finite")
    top = 1 if pixels.dtype.kind == "f" else 65535
    unit = stretch(pixels) if pixels.min() < 0 or pixels.max() > top else pixels / np.float32(top)
    unit = fill_depth(1 - unit if white_is_zero else unit) if top > 1 else unit
    return unit.astype(np.float32)


def resize(pixels: np.ndarray, shape: tuple[int, ...], crop: bool) -> np.ndarray:
    """(C, H, W) in 0..1 -> uint8. With `crop` the middle is cut out, and otherwise the picture is squeezed."""
    if pixels.shape[1:] != shape:
        size, planes = (shape[1], shape[0]), map(Image.fromarray, pixels)
        linear = Image.Resampling.BILINEAR
        pixels = np.stack(
            [np.asarray(ImageOps.fit(x, size, linear) if crop else x.resize(size, linear)) for x in planes]
        )
    return np.rint(pixels * 255).clip(0, 255).astype(np.uint8)


def picture(view: np.ndarray, original: np.ndarray) -> np.ndarray:
    """For the report, on the original's scale."""
    axes = (1, 2)
    low, high = original.min(axes, keepdims=True), original.max(axes, keepdims=True)
    return ((view - low) / (high - low).clip(1e-6)).clip(0, 1).transpose(1, 2, 0).squeeze()
