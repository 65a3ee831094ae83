"""Chooses a first grid for volumes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel.affines import voxel_sizes

from medkdu.errors import InputError
from medkdu.files import open_array
from medkdu.images.mri.volumes import read_volume

_VOXELS_FOR_A_CPU = 80_000
_ARRAY_VOXEL_MM = 1.5  # an .npy file does not say, and the written recipe assumes this too
_SIDE_MULTIPLE = 4


def small_grid(scans: Sequence[Path]) -> tuple[list[int], float]:
    """Return a shape and spacing that take in the typical scan, at a size that two CPU cores can train on."""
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
    finest_mm = np.median(voxels_mm, axis=0).min()
    affordable_mm = (extent_mm.prod() / _VOXELS_FOR_A_CPU) ** (1 / 3)
    spacing = max(0.1, round(float(max(finest_mm, affordable_mm)), 1))

    # Sides are rounded up to a multiple, unless they are only just past one.
    multiples = np.ceil(extent_mm / spacing / _SIDE_MULTIPLE - 0.1).clip(min=2)
    sides = (multiples * _SIDE_MULTIPLE).astype(int)
    return sides.tolist(), spacing


def _shape_and_voxel_size(path: Path) -> tuple[tuple[int, ...], np.ndarray]:
    if path.suffix.lower() == ".npy":
        return open_array(path).shape[-3:], np.full(3, _ARRAY_VOXEL_MM)
    volume = read_volume(path)
    return volume.voxels.shape, voxel_sizes(volume.affine)
