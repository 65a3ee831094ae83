"""The kinds of image, and reading a file of any of them."""

import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

from medkdu.data.modality import Modality
from medkdu.errors import InputError
from medkdu.files import require_fetched
from medkdu.images import itk_files
from medkdu.images.dicom import decoding, is_dicom, open_dicom
from medkdu.images.image2d.pictures import read_picture
from medkdu.images.mri import formats, volumes
from medkdu.images.mri.headers import Stated
from medkdu.images.xray.dicom import read_dicom
from medkdu.recipe.sections.data import as_orientation


def modality_named(name: str) -> Modality:
    """Imported when asked for, since TorchIO takes seconds."""
    return import_module(f"medkdu.images.{name}.modality").MODALITY


def demo_writer(name: str) -> Callable[[Path], None]:
    return import_module(f"medkdu.images.{name}.simulate").write_demo


def is_volume(path: Path) -> bool:
    if path.is_dir():
        return True
    if itk_files.is_itk_file(path):
        return not itk_files.is_flat(path)
    if not volumes.is_series(path):
        return path.name.lower().endswith((*formats.SUFFIXES, *formats.SECOND_FILES))
    with decoding(path):
        return open_dicom(path).get("Modality") in ("MR", "CT", "PT")


def modality_of_file(path: Path, of_patients: bool) -> str:
    """Guess the modality from one image."""
    if is_volume(path):
        return "mri"
    if of_patients and (is_dicom(path) or len(read_picture(path)) == 1):
        return "xray"
    return "natural"


def read_image(path: str | Path, orientation: str | None = None) -> torch.Tensor:
    """A file, or the folder of a DICOM series, as a float32 tensor, channels first, neither resampled nor normalised.

    A volume is (1, X, Y, Z), turned to RAS. A radiograph is (1, H, W) in 0..1, with bone bright.
    A picture in colour is (3, H, W) in 0..1. `orientation`, such as `RAS`, is for a volume whose header gives none.
    """
    path = Path(path)
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path}: an .npy file has no orientation. Read it in a recipe, with data.orientation.")
    require_fetched(path)
    if not path.exists():
        raise InputError(f"{path}: no such file. Check the path.")
    if not is_volume(path):
        return torch.from_numpy(read_dicom(path) if is_dicom(path) else read_picture(path))
    volume = volumes.read_volume(path, Stated(as_orientation(orientation)))
    for note, detail in volume.notes.items():
        warnings.warn(f"{path}: {detail} {note}" if detail else f"{path}: {note}", stacklevel=2)
    return torch.from_numpy(volume.voxels)[None]
