"""`medkdu prepare`: writes a cohort's prepared images and masks, for use in other tools.

Each scan is prepared and recorded by itself, so several jobs can share a cohort and a stopped one resumes. The last job
writes the table, the page of overlays, and a recipe for the prepared files.
"""

import gzip
import re
import zlib
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
import yaml
from nibabel.affines import apply_affine

from medkdu.cohort.processing import check_appearance, mixed_masks
from medkdu.console import progress, say
from medkdu.data.cache import cache_folder, cache_key, settings_key, source_keys
from medkdu.data.channels import Files, path_columns
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import read_whole_table, site_settings
from medkdu.data.preprocessing import NO_FACTS, TIV, Facts, apply_steps, read_each, run_steps
from medkdu.data.tables.headers import header_key
from medkdu.errors import InputError, Problem, ProblemsError, by_kind, listing
from medkdu.files import read_json, require_writable, safe_name, write_bytes, write_csv, write_json, write_text
from medkdu.images.mri.layouts import load_cohort
from medkdu.images.mri.resampling import resampled
from medkdu.images.mri.steps import grid_steps, intensity_steps, native_space_steps
from medkdu.images.mri.volumes import OUR_MAPS, load
from medkdu.recipe.data_keys import Image
from medkdu.recipe.eval_keys import Eval
from medkdu.recipe.schema import Config
from medkdu.reports import templates
from medkdu.reports.thumbnails import data_uri, jpeg, overlay
from medkdu.runs.folder import check_cache, require_outside_data

RECIPE = "recipe.yaml"
RECORD = "prepare.json"
_TABLE = "participants.tsv"
_PAGE = "overlays.html"
_MOST_PICTURES = 200
_CAUSE = " cause"  # no header starts with a space


@dataclass(frozen=True)
class ScanOutcome:
    """What became of one scan. `notes` are a usable scan's warnings, and `error` says why another is not usable."""

    facts: Facts = NO_FACTS
    notes: tuple[str, ...] = ()
    error: str = ""

    @property
    def flag(self) -> str:
        return f"not prepared: {self.error}" if self.error else "; ".join(self.notes)


@dataclass(frozen=True)
class ScanJob:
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
        """The file that is written last, and so shows that the scan is done."""
        return self._file("records", ".json")


def prepare(config: Config, out: Path, part: str | None = None) -> str:
    """Prepare the scans of `data` into `out`, or go on there, and return what was done.

    With `part`, such as "2/8", only that share is prepared, and no table or page is written.
    """
    if not config.traits.is_volume:
        raise InputError("medkdu prepare is for brain MRI. Pictures need no preparing: use medkdu check.")
    if not config.data.given:
        raise InputError("The recipe names no data. Add data.root=FOLDER, the folder with the scans.")
    share = _share(part)
    out = out.expanduser()
    study = config
    config = config.model_copy(update={"eval": Eval()})  # no target is needed, and so no table
    check_cache(config)
    require_outside_data(out, config, "the prepared scans", "Choose an --out outside it.")
    cohort = load_cohort("data", config)
    cohort = cohort.take(cohort.samples["order"].to_numpy().argsort(kind="stable"))
    _claim(out, cache_key(config.data.folder.resolve(), settings_key(config, cohort)), config)

    every = zip(cohort.ids.tolist(), cohort.sources(), source_keys(cohort), strict=True)
    jobs = [ScanJob(name, path, item, key) for name, (path, item), key in every][share]
    outcomes = _prepare_all(jobs, config, out)
    if not (part or config.data.allow_mixed_processing):
        outcomes = _without_mixed_masks(cohort, outcomes, config)
    failures = [outcome.error for outcome in outcomes if outcome.error]
    if part:
        for error in failures:
            say(f"Warning: {error}", style="yellow")
        return f"Part {part} is done: {len(jobs) - len(failures)} scan(s). When all are, run this without --part."

    table = _participants(cohort, jobs, outcomes)
    write_csv(out / _TABLE, list(table), table.to_numpy().tolist(), delimiter="\t")
    done = [job for job, outcome in zip(jobs, outcomes, strict=True) if not outcome.error]
    if done and not (out / RECIPE).exists():  # one that is there may have been edited
        write_text(out / RECIPE, _recipe_for_prepared(study, cohort, out / done[0].image))
    problems = [*cohort.faults, *(Problem("Unusable scans", error) for error in dict.fromkeys(failures))]
    warnings = _warnings(cohort, outcomes, config)
    write_text(out / _PAGE, _overlays_page(cohort, jobs, outcomes, problems, warnings, config, out))
    for warning in warnings:
        say(f"Warning: {warning}", style="yellow")

    summary = f"{len(done)} scan(s) are prepared, and listed in {out / _TABLE}. Look at {out / _PAGE}."
    if problems and not (config.data.skip_bad and done):
        raise ProblemsError(problems, f"{summary} Correct these, or accept their loss with data.skip_bad=true.")
    for problem in problems:
        say(f"Left out: {problem.text}", style="yellow")
    names = config.image.prepared_channels
    return f"{summary} Each file holds the volumes {listing(names)}." if len(names) > 1 else summary


