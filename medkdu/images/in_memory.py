"""Writes a scan that is held in memory to a file, so that it gets the same reader and checks as any other.

A scan is a path, an array or tensor with its channels first, MONAI's MetaTensor, a TorchIO image or subject, a nibabel
image, or a PIL image. A Dataset's item may also be a dict with the scan under "image", or a tuple that starts with it.
"""

import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import PIL.Image
import torch
from nibabel.affines import from_matvec
from nibabel.spatialimages import SpatialImage
from PIL import ExifTags, ImageOps

from medkdu.data import channels
from medkdu.data.channels import Files
from medkdu.data.tables.headers import find_column
from medkdu.errors import InputError, listing
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.schema import Config

_KINDS = "a path, a tensor, a MetaTensor, a TorchIO subject, or a nibabel or PIL image"
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


def each_scan(scans: Any, name: str) -> Iterator[Any]:
    """Yield the scans of a list, a batch, a Series or a torch Dataset. `name` is for messages."""
    is_one = isinstance(scans, str | os.PathLike | SpatialImage | PIL.Image.Image | Mapping)
    if is_one or not (isinstance(scans, Iterable) or hasattr(scans, "__len__")):
        raise InputError(f"{name} is one {type(scans).__name__}. Give a list, with {_KINDS} for each scan.")
    if hasattr(scans, "to_numpy"):  # a DataFrame would iterate over its headers
        yield from scans.to_numpy()
    elif hasattr(scans, "__getitem__") and not isinstance(scans, torch.utils.data.IterableDataset):
        for position in range(len(scans)):
            yield scans[position]
    else:
        yield from scans


def parts_of(scan: Any, names: tuple[str, ...], place: str) -> list[Any]:
    """Return the one path or image that an item holds, or one for each of the channels that have these `names`."""
    if _is_torchio(scan, "Subject"):
        images = scan.get_images_dict(intensity_only=True)
        return list(images.values()) if len(images) == 1 else _by_name(images, names, place)
    if isinstance(scan, Mapping) and not _is_torchio(scan, "Image"):
        return [part for each in _by_name(scan, names, place) for part in parts_of(each, names, place)]
    if isinstance(scan, tuple) and len(scan) == 2 and _is_a_label(scan[1], may_be_a_channel=len(names) == 2):
        return parts_of(scan[0], names, place)
    is_a_row = isinstance(scan, list | tuple) or (isinstance(scan, np.ndarray) and scan.dtype.kind in "OU")
    parts = list(scan) if is_a_row else [scan]
    for part in parts:
        is_array = isinstance(part, np.ndarray | torch.Tensor)
        if not (_is_path(part) or is_array or isinstance(part, SpatialImage | PIL.Image.Image) or _is_torchio(part)):
            raise InputError(f"{place} holds a {type(part).__name__}. Give {_KINDS} for each scan.")
    return [Path(part).expanduser() if _is_path(part) else part for part in parts]


def _by_name(images: Mapping[str, Any], names: tuple[str, ...], place: str) -> list[Any]:
    keys = [find_column(map(str, images), name) for name in names]
    if names and all(keys):
        return [images[key] for key in keys if key]
    if "image" not in images:
        wanted = f'"image", or each for its channel ({listing(names)})' if names else '"image"'
        raise InputError(f"{place} holds {listing(images)}. Call the scan {wanted}.")
    return [images["image"]]


