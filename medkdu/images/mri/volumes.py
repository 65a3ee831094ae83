"""Loads a sample's volumes, from files, an array or a DICOM series, checked and turned to RAS."""

import zlib
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.affines import voxel_sizes
from nibabel.openers import ImageOpener

from medkdu.data.channels import Files, each_file, files_as_text
from medkdu.data.preprocessing import Channel, Facts, Scan
from medkdu.errors import InputError, listing
from medkdu.images.mri.dicom_series import is_series, read_series
from medkdu.images.mri.volume_files import HeaderDefaults, is_a_grid, read_array, read_file, source_name
from medkdu.recipe.data_keys import Data, Image

# How the description in a NIfTI header starts, in the tissue maps that `medkdu prepare` writes.
OUR_MAPS = "medkdu tissue maps"
# A scan that is narrower than this share of the recipe's grid has a wrong unit.
_LEAST_SHARE_OF_THE_GRID = 1 / 50


@dataclass(frozen=True)
class Volume:
    """One volume as it was read.

    Attributes:
        voxels: Finite float32, with axes toward right, anterior and superior.
        affine: From those axes to mm.
        notes: Each warning, with a detail such as a count.
        own_grid: The shape and affine that the file has.
        source: Where it was read from, for messages.
    """

    voxels: np.ndarray
    affine: np.ndarray
    notes: dict[str, str]
    own_grid: tuple[tuple[int, ...], np.ndarray]
    source: str


def load(path: Files, item: int, data: Data, image: Image) -> Scan:
    """Read each channel of a sample, turned to RAS and on its own grid."""
    files = each_file(path)
    names = image.channels or ("",)
    _check_files(files, data, image)
    if image.finds_brain and is_our_map(files[0]):
        raise InputError(
            f"{files[0]}: this is a tissue map that medkdu has prepared already. Give the T1-weighted scan, or for a "
            "study of such maps use the recipe.yaml that was written with them."
        )
    volumes = [volume for file in files for volume in _read_channels(file, item, data, image)]

    for volume in volumes:
        _refuse_tiny_scan(volume, image)
    channels = tuple(
        Channel(volume.source, volume.voxels, volume.affine, name) for volume, name in zip(volumes, names, strict=True)
    )
    scan = Scan(
        channels,
        own_grid=volumes[0].own_grid,
        has_position=not _is_array(files[0]),
        facts=Facts(is_our_map=is_our_map(files[0]), voxel_mm=" with ".join(map(_voxel_in_words, volumes))),
    )
    for channel, volume in zip(channels, volumes, strict=True):
        for note, detail in volume.notes.items():
            scan = scan.with_note(note, detail, channel)
    for first, second in combinations(channels, 2):
        if np.array_equal(first.values, second.values):
            raise InputError(
                f"{files_as_text(files)}: the channels {first.name} and {second.name} are the same image. "
                "Give each its own."
            )
    return scan


def read_volume(path: Path, defaults: HeaderDefaults | None = None) -> Volume:
    """Read a file that holds one volume, or a DICOM series."""
    if is_series(path):
        return _to_ras(str(path), *read_series(path))
    voxels, affine = read_file(path, defaults or HeaderDefaults())
    return _to_ras(str(path), voxels[0], affine)


def _read_channels(path: Path, item: int, data: Data, image: Image) -> list[Volume]:
    """Read a file's only volume, or those that `image.channels` takes from a 4D file."""
    defaults = HeaderDefaults(data.orientation, data.voxel_mm)
    if _is_array(path):
        source = source_name(path, item)
        voxels, affine = read_array(path, item, defaults, data.volumes)
        if not data.volumes:
            return [_to_ras(source, voxels[0], affine)]
    elif not data.volumes:
        return [read_volume(path, defaults)]
    elif is_series(path):
        raise InputError(f"{path}: a DICOM series is one volume, and the recipe declares 4D files. Give a 4D file.")
    else:
        source = str(path)
        voxels, affine = read_file(path, defaults, data.volumes)
    return [_to_ras(f"{source}, channel {name}", voxels[data.volumes.index(name)], affine) for name in image.channels]


def _to_ras(name: str, voxels: np.ndarray, affine: np.ndarray) -> Volume:
    """Check a volume's values, set any NaN to 0, and flip and swap its axes to RAS. Nothing is interpolated."""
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


def is_our_map(path: Path) -> bool:
    """Return whether a file holds tissue maps from `medkdu prepare`. Its reader says what is wrong with a bad one."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        return False
    try:
        with ImageOpener(path) as file:
            return OUR_MAPS.encode() in file.read(nib.Nifti1Header.sizeof_hdr)
    except (OSError, EOFError, zlib.error):
        return False


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _check_files(files: tuple[Path, ...], data: Data, image: Image) -> None:
    if data.volumes and len(files) > 1:
        raise InputError(
            f"{files_as_text(files)}: the recipe takes one 4D file, of {listing(data.volumes)}. Give that file."
        )
    if not data.volumes and len(files) != max(1, len(image.channels)):
        wanted = f"a file for each of the channels {listing(image.channels)}" if image.channels else "one file"
        raise InputError(
            f"{files_as_text(files)}: the recipe takes {wanted}, and this is {len(files)}. Check the files."
        )
    if len(set(map(_is_array, files))) > 1:
        raise InputError(
            f"{files_as_text(files)}: an .npy file has no position, so it cannot be laid over the others. "
            "Use one format."
        )


def _refuse_tiny_scan(volume: Volume, image: Image) -> None:
    """Refuse a scan whose header has the wrong unit, which makes a head a thousandth of its size."""
    width = (voxel_sizes(volume.affine) * volume.voxels.shape).max()
    grid_width = np.multiply(image.spacing, image.shape).max()
    if width < max(min(image.spacing), _LEAST_SHARE_OF_THE_GRID * grid_width):
        raise InputError(
            f"{volume.source}: by its header the scan is {width:.2g} mm wide, and the recipe's grid is "
            f"{grid_width:.3g} mm. Correct the header's unit or voxel size, or else image.spacing."
        )


def _voxel_in_words(volume: Volume) -> str:
    return "×".join(f"{size:.1f}" for size in voxel_sizes(volume.affine))
