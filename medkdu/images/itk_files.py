"""Reads the formats that SimpleITK knows and nibabel does not: NRRD, MetaImage, GIPL and VTK."""

import gzip
import locale
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from medkdu import limits
from medkdu.errors import InputError
from medkdu.files import require_fetched
from medkdu.images.quiet import no_native_output

_READERS = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
    ".gipl": "GiplImageIO",
    ".gipl.gz": "GiplImageIO",
    ".vtk": "VTKImageIO",
}
_LOCALE_LOCK = threading.Lock()
_HEADER_BYTES = 4096
_GIPL_HEADER_BYTES = 256
_MILLIMETRES = {b"m": 1000.0, b"cm": 10.0, b"um": 0.001, b"microns": 0.001}
SUFFIXES = tuple(_READERS)
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def is_itk_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def is_flat(path: Path) -> bool:
    """Return whether the file holds one 2D picture."""
    with _opened(path) as reader:
        return all(side == 1 for side in reader.GetSize()[2:])


def read_itk_file(path: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the (X, Y, Z, ...) values, their affine to RAS, and whether the header says how they are turned."""
    import SimpleITK as sitk

    with _opened(path) as reader:
        image = reader.Execute()
    axes = image.GetDimension()
    values = sitk.GetArrayFromImage(image)
    _require_all_values(path, values)
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    is_oriented = bool(re.search(rb"(?m)^(space:|TransformMatrix|Orientation|Rotation)", header))
    unit = re.search(rb'(?m)^space units: *"(\w+)"', header)
    values = values.transpose(*reversed(range(axes)), *range(axes, values.ndim))

    spatial = min(3, axes)
    steps = np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:spatial, :spatial] = steps[:spatial, :spatial]
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    affine[:3] *= _MILLIMETRES.get(unit[1], 1.0) if unit else 1.0
    return values if axes > 2 else values[:, :, None], LPS_TO_RAS @ affine, is_oriented


def _require_all_values(path: Path, values: np.ndarray) -> None:
    """Refuse a GIPL or VTK file that is cut short. SimpleITK says nothing, and leaves in the array what memory held."""
    name = path.name.lower()
    is_whole = True
    if name.endswith((".gipl", ".gipl.gz")):
        is_whole = _is_whole_gipl(path, values)
    elif name.endswith(".vtk"):
        is_whole = _is_whole_vtk(path, values)
    if not is_whole:
        raise InputError(f"{path}: it is shorter than its header claims. Export or copy it again.")


def _is_whole_gipl(path: Path, values: np.ndarray) -> bool:
    needed = _GIPL_HEADER_BYTES + values.nbytes
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file, suppress(EOFError, OSError, zlib.error):
        return len(file.read(needed)) == needed
    return False


def _is_whole_vtk(path: Path, values: np.ndarray) -> bool:
    header, *body = re.split(rb"(?m)^(?:LOOKUP_TABLE|VECTORS|COLOR_SCALARS).*\n", path.read_bytes(), maxsplit=1)
    stored = b"".join(body)
    if b"\nASCII" in header:
        return len(stored.split()) >= values.size
    return len(stored) >= values.nbytes


@contextmanager
def _locale_kept() -> Iterator[None]:
    """Restore the locale. ITK's VTK reader sets it to C, in which Python would read text files as ASCII."""
    with _LOCALE_LOCK:
        before = locale.setlocale(locale.LC_ALL)
        try:
            yield
        finally:
            locale.setlocale(locale.LC_ALL, before)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Yield a reader that has read the file's header, and turn its errors into an InputError."""
    import SimpleITK as sitk

    require_fetched(path)
    reader = sitk.ImageFileReader()
    reader.SetImageIO(next(name for suffix, name in _READERS.items() if path.name.lower().endswith(suffix)))
    reader.SetFileName(str(path))
    locale_guard = _locale_kept() if path.suffix.lower() == ".vtk" else nullcontext()
    try:
        with no_native_output, locale_guard:
            reader.ReadImageInformation()
            limits.check_image(path, (*reader.GetSize(), reader.GetNumberOfComponents()), limits.VOXELS)
            yield reader
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].strip().replace("Reason: Success", "it is cut short")
        raise InputError(
            f"{path}: not a whole {path.suffix} image ({cause}). Export or copy it again, with any data file that "
            "belongs to it."
        ) from error
