"""From a sample's files to a volume on the recipe's grid, and from that grid back to the file's."""

from itertools import combinations
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes

from medkdu.data.channels import Files, each_file, shown
from medkdu.data.facts import Facts
from medkdu.data.modality import Prepared, run_steps
from medkdu.data.preprocessing import Channel, Scan
from medkdu.errors import InputError, listing
from medkdu.images.mri.anatomy import warps
from medkdu.images.mri.headers import Stated
from medkdu.images.mri.steps import steps
from medkdu.images.mri.volumes import Selection, Volume, is_our_map, read_array, read_channels, read_volume
from medkdu.recipe.sections.data import Data
from medkdu.recipe.sections.image import Image

_LEAST_SHARE_OF_THE_GRID = 1 / 50


def prepare(path: Files, item: int, data: Data, image: Image) -> Prepared:
    return run_steps(steps(image), load(path, item, data, image), image)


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
    selection = Selection(data.volumes, image.channels) if data.volumes else None
    volumes = [volume for file in files for volume in _read(file, item, data, selection)]

    for volume in volumes:
        _refuse_a_speck(volume, image)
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
                f"{shown(files)}: the channels {first.name} and {second.name} are the same image. Give each its own."
            )
    return scan


def to_own_space(values: np.ndarray, prepared: Prepared) -> nib.Nifti1Image:
    """Put a map on the recipe's grid back on the voxels of the scan's file, or of its first channel's."""
    from nibabel.processing import resample_from_to

    assert prepared.affine is not None
    assert prepared.own_grid is not None
    if prepared.warp:
        voxels = warps.to_scan(Channel("map", values, prepared.affine), prepared.warp, prepared.own_grid)
        placed = nib.Nifti1Image(voxels, prepared.own_grid[1])
    else:
        placed = resample_from_to(nib.Nifti1Image(values, prepared.affine), prepared.own_grid, order=1)
    placed.header.set_xyzt_units("mm")
    return placed


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _check_files(files: tuple[Path, ...], data: Data, image: Image) -> None:
    if data.volumes and len(files) > 1:
        raise InputError(f"{shown(files)}: the recipe takes one 4D file, of {listing(data.volumes)}. Give that file.")
    if not data.volumes and len(files) != max(1, len(image.channels)):
        wanted = f"a file for each of the channels {listing(image.channels)}" if image.channels else "one file"
        raise InputError(f"{shown(files)}: the recipe takes {wanted}, and this is {len(files)}. Check the files.")
    if len(set(map(_is_array, files))) > 1:
        raise InputError(
            f"{shown(files)}: an .npy file has no position, so it cannot be laid over the others. Use one format."
        )


def _refuse_a_speck(volume: Volume, image: Image) -> None:
    """A header whose unit is wrong makes a head a thousandth of its size."""
    width = (voxel_sizes(volume.affine) * volume.voxels.shape).max()
    grid_width = np.multiply(image.spacing, image.shape).max()
    if width < max(min(image.spacing), _LEAST_SHARE_OF_THE_GRID * grid_width):
        raise InputError(
            f"{volume.source}: by its header the scan is {width:.2g} mm wide, and the recipe's grid is "
            f"{grid_width:.3g} mm. Correct the header's unit or voxel size, or else image.spacing."
        )


def _read(path: Path, item: int, data: Data, selection: Selection | None) -> list[Volume]:
    if _is_array(path):
        return read_array(path, item, data.orientation, data.voxel_mm, selection)
    stated = Stated(data.orientation, data.voxel_mm)
    return read_channels(path, selection, stated) if selection else [read_volume(path, stated)]


def _voxel_in_words(volume: Volume) -> str:
    return "×".join(f"{size:.1f}" for size in voxel_sizes(volume.affine))
