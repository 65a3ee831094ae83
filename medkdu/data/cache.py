"""Prepares each image once, into shards that can be memory-mapped.

A shard is an .npy file of up to 64 MiB, and a JSON file that says whose images it holds. So a start
reads a few hundred files for a cohort of any size, and a stop loses one shard's work at most.
"""

import hashlib
import io
import json
import math
import os
import shutil
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock
from platformdirs import user_cache_path

from medkdu.console import progress, say, warn_once
from medkdu.data.channels import each_file
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import ANATOMY_VERSION, NO_FACTS, Facts, Modality, Prepared, read_each
from medkdu.data.scans import Scans
from medkdu.errors import InputError, listing, refuse_rows, with_private
from medkdu.files import PARTIAL, open_array, read_json, read_tensors, write_bytes, write_json, write_tensors
from medkdu.recipe.schema import Config

# Part of the folders' names. Raise it whenever a shard's JSON changes.
_INDEX_VERSION = 3
# Part of the key of all that is kept of images. Raise it whenever a correction changes what is read from some files.
READERS_VERSION = 3
_IN_SEVERAL_FILES = (
    (".hdr", ".img", ".hdr.gz", ".img.gz", ".mat"),
    (".par", ".rec"),
    (".head", ".brik", ".brik.gz"),
    (".mhd", ".nhdr", ".raw", ".zraw", ".raw.gz"),
)
_SHARD_BYTES = 2**26
_SHARD_IMAGES = 2048
# Of shards that nothing has written to, each start checks so much against its digests: about a second's work.
_CHECKED_BYTES = 2**30
# An empty file beside each shard, whose time is that of the last check.
_CHECKED = ".checked"
# Held while a shard is written. So whoever holds it knows that any half-written shard is a killed run's.
_LOCK = ".writing.lock"
# Other files of the cache are written without a lock, and none takes this long.
_SECONDS_UNTIL_ABANDONED = 24 * 3600
_REMEDY = "Point cache=DIR or the variable MEDKDU_CACHE at another folder."


class _Entry(NamedTuple):
    file: Path
    offset: int
    digest: str
    notes: dict[str, str]
    facts: Facts


def cache_folder(config: Config) -> Path:
    return config.cache or Path(os.environ.get("MEDKDU_CACHE") or user_cache_path("medkdu")).expanduser()


@contextmanager
def if_writable(cache: Path) -> Iterator[None]:
    """Guard the storing of what can be computed again, so that a full or read-only cache only costs time."""
    try:
        yield
    except OSError as error:
        warn_once(f"{cache}: the cache cannot be written ({error.strerror}), so some work will be repeated. {_REMEDY}")


