"""Chooses a first grid for volumes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel.affines import voxel_sizes

from medkdu.errors import InputError
from medkdu.files import open_array
from medkdu.images.mri.volume_files import HeaderDefaults
from medkdu.images.mri.volumes import read_volume

_VOXELS_FOR_A_CPU = 80_000
# What a first look at a file takes for granted where its header is silent. The recipe asks for the truth.
STAND_IN = HeaderDefaults("LAS", (1.5, 1.5, 1.5))
_SIDE_MULTIPLE = 4


def small_grid(scans: Sequence[Path], as_cube: bool) -> tuple[list[int], float]:
    """Return a shape and spacing that take in the typical scan, at a size that two CPU cores can train on.

    Only a cube is sure to take in a scan whose axes may point anywhere.
    """
    extents_mm = []
    voxels_mm = []
    faults = []
    for path in scans:
        try:
            shape, voxel_mm = _shape_and_voxel_size(path)
        except InputError as error:
            faults.append(error)
            continue
        extents_mm.append(voxel_mm * shape)
        voxels_mm.append(voxel_mm)
    if not extents_mm:
        raise InputError(f"None of the {len(scans)} scans that were tried can be read. {faults[0]}")

    extent_mm = np.median(extents_mm, axis=0)
    if as_cube:
        extent_mm = np.full(3, extent_mm.max())
    finest_mm = np.median(voxels_mm, axis=0).min()
    affordable_mm = (extent_mm.prod() / _VOXELS_FOR_A_CPU) ** (1 / 3)
    spacing = max(0.1, round(float(max(finest_mm, affordable_mm)), 1))

    # Sides are rounded up to a multiple, unless they are only just past one.
    multiples = np.ceil(extent_mm / spacing / _SIDE_MULTIPLE - 0.1).clip(min=2)
    sides = (multiples * _SIDE_MULTIPLE).astype(int)
    return sides.tolist(), spacing


def _shape_and_voxel_size(path: Path) -> tuple[tuple[int, ...], np.ndarray]:
    if path.suffix.lower() == ".npy":
        return open_array(path).shape[-3:], np.array(STAND_IN.voxel_mm)
    volume = read_volume(path, STAND_IN)
    return volume.voxels.shape, voxel_sizes(volume.affine)
