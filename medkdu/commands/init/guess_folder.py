"""Guesses what a data folder holds: its layout, its kind of image, and its table's columns."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from medkdu.commands.init.guess_columns import (
    TargetGuess,
    guess_columns,
    guess_covariates,
    guess_targets,
    present_values,
    unmentioned_policy,
)
from medkdu.commands.init.measurement_tables import holds_measurements
from medkdu.commands.prepare import RECIPE, RECORD
from medkdu.data.channels import without_extension
from medkdu.data.cohort_builders import SPLIT_FOLDERS, read_whole_table
from medkdu.data.file_search import (
    FileFinder,
    find_table,
    list_folder,
    lists_participants,
    require_all_fetched,
    require_folder,
    tables_in,
    walk,
)
from medkdu.data.people import person_in_path
from medkdu.data.tables.file_formats import SUFFIXES, is_table
from medkdu.data.tables.headers import ROLES, Archive, archive_of, find_column, is_age, looks_like_an_id
from medkdu.data.tables.reader import read_cells
from medkdu.data.tables.spelling import without_missing
from medkdu.data.tables.values import plain_matrix
from medkdu.errors import InputError, listing
from medkdu.files import open_array
from medkdu.images import hugging_face
from medkdu.images.class_folders import IMAGENET_HOME
from medkdu.images.dicom import is_dicom
from medkdu.images.modalities import modality_of_file, read_image
from medkdu.images.mri import volume_files
from medkdu.images.mri.dicom_series import sites_in_tags
from medkdu.images.mri.layouts import find_scans, scans_under
from medkdu.images.mri.volume_files import IncompleteHeaderError
from medkdu.images.mri.volumes import load
from medkdu.images.natural.datasets import DATASETS
from medkdu.images.xray import chexpert
from medkdu.images.xray.modality import is_radiograph, radiographs_under
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.schema import TRAITS, Traits

SCANS_SAMPLED = 13
_SMALLEST_RADIOGRAPH = 64
_MOST_PICTURES_A_VOLUME = 20
_FEWEST_IN_A_CLASS = 2
_FEWEST_COLUMNS_OF_NUMBERS = 5
_MOST_TABLES_TRIED = 10


@dataclass
class Guess:
    """What a data folder seems to hold.

    Attributes:
        table: The table, unless there is none or there are several.
        cells: The rows of all the tables, as text.
        keys: Those of `data` that a public archive needs, apart from its columns.
        columns: For each role whose header medkdu would not find by itself, the columns that may hold it, best first.
        covariates: None where medkdu finds them by itself.
        scans: A sample of the scans, unless a data set's own reader lists them.
        scan_count: Their number, where there is no table.
        layout: `data.layout`, where it has to be named.
        undescribed: The keys that must say what the scans' headers do not.
        unmentioned: The policy for empty findings, where the table shows which is meant.
        site_tags: The DICOM tags that the sites come from, where the table has none.
        doubts: What could not be told.
    """

    root: Path
    modality: str = "natural"
    table: Path | None = None
    cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    archive: Archive | None = None
    keys: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, list[str]] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)
    targets: list[TargetGuess] = field(default_factory=list)
    covariates: list[str] | None = None
    scans: list[tuple[Path, int]] = field(default_factory=list)
    scan_count: int = 0
    layout: str | None = None
    is_chexpert: bool = False
    undescribed: set[str] = field(default_factory=set)
    unmentioned: str | None = None
    site_tags: tuple[str, ...] = ()
    doubts: list[str] = field(default_factory=list)

    @property
    def traits(self) -> Traits:
        return TRAITS[self.modality]

    def column(self, role: str) -> str | None:
        """Return the column that is taken for a role, such as `site`."""
        if role in self.columns:
            return self.columns[role][0]
        return find_column(self.cells, *ROLES[role])


def guess_folder(root: Path, table: Path | None) -> Guess:
    """Guess the layout, modality, columns and targets of a data folder."""
    data = Data(root=root, table=table)
    require_folder("data", data)
    if (root / RECORD).is_file() and (root / RECIPE).is_file():
        raise InputError(f"{root}: medkdu prepare wrote a recipe for these files. Use or extend {root / RECIPE}.")
    if chexpert.find_tables("data", data):
        findings = load_recipe("chexpert").eval.targets
        targets = [TargetGuess(target.column) for target in findings]
        return Guess(root, "xray", table, targets=targets, unmentioned="negative", is_chexpert=True)
    if (root / IMAGENET_HOME).is_dir() and not table:
        return Guess(root, "natural", targets=[TargetGuess("label")], layout="folders")
    if from_hugging_face := _hugging_face(data):
        return from_hugging_face
    table_paths = _find_tables(data)
    if not table_paths:
        return _without_table(root)

    guess = _with_cells(root, table_paths)
    _note_sites(guess)
    paths = _all_scans(guess)
    if not paths:
        return _without_listed_scans(guess)
    guess.scans = _sample(paths)
    # Grey pictures with a label and no patient, such as digits, are no radiographs.
    guess.modality = _modality(guess.scans, guess.column("subject") is not None or "label" not in guess.cells)
    if guess.traits.is_volume:
        _guess_about_volumes(guess, paths)
    _guess_outcomes(guess)
    return guess


def _hugging_face(data: Data) -> Guess | None:
    """Guess about pictures in either of Hugging Face's layouts. Return None for any other folder."""
    root = data.folder
    files = hugging_face.find_files(data)
    if not files:
        return None
    tables = hugging_face.read_tables(root, files)
    guess = Guess(root, cells=pd.concat([table.cells for table in tables], ignore_index=True).fillna(""))
    if hugging_face.holds_pictures(files[0]):
        guess.scans = [(files[0], item) for item in range(min(SCANS_SAMPLED, len(tables[0].cells)))]
    else:
        guess.scans = _sample(_all_scans(guess))
        if not guess.scans or _modality(guess.scans, of_patients=True) == "mri":
            return None
    guess.modality = "xray" if _are_radiographs(guess.scans) else "natural"
    # Each picture is known by its path, so no other column has to tell the rows apart.
    guessed = guess_columns(root, guess.cells, {"id": "path"})
    guess.columns = {role: names for role, names in guessed.items() if role != "id"}
    _note_sites(guess)
    _guess_outcomes(guess, hugging_face.class_columns(files[0]))
    if not guess.targets and guess.scans[0][1] < 0 and (in_folders := _without_table(root)).targets:
        return in_folders
    return guess


