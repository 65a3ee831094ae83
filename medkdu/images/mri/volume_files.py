"""Reads the voxels and the affine of a volume's file, in each format that medkdu knows.

A flaw in a header is passed over if it leaves no doubt about where the volume lies. Left and right are never guessed.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from medkdu import limits
from medkdu.errors import InputError, listing
from medkdu.files import open_array, require_fetched
from medkdu.images import itk_files
from medkdu.images.quiet import no_warnings

_USUAL_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".mgz", ".mgh", ".npy")
# The second file of a format that has two, which names the volume as well.
SECOND_FILES = (".img", ".img.gz", ".rec", ".brik", ".brik.gz")

_BLOCK_BYTES = 2**22
_NIFTI = ((nib.Nifti1Header, nib.Nifti1Image), (nib.Nifti2Header, nib.Nifti2Image))
# By the spatial bits of NIfTI's unit code, for metres and microns.
_MILLIMETRES = {1: 1000.0, 3: 0.001}
_SPATIAL_BITS = 0b111
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_MOST_QUATERNION_ERROR = 0.01
# Analyze's `orient`. Most programs leave it at 0 whatever they write, and they disagree on what 5 means.
_ANALYZE_AXES = {1: "LSA", 2: "ASL", 3: "LPS", 4: "LIA"}
# The archives whose files have no orientation, and are known to be LAS: BHB, BIOBD and OpenBHB, and OASIS-1.
_BHB_ARRAY = re.compile(r"_t1mri_mwp1_|_preproc-cat12vbm_|bhb|biobd", re.IGNORECASE)
_CAT12_GRID = (121, 145, 121)
_OASIS_VOLUME = re.compile(r"OAS1_\d{4}_MR\d_.*_t88_")


class HeaderDefaults(NamedTuple):
    """The recipe's `data.orientation` and `data.voxel_mm`, which are used only where a header does not say."""

    orientation: str | None = None
    voxel_mm: tuple[float, ...] | None = None


class IncompleteHeaderError(InputError):
    """Neither a file nor the recipe says where its axes point, or how large its voxels are."""


