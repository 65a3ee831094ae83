"""Guesses what a data folder holds, and a first grid for its volumes. Each guess is written down to be confirmed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from nibabel.affines import voxel_sizes

from medkdu.commands.init.guess_columns import (
    TargetGuess,
    guess_columns,
    guess_covariates,
    guess_targets,
    present_values,
    unmentioned_policy,
)
from medkdu.commands.prepare import RECIPE, RECORD
from medkdu.data.channels import without_extension
from medkdu.data.cohort_builders import read_whole_table
from medkdu.data.file_search import (
    FileFinder,
    find_table,
    list_folder,
    lists_participants,
    require_all_fetched,
    require_folder,
    tables_in,
)
from medkdu.data.tables.file_formats import SUFFIXES
from medkdu.data.tables.headers import ROLES, Archive, archive_of, find_column
from medkdu.data.tables.reader import read_cells
from medkdu.errors import InputError, listing
from medkdu.files import open_array
from medkdu.images.modalities import modality_of_file
from medkdu.images.mri.dicom_series import sites_in_tags
from medkdu.images.mri.layouts import find_scans, scans_under
from medkdu.images.mri.steps import inspect
from medkdu.images.mri.volume_files import HeaderDefaults, IncompleteHeaderError
from medkdu.images.mri.volumes import load, read_volume
from medkdu.images.xray import chexpert
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.schema import TRAITS, Traits

_SCANS_SAMPLED = 12
_LEAST_SHARE_OF_HEADS = 0.15
_MOST_TABLES_TRIED = 10

_VOXELS_FOR_A_CPU = 80_000
# What a first look at a file takes for granted where its header is silent. The recipe asks for the truth.
_STAND_IN = HeaderDefaults("LAS", (1.5, 1.5, 1.5))
_SIDE_MULTIPLE = 4


@dataclass
class Guess:
    """What a data folder seems to hold.

    Attributes:
        table: The table, unless there is none or there are several.
        cells: The rows of all the tables, as text.
        keys: Those of `data` that a public archive needs, apart from its columns.
        columns: For each role whose header medkdu would not find by itself, the columns that may hold it, best first.
        covariates: None where medkdu finds them by itself.
        scans: A sample of the scans.
        has_heads: Whether the scans are heads with their skulls.
        undescribed: The keys that must say what the scans' headers do not.
        unmentioned: The policy for empty findings, where the table shows which is meant.
        site_tags: The DICOM tags that the sites come from, where the table has none.
        grid: The shape and spacing for volumes without a skull.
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
    targets: list[TargetGuess] = field(default_factory=lambda: [TargetGuess("label")])
    covariates: list[str] | None = None
    scans: list[Path] = field(default_factory=list)
    is_chexpert: bool = False
    has_heads: bool = False
    undescribed: set[str] = field(default_factory=set)
    unmentioned: str | None = None
    site_tags: tuple[str, ...] = ()
    grid: tuple[list[int], float] | None = None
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
        return Guess(root, "xray", table, is_chexpert=True)
    table_paths = _find_tables(data)
    if not table_paths:
        _require_natural_images(root)
        return Guess(root)

    guess = _with_cells(root, table_paths)
    site_column = guess.column("site")
    if site_column:
        guess.sites = sorted(present_values(guess.cells[site_column]).unique())
    paths = _all_scans(guess)
    guess.scans = paths[:: max(1, len(paths) // _SCANS_SAMPLED)]
    guess.modality = _modality(guess)
    if guess.traits.is_volume:
        _guess_about_volumes(guess, paths)
    _guess_outcomes(guess)
    return guess


def _find_tables(data: Data) -> list[Path]:
    """Return the cohort's table, or one for each of several stacks, or none."""
    if data.table:
        return [data.table]
    candidates = tables_in(data.folder)
    if not candidates:
        return []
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


def _require_natural_images(root: Path) -> None:
    """Refuse a folder without a table, unless it holds class folders or a packed data set."""
    if scans_under(root):
        raise InputError(f"{root}: it holds scans, and no table that says whose they are. Name one with --table.")
    if not any(path.is_dir() or path.suffix in (".npz", ".bin", "") for path in list_folder(root)):
        raise InputError(f"{root}: no table, class folders or data set found. Check the path, or add --table.")


def _all_scans(guess: Guess) -> list[Path]:
    path_column = guess.column("path")
    if path_column:
        candidates = FileFinder(guess.root).candidates(list(present_values(guess.cells[path_column])))
        paths = [files[0] for files in candidates if files]
    else:
        paths = find_scans("data", Data(root=guess.root, pattern=guess.keys.get("pattern"))).files[""]
        if not paths and guess.keys.pop("pattern", None):
            return _all_scans(guess)
    paths = [path for path in paths if path.exists()]
    if not paths:
        require_all_fetched(guess.root)
        raise InputError(
            f"{guess.root}: no scans found. Give the table a path column, with paths that count from there."
        )
    return paths


def _modality(guess: Guess) -> str:
    """Return the modality that most of the sampled scans have."""
    # Grey pictures with a label and no patient, such as digits, are no radiographs.
    of_patients = guess.column("subject") is not None or "label" not in guess.cells
    votes = []
    for path in guess.scans:
        with suppress(InputError):
            votes.append(modality_of_file(path, of_patients))
    return max(sorted(set(votes)), key=votes.count, default="mri")


def _guess_about_volumes(guess: Guess, paths: list[Path]) -> None:
    _look_at_volumes(guess)
    if not guess.has_heads:
        guess.grid = _small_grid(guess.scans, as_cube=bool(guess.undescribed))
    if not guess.sites:
        sites, tags = sites_in_tags(paths)
        guess.sites = sorted(set(sites) - {""})
        guess.site_tags = tags if guess.sites else ()
    subject, path = guess.column("subject"), guess.column("path")
    has_visits = guess.column("session") or guess.column("study") or find_column(guess.cells, "run")
    if subject and path and not (guess.column("id") or has_visits or guess.cells[subject].is_unique):
        guess.columns["id"] = [path]


def _look_at_volumes(guess: Guess) -> None:
    """Note what the headers lack, and whether there are skulls. One site with skulls is enough to need a brain mask."""
    heads = 0
    for path in guess.scans:
        is_array = path.suffix.lower() == ".npy"
        with suppress(InputError):
            item = 0 if is_array and open_array(path).ndim > 3 else -1
            try:
                scan = load(path, item, Data(), Image())
            except IncompleteHeaderError as error:
                if not guess.undescribed:
                    guess.doubts.append(str(error))
                guess.undescribed |= {"orientation", "voxel_mm"} if is_array else {"orientation"}
                scan = load(path, item, Data(**_STAND_IN._asdict()), Image())
            heads += not is_array and bool(inspect(scan, Image()).facts.has_skull)
    guess.has_heads = heads >= _LEAST_SHARE_OF_HEADS * len(guess.scans)


def _guess_outcomes(guess: Guess) -> None:
    role_columns = {guess.column(role) for role in ROLES}
    cells = guess.cells.drop(columns=[name for name in guess.cells if name in role_columns])
    guess.covariates = guess_covariates(cells, guess.doubts)
    if guess.archive and guess.archive.target:
        guess.targets = [TargetGuess(**guess.archive.target)]
    else:
        guess.targets = guess_targets(cells, guess.traits.findings)
    guess.unmentioned = unmentioned_policy(cells) if guess.traits.findings else None
    if not guess.targets:
        guess.doubts.append(f"No column looks like an outcome. Name one in eval.targets, from: {listing(cells, 20)}.")
    if "id" in guess.columns and not guess.column("subject"):
        guess.doubts.append(
            f'No column is headed as the subjects\' is, so each "{guess.column("id")}" counts as another person, '
            "unless ids, paths or a column show otherwise. If anyone was scanned twice, set data.columns.subject."
        )


def _small_grid(scans: Sequence[Path], as_cube: bool) -> tuple[list[int], float]:
    """Return a shape and spacing that take in the typical scan, at a size that two CPU cores can train on.

    Only a cube is sure to take in a scan whose axes may point anywhere.
    """
    extents_mm = []
    voxels_mm = []
    faults = []
    for path in scans:
        try:
            shape, voxel_mm = _shape_and_voxel_size(path)
        except InputError as error:
            faults.append(error)
            continue
        extents_mm.append(voxel_mm * shape)
        voxels_mm.append(voxel_mm)
    if not extents_mm:
        raise InputError(f"None of the {len(scans)} scans that were tried can be read. {faults[0]}")

    extent_mm = np.median(extents_mm, axis=0)
    if as_cube:
        extent_mm = np.full(3, extent_mm.max())
    finest_mm = np.median(voxels_mm, axis=0).min()
    affordable_mm = (extent_mm.prod() / _VOXELS_FOR_A_CPU) ** (1 / 3)
    spacing = max(0.1, round(float(max(finest_mm, affordable_mm)), 1))

    # Sides are rounded up to a multiple, unless they are only just past one.
    multiples = np.ceil(extent_mm / spacing / _SIDE_MULTIPLE - 0.1).clip(min=2)
    sides = (multiples * _SIDE_MULTIPLE).astype(int)
    return sides.tolist(), spacing


def _shape_and_voxel_size(path: Path) -> tuple[tuple[int, ...], np.ndarray]:
    if path.suffix.lower() == ".npy":
        return open_array(path).shape[-3:], np.array(_STAND_IN.voxel_mm)
    volume = read_volume(path, _STAND_IN)
    return volume.voxels.shape, voxel_sizes(volume.affine)
