"""Opens a DICOM file and decodes its pixels, for radiographs and MR series alike."""

import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from medkdu import limits
from medkdu.errors import InputError
from medkdu.files import require_fetched
from medkdu.images.quiet import no_native_output, no_warnings

# The index of an export, and the names that Philips gives its raw data and presentation states.
_NO_IMAGE = re.compile(r"DICOMDIR|DIRFILE|(XX|PS)_\d{4,}", re.IGNORECASE)
# These hold bare voxels, which may start as a DICOM file without its preamble does.
_BARE_VOXELS = (".raw", ".zraw", ".rec", ".brik")
_IMAGE_PIXEL_GROUP = 0x0028


def is_dicom(path: Path) -> bool:
    """Return whether a file is DICOM, by its suffix or else by its first bytes."""
    suffix = path.suffix.lower()
    if suffix in (".dcm", ".dicom"):
        return os.path.lexists(path) and not path.is_dir()
    with suppress(OSError), path.open("rb") as file:
        start = file.read(132)
        if start[128:] == b"DICM":
            return True
        starts_with_meta = start[:2] == b"\x02\x00" and start[4:6] in (b"UL", b"OB", b"UI")
        if not starts_with_meta and start[:2] != b"\x08\x00":
            return False
        return suffix not in _BARE_VOXELS and not any(path.with_suffix(end).exists() for end in (".hdr", ".HDR"))
    return False


def may_be_an_image(name: str) -> bool:
    """Return False for the names of those files in a DICOM export that never hold an image."""
    return not _NO_IMAGE.fullmatch(name)


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Silence pydicom's warnings, and turn its errors into an InputError that names the file."""
    try:
        with no_warnings:
            yield
    except InputError:
        raise
    except Exception as error:  # pydicom and its decoders raise many kinds
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path}: not a whole DICOM image ({cause}). Export or copy it again.") from error


def open_dicom(path: Path) -> Any:
    """Return a file's pydicom `Dataset`. Large values, such as the pixels, are read only when they are used."""
    import pydicom

    require_fetched(path)
    _check_deflated(path)
    file = pydicom.dcmread(path, force=True, defer_size=2**16)
    for element in file.group_dataset(_IMAGE_PIXEL_GROUP):
        if element.is_empty:  # an empty tag is an absent one
            del file[element.tag]
    for keyword in ("ModalityLUTSequence", "VOILUTSequence"):
        if keyword in file:
            file[keyword].value = list(filter(_is_filled, file[keyword].value))
    sides = [int(file.get(keyword) or 1) for keyword in ("Columns", "Rows", "SamplesPerPixel", "NumberOfFrames")]
    limits.check_image(path, sides[:2], limits.PIXELS)
    limits.check_image(path, sides, limits.VOXELS)
    return file


def _is_filled(table: Any) -> bool:
    return all(keyword in table and not table[keyword].is_empty for keyword in ("LUTDescriptor", "LUTData"))


def _check_deflated(path: Path) -> None:
    """Refuse a deflated file that is too large. pydicom would inflate it whole, before it reads any of its header."""
    from pydicom import filereader, uid

    with path.open("rb") as file:
        filereader.read_preamble(file, force=True)
        meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
        if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            stream, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
            while block := file.read(2**13):
                size += len(stream.decompress(block))
                limits.check_inflated(path, size)


def is_tomographic(file: Any) -> bool:
    """Return whether an open file is from MRI, CT or PET, and so a volume or a slice of one."""
    return file.get("Modality") in ("MR", "CT", "PT")


def stored_values(file: Any) -> np.ndarray:
    """Decode the pixels of an open file, without rescaling or inverting them."""
    import pydicom

    if "TransferSyntaxUID" not in file.file_meta:
        implicit = file.original_encoding[0]
        syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else pydicom.uid.ExplicitVRLittleEndian
        file.file_meta.TransferSyntaxUID = syntax
    try:
        return file.pixel_array
    except (RuntimeError, NotImplementedError):
        if not file.file_meta.TransferSyntaxUID.is_compressed:
            raise
    return _decode_with_gdcm(file)


def _decode_with_gdcm(file: Any) -> np.ndarray:
    """Decode JPEG-LS, JPEG Lossless and 12-bit JPEG.

    SimpleITK would rescale and invert by itself, so it is given a copy that asks for neither.
    """
    import pydicom
    import SimpleITK as sitk

    bare = pydicom.Dataset(file.group_dataset(_IMAGE_PIXEL_GROUP).copy())
    for keyword in ("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence", "VOILUTSequence"):
        bare.pop(keyword, None)
    if file.SamplesPerPixel == 1:
        bare.add_new("PhotometricInterpretation", "CS", "MONOCHROME2")
    bare.add(file["PixelData"])
    bare.SOPClassUID, bare.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, pydicom.uid.generate_uid()
    if int(file.get("NumberOfFrames") or 1) > 1:
        bare.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.file_meta = pydicom.dataset.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = file.file_meta.TransferSyntaxUID
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(copy := Path(folder) / "image.dcm", enforce_file_format=True)
        with no_native_output:
            frames = sitk.GetArrayFromImage(sitk.ReadImage(copy, imageIO="GDCMImageIO"))
    return frames[0] if len(frames) == 1 else frames