def read_file(path: Path, defaults: HeaderDefaults, declared: tuple[str, ...] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Return a file's float32 voxels as (volumes, X, Y, Z), and their affine to RAS in mm.

    `declared` names the volumes of a 4D file. Without it, the file must hold one.
    """
    require_fetched(path)
    if not path.exists():
        raise InputError(f"{path}: no such file. Check the path.")
    read = next((read for suffix, read in READERS.items() if path.name.lower().endswith(suffix)), _read_with_nibabel)
    voxels, affine = read(path, defaults, declared)
    return np.moveaxis(voxels.reshape(*voxels.shape[:3], -1), 3, 0), affine


def _read_with_nibabel(
    path: Path, defaults: HeaderDefaults, declared: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    with _decoding(path):
        image, has_voxel_size = _open(path)
        dtype = image.get_data_dtype()
        _check_shape(path, image.shape, dtype, declared)
        if not isinstance(image, nib.Minc2Image):  # which is compressed inside
            claimed_bytes = math.prod(map(int, image.shape)) * dtype.itemsize
            _check_length(Path(image.file_map["image"].filename or path), claimed_bytes)
        voxels = image.get_fdata(dtype=np.float32)
        affine = _affine_in_mm(path, image, defaults)
        return voxels, affine if has_voxel_size else _with_voxel_size(path, affine, defaults)


def _read_with_itk(path: Path, defaults: HeaderDefaults, declared: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    voxels, affine, is_oriented = itk_files.read_itk_file(path)
    _check_shape(path, voxels.shape, voxels.dtype, declared)
    return voxels.astype(np.float32), affine if is_oriented else _with_orientation(path, affine, defaults)


# A reader takes the arguments of `read_file`, and calls `_check_shape` as early as it can. It returns float32 voxels
# of shape (X, Y, Z, ...), and their affine to RAS in mm.
READERS = {
    **dict.fromkeys((".nii", ".nii.gz", ".nii.bz2", ".hdr", ".hdr.gz", ".mgz", ".mgh"), _read_with_nibabel),
    **dict.fromkeys((".mnc", ".mnc.gz", ".par", ".head"), _read_with_nibabel),
    **dict.fromkeys(itk_files.SUFFIXES, _read_with_itk),
}
SUFFIXES = (*READERS, ".npy")


def prefer_usual_formats(scans: list[Path]) -> list[Path]:
    """Drop the files of rarer formats, unless those are all. Beside NIfTI, most are copies or segmentations."""
    rarer = tuple(suffix for suffix in SUFFIXES if suffix not in _USUAL_SUFFIXES)
    return [path for path in scans if not path.name.lower().endswith(rarer)] or scans


def read_array(
    path: Path, item: int, defaults: HeaderDefaults, declared: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """As `read_file`, for sample `item` of an .npy stack, or with -1 for an .npy file's only sample.

    A sample's channels, if it has any, come first. The affine is centred on the origin.
    """
    array = open_array(path)
    if item >= 0:
        array = array[item]
    while array.ndim > 3 and array.shape[0] == 1:
        array = array[0]
    shape = (*array.shape[-3:], *array.shape[:-3]) if declared else array.shape
    _check_shape(source_name(path, item), shape, array.dtype, declared)
    sides = shape[:3]

    orientation, voxel_mm = array_layout(path, sides, defaults)
    affine = _turned(np.diag([*voxel_mm, 1.0]), orientation)
    affine[:3, 3] = -affine[:3, :3] @ (np.array(sides) - 1) / 2
    return np.array(array, np.float32).reshape(-1, *sides), affine


def array_layout(path: Path, shape: tuple[int, ...], defaults: HeaderDefaults) -> tuple[str, tuple[float, ...]]:
    """Return the orientation and voxel size of an .npy file: the recipe's, or else those of a known archive."""
    orientation, voxel_mm = defaults
    if shape[-3:] == _CAT12_GRID and _BHB_ARRAY.search(path.name):
        orientation, voxel_mm = orientation or "LAS", voxel_mm or (1.5, 1.5, 1.5)
    if not (orientation and voxel_mm):
        raise IncompleteHeaderError(
            f"{path}: an .npy file has no orientation or voxel size. Give both in the recipe, as in "
            "data.orientation=LAS data.voxel_mm=1.5 (or pretrain_data's), or use NIfTI. nibabel.aff2axcodes gives "
            "the orientation of the scan that the array was made from."
        )
    return orientation, voxel_mm


def source_name(path: Path, item: int) -> str:
    """Return how messages name a file, or one sample of a stack."""
    return f"{path}, volume {item} (counting from 0)" if item >= 0 else str(path)


def _check_shape(source: object, shape: tuple[int, ...], dtype: np.dtype, declared: tuple[str, ...]) -> None:
    """Refuse what is not one volume of real numbers, or not as many as are `declared`."""
    size = "×".join(map(str, shape))
    if dtype.kind not in "fiub":
        raise InputError(f"{source}: the voxels are {dtype}, not real numbers. Give a magnitude or tissue map.")
    # NIfTI keeps a vector's components on the fifth axis, and leaves the fourth at 1.
    further_sides = [side for side in shape[3:] if side != 1] or [1]
    if not declared and further_sides != [1]:
        raise InputError(
            f"{source}: {size} is a time series or a stack, not one volume. Give one 3D scan, or if these are "
            "channels, name them with data.volumes and image.channels."
        )
    if declared and further_sides != [len(declared)]:
        raise InputError(
            f"{source}: {size} is not the {len(declared)} volume(s) that the recipe declares "
            f"({listing(declared)}). Give a file that has them all, or correct data.volumes."
        )
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise InputError(f"{source}: {size} is a single slice or less. Give a 3D scan.")
    limits.check_image(source, shape, limits.VOXELS)


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    """Silence nibabel's warnings, and turn its errors into an InputError that names the file."""
    try:
        with no_warnings:
            yield
    except InputError:
        raise
    except FileNotFoundError as error:
        require_fetched(Path(error.filename or path))
        raise InputError(f"{path}: its other file is missing ({error.filename or error}). Copy both.") from error
    except Exception as error:  # nibabel passes on whatever gzip, zlib and numpy raise
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: not a whole volume ({cause}). Export or copy it again.") from error


def _open(path: Path) -> tuple[Any, bool]:
    """Return the image and whether it gives a voxel size. First check what nibabel would act on while opening it."""
    with ImageOpener(str(path)) as file:
        start = file.read(nib.Nifti2Header.sizeof_hdr)
        size = 0
        while path.name.lower().endswith(".mnc.gz") and (block := file.read(_BLOCK_BYTES)):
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
        if header["magic"] == header.single_magic and _mend_quaternion(header):
            mended = header_class(header.binaryblock)
            return image_class(ArrayProxy(str(path), mended, mmap=False), None, mended), has_voxel_size
    return nib.load(path, mmap=False), has_voxel_size


def _check_length(path: Path, needed: int) -> None:
    """Refuse a file that is shorter than a large claim of its header. nibabel would first make room for it all."""
    if needed > limits.INFLATED_BYTES:
        with ImageOpener(str(path)) as file:
            while needed > 0 and (block := file.read(_BLOCK_BYTES)):
                needed -= len(block)
        if needed > 0:
            raise ValueError("it is shorter than its header claims")


def _affine_in_mm(path: Path, image: Any, defaults: HeaderDefaults) -> np.ndarray:
    """Return the affine in mm of an image that nibabel has opened."""
    if isinstance(image.header, nib.Nifti1Header):
        header = image.header.copy()
        _mend_quaternion(header)
        affine = _nifti_affine(path, header, defaults)
        affine[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) & _SPATIAL_BITS, 1.0)
        return affine
    if isinstance(image.header, nib.AnalyzeHeader):
        return _analyze_affine(path, image, defaults)
    return np.array(image.affine)


