"""Finds where a volume lies from its header, and passes over flaws that leave no doubt about that."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.affines import voxel_sizes

from medkdu.errors import InputError

# By the spatial bits of NIfTI's unit code, for metres and microns.
_MILLIMETRES = {1: 1000.0, 3: 0.001}
_SPATIAL_BITS = 0b111
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_MOST_ROUNDING = 0.01
# Analyze's `orient`. Most programs leave it at 0 whatever they write, and they disagree on what 5 means.
_ANALYZE_AXES = {1: "LSA", 2: "ASL", 3: "LPS", 4: "LIA"}
# The archives whose files have no orientation, and are known to be LAS: BHB, BIOBD and OpenBHB, and OASIS-1.
_BHB_ARRAY = re.compile(r"_t1mri_mwp1_|_preproc-cat12vbm_|bhb|biobd", re.IGNORECASE)
_CAT12_GRID = (121, 145, 121)
_OASIS_VOLUME = re.compile(r"OAS1_\d{4}_MR\d_.*_t88_")


class Stated(NamedTuple):
    """What the recipe says of the files whose headers do not: `data.orientation` and `data.voxel_mm`."""

    orientation: str | None = None
    voxel_mm: tuple[float, ...] | None = None


class UndescribedError(InputError):
    """Neither a file nor the recipe says where its axes point, or how large its voxels are."""


def array_layout(path: Path, shape: tuple[int, ...], stated: Stated) -> tuple[str, tuple[float, ...]]:
    """Return the orientation and voxel size of an .npy file: the recipe's, or else those of a known archive."""
    orientation, voxel_mm = stated
    if shape[-3:] == _CAT12_GRID and _BHB_ARRAY.search(path.name):
        orientation, voxel_mm = orientation or "LAS", voxel_mm or (1.5, 1.5, 1.5)
    if not (orientation and voxel_mm):
        raise UndescribedError(
            f"{path}: an .npy file has no orientation or voxel size. Give both in the recipe, as in "
            "data.orientation=LAS data.voxel_mm=1.5 (or pretrain_data's), or use NIfTI. nibabel.aff2axcodes gives "
            "the orientation of the scan that the array was made from."
        )
    return orientation, voxel_mm


def as_stated(path: Path, affine: np.ndarray, stated: Stated) -> np.ndarray:
    """Return the affine of a file whose header has no orientation, turned as the recipe says."""
    axes = stated.orientation or ("LAS" if _OASIS_VOLUME.match(path.name) else None)
    if axes is None:
        raise UndescribedError(
            f"{path}: its header gives no orientation, and a guess could swap left and right. Say where its axes "
            "point, as in data.orientation=RAS (or pretrain_data's), or write that into the header."
        )
    return _turned(affine, axes)


def _turned(affine: np.ndarray, axes: str) -> np.ndarray:
    """Return a diagonal affine with its axes pointing as `axes` says."""
    turn = np.zeros((4, 4))
    turn[3, 3] = 1
    for axis, (world_axis, sign) in enumerate(orientations.axcodes2ornt(tuple(axes))):
        turn[int(world_axis), axis] = sign * np.sign(affine[axis, axis])
    return turn @ affine


def with_voxel_size(path: Path, affine: np.ndarray, stated: Stated) -> np.ndarray:
    """Return the affine of a file whose header has no voxel size, for which nibabel has put 1 mm."""
    if stated.voxel_mm is None:
        raise UndescribedError(f"{path}: its header gives no voxel size. Set data.voxel_mm, or repair the header.")
    return affine @ np.diag([*(stated.voxel_mm / voxel_sizes(affine)), 1])


def mend_quaternion(header: Any) -> bool:
    """Shorten a NIfTI quaternion that rounding has made longer than 1, and return whether it was."""
    length = float(np.linalg.norm([float(header[key]) for key in _QUATERNION]))
    if not 1 + abs(header.quaternion_threshold) / 4 < length < 1 + _MOST_ROUNDING:
        return False
    for key in _QUATERNION:
        header[key] = header[key] / length
    return True


def affine_of(path: Path, image: Any, stated: Stated) -> np.ndarray:
    """Return the affine in mm of an image that nibabel has opened."""
    if isinstance(image.header, nib.Nifti1Header):
        header = image.header.copy()
        mend_quaternion(header)
        affine = _nifti_affine(path, header, stated)
        affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & _SPATIAL_BITS, 1.0)
        return affine
    if isinstance(image.header, nib.AnalyzeHeader):
        return _analyze_affine(path, image, stated)
    return np.array(image.affine)


def is_a_grid(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _nifti_affine(path: Path, header: Any, stated: Stated) -> np.ndarray:
    """The sform if its code is set, and else the qform. A registration moves the sform, but never mirrors it."""
    affine = np.array(header.get_best_affine())
    if not header["sform_code"] and not header["qform_code"]:
        return as_stated(path, affine, stated)
    qform = _qform(header)
    if qform is None or not is_a_grid(qform):
        return affine
    if not is_a_grid(affine):
        return qform
    if np.linalg.det(qform) * np.linalg.det(affine) > 0:
        return affine
    forms = {"".join(orientations.aff2axcodes(form)): form for form in (qform, affine)}
    if stated.orientation not in forms:
        raise UndescribedError(
            f"{path}: its qform and sform are mirror images ({' and '.join(forms)}), so left and right are unknown. "
            "Set data.orientation to the right one of the two, or repair the header."
        )
    return forms[stated.orientation]


def _qform(header: Any) -> np.ndarray | None:
    try:
        return header.get_qform(coded=True)[0]
    except ValueError:  # its quaternion is no rotation
        return None


def _analyze_affine(path: Path, image: Any, stated: Stated) -> np.ndarray:
    """nibabel takes every Analyze file for LAS, unless SPM has put a .mat file beside it."""
    affine = np.array(image.affine)
    if "mat" in image.file_map and Path(image.file_map["mat"].filename).exists():
        return affine
    code = int.from_bytes(image.header["orient"].tobytes())
    code -= ord("0") if chr(code) in "012345" else 0
    return _turned(affine, _ANALYZE_AXES[code]) if code in _ANALYZE_AXES else as_stated(path, affine, stated)
