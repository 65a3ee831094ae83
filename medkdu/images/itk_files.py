"""Reads the formats that SimpleITK knows and nibabel does not: NRRD, MetaImage, GIPL and VTK."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from medkdu import limits
from medkdu.errors import InputError
from medkdu.files import require_fetched
from medkdu.images.chatter import no_native_output

_READERS = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
    ".gipl": "GiplImageIO",
    ".gipl.gz": "GiplImageIO",
    ".vtk": "VTKImageIO",
}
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
        is_oriented = reader.GetImageIO() == "MetaImageIO" or reader.HasMetaDataKey("NRRD_space")
    axes = image.GetDimension()
    values = sitk.GetArrayFromImage(image)
    values = values.transpose(*reversed(range(axes)), *range(axes, values.ndim))

    spatial = min(3, axes)
    steps = np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:spatial, :spatial] = steps[:spatial, :spatial]
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    return values if axes > 2 else values[:, :, None], LPS_TO_RAS @ affine, is_oriented


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import SimpleITK as sitk

    require_fetched(path)
    reader = sitk.ImageFileReader()
    reader.SetImageIO(next(name for suffix, name in _READERS.items() if path.name.lower().endswith(suffix)))
    reader.SetFileName(str(path))
    try:
        with no_native_output:
            reader.ReadImageInformation()
            limits.check_image(path, (*reader.GetSize(), reader.GetNumberOfComponents()), limits.VOXELS)
            yield reader
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].strip()
        raise InputError(
            f"{path}: not a whole {path.suffix} image ({cause}). Export or copy it again, with any data file that "
            "belongs to it."
        ) from error