def _note_sites(guess: Guess) -> None:
    if column := guess.column("site"):
        guess.sites = sorted(present_values(guess.cells[column]).unique())


def _find_tables(data: Data) -> list[Path]:
    """Return the cohort's table, or one for each of several stacks, or none."""
    if data.table:
        return [data.table]
    candidates = tables_in(data.folder)
    if not candidates:
        return []
    if len(candidates) > 1 and not any(map(lists_participants, candidates)):
        candidates = [path for path in candidates if not holds_measurements(path)] or candidates
    participants = list(filter(lists_participants, candidates))
    stacks = list_folder(data.folder, (".npy",))
    if len(participants) > 1 and len(stacks) > 1:
        return participants
    try:
        return [find_table("data", data, candidates)]
    except InputError as error:
        # Of an archive's two versions of one table, the later sorts last.
        for path in reversed(candidates[:_MOST_TABLES_TRIED]):
            with suppress(InputError):
                if archive_of(read_cells(path)):
                    return [path]
        raise InputError(str(error).replace("data.table=", "--table ")) from error


def _with_cells(root: Path, paths: list[Path]) -> Guess:
    guess = Guess(root, table=paths[0] if len(paths) == 1 else None)
    headers = list(read_cells(paths[0]))
    guess.archive = archive_of(headers)
    if guess.archive:
        guess.keys = _keys_of(guess.archive, paths[0], headers)
    data = Data(root=root, **guess.keys)
    whole = [read_whole_table("data", data, path).cells for path in paths]
    guess.cells = pd.concat(whole, ignore_index=True).fillna("")
    guess.columns = guess_columns(root, guess.cells, guess.keys.pop("columns", {}))
    return guess


def _keys_of(archive: Archive, table: Path, headers: list[str]) -> dict[str, Any]:
    """Return an archive's keys without those that do not fit, as where the user has added a site column."""
    keys = dict(archive.data)
    beside = list_folder(table.parent, SUFFIXES)
    stems = {without_extension(path.name): str(path) for path in beside}
    joins = [path for ending in archive.joins for stem, path in stems.items() if stem.endswith(ending)]
    if joins:
        keys["join"] = joins
    if find_column(headers, *ROLES["site"]):
        keys.pop("extract", None)
    return keys


