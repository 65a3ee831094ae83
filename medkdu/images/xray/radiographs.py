"""Reads a DICOM radiograph as a viewer shows it: rescaled, windowed, and with bone bright."""

from pathlib import Path
from typing import Any

import numpy as np

from medkdu.errors import InputError
from medkdu.images.dicom import decoding, is_tomographic, open_dicom, stored_values
from medkdu.images.pictures import LUMA, fill_bit_depth, robust_range, stretch


def read_dicom(path: Path) -> np.ndarray:
    """Return the radiograph as (1, H, W) float32 in 0..1."""
    with decoding(path):
        file = open_dicom(path)
        if is_tomographic(file) or int(file.get("NumberOfFrames") or 1) > 1:
            raise InputError(f"{path}: this is part of a volume or a film, not one radiograph. Remove its row.")
        if "PixelData" not in file:
            raise InputError(f"{path}: this DICOM file holds no image. Export it again, or remove its row.")
        return _brightness(file, stored_values(file))[None].astype(np.float32)


def _brightness(file: Any, stored: np.ndarray) -> np.ndarray:
    """Take the stored values through DICOM's modality and VOI transforms, to 0..1."""
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    if file.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, file)
    if stored.ndim == 3:
        return stored[..., :3] @ LUMA / np.iinfo(stored.dtype).max
    if _first(file, "RescaleSlope") == 0:  # as some programs write for "none"
        del file.RescaleSlope
    values = apply_modality_lut(stored, file).astype(np.float64)
    # The two say the same thing, so a file that has both is inverted once.
    inverted = file.PhotometricInterpretation == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    if file.get("VOILUTSequence"):
        unit = _through_table(values, file.VOILUTSequence[0], file.original_encoding[1] is not False)
    elif _first(file, "WindowCenter") is not None and (_first(file, "WindowWidth") or 0) > 0:
        unit = _through_window(values, file)
    else:
        unit = _without_a_window(values, stored, file, inverted)
    return (1 - unit if inverted else unit).clip(0, 1)


def _without_a_window(values: np.ndarray, stored: np.ndarray, file: Any, inverted: bool) -> np.ndarray:
    """Use the range of the stored bits, or where the values are signed or rescaled, that of the picture itself."""
    unpadded = ~_padding(stored, file)
    is_signed_for_padding = not unpadded.all() and stored[unpadded].min() >= 0 > stored.min()
    if (file.PixelRepresentation and not is_signed_for_padding) or not np.array_equal(values, stored):
        return stretch(values, values[unpadded])
    unit = values / (2**file.BitsStored - 1)
    if file.BitsStored != 16:
        return unit
    # 16 bits are often the container's depth, and the picture may lie at either end of it.
    if inverted and robust_range(unit[unpadded])[0] > 0.5:
        return 1 - fill_bit_depth(1 - unit, 1 - unit[unpadded])
    return fill_bit_depth(unit, unit[unpadded])


def _padding(stored: np.ndarray, file: Any) -> np.ndarray:
    """Return a mask of the pixels that the header declares as padding, unless those are all."""
    ends = [_first(file, keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    # A signed number may stand in an unsigned field.
    given = [end - 2**16 if file.PixelRepresentation and end >= 2**15 else end for end in ends if end is not None]
    padding = (stored >= min(given, default=np.inf)) & (stored <= max(given, default=-np.inf))
    return padding & ~padding.all()


def _first(file: Any, keyword: str) -> float | None:
    """Return the first number in a tag, or None if it is absent or empty."""
    value = file.get(keyword)
    return None if value in (None, "") else float(np.ravel(value)[0])


def _through_window(values: np.ndarray, file: Any) -> np.ndarray:
    centre = _first(file, "WindowCenter") or 0.0
    width = _first(file, "WindowWidth") or 1.0
    function = file.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    if function == "LINEAR":
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    return ((values - centre) / width + 0.5).clip(0, 1)


def _through_table(values: np.ndarray, table: Any, little_endian: bool) -> np.ndarray:
    """Apply a VOI lookup table. pydicom's own function wraps the index of an 8-bit table of over 256 entries."""
    count, first, bits = table.LUTDescriptor
    count = count or 2**16
    entries = table.LUTData
    if isinstance(entries, bytes):
        word = "<u2" if little_endian else ">u2"
        entries = np.frombuffer(entries, "u1" if len(entries) < 2 * count else word)
    entries = np.ravel(entries)
    if len(entries) == (count + 1) // 2 < count:  # 8-bit entries, two to a word
        entries = entries.astype("<u2").view("u1")
    if first >= 2**15 and values.min() < 0:  # a signed number in an unsigned field
        first -= 2**16
    top = 2 ** max(bits, int(entries.max()).bit_length()) - 1
    return entries[(values.round() - first).clip(0, count - 1).astype(int)] / top
