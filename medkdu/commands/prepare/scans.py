"""Prepares one scan, and writes its files."""

import gzip
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np

from medkdu.data.cache import cache_folder
from medkdu.data.channels import Files
from medkdu.data.preprocessing import NO_FACTS, Facts, apply_steps, run_steps
from medkdu.errors import InputError
from medkdu.files import read_json, safe_name, write_bytes, write_json
from medkdu.images.mri.resampling import resampled
from medkdu.images.mri.steps import grid_steps, intensity_steps, native_space_steps
from medkdu.images.mri.volumes import OUR_MAPS, load
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.image import Image
from medkdu.reports.overlays import overlay
from medkdu.reports.thumbnails import jpeg


@dataclass(frozen=True)
class Outcome:
    """`notes` are a usable scan's warnings, and `error` says why another is not usable."""

    facts: Facts = NO_FACTS
    notes: tuple[str, ...] = ()
    error: str = ""

    @property
    def flag(self) -> str:
        return f"not prepared: {self.error}" if self.error else "; ".join(self.notes)


@dataclass(frozen=True)
class Job:
    """One scan. `key` changes with its files. The paths of its outputs count from the output folder."""

    id: str
    path: Files
    item: int
    key: str

    def _file(self, folder: str, suffix: str) -> Path:
        return Path(folder, safe_name(self.id) + suffix)

    @property
    def image(self) -> Path:
        return self._file("images", ".nii.gz")

    @property
    def mask(self) -> Path:
        return self._file("masks", "_mask.nii.gz")

    @property
    def picture(self) -> Path:
        return self._file("overlays", ".jpg")

    @property
    def record(self) -> Path:
        """It is written last, so it shows that the scan is done."""
        return self._file("records", ".json")


def prepare_one(job: Job, config: Config, out: Path) -> Outcome:
    """Write a scan's files, unless they are there and whole. A scan that failed is tried again."""
    outputs = [job.image, job.picture, job.mask] if config.image.finds_brain else [job.image, job.picture]
    with suppress(OSError, InputError):
        record = read_json(out / job.record)
        if record["key"] == job.key and record.get("checksums") == _checksums(out, outputs):
            return Outcome(Facts(**record["facts"]), tuple(record["notes"]))
    for file in (job.record, *outputs):
        (out / file).unlink(missing_ok=True)
    try:
        outcome = _write(job, config, out)
    except InputError as error:
        return Outcome(error=str(error))
    record = {"key": job.key, "checksums": _checksums(out, outputs)}
    write_json(out / job.record, record | {"facts": outcome.facts._asdict(), "notes": outcome.notes})
    return outcome


def _checksums(out: Path, files: list[Path]) -> list[int]:
    return [zlib.crc32((out / file).read_bytes()) for file in files]


def _write(job: Job, config: Config, out: Path) -> Outcome:
    image = config.image
    scan = replace(load(job.path, job.item, config.data, image), cache=cache_folder(config))
    head = scan.channels[0]
    try:
        found = apply_steps(native_space_steps(image), scan, image)
        placed = apply_steps(grid_steps(image), found, image)
        prepared = run_steps(intensity_steps(image), placed, image)
    except InputError:
        write_bytes(out / job.picture, jpeg(head.values[None]))
        raise

    assert prepared.affine is not None
    assert scan.own_grid is not None
    voxels = np.moveaxis(prepared.image, 0, -1) if len(prepared.image) > 1 else prepared.image[0]
    space = "mni" if image.is_registered else "aligned"
    _save(out / job.image, voxels, prepared.affine, space, _description(image, scan.facts))
    if found.mask is None:
        write_bytes(out / job.picture, jpeg(prepared.image))
    else:
        mask = resampled(found.mask, scan.own_grid) > 0.5
        _save(out / job.mask, mask.astype(np.uint8), scan.own_grid[1], "aligned", "medkdu brain mask")
        write_bytes(out / job.picture, overlay(head, found, placed, image.tissues))
    notes = [f"{note} ({detail})" if detail else note for note, detail in prepared.notes.items()]
    return Outcome(prepared.facts, tuple(notes))


def _description(image: Image, facts: Facts) -> str:
    if image.tissues:
        return f"{OUR_MAPS}: {','.join(image.tissues)}" + (", modulated" if image.modulate else "")
    return OUR_MAPS if facts.is_our_map else "prepared by medkdu"


def _save(path: Path, voxels: np.ndarray, affine: np.ndarray, space: str, description: str) -> None:
    volume = nib.Nifti1Image(voxels, affine)
    volume.set_sform(affine, space)
    volume.header.set_xyzt_units("mm")
    volume.header["descrip"] = description.encode()
    write_bytes(path, gzip.compress(volume.to_bytes(), compresslevel=1, mtime=0))