def _without_table(root: Path) -> Guess:
    """Guess about a published data set, class folders, or scans that have no labels."""
    if list_folder(root, (".npz",)) or any(published.find(root) for published in DATASETS.values()):
        return Guess(root, "natural", targets=[TargetGuess("label")])
    entries = list_folder(root)
    if len(entries) == 1 and entries[0].is_dir() and entries[0].name.lower() not in SPLIT_FOLDERS:
        inner = _without_table(entries[0]) if not tables_in(entries[0]) else None  # as an unpacked archive has
        if inner and inner.targets:
            return inner

    paths = radiographs_under(root)
    volumes = [path for path in scans_under(root) if path.name.lower().endswith(volume_files.SUFFIXES)]
    sample = _sample(paths)
    # Tools leave pictures of their results beside the volumes.
    if len(volumes) * _MOST_PICTURES_A_VOLUME >= len(paths) or _modality(sample, of_patients=True) == "mri":
        guess = _unlabelled_volumes(root)
    else:
        guess = Guess(root, "xray" if _are_radiographs(sample) else "natural", scans=sample, scan_count=len(paths))
        if _lie_in_class_folders([path.relative_to(root) for path in paths]):
            return replace(guess, targets=[TargetGuess("label")], layout="folders")
    guess.doubts.append("Nothing says what to predict, so the recipe only pretrains. For a study, give a --table.")
    return guess


def _unlabelled_volumes(root: Path) -> Guess:
    paths = find_scans("data", Data(root=root)).files[""]
    if not paths:
        require_all_fetched(root)
        raise InputError(f"{root}: no table, scans or data set found. Check the path, or add --table.")
    count = sum(len(open_array(path)) if _is_stack(path) else 1 for path in paths)
    guess = Guess(root, "mri", scans=_sample(paths), scan_count=count)
    _look_at_headers(guess)
    return guess


def _are_radiographs(sample: Sequence[tuple[Path, int]]) -> bool:
    """Return whether most pictures are DICOM files, or are grey and larger than digits are."""
    votes = []
    for path, item in sample:
        with suppress(InputError):
            colours, *sides = (read_image(path) if item < 0 else hugging_face.picture_at(path, item)).shape
            votes.append(is_dicom(path) or (colours == 1 and min(sides) >= _SMALLEST_RADIOGRAPH))
    return sum(votes) > len(votes) / 2


def _lie_in_class_folders(paths: Sequence[Path]) -> bool:
    """Return whether the folders, inside any splits, part the pictures into classes, and not into patients."""
    folders = [[part for part in path.parent.parts if part.lower() not in SPLIT_FOLDERS] for path in paths]
    names = {parts[0] for parts in folders if parts}
    name_people = sum(bool(person_in_path(f"{name}/")) for name in names) > len(names) / 2
    return 2 <= len(names) <= len(paths) / _FEWEST_IN_A_CLASS and not name_people