def _nifti_affine(path: Path, header: Any, defaults: HeaderDefaults) -> np.ndarray:
    """Return the sform if its code is set, and else the qform. A registration moves the sform, but never mirrors it."""
    affine = np.array(header.get_best_affine())
    if not header["sform_code"] and not header["qform_code"]:
        return _with_orientation(path, affine, defaults)
    qform = _qform(header)
    if qform is None or not is_a_grid(qform):
        return affine
    if not is_a_grid(affine):
        return qform
    if np.linalg.det(qform) * np.linalg.det(affine) > 0:
        return affine
    forms = {"".join(orientations.aff2axcodes(form)): form for form in (qform, affine)}
    if defaults.orientation not in forms:
        raise IncompleteHeaderError(
            f"{path}: its qform and sform are mirror images ({' and '.join(forms)}), so left and right are unknown. "
            "Set data.orientation to the right one of the two, or repair the header."
        )
    return forms[defaults.orientation]


def _qform(header: Any) -> np.ndarray | None:
    try:
        return header.get_qform(coded=True)[0]
    except ValueError:  # its quaternion is no rotation
        return None


def _mend_quaternion(header: Any) -> bool:
    """Shorten a NIfTI quaternion that rounding has made longer than 1, and return whether it was."""
    length = float(np.linalg.norm([float(header[key]) for key in _QUATERNION]))
    if not 1 + abs(header.quaternion_threshold) / 4 < length < 1 + _MOST_QUATERNION_ERROR:
        return False
    for key in _QUATERNION:
        header[key] = header[key] / length
    return True


def _analyze_affine(path: Path, image: Any, defaults: HeaderDefaults) -> np.ndarray:
    """Return an Analyze file's affine. nibabel takes each for LAS, unless SPM has put a .mat file beside it."""
    affine = np.array(image.affine)
    if "mat" in image.file_map and Path(image.file_map["mat"].filename).exists():
        return affine
    code = int.from_bytes(image.header["orient"].tobytes())
    code -= ord("0") if chr(code) in "012345" else 0
    return _turned(affine, _ANALYZE_AXES[code]) if code in _ANALYZE_AXES else _with_orientation(path, affine, defaults)


def _with_orientation(path: Path, affine: np.ndarray, defaults: HeaderDefaults) -> np.ndarray:
    """Return the affine of a file whose header has no orientation, turned as the recipe says."""
    axes = defaults.orientation or ("LAS" if _OASIS_VOLUME.match(path.name) else None)
    if axes is None:
        raise IncompleteHeaderError(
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


def _with_voxel_size(path: Path, affine: np.ndarray, defaults: HeaderDefaults) -> np.ndarray:
    """Return the affine of a file whose header has no voxel size, for which nibabel has put 1 mm."""
    if defaults.voxel_mm is None:
        raise IncompleteHeaderError(f"{path}: its header gives no voxel size. Set data.voxel_mm, or repair the header.")
    return affine @ np.diag([*(defaults.voxel_mm / voxel_sizes(affine)), 1])


def is_a_grid(affine: np.ndarray) -> bool:
    """Return whether an affine spans three dimensions."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)