def cached_arrays(cache: Path, name: str, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the arrays that the cache holds under `name`. Those that are absent or damaged are computed, and kept."""
    file = cache / f"{name}.safetensors"
    with suppress(OSError, InputError):
        return read_tensors(file)[0]
    arrays = compute()
    with if_writable(cache):
        write_tensors(file, arrays, {})
    return arrays


def cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def image_digest(image: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:32]


def digest(*parts: object) -> str:
    """Return a digest of tables, arrays and anything that JSON can hold. The case of text does not count."""
    hashed = hashlib.sha256()
    for part in parts:
        pieces = [column.to_numpy() for _, column in part.items()] if isinstance(part, pd.DataFrame) else [part]
        for piece in pieces:
            hashed.update(_as_bytes(piece))
    return hashed.hexdigest()


def _as_bytes(piece: object) -> bytes:
    if not isinstance(piece, np.ndarray) or piece.dtype == object:
        return json.dumps(piece, default=list).casefold().encode()
    if piece.dtype.kind == "f":  # NaN has many bit patterns
        return np.where(np.isnan(piece), np.nan, piece).tobytes()
    return piece.tobytes()


def file_stamp(path: Path) -> str:
    """Return text that changes whenever the file does."""
    words = [str(path)]
    for part in _files_of_one_image(path):
        with suppress(OSError):
            stat = part.stat()
            words.append(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
    return " ".join(words)


def _files_of_one_image(path: Path) -> list[Path]:
    if path.is_dir():  # a DICOM series
        return sorted(path.rglob("*"))
    for suffixes in _IN_SEVERAL_FILES:
        for suffix in suffixes:
            if path.name.lower().endswith(suffix):
                stem = path.name[: -len(suffix)]
                spellings = [*suffixes, *(each.upper().replace(".GZ", ".gz") for each in suffixes)]
                return [path, *(path.with_name(stem + spelling) for spelling in spellings)]
    return [path]


def source_keys(cohort: Cohort) -> list[str]:
    """Return a key for each sample, which changes with its files and with the channels that are taken from them."""
    stamped = lru_cache(256)(file_stamp)
    channels = [cohort.channels, cohort.data.volumes] if cohort.channels else []
    return [cache_key(*map(stamped, each_file(path)), item, *channels) for path, item in cohort.sources()]


def settings_key(config: Config, cohort: Cohort) -> str:
    """Return a key for all that decides how a file becomes a cached image."""
    image = config.image.model_dump(exclude={"shape", "resize", "mean", "std", "bits"}, exclude_defaults=True)
    if config.image.finds_brain:
        image["anatomy"] = ANATOMY_VERSION
    return cache_key(config.image.stored, image, cohort.data.orientation, cohort.data.voxel_mm, cohort.data.volumes)


def prepare(cohort: Cohort, modality: Modality, config: Config) -> Scans:
    """Fill the cache with a cohort's images and return them. All unreadable images are refused together."""
    folder = _image_folder(cohort, modality, config)
    shape = (config.colours, *config.image.stored)
    dtype = config.traits.cached_dtype
    image_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    keys = source_keys(cohort)
    with suppress(OSError):  # a new or read-only cache
        _remove_leftovers(folder, cache_folder(config))
    index = _read_index(folder, image_bytes)
    damaged = _remove_damaged({index[key].file for key in keys if key in index})
    absent = [row for row, key in enumerate(keys) if key not in index or index[key].file in damaged]

    problems: dict[str, list[str]] = defaultdict(list)
    if absent:
        _check_room(folder, len(absent) * image_bytes)
        shard_images = min(max(1, _SHARD_BYTES // image_bytes), _SHARD_IMAGES)
        results = read_each(
            lambda source: modality.prepare(*source, cohort.data, config.image, cache_folder(config)),
            cohort.sources(absent),
        )
        shard = {}
        with closing(results), progress(f"Preparing {len(absent)} scans", len(absent)) as advance:
            for row, result in zip(absent, results, strict=True):
                if isinstance(result, InputError):
                    problems[str(result)].append(cohort.samples["where"][row])
                else:
                    shard[keys[row]] = result
                if shard and (len(shard) == shard_images or row == absent[-1]):
                    index |= _read_shard(_write_shard(folder, shard, dtype), image_bytes)
                    shard = {}
                advance("")
    refuse_rows("Unusable scans", ((rows, text) for text, rows in problems.items()))

    entries = [index[key] for key in keys]
    return Scans(
        cohort=cohort.warn(*_warnings(cohort, entries)),
        files=np.array([entry.file for entry in entries]),
        offsets=np.array([entry.offset for entry in entries]),
        digests=np.array([entry.digest for entry in entries], "S"),
        shape=shape,
        dtype=dtype,
        image=config.image,
        facts=np.fromiter((entry.facts for entry in entries), object, len(entries)),
    )


def _image_folder(cohort: Cohort, modality: Modality, config: Config) -> Path:
    """Return the folder for the images of one cohort under one preprocessing."""
    versions = (_INDEX_VERSION, READERS_VERSION, modality.version)
    key = cache_key(*versions, config.modality, cohort.data.folder, settings_key(config, cohort))
    return cache_folder(config) / "images" / key


def _check_room(folder: Path, needed: int) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{folder}: the cache cannot be written ({error.strerror}). {_REMEDY}") from error
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(f"{folder}: the cache needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} are free. {_REMEDY}")


def _read_index(folder: Path, image_bytes: int) -> dict[str, _Entry]:
    index: dict[str, _Entry] = {}
    for file in sorted(folder.glob("*.npy")):
        index |= _read_shard(file, image_bytes)
    return index


def _read_shard(file: Path, image_bytes: int) -> dict[str, _Entry]:
    """Return a shard's entries by their keys, or nothing if it is damaged."""
    try:
        contents = read_json(file.with_suffix(".json"))
        if file.stat().st_size != contents["bytes"]:
            return {}
    except (OSError, InputError):
        return {}
    header_bytes = contents["bytes"] - image_bytes * len(contents["images"])
    entries = {}
    for position, (key, image, notes, measured) in enumerate(contents["images"]):
        # A cohort of pictures shares one empty record.
        facts = NO_FACTS if tuple(measured) == NO_FACTS else Facts(*measured)
        entries[key] = _Entry(file, header_bytes + position * image_bytes, image, notes, facts)
    return entries


def _write_shard(folder: Path, shard: dict[str, Prepared], dtype: str) -> Path:
    file = folder / f"{uuid.uuid4().hex}.npy"
    images = np.ascontiguousarray(np.stack([prepared.image for prepared in shard.values()]), dtype)
    records = [
        [key, image_digest(image), prepared.notes, prepared.facts]
        for (key, prepared), image in zip(shard.items(), images, strict=True)
    ]
    # NumPy's own error for a full disk does not say that it is one.
    content = io.BytesIO()
    np.save(content, images)
    try:
        with FileLock(folder / _LOCK):
            write_bytes(file, content.getvalue())
            write_json(file.with_suffix(".json"), {"bytes": file.stat().st_size, "images": records})
            file.with_suffix(_CHECKED).touch()
    except OSError as error:
        raise InputError(
            f"{folder}: the cache cannot be written ({error.strerror}). Make room and run it again, which keeps what "
            f"is done. {_REMEDY}"
        ) from error
    return file


def _remove_damaged(shards: set[Path]) -> set[Path]:
    """Delete the shards whose images no longer have their digests, and return them.

    A shard that was written to since its last check is always read. A disk's own faults leave no such trace, so the
    others take turns, up to `_CHECKED_BYTES` at each start.
    """
    last_checked = {shard: _last_checked(shard) for shard in shards}
    damaged = set()
    budget = _CHECKED_BYTES
    for shard in sorted(shards, key=last_checked.__getitem__):
        stat = shard.stat()
        if budget <= 0 and stat.st_ctime_ns < last_checked[shard]:
            continue
        budget -= stat.st_size
        if _is_intact(shard):
            with suppress(OSError):  # a read-only cache
                shard.with_suffix(_CHECKED).touch()
            continue
        say(f"{shard} is damaged, so its scans are prepared again.", style="yellow")
        damaged.add(shard)
        with suppress(OSError):
            for file in shard.parent.glob(f"{shard.stem}.*"):
                file.unlink()
    return damaged


def _last_checked(shard: Path) -> int:
    mark = shard.with_suffix(_CHECKED)
    return mark.stat().st_mtime_ns if mark.exists() else 0


def _is_intact(shard: Path) -> bool:
    try:
        digests = [record[1] for record in read_json(shard.with_suffix(".json"))["images"]]
        return list(map(image_digest, open_array(shard))) == digests
    except (OSError, InputError):
        return False


def _remove_leftovers(folder: Path, cache: Path) -> None:
    """Delete what killed runs left half written."""
    if _unfinished_shards(folder):
        with FileLock(folder / _LOCK):
            for file in _unfinished_shards(folder):
                file.unlink()
    for path in [*cache.glob(f"*/.*{PARTIAL}"), *cache.glob(f"*/*/.*{PARTIAL}")]:
        if time.time() - path.stat().st_mtime < _SECONDS_UNTIL_ABANDONED:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _unfinished_shards(folder: Path) -> list[Path]:
    without_index = [file for file in folder.glob("*.npy") if not file.with_suffix(".json").exists()]
    return [*without_index, *folder.glob(f".*.npy.*{PARTIAL}"), *folder.glob(f".*.json.*{PARTIAL}")]


def _warnings(cohort: Cohort, entries: Sequence[_Entry]) -> list[str]:
    """Return what was noted while the scans were read, as one warning."""
    files = defaultdict(list)
    for name, (path, item), entry in zip(cohort.ids, cohort.sources(), entries, strict=True):
        for note, detail in entry.notes.items():
            shown = each_file(path)[0].name if item < 0 else str(name)
            files[note].append(f"{shown}: {detail}" if detail else shown)
    if not files:
        return []
    counts = " ".join(f"{len(names)} scan(s): {note}" for note, names in files.items())
    return [with_private(counts, "; ".join(listing(names, 5) for names in files.values()))]
