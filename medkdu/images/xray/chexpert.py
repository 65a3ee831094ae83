"""Finds CheXpert's tables and images, in each of the forms that it is downloaded in."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import build_cohort
from medkdu.data.file_search import list_folder, walk
from medkdu.data.tables.file_formats import FRAMES, WORKBOOKS, table_text
from medkdu.data.tables.headers import find_column, need_column
from medkdu.data.tables.joins import with_joins
from medkdu.data.tables.reader import read_with_notes
from medkdu.errors import InputError, listing, refuse, refuse_rows
from medkdu.recipe.data_keys import Data

# Best first. Stanford's download adds training labels by two other labellers.
_TABLES = {
    "train": ("train.csv", "train_chexbert.csv", "train_visualchexbert.csv"),
    "valid": ("valid.csv", "val.csv", "val_labels.csv"),
}
_TAIL = re.compile(r"(patient\d+)[/\\](study\d+)[/\\]([^/\\]+)$")
_PATIENT = re.compile(r"patient\d+")


def find_tables(section: str, data: Data) -> dict[str, Path]:
    """Return each split's table, or nothing if this is not CheXpert. `data.table` replaces the training table."""
    files = _csv_files(data)
    found = {}
    for split, names in _TABLES.items():
        if split == "train" and data.table:
            found[split] = data.table
            continue
        for name in names:
            paths = sorted(path for path in files if path.name.lower() == name)
            if len(paths) > 1 and len({path.read_bytes() for path in paths}) > 1:
                raise InputError(f"{listing(paths)} differ. Point {section}.root at the folder of one release.")
            if paths:
                found[split] = paths[0]
                break
    if "train" in found and (data.layout == "chexpert" or _lists_chexpert(found["train"])):
        return {split: path for split, path in found.items() if split == "train" or path != found["train"]}
    if data.layout == "chexpert":
        raise InputError(
            f"{data.folder}: CheXpert's train.csv is not there. Check {section}.root, or for another table of "
            f"radiographs set {section}.layout=table."
        )
    return {}


def _csv_files(data: Data) -> set[Path]:
    """Return the CSV files in the folders where a download may have put its tables."""
    folders = [data.folder]
    for path in list_folder(data.folder):
        if path.is_dir() and not _PATIENT.match(path.name):
            folders.append(path)
            if "chexpert" in path.name.lower():
                folders += filter(Path.is_dir, list_folder(path))
    if data.table and data.table.parent.is_dir():
        folders.append(data.table.parent)
    # Names first, since a folder may hold every patient's.
    return {folder / name for folder in folders for name in os.listdir(folder) if name.lower().endswith(".csv")}  # noqa: PTH208


def _lists_chexpert(path: Path) -> bool:
    start = "" if path.suffix.lower() in (*WORKBOOKS, *FRAMES) else table_text(path)[:4000]
    return "frontal/lateral" in start.casefold() and bool(_PATIENT.search(start))


def read_cohort(section: str, data: Data, found: dict[str, Path]) -> Cohort:
    """Read the tables as one cohort. The patient is named only in a path, whose patient/study/view is the id."""
    tables = []
    for split, table in found.items():
        listed = read_with_notes(table)
        cells = listed.cells
        paths = cells[need_column(cells, "path", table, "CheXpert's first column")]
        tails = [_TAIL.search(path) for path in paths]
        refuse(
            [
                f'{table}, row {row}: "{path}" does not end in patient…/study…/view…. Correct it, or for another '
                f"table of radiographs set {section}.layout=table."
                for row, path, tail in zip(cells.index, paths, tails, strict=True)
                if not tail
            ]
        )
        ids = ["/".join(tail.groups()) for tail in tails if tail]
        patients = [sys.intern(tail[1]) for tail in tails if tail]
        cells = cells.assign(id=ids, patient_id=patients)
        if not find_column(cells, "split"):
            cells["split"] = split
        tables.append(with_joins(section, data, listed.changed(cells)))
    columns = data.columns.model_copy(update={"id": "id", "subject": "patient_id", "study": "none"})
    cohort = build_cohort(section, data.model_copy(update={"columns": columns}), tables)
    if not data.table and found["train"].name.lower() != "train.csv":
        cohort = cohort.warn(f"The training labels are those of {found['train'].name}. {section}.table chooses others.")
    return replace(cohort, data=cohort.data.model_copy(update={"columns": data.columns}), dataset="chexpert")


def _patient_folders(root: Path) -> dict[str, list[str]]:
    """Return, for each patient, the folders that have a folder of that patient's in them."""
    parents = defaultdict(list)
    for folder, inner, _ in walk(root):
        for name in filter(_PATIENT.fullmatch, inner):
            parents[name].append(folder)
        inner[:] = [name for name in inner if not _PATIENT.fullmatch(name)]
    return parents


def finder(root: Path) -> Callable[[str], Path | None]:
    """Return a function from a path as CheXpert lists it to its only file under `root`."""
    patient_folders = cache(_patient_folders)

    def find(listed: str) -> Path | None:
        tail = _TAIL.search(listed)
        if tail is None:
            return None
        paths = [Path(folder, *tail.groups()) for folder in patient_folders(root)[tail[1]]]
        files = [path for path in paths if path.is_file()]
        return files[0] if len(files) == 1 else None

    return find


def at_their_files(cohort: Cohort) -> Cohort:
    """Find each row's file by its tail, wherever the patients' folders lie under the root."""
    root = cohort.data.folder
    patient_folders = _patient_folders(root)
    paths: list[str] = []  # text is a third of a Path's size
    problems = []
    for tail, patient, listed, where in cohort.samples[["id", "subject", "path", "where"]].to_numpy():
        candidates = [Path(folder, tail) for folder in patient_folders[patient]]
        matches = [path for path in candidates if path.is_file()]
        matches = [path for path in matches if path.as_posix().endswith(listed)] or matches
        if len(matches) != 1:
            cause = f"is in several places ({listing(matches, 2)})" if matches else f"does not exist under {root}"
            remedy = f"Check {cohort.section}.root, and that the download is whole."
            problems.append(([where], f"{where}: {tail} {cause}. {remedy}"))
        paths += map(str, matches)
    refuse_rows("Missing files", problems)
    return cohort.at(paths)
