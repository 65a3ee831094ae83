"""Prepares each image once, into a file that is memory-mapped whenever it is needed."""

import hashlib
import json
import math
import os
import shutil
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path

from medkdu.config.schema import Config, Image
from medkdu.console import progress
from medkdu.data.cohort import Cohort
from medkdu.data.modality import Modality
from medkdu.errors import InputError, listing, refuse
from medkdu.files import atomic, read_json, write_json


@dataclass(frozen=True)
class Scans:
    """A cohort with its prepared images. `digests` identify their content."""

    cohort: Cohort
    files: np.ndarray
    digests: np.ndarray

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.from_numpy(np.array(self.mapped(row)))

    def mapped(self, row: int) -> np.ndarray:
        return np.load(self.files[row], mmap_mode="r")

    def take(self, rows: np.ndarray) -> "Scans":
        return Scans(self.cohort.take(rows), self.files[rows], self.digests[rows])


def cache_folder(config: Config) -> Path:
    return config.cache or Path(os.environ.get("MEDKDU_CACHE") or user_cache_path("medkdu")).expanduser()


def prepare(cohort: Cohort, modality: Modality, config: Config) -> Scans:
    """Fill the cache, and refuse all unreadable images together."""
    folder = cache_folder(config)
    sources = list(zip(map(Path, cohort.samples["path"]), cohort.samples["item"], strict=True))
    data = cohort.data
    settings = [config.modality, modality.version, config.image.model_dump(), data.orientation, data.voxel_mm]
    files = [_entry(folder, path, item, settings) for path, item in sources]
    records = [_record(file, config.image) for file in files]
    todo = [row for row, record in enumerate(records) if not record]

    def fill(row: int) -> dict[str, Any]:
        try:
            prepared = modality.prepare(*sources[row], data, config.image)
        except InputError as error:
            return {"error": str(error)}
        image = np.ascontiguousarray(prepared.image, np.float32)
        with atomic(files[row]) as scratch, scratch.open("wb") as file:
            np.save(file, image)
        record = {
            "digest": hashlib.sha256(image.data).hexdigest(),
            "grid": prepared.grid,
            "notes": prepared.notes,
        }
        write_json(files[row].with_suffix(".json"), record)
        return record

    if todo:
        _check_room(folder, len(todo) * math.prod(config.image.shape) * 4)
        pool = ThreadPoolExecutor(min(8, torch.get_num_threads()))
        try:
            with progress(f"Preparing {len(todo)} scans", len(todo)) as advance:
                for row, record in zip(todo, pool.map(fill, todo), strict=True):
                    records[row] = record
                    advance("")
        finally:
            pool.shutdown(cancel_futures=True)
    refuse(list(dict.fromkeys(record["error"] for record in records if "error" in record)))
    digests = np.array([record["digest"] for record in records])
    return Scans(cohort.warn(*_warnings(cohort, records)), np.array(files), digests)


def _entry(folder: Path, path: Path, item: int, settings: list[Any]) -> Path:
    # An .hdr and its .img are one image, so a change to either counts.
    parts = [path.with_suffix(end) for end in (".hdr", ".img")] if path.suffix in (".hdr", ".img") else [path]
    stats = [part.stat() for part in parts if part.exists()]
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    key = hashlib.sha256(json.dumps([str(path.resolve()), int(item), stamps, settings]).encode()).hexdigest()
    return folder / key[:2] / f"{key[2:34]}.npy"


def _record(file: Path, image: Image) -> dict[str, Any]:
    """What is known of a cached image, or nothing if it is absent or damaged."""
    with suppress(OSError, InputError):
        if file.stat().st_size > math.prod(image.shape) * 4:
            return read_json(file.with_suffix(".json"))
    return {}


def _check_room(folder: Path, needed: int) -> None:
    remedy = "Point cache=DIR or the variable MEDKDU_CACHE at another folder."
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: the cache cannot be made ({error.strerror}). {remedy}") from error
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(f"{folder}: the cache needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} are free. {remedy}")


def _warnings(cohort: Cohort, records: list[dict[str, Any]]) -> list[str]:
    files = defaultdict(list)
    grids = Counter(record["grid"] for record in records)
    for sample, record in zip(cohort.samples.itertuples(), records, strict=True):
        name = Path(sample.path).name if sample.item < 0 else sample.id
        for note, detail in record["notes"].items():
            files[note].append(f"{name}: {detail}" if detail else name)
    warnings = [f"{len(names)} scan(s) ({listing(names, 5)}): {note}" for note, names in files.items()]
    if len(grids) > 1:
        kinds = listing((f"{count} at {grid}" for grid, count in sorted(grids.items())), 5)
        warnings.append(f"{cohort.source}: the scans are on different grids ({kinds}). All were resampled to one.")
    return warnings
