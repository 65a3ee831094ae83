"""Reads an MR series from DICOM, as a folder of slices or one enhanced multi-frame file, and the site in its tags."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from medkdu import limits
from medkdu.data.preprocessing import read_each
from medkdu.errors import InputError, listing
from medkdu.files import require_fetched
from medkdu.images.dicom import decoding, is_dicom, may_be_an_image, open_dicom, stored_values
from medkdu.images.itk_files import LPS_TO_RAS
from medkdu.images.mri import volume_files

_OVERVIEW = {"LOCALIZER", "PROJECTION IMAGE"}
_NOTES = (".txt", ".json", ".xml", ".csv", ".tsv", ".pdf")
_CONVERT = "Export one anatomical series again, or convert it with dcm2niix."

_HOSPITAL = ("InstitutionName",)
_SCANNER = ("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber")
# What anonymisers leave in a tag.
_BLANKED = re.compile(r"anon\w*|removed|unknown|none|n/?a|de-?identified|x+|[\W_]*", re.IGNORECASE)


@dataclass(frozen=True)
class _Slice:
    """Where one slice lies, and how its values are scaled. `steps` (2, 3) lead to the next column and row, in mm."""

    position: np.ndarray
    steps: np.ndarray
    slope: float
    intercept: float


def is_series(path: Path) -> bool:
    """Return whether a path is read as DICOM: any folder, or a DICOM file."""
    return path.is_dir() or (not path.name.lower().endswith(volume_files.SUFFIXES) and is_dicom(path))


def read_series(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels by column, row and slice, and their affine to RAS. Only positions decide the order."""
    files = _open(path)
    with decoding(path):
        slices = [frame for file in files for frame in _slices(path, file)]
        sizes = {(file.Columns, file.Rows) for file in files}
        if len(sizes) > 1 or any(np.abs(x.steps - slices[0].steps).max() > 1e-3 for x in slices):
            raise InputError(f"{path}: its slices differ in size or direction, as a localiser's do. {_CONVERT}")
        shape = (*sizes.pop(), len(slices))
        limits.check_image(path, shape, limits.VOXELS)
        order, step = _stack(path, slices)
    voxels = np.empty(shape, np.float32)
    places = zip(order.argsort(), slices, strict=True)
    while files:
        file = files.pop(0)  # so that its decoded pixels are freed
        with decoding(Path(file.filename)):
            for pixels in stored_values(file).reshape(-1, file.Rows, file.Columns):
                place, frame = next(places)
                voxels[:, :, place] = pixels.T * frame.slope + frame.intercept
    affine = np.eye(4)
    affine[:3] = np.column_stack([*slices[0].steps, step, slices[order[0]].position])
    return voxels, LPS_TO_RAS @ affine


def _open(path: Path) -> list[Any]:
    """Open the files of one series. Those without pixels, such as reports, are passed over, and so is a second copy."""
    for name in _visible_files(path):
        if name.suffix.lower() not in _NOTES:  # a slice that was not fetched cannot be told by its content
            require_fetched(name)
    files = {}
    for name in _dicom_files(path) if path.is_dir() else [path]:
        with decoding(name):
            file = open_dicom(name)
            if "PixelData" in file:
                files[file.get("SOPInstanceUID") or name, str(file.get("ImagePositionPatient"))] = file
            elif _should_have_pixels(file):
                raise ValueError("it has no pixels")
    if not files:
        raise InputError(f"{path}: {_why_no_image(path)}")
    # Some scanners put one picture of where the slices were planned into the series itself.
    overviews = [key for key, file in files.items() if _OVERVIEW.intersection(file.get("ImageType") or ())]
    if len(overviews) == 1 and len(files) > 2:
        del files[overviews[0]]
    series = {x.get("SeriesInstanceUID"): x.get("SeriesDescription") or "unnamed" for x in files.values()}
    if len(series) > 1:
        raise InputError(
            f"{path}: it holds {len(series)} series ({listing(series.values())}). Give the folder of one series."
        )
    for file in files.values():
        if "MOSAIC" in (file.get("ImageType") or ""):
            raise InputError(f"{path}: this is a mosaic of a time series, not an anatomical scan. {_CONVERT}")
        if file.get("SamplesPerPixel", 1) != 1:
            raise InputError(f"{path}: this is a colour picture, not a scan. {_CONVERT}")
    return list(files.values())


