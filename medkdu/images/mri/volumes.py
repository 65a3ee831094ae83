"""Reads volumes from a file, an array or a DICOM series, turned to RAS."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.openers import ImageOpener

from medkdu import limits
from medkdu.errors import InputError, listing
from medkdu.files import open_array
from medkdu.images.dicom import is_dicom
from medkdu.images.mri import formats
from medkdu.images.mri.headers import Stated, array_layout, is_a_grid
from medkdu.images.mri.series import read_series

# How the description in a NIfTI header starts, in the tissue maps that `medkdu prepare` writes.
OUR_MAPS = "medkdu tissue maps"


@dataclass(frozen=True)
class Volume:
    """Finite float32 voxels with axes toward right, anterior and superior, and their affine in mm.

    `own_grid` is the shape and affine that the file has, and `source` says for messages where it was read from.
    """

    voxels: np.ndarray
    affine: np.ndarray
    notes: dict[str, str]
    own_grid: tuple[tuple[int, ...], np.ndarray]
    source: str


class Selection(NamedTuple):
    """The names of all the volumes in a 4D file, in the file's order, and of those that are wanted."""

    stored: tuple[str, ...]
    wanted: tuple[str, ...]


def read_volume(path: Path, stated: Stated | None = None) -> Volume:
    if is_series(path):
        return _oriented(str(path), *read_series(path))
    voxels, affine = _read_file(path, None, stated or Stated())
    return _oriented(str(path), voxels[..., 0], affine)


def read_channels(path: Path, selection: Selection, stated: Stated | None = None) -> list[Volume]:
    """Read the wanted volumes of a 4D file."""
    if is_series(path):
        raise InputError(f"{path}: a DICOM series is one volume, and the recipe declares 4D files. Give a 4D file.")
    voxels, affine = _read_file(path, selection, stated or Stated())
    return _selected(str(path), np.moveaxis(voxels, 3, 0), selection, affine)


def read_array(
    path: Path,
    item: int,
    orientation: str | None,
    voxel_mm: tuple[float, ...] | None,
    selection: Selection | None = None,
) -> list[Volume]:
    """Read one sample of a stack, or with `item` -1 a file's only one. Its channels, if any, come first.

    The affine is centred on the origin.
    """
    array = open_array(path)
    source = str(path)
    if item >= 0:
        array = array[item]
        source = f"{path}, volume {item} (counting from 0)"
    while array.ndim > 3 and array.shape[0] == 1:
        array = array[0]
    channels_last = (*array.shape[-3:], *array.shape[:-3])
    shape = _spatial_shape(source, channels_last if selection else array.shape, array.dtype, selection)

    orientation, voxel_mm = array_layout(path, shape, Stated(orientation, voxel_mm))
    affine = np.eye(4)
    affine[:3, :3] = 0
    for axis, (world_axis, sign) in enumerate(orientations.axcodes2ornt(tuple(orientation))):
        affine[int(world_axis), axis] = sign * voxel_mm[axis]
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    voxels = np.array(array, np.float32).reshape(-1, *shape)
    if selection is None:
        return [_oriented(source, voxels[0], affine)]
    return _selected(source, voxels, selection, affine)


def is_our_map(path: Path) -> bool:
    """Return whether a file holds tissue maps from `medkdu prepare`. Its reader says what is wrong with a bad one."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        return False
    try:
        with ImageOpener(path) as file:
            return OUR_MAPS.encode() in file.read(nib.Nifti1Header.sizeof_hdr)
    except (OSError, EOFError, zlib.error):
        return False


def is_series(path: Path) -> bool:
    return path.is_dir() or (not path.name.lower().endswith(formats.SUFFIXES) and is_dicom(path))


def _read_file(path: Path, selection: Selection | None, stated: Stated) -> tuple[np.ndarray, np.ndarray]:
    return formats.read_file(path, lambda shape, dtype: _spatial_shape(str(path), shape, dtype, selection), stated)


def _selected(source: str, voxels: np.ndarray, selection: Selection, affine: np.ndarray) -> list[Volume]:
    """Return the wanted volumes of (volumes, X, Y, Z) voxels."""
    return [
        _oriented(f"{source}, channel {name}", voxels[selection.stored.index(name)], affine)
        for name in selection.wanted
    ]


def _spatial_shape(name: str, shape: tuple[int, ...], dtype: np.dtype, selection: Selection | None) -> tuple[int, ...]:
    size = "×".join(map(str, shape))
    if dtype.kind not in "fiub":
        raise InputError(f"{name}: the voxels are {dtype}, not real numbers. Give a magnitude or tissue map.")
    # NIfTI keeps a vector's components on the fifth axis, and leaves the fourth at 1.
    further_sides = [side for side in shape[3:] if side != 1] or [1]
    if selection is None and further_sides != [1]:
        raise InputError(
            f"{name}: {size} is a time series or a stack, not one volume. Give one 3D scan, or if these are "
            "channels, name them with data.volumes and image.channels."
        )
    if selection and further_sides != [len(selection.stored)]:
        raise InputError(
            f"{name}: {size} is not the {len(selection.stored)} volume(s) that the recipe declares "
            f"({listing(selection.stored)}). Give a file that has them all, or correct data.volumes."
        )
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise InputError(f"{name}: {size} is a single slice or less. Give a 3D scan.")
    limits.check_image(name, shape, limits.VOXELS)
    return shape[:3]


def _oriented(name: str, voxels: np.ndarray, affine: np.ndarray) -> Volume:
    if not is_a_grid(affine):
        raise InputError(f"{name}: its affine does not describe a 3D grid. Repair the header.")
    if np.isinf(voxels).any():
        raise InputError(f"{name}: {np.isinf(voxels).sum()} voxels are infinite. Repair or remove the scan.")
    notes = {}
    blank = np.isnan(voxels)
    if blank.all():
        raise InputError(f"{name}: every voxel is NaN. Process the scan again, or remove its row.")
    if blank.any():
        voxels = np.where(blank, np.float32(0), voxels)
        notes["NaN voxels were set to 0."] = str(blank.sum())
    if voxels.min() == voxels.max():
        raise InputError(f"{name}: every voxel is {voxels.flat[0]:g}. Process the scan again, or remove its row.")
    turn = orientations.io_orientation(affine)
    turned = np.ascontiguousarray(orientations.apply_orientation(voxels, turn))
    turned_affine = affine @ orientations.inv_ornt_aff(turn, voxels.shape)
    return Volume(turned, turned_affine, notes, (voxels.shape, affine), name)
