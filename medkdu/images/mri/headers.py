"""Finds where a volume lies from its header, and passes over flaws that leave no doubt about that."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel import orientations

from medkdu.errors import InputError

# By the spatial bits of NIfTI's unit code, for metres and microns.
_MILLIMETRES = {1: 1000.0, 3: 0.001}
_SPATIAL_BITS = 0b111
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_MOST_ROUNDING = 0.01
# Analyze's `orient`: transverse, coronal and sagittal, and then each of them flipped. Programs disagree on the last.
_ANALYZE_AXES = {0: "LAS", 1: "LSA", 2: "ASL", 3: "LPS", 4: "LIA"}
_FLIPPED_SAGITTAL = 5


def assumed(axes: str) -> str:
    return f"the header gives no orientation, so {axes} was assumed. Check left and right."


def mend_quaternion(header: Any) -> bool:
    """Shorten a NIfTI quaternion that rounding has made longer than 1, and return whether it was."""
    length = float(np.linalg.norm([float(header[key]) for key in _QUATERNION]))
    if not 1 + abs(header.quaternion_threshold) / 4 < length < 1 + _MOST_ROUNDING:
        return False
    for key in _QUATERNION:
        header[key] = header[key] / length
    return True


def affine_of(path: Path, image: Any) -> tuple[np.ndarray, dict[str, str]]:
    """Return the affine in mm of an image that nibabel has opened, and notes on what was assumed."""
    if isinstance(image.header, nib.Nifti1Header):
        return _nifti_affine(image.header.copy())
    if isinstance(image.header, nib.AnalyzeHeader):
        return _analyze_affine(path, image)
    return np.array(image.affine), {}


def is_a_grid(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _nifti_affine(header: Any) -> tuple[np.ndarray, dict[str, str]]:
    """The sform if its code is set, then the qform, then the voxel sizes as LAS. That is nibabel's rule."""
    mend_quaternion(header)
    notes = {}
    affine = np.array(header.get_best_affine())
    qform = _qform(header)
    if not header["sform_code"] and not header["qform_code"]:
        notes[assumed("LAS")] = ""
    elif qform is not None and not is_a_grid(affine):
        affine = qform
        notes["the sform describes no grid, so the qform was used."] = ""
    elif qform is not None and not np.allclose(qform, affine, atol=0.01):
        notes["the qform and the sform disagree, so the sform was used."] = ""
    affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & _SPATIAL_BITS, 1.0)
    return affine, notes


def _qform(header: Any) -> np.ndarray | None:
    try:
        return header.get_qform(coded=True)[0]
    except ValueError:  # its quaternion is no rotation
        return None


def _analyze_affine(path: Path, image: Any) -> tuple[np.ndarray, dict[str, str]]:
    """nibabel takes every Analyze file for LAS, unless SPM has put a .mat file beside it."""
    affine = np.array(image.affine)
    code = int.from_bytes(image.header["orient"].tobytes())
    code -= ord("0") if chr(code) in "012345" else 0
    has_mat = "mat" in image.file_map and Path(image.file_map["mat"].filename).exists()
    if has_mat or code not in (*_ANALYZE_AXES, _FLIPPED_SAGITTAL) or code == 0:
        return affine, {assumed("LAS"): ""}
    if code == _FLIPPED_SAGITTAL:
        raise InputError(
            f'{path}: its orientation is "sagittal flipped", which programs read in different ways. Convert it to '
            "NIfTI with the program that wrote it."
        )
    axes = _ANALYZE_AXES[code]
    turn = np.zeros((4, 4))
    turn[3, 3] = 1
    for axis, (world_axis, sign) in enumerate(orientations.axcodes2ornt(tuple(axes))):
        turn[int(world_axis), axis] = sign * np.sign(affine[axis, axis])
    return turn @ affine, {f"by its Analyze orientation code it was read as {axes}. Check left and right.": ""}