def _share(part: str | None) -> slice:
    """Return the scans that `--part K/N` stands for."""
    if part is None:
        return slice(None)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f'--part is "{part}". Give K/N, with K from 1 to N, as in --part 2/8.')
    return slice(int(match[1]) - 1, None, int(match[2]))


def _claim(out: Path, key: str, config: Config) -> None:
    """Make `out` this preparation's folder, unless it holds anything else."""
    record = out / RECORD
    # A job for another part may be writing the record at this moment, under a hidden name.
    is_taken = out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir()))
    if not record.exists():
        if is_taken:
            raise InputError(f"{out}: this already exists. Choose another --out.")
        require_writable(record)
        write_json(record, {"key": key, "image": config.image.model_dump(mode="json")})
    if read_json(record)["key"] != key:
        raise InputError(f"{out} holds scans from another folder, or with other image keys. Choose another --out.")


def _prepare_all(jobs: Sequence[ScanJob], config: Config, out: Path) -> list[ScanOutcome]:
    outcomes = []
    results = read_each(lambda job: _prepare_scan(job, config, out), jobs)
    with closing(results), progress(f"Preparing {len(jobs)} scans", len(jobs)) as advance:
        for result in results:
            if isinstance(result, InputError):  # not the scan's fault, which would be in its outcome
                raise result
            outcomes.append(result)
            advance("")
    return outcomes


def _facts(outcomes: Sequence[ScanOutcome]) -> np.ndarray:
    return np.fromiter((outcome.facts for outcome in outcomes), object, len(outcomes))


def _without_mixed_masks(cohort: Cohort, outcomes: Sequence[ScanOutcome], config: Config) -> list[ScanOutcome]:
    """Fail the rarer kind of scan at each site. A study of the prepared files could no longer tell the kinds apart."""
    causes = {row: each.text for each in mixed_masks(cohort, _facts(outcomes), config.image) for row in each.rows}
    rows = zip(cohort.samples["where"], outcomes, strict=True)
    return [ScanOutcome(error=causes[where]) if where in causes else outcome for where, outcome in rows]


def _warnings(cohort: Cohort, outcomes: Sequence[ScanOutcome], config: Config) -> list[str]:
    warnings = [*cohort.warnings, *check_appearance([(cohort, _facts(outcomes))], config.image)]
    flagged = [name for name, outcome in zip(cohort.ids, outcomes, strict=True) if outcome.notes]
    if flagged:
        warnings.append(f"{len(flagged)} scan(s) have a flag in the table: {listing(flagged)}.")
    return warnings


def _overlays_page(
    cohort: Cohort,
    jobs: Sequence[ScanJob],
    outcomes: Sequence[ScanOutcome],
    problems: Sequence[Problem],
    warnings: Sequence[str],
    config: Config,
    out: Path,
) -> str:
    # Failed scans come first, then those that fit the template least.
    order = sorted(range(len(jobs)), key=lambda row: (not outcomes[row].error, outcomes[row].facts.fit or 0))
    pictures = []
    for row in order[:_MOST_PICTURES]:
        file = out / jobs[row].picture
        pictures.append(
            {
                "id": jobs[row].id,
                "site": cohort.sites[row],
                "flag": outcomes[row].flag,
                "image": data_uri(file.read_bytes()) if file.exists() else "",
                **outcomes[row].facts._asdict(),
            }
        )
    return templates.fill(
        "prepared.html.j2",
        faults=by_kind(problems),
        warnings=warnings,
        pictures=pictures,
        count=len(jobs),
        finds_brain=config.image.finds_brain,
    )


def _prepare_scan(job: ScanJob, config: Config, out: Path) -> ScanOutcome:
    """Write a scan's files, unless they are there and whole. A scan that failed is tried again."""
    outputs = [job.image, job.picture, job.mask] if config.image.finds_brain else [job.image, job.picture]
    with suppress(OSError, InputError):
        record = read_json(out / job.record)
        if record["key"] == job.key and record.get("checksums") == _checksums(out, outputs):
            return ScanOutcome(Facts(**record["facts"]), tuple(record["notes"]))
    for file in (job.record, *outputs):
        (out / file).unlink(missing_ok=True)
    try:
        outcome = _write_scan(job, config, out)
    except InputError as error:
        return ScanOutcome(error=str(error))
    record = {"key": job.key, "checksums": _checksums(out, outputs)}
    write_json(out / job.record, record | {"facts": outcome.facts._asdict(), "notes": outcome.notes})
    return outcome


def _checksums(out: Path, files: list[Path]) -> list[int]:
    return [zlib.crc32((out / file).read_bytes()) for file in files]