def _is_a_label(value: Any, may_be_a_channel: bool) -> bool:
    """Return whether the second of a pair is a number or a vector, or a segmentation."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim < 2 or not may_be_a_channel
    return isinstance(value, Number)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_torchio(value: Any, kind: str = "Image") -> bool:
    """Tell this without importing TorchIO. Whoever holds one of its objects has imported it."""
    return "torchio" in sys.modules and isinstance(value, getattr(sys.modules["torchio"], kind))


@contextmanager
def temporary_files(parts: list[Any], config: Config, place: str) -> Iterator[Files]:
    """Yield the files of a scan for a trained model. An InputError about them comes out with `place` instead."""
    with tempfile.TemporaryDirectory() as folder:
        placed = [_on_the_grid(part, config) for part in parts]
        try:
            yield channels.as_files(write_scan(placed, Path(folder, "scan"), config.data, config, place))
        except InputError as error:
            raise InputError(re.sub(rf"{re.escape(folder)}\S*\w", lambda _: place, str(error))) from error


def _on_the_grid(part: Any, config: Config) -> Any:
    """Give a bare volume the model's own grid, if it has that shape and it cannot matter whether it is prepared."""
    image = config.image
    is_bare = (isinstance(part, np.ndarray | torch.Tensor) or _is_torchio(part)) and _affine_of(part) is None
    if not (is_bare and config.traits.is_volume and tuple(part.shape[-3:]) == image.shape):
        return part
    if (config.data.orientation and config.data.voxel_mm) or image.needs_anatomy or image.smooth_mm:
        return part
    warnings.warn(
        "A tensor has no affine, so it is taken to lie on the model's grid, with its axes toward right, anterior and "
        "superior. If it does not, give a MetaTensor.",
        stacklevel=2,
    )
    corner = np.array(image.centre or (0, 0, 0)) - np.multiply(image.spacing, np.array(image.shape) // 2)
    return _as_nifti(_numbers(part), from_matvec(np.diag(image.spacing), corner))


def write_scan(parts: list[Any], stem: Path, data: Data, config: Config, place: str) -> list[Path]:
    """Write what `parts_of` gave to files whose names start with `stem`. Return those that a table would list."""
    names = config.image.channels
    if config.traits.is_volume:
        parts = [part if isinstance(part, Path) else as_volume(part, place) for part in parts]
        if channels.in_separate_files(data, config.image) and len(parts) == 1:
            parts = _split_channels(parts[0])
    _check_count(parts, data, config.image, place)
    paths = []
    for number, part in enumerate(parts):
        own = stem.with_name(f"{stem.name}_{names[number]}") if len(parts) > 1 else stem
        if isinstance(part, Path):
            paths.append(part)
        elif config.traits.is_volume:
            paths.append(_write_volume(part, own, data, place))
        else:
            paths.append(_write_picture(part, own, place))
    return paths


def _check_count(parts: list[Any], data: Data, image: Image, place: str) -> None:
    """Refuse a scan that lacks a channel, or whose files are named for the channels in another order."""
    names = image.channels
    if not channels.in_separate_files(data, image):
        if len(parts) != 1:
            raise InputError(f"{place} has {len(parts)} entries. Give one path or image for each scan.")
        return
    if len(parts) != len(names):
        raise InputError(
            f"{place} has {len(parts)} file(s), and the model takes one for each of the channels {listing(names)}. "
            "Give a row of them for each scan, in that order."
        )
    for part, name in zip(parts, names, strict=True):
        path = Path(part.get_filename() or "") if isinstance(part, SpatialImage) else part
        named_for = [each for each in names if isinstance(path, Path) and channels.is_named_for(path, each)]
        if named_for and name not in named_for:
            raise InputError(
                f"{place}: {path} stands in the place of the channel {name}. Give them in the order {listing(names)}."
            )


def as_volume(scan: Any, place: str) -> SpatialImage | np.ndarray:
    """Return a nibabel image, or an array with its channels first if the scan has no affine."""
    if isinstance(scan, SpatialImage):
        return scan
    voxels = _numbers(scan)
    if voxels.ndim not in (3, 4):
        raise InputError(f"{place} has the shape {voxels.shape}, and the model takes volumes. Give (C, X, Y, Z).")
    affine = _affine_of(scan)
    return voxels if affine is None else _as_nifti(voxels, affine)


def _affine_of(scan: Any) -> np.ndarray | None:
    """Return the affine to RAS, or None. MONAI and TorchIO give the identity to whatever has none."""
    if not hasattr(scan, "affine"):
        return None
    affine, meta = _numbers(scan.affine).astype(float), getattr(scan, "meta", {})
    file = str(meta.get("filename_or_obj") or getattr(scan, "path", None) or "")
    has_a_header = file and not file.lower().endswith((".npy", ".npz"))
    if not has_a_header and np.array_equal(affine, np.eye(4)):
        return None
    return _LPS_TO_RAS @ affine if meta.get("space") == "LPS" else affine


def _numbers(array: Any) -> np.ndarray:
    array = array.data if _is_torchio(array) else array
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    plain = array.as_subclass(torch.Tensor)
    return (plain.float() if plain.dtype == torch.bfloat16 else plain).numpy(force=True)


def _as_nifti(voxels: np.ndarray, affine: np.ndarray) -> nib.Nifti1Image:
    if voxels.ndim == 4:
        voxels = voxels[0] if len(voxels) == 1 else np.moveaxis(voxels, 0, -1)
    return nib.Nifti1Image(voxels if voxels.dtype.kind == "c" else voxels.astype(np.float32), affine)


def _split_channels(volume: Any) -> list[Any]:
    if isinstance(volume, Path) or volume.ndim < 4:
        return [volume]
    return nib.four_to_three(volume) if isinstance(volume, SpatialImage) else list(volume)


def _write_volume(volume: SpatialImage | np.ndarray, stem: Path, data: Data, place: str) -> Path:
    if isinstance(volume, SpatialImage):
        copy = _float32_copy(volume, place)
        path = Path(f"{stem}{'.nii.gz' if isinstance(copy, nib.Nifti1Image) else copy.valid_exts[0]}")
        copy.to_filename(path)
        return path
    if not (data.orientation and data.voxel_mm):
        raise InputError(
            f"{place} has no affine, and a guess could swap left and right. Give MetaTensor(voxels, affine), "
            "a TorchIO subject or a nibabel image. In a recipe, data.orientation and data.voxel_mm serve too."
        )
    np.save(path := Path(f"{stem}.npy"), volume)
    return path


def _float32_copy(image: SpatialImage, place: str) -> SpatialImage:
    """Return the voxels as the reader takes them, since the header's own type could round them when they are saved."""
    dtype = image.dataobj.dtype
    if dtype.kind not in "fiub":
        raise InputError(f"{place}: the voxels are {dtype}, not real numbers. Give a magnitude or tissue map.")
    try:
        voxels = image.get_fdata(caching="unchanged", dtype=np.float32)
    except Exception as error:  # an image from nibabel.load reads its file only now, and passes on whatever gzip raises
        cause = " ".join(str(error).split())
        raise InputError(f"{place}: its voxels cannot be read ({cause}). Load it from a whole file.") from error

    if isinstance(image, nib.AnalyzeImage | nib.MGHImage):  # every NIfTI class is an AnalyzeImage
        copy = type(image)(voxels, image.affine, image.header)
    else:
        copy = nib.Nifti1Image(voxels, image.affine)
    copy.set_data_dtype(np.float32)
    return copy


def as_planes(picture: Any, place: str) -> np.ndarray:
    """Return a picture as (C, H, W), with its own values."""
    if isinstance(picture, SpatialImage) or _is_torchio(picture):
        raise InputError(f"{place} is a nibabel or TorchIO image, and this model takes pictures. Give their paths.")
    pixels = _numbers(picture)
    if pixels.ndim == 2:
        pixels = pixels[None]
    elif pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and len(pixels) > 4:
        pixels = np.moveaxis(pixels, 2, 0)
    if pixels.ndim != 3 or len(pixels) not in (1, 3, 4):
        raise InputError(f"{place} has the shape {pixels.shape}, and the model takes pictures. Give (C, H, W).")
    meta = getattr(picture, "meta", {})
    if "filename_or_obj" in meta and "width" not in meta:
        raise InputError(
            f"{place}: MONAI has not read it with Pillow, so its axes and greys are unknown. Give its path."
        )
    if "width" not in meta:
        return pixels[:3]
    # MONAI's reader puts the width first, unless it was told not to.
    is_upright = pixels.shape[1:] == (meta["height"], meta["width"]) and meta["height"] != meta["width"]
    return pixels[:3] if is_upright else pixels[:3].swapaxes(1, 2)


def _unchanged_file(picture: Any, place: str) -> Path | None:
    """Return the file that MONAI has read a picture from, if nothing was done to it since.

    MONAI heeds neither a palette nor an EXIF orientation, so a changed picture that has one is refused.
    """
    meta = getattr(picture, "meta", {})
    if "width" not in meta or not Path(str(meta.get("filename_or_obj"))).is_file():
        return None
    path, planes = Path(meta["filename_or_obj"]), as_planes(picture, place)
    with PIL.Image.open(path) as file:
        stored = np.atleast_3d(np.asarray(file)).transpose(2, 0, 1)[:3]
        if np.array_equal(planes, stored) or np.array_equal(planes.swapaxes(1, 2), stored):
            return path
        if file.mode == "P" or file.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            raise InputError(f"{place}: MONAI has ignored the palette or the orientation of {path}. Give its path.")
    return None


def _write_picture(picture: Any, stem: Path, place: str) -> Path:
    is_pil = isinstance(picture, PIL.Image.Image)
    if not is_pil and (file := _unchanged_file(picture, place)):
        return Path(shutil.copyfile(file, f"{stem}{file.suffix}"))
    picture = ImageOps.exif_transpose(picture) if is_pil else _as_pil(as_planes(picture, place), place)
    path = Path(f"{stem}.png" if picture.mode in ("L", "RGB", "RGBA", "P", "I;16") else f"{stem}.tif")
    picture.save(path)
    return path


def _as_pil(planes: np.ndarray, place: str) -> PIL.Image.Image:
    """Take values in 0..1, or whole numbers as a file of 8 or 16 bits holds them."""
    is_grey = len(planes) == 1
    is_unit = planes.dtype.kind == "f" and planes.min() >= 0 and planes.max() <= 1
    if is_unit and is_grey:
        return PIL.Image.fromarray(planes[0].astype(np.float32))
    whole = np.rint(255 * planes) if is_unit else planes
    if whole.min() < 0 or whole.max() > (65535 if is_grey else 255) or (whole != np.rint(whole)).any():
        raise InputError(
            f"{place} has values from {planes.min():.3g} to {planes.max():.3g}. Give it unnormalised: in 0..1, "
            "or as whole numbers."
        )
    whole = whole.astype(np.uint8 if whole.max() <= 255 else np.uint16)
    return PIL.Image.fromarray(whole[0] if is_grey else np.moveaxis(whole, 0, 2))
