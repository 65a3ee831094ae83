"""Reads the voxels and the affine of a volume's file, through nibabel or SimpleITK."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from medkdu import limits
from medkdu.errors import InputError
from medkdu.files import require_fetched
from medkdu.images import itk_files
from medkdu.images.chatter import no_warnings
from medkdu.images.mri import headers

USUAL_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".mgz", ".mgh", ".npy")
OTHER_SUFFIXES = (".nii.bz2", ".hdr.gz", ".mnc", ".mnc.gz", ".par", ".head", *itk_files.SUFFIXES)
SUFFIXES = (*USUAL_SUFFIXES, *OTHER_SUFFIXES)
# The second file of a format that has two, which names the volume as well.
SECOND_FILES = (".img", ".img.gz", ".rec", ".brik", ".brik.gz")

_BLOCK = 2**22
_NIFTI = ((nib.Nifti1Header, nib.Nifti1Image), (nib.Nifti2Header, nib.Nifti2Image))

# From a file's shape and type to its three spatial sides. It refuses what is no volume.
ShapeCheck = Callable[[tuple[int, ...], np.dtype], tuple[int, ...]]


def preferring_usual(scans: list[Path]) -> list[Path]:
    """Beside NIfTI or DICOM, a file of another format is most often a copy or a segmentation."""
    return [path for path in scans if not path.name.lower().endswith(OTHER_SUFFIXES)] or scans


def read_file(path: Path, spatial_shape: ShapeCheck, stated: headers.Stated) -> tuple[np.ndarray, np.ndarray]:
    """Return the (X, Y, Z, volumes) voxels in float32, and the affine."""
    require_fetched(path)
    if not path.exists():
        raise InputError(f"{path}: no such file. Check the path.")
    if itk_files.is_itk_file(path):
        voxels, affine, is_oriented = itk_files.read_itk_file(path)
        shape = spatial_shape(voxels.shape, voxels.dtype)
        affine = affine if is_oriented else headers.as_stated(path, affine, stated)
        return voxels.astype(np.float32).reshape(*shape, -1), affine
    try:
        with no_warnings:
            return _read_with_nibabel(path, spatial_shape, stated)
    except InputError:
        raise
    except FileNotFoundError as error:
        require_fetched(Path(error.filename or path))
        raise InputError(f"{path}: its other file is missing ({error.filename or error}). Copy both.") from error
    except Exception as error:  # nibabel passes on whatever gzip, zlib and numpy raise
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: not a whole volume ({cause}). Export or copy it again.") from error


def _read_with_nibabel(path: Path, spatial_shape: ShapeCheck, stated: headers.Stated) -> tuple[np.ndarray, np.ndarray]:
    image, has_voxel_size = _open(path)
    dtype = image.get_data_dtype()
    shape = spatial_shape(image.shape, dtype)
    if not isinstance(image, nib.Minc2Image):  # which is compressed inside
        _check_length(Path(image.file_map["image"].filename or path), math.prod(map(int, image.shape)) * dtype.itemsize)
    voxels = image.get_fdata(dtype=np.float32).reshape(*shape, -1)
    affine = headers.affine_of(path, image, stated)
    return voxels, affine if has_voxel_size else headers.with_voxel_size(path, affine, stated)


def _open(path: Path) -> tuple[Any, bool]:
    """Return the image and whether it gives a voxel size. First check what nibabel would act on while opening it."""
    with ImageOpener(str(path)) as file:
        start = file.read(nib.Nifti2Header.sizeof_hdr)
        size = 0
        while path.name.lower().endswith(".mnc.gz") and (block := file.read(_BLOCK)):
            size += len(block)
            limits.check_inflated(path, size)
    if path.suffix.lower() in (".mgz", ".mgh"):
        limits.check_image(path, np.frombuffer(start[4:20], ">i4").tolist(), limits.VOXELS)

    has_voxel_size = True
    for header_class, image_class in _NIFTI:
        if not header_class.may_contain_header(start):
            continue
        header = header_class(start[: header_class.sizeof_hdr], check=False)
        if header["vox_offset"] > limits.HEADER_BYTES:
            raise ValueError(f"its header is past the limit of {limits.HEADER_BYTES >> 20} MiB")
        has_voxel_size = bool(header["sform_code"] or header["pixdim"][1:4].all())
        if header["magic"] == header.single_magic and headers.mend_quaternion(header):
            mended = header_class(header.binaryblock)
            return image_class(ArrayProxy(str(path), mended, mmap=False), None, mended), has_voxel_size
    return nib.load(path, mmap=False), has_voxel_size


def _check_length(path: Path, needed: int) -> None:
    """nibabel makes room for what a header claims before it reads. A large claim is first counted in blocks."""
    if needed > limits.INFLATED_BYTES:
        with ImageOpener(str(path)) as file:
            while needed > 0 and (block := file.read(_BLOCK)):
                needed -= len(block)
        if needed > 0:
            raise ValueError("it is shorter than its header claims")
