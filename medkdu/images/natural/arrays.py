"""Reads the files that hold many images: CIFAR's batches, STL-10's binaries and .npz."""

import threading
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from medkdu import limits
from medkdu.data.cache import file_stamp
from medkdu.errors import InputError
from medkdu.pickles import Call, mapping, parse_pickle

NPZ_SPLITS = ("train", "test", "val", "valid", "unlabelled", "unlabeled")
_LOCK = threading.Lock()


def image_at(path: Path, item: int) -> np.ndarray:
    """Return image `item` of a file as (C, H, W) in 0..1. In an .npz, `item` counts through its splits in turn."""
    with _LOCK:
        parts = _parts(path, file_stamp(path))
    for part in parts:
        if item < len(part):
            break
        item -= len(part)
    return np.divide(part[item], 255 if part.dtype == np.uint8 else 1, dtype=np.float32)


@lru_cache(maxsize=1)
def _parts(path: Path, _stamp: str) -> list[np.ndarray]:
    """Return a file's images, split by split. The last file is kept in memory, until its stamp changes."""
    if path.suffix.lower() == ".npz":
        arrays = read_npz(path)
        return [channels_first(path, arrays[f"x_{split}"]) for split in NPZ_SPLITS if f"x_{split}" in arrays]
    return [stl_images(path) if path.name.endswith("_X.bin") else cifar_batch(path)[0]]


def read_npz(path: Path) -> dict[str, np.ndarray]:
    limits.check_archive(path)
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
            return {name: file[name] for name in file.files}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not a whole .npz of numbers and text ({error}). Save it again.") from error


def channels_first(path: Path, images: np.ndarray) -> np.ndarray:
    """Check the images of an .npz, and return them as (n, C, H, W)."""
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4 or not {images.shape[1], images.shape[3]} & {1, 3}:
        raise InputError(f"{path}: images of shape {images.shape} are not (n, height, width, 3). Reshape them.")
    if images.dtype != np.uint8 and not (images.dtype.kind == "f" and images.min() >= 0 and images.max() <= 1):
        raise InputError(f"{path}: its {images.dtype} images have no known range. Save uint8, or floats in 0..1.")
    return images.transpose(0, 3, 1, 2) if images.shape[3] in (1, 3) else images


def records(path: Path, size: int) -> np.ndarray:
    """Map a binary file as rows of `size` bytes."""
    if not path.is_file() or not path.stat().st_size or path.stat().st_size % size:
        raise InputError(f"{path}: the file is missing or cut short. Download it again.")
    return np.memmap(path, np.uint8, "r").reshape(-1, size)


def stl_images(path: Path) -> np.ndarray:
    """Return STL-10's images, which it stores column by column."""
    return records(path, 3 * 96 * 96).reshape(-1, 3, 96, 96).swapaxes(2, 3)


def cifar_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a batch's images and labels, from the binary or the Python version. CIFAR-100's are the fine labels."""
    if path.suffix == ".bin":
        label_bytes = 1 if "batch" in path.name else 2
        rows = records(path, label_bytes + 3 * 32 * 32)
        return rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1]
    content = cifar_pickle(path)
    try:
        found = np.array(content.get("fine_labels", content.get("labels")), int)
        return _bytes_of(content["data"]).reshape(len(found), 3, 32, 32), found
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"{path}: not a CIFAR batch ({error!r}). Download it again.") from error


def cifar_pickle(path: Path) -> dict[str, Any]:
    """Read the dictionary in one of CIFAR's pickles, without running anything in it."""
    try:
        with path.open("rb") as file:
            return {as_text(key): value for key, value in mapping(parse_pickle(file)).items()}
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: the file is missing or cut short ({error}). Download it again.") from error


def as_text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _bytes_of(array: Call) -> np.ndarray:
    """Return a uint8 array, out of either of the ways in which numpy pickles one."""
    if not isinstance(array, Call):
        raise TypeError("its data is no array")
    if array.state:
        _, shape, _, by_column, raw = array.state
    else:
        raw, _, shape, order = array.args[:4]
        by_column = order == "F"
    values = np.frombuffer(raw.encode("latin-1") if isinstance(raw, str) else raw, np.uint8)
    return values.reshape(shape, order="F" if by_column else "C")
