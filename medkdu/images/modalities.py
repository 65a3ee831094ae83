"""Looks up a modality by its name, and reads a single image of any modality."""

import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

from medkdu.data.preprocessing import Modality
from medkdu.errors import InputError
from medkdu.files import require_fetched
from medkdu.images import itk_files
from medkdu.images.dicom import decoding, is_dicom, is_tomographic, open_dicom
from medkdu.images.mri import volume_files
from medkdu.images.mri.dicom_series import is_series
from medkdu.images.mri.volume_files import HeaderDefaults
from medkdu.images.mri.volumes import read_volume
from medkdu.images.pictures import read_picture
from medkdu.images.xray.radiographs import read_dicom
from medkdu.recipe.data_keys import as_orientation


def modality_named(name: str) -> Modality:
    """Return a modality. Each is imported only when it is asked for."""
    return import_module(f"medkdu.images.{name}.modality").MODALITY


def demo_writer(name: str) -> Callable[[Path], None]:
    """Return the function that fills a folder with a simulated data set of this modality."""
    return import_module(f"medkdu.images.{name}.simulate").write_demo


def modality_of_file(path: Path, of_patients: bool) -> str:
    """Guess the modality from one image. `of_patients` says that the data set is a medical one."""
    if _is_volume(path):
        return "mri"
    if of_patients and (is_dicom(path) or len(read_picture(path)) == 1):
        return "xray"
    return "natural"


def read_image(path: str | Path, orientation: str | None = None) -> torch.Tensor:
    """Read one image as its file holds it, neither resampled nor normalised.

    Args:
        path: A volume, a radiograph or a picture in any format that a recipe takes, or the folder of a DICOM series.
            An .npy file is refused, since it has no orientation.
        orientation: Where a volume's axes point, such as `RAS`. It is used only if the header does not say.

    Returns:
        A float32 tensor, channels first. A volume is (1, X, Y, Z), turned to RAS. A radiograph is (1, H, W) in 0..1,
            with bone bright. Any other picture is in 0..1 too: (1, H, W) if it is grey, and (3, H, W) if it has colour.

    Example:
        >>> volume = medkdu.read_image("new/scans/n000.nii.gz")
        >>> axial_slice = volume[0, :, :, volume.shape[3] // 2]
    """
    path = Path(path)
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path}: an .npy file has no orientation. Read it in a recipe, with data.orientation.")
    require_fetched(path)
    if not path.exists():
        raise InputError(f"{path}: no such file. Check the path.")
    if not _is_volume(path):
        return torch.from_numpy(read_dicom(path) if is_dicom(path) else read_picture(path))
    volume = read_volume(path, HeaderDefaults(as_orientation(orientation)))
    for note, detail in volume.notes.items():
        warnings.warn(f"{path}: {detail} {note}" if detail else f"{path}: {note}", stacklevel=2)
    return torch.from_numpy(volume.voxels)[None]


def _is_volume(path: Path) -> bool:
    if path.is_dir():
        return True
    if itk_files.is_itk_file(path):
        return not itk_files.is_flat(path)
    if not is_series(path):
        return path.name.lower().endswith((*volume_files.SUFFIXES, *volume_files.SECOND_FILES))
    with decoding(path):
        return is_tomographic(open_dicom(path))