def _sample(paths: Sequence[Path]) -> list[tuple[Path, int]]:
    """Return some files, each with the position of a scan in it."""
    chosen = paths[:: max(1, len(paths) // SCANS_SAMPLED)]
    return [(path, 0 if _is_stack(path) else -1) for path in chosen]


def _is_stack(path: Path) -> bool:
    return _is_array(path) and open_array(path).ndim > 3


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _all_scans(guess: Guess) -> list[Path]:
    path_column = guess.column("path")
    if path_column:
        candidates = FileFinder(guess.root).candidates(list(present_values(guess.cells[path_column])))
        paths = [files[0] for files in candidates if files]
    else:
        paths = find_scans("data", Data(root=guess.root, pattern=guess.keys.get("pattern"))).files[""]
        if not paths and guess.keys.pop("pattern", None):
            return _all_scans(guess)
        if not _are_volumes(paths):
            column = _column_of_pictures(guess)
            if not column:
                return []
            guess.columns["path"] = [column]
            return _all_scans(guess)
    return [path for path in paths if path.exists()]


def _are_volumes(paths: Sequence[Path]) -> bool:
    """Return whether these are volumes. A folder of DICOM files may as well hold radiographs as a series."""
    files = [next(iter(radiographs_under(path)), path) if path.is_dir() else path for path, _ in _sample(paths)]
    return bool(files) and _modality(_sample(files), of_patients=True) == "mri"


def _column_of_pictures(guess: Guess) -> str | None:
    """Return a column of ids of which most are the name of a picture, as `patientId` is in RSNA's challenges."""
    finder = FileFinder(guess.root)
    for name in filter(looks_like_an_id, guess.cells):
        ids = present_values(guess.cells[name]).unique()
        found = finder.candidates(list(ids[:: max(1, len(ids) // SCANS_SAMPLED)]))
        if sum(any(map(is_radiograph, files)) for files in found) > len(found) / 2:
            return name
    return None


def _without_listed_scans(guess: Guess) -> Guess:
    """Return the guess for a table that names no scan: class folders beside it, or else a study of its numbers."""
    root = guess.root
    require_all_fetched(root)
    pictures = radiographs_under(root)
    path_column = guess.column("path")
    if not path_column and len(pictures) > len(guess.cells) and (in_folders := _without_table(root)).targets:
        return in_folders
    numbers, is_plain = plain_matrix(without_missing(guess.cells))
    has_measurements = is_plain.sum() >= _FEWEST_COLUMNS_OF_NUMBERS or any(map(holds_measurements, tables_in(root)))
    if all(is_table(Path(name)) for _, _, names in walk(root) for name in names):
        fractional = guess.cells.columns[(numbers % 1 > 0).any(axis=0)]
        is_a_table_study = has_measurements or not all(map(is_age, fractional))
    else:
        is_a_table_study = has_measurements and not path_column and len(pictures) < len(guess.cells) / 2  # a few plots
    if not is_a_table_study:
        raise InputError(
            f"{root}: no scans found. Give the table a path column, with paths that count from there, or columns of "
            "measurements to predict from."
        )
    if path_column:
        guess.doubts.append(f'None of the files in "{path_column}" is under {root}, so only the table is used.')
    guess.modality = "table"
    _guess_outcomes(guess)
    return guess


def _modality(sample: Sequence[tuple[Path, int]], of_patients: bool) -> str:
    """Return the modality that most of the sampled scans have."""
    votes = []
    for path, _ in sample:
        with suppress(InputError):
            votes.append(modality_of_file(path, of_patients))
    return max(sorted(set(votes)), key=votes.count, default="mri")


def _guess_about_volumes(guess: Guess, paths: list[Path]) -> None:
    _look_at_headers(guess)
    if not guess.sites:
        sites, tags = sites_in_tags(paths)
        guess.sites = sorted(set(sites) - {""})
        guess.site_tags = tags if guess.sites else ()
    subject, path = guess.column("subject"), guess.column("path")
    has_visits = guess.column("session") or guess.column("study") or find_column(guess.cells, "run")
    if subject and path and not (guess.column("id") or has_visits or guess.cells[subject].is_unique):
        guess.columns["id"] = [path]


def _look_at_headers(guess: Guess) -> None:
    """Note what the volumes' headers lack."""
    for path, item in guess.scans:
        with suppress(InputError):
            try:
                load(path, item, Data(), Image())
            except IncompleteHeaderError as error:
                if not guess.undescribed:
                    guess.doubts.append(str(error))
                guess.undescribed |= {"orientation", "voxel_mm"} if _is_array(path) else {"orientation"}


def _guess_outcomes(guess: Guess, classes: Sequence[str] = ()) -> None:
    """Guess the covariates and targets. `classes` are the columns that the data set itself declares as its labels."""
    role_columns = {guess.column(role) for role in ROLES}
    cells = guess.cells.drop(columns=[name for name in guess.cells if name in role_columns])
    guess.covariates = guess_covariates(cells, guess.doubts)
    if guess.archive and guess.archive.target:
        guess.targets = [TargetGuess(**guess.archive.target)]
    elif classes:
        guess.targets = [TargetGuess(name) for name in classes]
    else:
        guess.targets = guess_targets(cells, guess.traits.findings)
    guess.unmentioned = unmentioned_policy(cells) if guess.traits.findings else None
    if guess.unmentioned == "ignore":
        guess.doubts.append("Empty findings count as unlabelled. If they mean absent, set eval.unmentioned=negative.")
    if not guess.targets:
        only = ", so the recipe only pretrains" if guess.traits.has_images else ""
        guess.doubts.append(
            f"No column looks like an outcome{only}. Name one in eval.targets, from: {listing(cells, 20)}."
        )
    if "id" in guess.columns and not guess.column("subject"):
        guess.doubts.append(
            f'No column is headed as the subjects\' is, so each "{guess.column("id")}" counts as another person, '
            "unless ids, paths or a column show otherwise. If anyone was scanned twice, set data.columns.subject."
        )