def _write_scan(job: ScanJob, config: Config, out: Path) -> ScanOutcome:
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
    _write_nifti(out / job.image, voxels, prepared.affine, space, _description(image, scan.facts))
    if found.mask is None:
        write_bytes(out / job.picture, jpeg(prepared.image))
    else:
        mask = resampled(found.mask, scan.own_grid) > 0.5
        _write_nifti(out / job.mask, mask.astype(np.uint8), scan.own_grid[1], "aligned", "medkdu brain mask")
        write_bytes(out / job.picture, overlay(head, found, placed, image.tissues))
    notes = [f"{note} ({detail})" if detail else note for note, detail in prepared.notes.items()]
    return ScanOutcome(prepared.facts, tuple(notes))


def _description(image: Image, facts: Facts) -> str:
    if image.tissues:
        return f"{OUR_MAPS}: {','.join(image.tissues)}" + (", modulated" if image.modulate else "")
    return OUR_MAPS if facts.is_our_map else "prepared by medkdu"


def _write_nifti(path: Path, voxels: np.ndarray, affine: np.ndarray, space: str, description: str) -> None:
    volume = nib.Nifti1Image(voxels, affine)
    volume.set_sform(affine, space)
    volume.header.set_xyzt_units("mm")
    volume.header["descrip"] = description.encode()
    write_bytes(path, gzip.compress(volume.to_bytes(), compresslevel=1, mtime=0))


def _participants(cohort: Cohort, jobs: Sequence[ScanJob], outcomes: Sequence[ScanOutcome]) -> pd.DataFrame:
    """Return a row for each scan, then those that had none. A user's column with one of our names gets `source_`."""
    made = pd.DataFrame([_cells(job, outcome) for job, outcome in zip(jobs, outcomes, strict=True)], dtype=object)
    if cohort.samples["order"].duplicated().any():  # a row had several sessions or runs
        made.insert(0, "id", cohort.ids)
    if cohort.samples["site"].any() and not cohort.has("site") and not cohort.data.columns.site:
        made.insert(0, "site", cohort.sites)

    own = cohort.cells
    left_out = _rows_left_out(cohort)
    if len(left_out):
        own = pd.concat([own, left_out[own.columns]], ignore_index=True)
        made = pd.concat(
            [made, left_out[[_CAUSE]].set_axis(["flag"], axis=1).assign(path="", mask="")], ignore_index=True
        )

    # A column such as path_T1w would be read before `path`.
    raw_paths = path_columns(own, cohort.channels, cohort.source)
    taken = {header_key(name) for name in [*own, *made]}
    for name in cohort.cells:
        if header_key(name) in made or name in raw_paths:
            renamed = f"source_{name}"
            while header_key(renamed) in taken:
                renamed = f"source_{renamed}"
            own = own.rename(columns={name: renamed})
    return pd.concat([own, made], axis=1).fillna("n/a")


def _rows_left_out(cohort: Cohort) -> pd.DataFrame:
    """Return the rows of the user's tables that had no scan to prepare, each with its cause."""
    causes = {place: f"not prepared: {fault.text}" for fault in cohort.faults for place in fault.rows}
    tables = [pd.DataFrame(columns=[*cohort.cells, _CAUSE])]
    for path in filter(Path.is_file, dict.fromkeys(cohort.samples["table"]) if causes else ()):
        cells = read_whole_table(cohort.section, cohort.data, path).cells
        cells[_CAUSE] = [causes.get(f"{path}, row {row}") for row in cells.index]
        tables.append(cells.dropna(subset=_CAUSE))
    return pd.concat(tables)


def _cells(job: ScanJob, outcome: ScanOutcome) -> dict[str, object]:
    has_mask = outcome.facts.tiv_ml is not None
    return {
        "path": "" if outcome.error else job.image.as_posix(),
        "mask": job.mask.as_posix() if has_mask else "",
        TIV: outcome.facts.tiv_ml,
        "fit": outcome.facts.fit,
        "flag": outcome.flag,
    }


def _recipe_for_prepared(study: Config, cohort: Cohort, example: Path) -> str:
    """Return the study's own recipe, with image keys that take each file as it is. `example` is one of them."""
    image = study.image
    names = list(image.prepared_channels)
    grid: Any = nib.load(example)
    centre = apply_affine(grid.affine, np.array(image.shape) // 2).round(3).tolist()
    recipe = study.model_dump(mode="json", exclude={"data", "pretrain_data", "image"})
    recipe["data"] = study.data.model_dump(mode="json", include={"missing", "simulated"}) | {
        "root": ".",
        "sites": cohort.data.sites,
        "columns": site_settings(cohort.data)[2].model_dump(exclude={"path"}),
        "volumes": names if len(names) > 1 else [],
        "skip_bad": study.data.skip_bad,
    }
    recipe["image"] = {
        "channels": names if len(names) > 1 else [],
        "shape": list(image.shape),
        "spacing": list(image.spacing),
        "centre": centre if image.is_registered else None,
        "normalise": "none",
    }
    header = "# The same study on the prepared files. Its model takes such files, and no raw scans.\n"
    return header + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