def _dicom_files(folder: Path) -> list[Path]:
    return [path for path in _visible_files(folder) if may_be_an_image(path.name) and is_dicom(path)]


def _visible_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if not path.name.startswith(".")]


def _should_have_pixels(file: Any) -> bool:
    kind = file.get("SOPClassUID") or file.file_meta.get("MediaStorageSOPClassUID")
    return not kind or "Image" in kind.name


def _why_no_image(path: Path) -> str:
    names = [file.name.lower() for file in _visible_files(path)]
    if any(name.endswith(volume_files.SUFFIXES) for name in names):
        return (
            f"a folder is read as one DICOM series, and this one holds volumes. Give the files, as in {path}/*.nii.gz."
        )
    if any(name.endswith((".gz", ".zip", ".bz2", ".tar", ".tgz")) for name in names):
        return "its files are packed. Unpack them first."
    return "there is no DICOM image here. Give a series' folder, or a NIfTI file."


def _slices(path: Path, file: Any) -> Iterator[_Slice]:
    """Yield each frame's slice. A tag is sought in the frame's own groups, the shared ones, and then the file."""
    frames = file.get("PerFrameFunctionalGroupsSequence", [{}])
    shared = file.get("SharedFunctionalGroupsSequence") or ()

    def value(frame: Any, group: str, keyword: str) -> Any:
        homes = [item for groups in (frame, *shared) for item in groups.get(group, ())]
        return next((home.get(keyword) for home in (*homes, file) if home.get(keyword) not in (None, "")), None)

    for frame in frames:
        position = value(frame, "PlanePositionSequence", "ImagePositionPatient")
        cosines = value(frame, "PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = value(frame, "PixelMeasuresSequence", "PixelSpacing")
        if not (position and cosines and spacing) or len(frames) != int(file.get("NumberOfFrames") or 1):
            raise InputError(f"{path}: its header does not say where each slice lies. {_CONVERT}")
        slope = value(frame, "PixelValueTransformationSequence", "RescaleSlope")
        intercept = value(frame, "PixelValueTransformationSequence", "RescaleIntercept")
        steps = np.array(cosines, float).reshape(2, 3) * np.array(spacing, float)[::-1, None]
        yield _Slice(np.array(position, float), steps, float(slope or 1), float(intercept or 0))


def _stack(path: Path, slices: list[_Slice]) -> tuple[np.ndarray, np.ndarray]:
    """Return the slices' order, and the step in mm from one to the next."""
    if len(slices) < 2:
        raise InputError(f"{path}: this is a single slice. Give the folder that holds the whole series.")
    positions = np.array([x.position for x in slices])
    normal = np.cross(*slices[0].steps)
    heights = positions @ normal / np.linalg.norm(normal)
    order = heights.argsort()
    gaps = np.diff(heights[order])
    moves = np.diff(positions[order], axis=0)
    if gaps.min() < 1e-3:
        raise InputError(f"{path}: several slices lie at one place, as in a time series or several echoes. {_CONVERT}")
    if np.abs(moves - moves[gaps.argmin()]).max() > 0.05 * gaps.min() + 0.01:
        raise InputError(
            f"{path}: a slice is missing, or they are unevenly spaced: the gap after slice {gaps.argmax() + 1} is "
            f"{gaps.max():.3g} mm, and the least is {gaps.min():.3g}. Copy the whole series again."
        )
    return order, moves.mean(0)


def sites_in_tags(paths: Sequence[Path]) -> tuple[list[str], tuple[str, ...]]:
    """Return each scan's site, or "" where it names none, and the tags that were used.

    That is the hospital if any scan names one, and else the scanner. One hospital then has one name in every cohort.
    """
    headers = [{} if isinstance(tags, InputError) else tags for tags in read_each(_site_tags, paths)]
    keywords = _HOSPITAL if any(keyword in tags for tags in headers for keyword in _HOSPITAL) else _SCANNER
    return [" ".join(tags[keyword] for keyword in keywords if keyword in tags) for tags in headers], keywords


def _site_tags(path: Path) -> dict[str, str]:
    if not is_series(path):
        return {}
    files = _dicom_files(path) if path.is_dir() else [path]
    if not files:
        return {}
    with decoding(files[0]):
        header = open_dicom(files[0])
        tags = {keyword: str(header.get(keyword) or "").strip() for keyword in (*_HOSPITAL, *_SCANNER)}
    return {keyword: text for keyword, text in tags.items() if not _BLANKED.fullmatch(text)}
