"""Finds the scans that a command's FILE arguments stand for: files, DICOM series, and the rows of tables.

Unlike a study's cohort, they keep the order in which they were given, may repeat, and need no ids.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import pandas as pd

from medkdu.cohort.labelled import load_cohort
from medkdu.console import say
from medkdu.data import channels
from medkdu.data.channels import Files
from medkdu.data.cohort_builders import identify_rows, read_whole_table, role_column
from medkdu.data.file_search import FileFinder, is_there, listed_path
from medkdu.data.tables.file_formats import is_table
from medkdu.data.tables.headers import ROLES, find_column, header_key, need_column
from medkdu.data.tables.reader import read_cells
from medkdu.errors import InputError, listing
from medkdu.model.encoder import Encoder
from medkdu.model.saved import SavedModel, TableModel
from medkdu.recipe.data_keys import Columns, Data
from medkdu.recipe.schema import Config

_KEPT_ROLES = ("id", "subject", "session", "site")


@dataclass(frozen=True)
class Source:
    """Where one scan is.

    Attributes:
        name: Its path as the user wrote it.
        path: Its file, or a file for each channel.
        item: Its position in a stack, or -1.
        fault: Why there is no scan to read, as for a row with an empty path.
        kept: The cells of its row that go into the output.
        cells: Those that the model takes.
        subject, site, age: Whose it is, where its table says.
    """

    name: str
    path: Files
    item: int = -1
    fault: str = ""
    kept: tuple[str, ...] = ()
    cells: tuple[str, ...] = ()
    subject: str = ""
    site: str = ""
    age: str = ""


def find_sources(
    encoder: Encoder | TableModel,
    files: Sequence[str | Path],
    keep: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> list[Source]:
    """Return a source for each scan, and for each row of a table that has none.

    Args:
        files: Scans, folders of a DICOM series, or tables of scans.
        keep: The roles and columns whose cells each source carries.
        columns: Those that the model takes.
    """
    if not files:
        raise InputError("No scans were given. Give files, folders of a DICOM series, or tables of scans.")
    sources = []
    for are_tables, group in groupby(map(str, files), key=lambda name: is_table(Path(name))):
        names = list(group)
        if are_tables:
            for name in names:
                for source in _sources_of_table(encoder, listed_path(Path(), name), keep, columns):
                    subject, site, age, *rest = source.kept
                    kept, cells = tuple(rest[: len(keep)]), tuple(rest[len(keep) :])
                    sources.append(replace(source, kept=kept, cells=cells, subject=subject, site=site, age=age))
        elif columns:
            raise InputError(
                f"{names[0]}: this is no table, and the model takes the column(s) {listing(columns)}. Give a table "
                "that has them."
            )
        elif keep:
            raise InputError(f"{names[0]}: this is no table, so it has no {listing(keep)} to keep. List it in a table.")
        else:
            sources += _sources_of_files(encoder.config, names)
    return sources


def _sources_of_files(config: Config, names: Sequence[str]) -> list[Source]:
    """Return a source for each file, or for each set of files that are the channels of one scan."""
    paths = [listed_path(Path(), name) for name in names]
    if not channels.in_separate_files(config.data, config.image):
        return [Source(name, path) for name, path in zip(names, paths, strict=True)]
    sources = []
    for group in channels.group_files(paths, config.image.channels):
        if isinstance(group, InputError):
            sources.append(Source("", Path(), fault=str(group)))
        else:
            sources.append(Source(channels.files_as_text(group), group))
    return sources


def _sources_of_table(
    encoder: Encoder | TableModel, table: Path, keep: Sequence[str], columns: Sequence[str]
) -> list[Source]:
    """Each source's `kept` has its subject, site and age, the cells of `keep`, and then those of `columns`."""
    cells = read_cells(table)
    is_by_id = not isinstance(encoder, TableModel) and not _path_columns(encoder.config, table, cells)
    if is_by_id:
        cells = read_whole_table("data", _data_of(encoder.config, table, cells), table).cells
    kept = kept_cells(table, cells, keep, encoder.config)
    purpose = "an input of the model" if isinstance(encoder, SavedModel | TableModel) else "--harmonise-keep"
    taken = cells[[need_column(cells, name, table, purpose) for name in columns]]
    kept = pd.concat(
        [_about_the_people(table, cells, encoder.config), kept, taken.set_axis(range(len(columns)), axis=1)], axis=1
    )
    if isinstance(encoder, TableModel):
        if cells.empty:
            raise InputError(f"{table}: it has no rows. Give one for each person.")
        return [Source(f"{table}, row {row}", table, kept=tuple(own)) for row, *own in kept.itertuples()]
    if is_by_id:
        return _found_by_id(encoder, table, cells, kept)
    sources = _at_listed_paths(encoder, table, cells[_path_columns(encoder.config, table, cells)])
    return [replace(source, kept=tuple(row)) for source, row in zip(sources, kept.to_numpy(), strict=True)]


def _path_columns(config: Config, table: Path, cells: pd.DataFrame) -> list[str]:
    """Return the column that lists the scans, or one for each channel, or none."""
    if not config.data.volumes:
        channel_columns = channels.path_columns(cells, config.image.channels, table)
        if channel_columns:
            return channel_columns
    column = find_column(cells, present_columns(cells, config.data.columns).path or "path")
    if column is None:
        return []
    if channels.in_separate_files(config.data, config.image):
        wanted = listing(f"path_{channel}" for channel in config.image.channels)
        raise InputError(
            f"{table}: it lists one file a scan, and the model takes one for each of the channels "
            f"{listing(config.image.channels)}. List them in the columns {wanted}."
        )
    return [column]


def _at_listed_paths(encoder: Encoder, table: Path, listed: pd.DataFrame) -> list[Source]:
    """Return a source for each row of the columns that list files. Paths count from the table's folder."""
    files = pd.DataFrame({name: _listed_files(encoder, table.parent, list(listed[name])) for name in listed})
    sources = []
    for row, names, paths in zip(listed.index, listed.to_numpy(), files.to_numpy(), strict=True):
        name = " + ".join(filter(None, names))
        empty = [column for column, text in zip(listed, names, strict=True) if not text]
        if empty:
            what = "the path" if len(names) == 1 else empty[0]
            fault = f"{table}, row {row}: {what} is empty. Fill it in, or remove the row."
            sources.append(Source(name, table, fault=fault))
        else:
            sources.append(Source(name, channels.as_files(list(paths))))
    return sources


def _listed_files(encoder: Encoder, folder: Path, names: list[str]) -> list[Path]:
    """A name that fits no file, or several, stays as it is listed, and its reader then says that it is missing."""
    paths = [listed_path(folder, name) for name in names]
    if encoder.modality.finder:
        find_moved = encoder.modality.finder(folder)
        paths = [path if is_there(path) else find_moved(name) or path for name, path in zip(names, paths, strict=True)]
    if sum(map(is_there, paths)) >= len(paths) / 2:
        return paths
    candidates = FileFinder(folder).candidates(names)
    return [files[0] if len(files) == 1 else path for files, path in zip(candidates, paths, strict=True)]


def _data_of(config: Config, table: Path, cells: pd.DataFrame) -> Data:
    columns = present_columns(cells, config.data.columns)
    return config.data.model_copy(update={"table": table.absolute(), "columns": columns})


def _found_by_id(encoder: Encoder, table: Path, cells: pd.DataFrame, kept: pd.DataFrame) -> list[Source]:
    """Find the scans as in training. They come in the table's order, and then the rows that have none."""
    data = _data_of(encoder.config, table, read_cells(table))
    cohort = load_cohort("data", encoder.config.model_copy(update={"data": data}))
    image_kind = encoder.info.image_kind
    if image_kind and image_kind != cohort.image_kind:
        raise InputError(
            f"{table}: the model was trained on {image_kind}, which are not what is found here. Add a path column."
        )
    for warning in cohort.warnings:
        say(f"Warning: {warning}", style="yellow")

    cohort = cohort.take(cohort.samples["order"].argsort(kind="stable").to_numpy())
    kept_of_scans = kept.iloc[cohort.samples["order"]]
    if "id" in kept:  # a row with several sessions has a scan for each, and each has an id of its own
        kept_of_scans = kept_of_scans.assign(id=cohort.ids.tolist())
    sources = []
    for (path, item), row in zip(cohort.sources(), kept_of_scans.to_numpy(), strict=True):
        name = f"{path}[{item}]" if item >= 0 else channels.files_as_text(path)
        sources.append(Source(name, path, item, kept=tuple(row)))

    places = identify_rows(table.absolute(), cells, data.columns, "data")["where"]
    kept_by_place = dict(zip(places, kept.to_numpy(), strict=True))
    fault_by_place = {place: fault.text for fault in cohort.faults for place in fault.rows}
    for place, cause in fault_by_place.items():
        sources.append(Source("", table, fault=cause, kept=tuple(kept_by_place[place])))
    return sources


def kept_names(keep: Sequence[str], output_columns: Iterable[str]) -> list[str]:
    """Return the headers of the kept columns, each once, and refuse one that the output already has."""
    if isinstance(keep, str):
        keep = keep.split(",")
    taken = {header_key(column) for column in output_columns}
    names: dict[str, str] = {}
    for name in keep:
        key = header_key(name)
        if key in taken:
            raise InputError(
                f'--keep {name}: the output has a column "{name}" of its own. Leave it out, or rename it in the table.'
            )
        if key:
            names.setdefault(key, key if key in _KEPT_ROLES else name.strip())
    return list(names.values())


def kept_cells(table: Path, cells: pd.DataFrame, names: Sequence[str], config: Config) -> pd.DataFrame:
    """Return a column of text for each of `names`, row for row with `cells`.

    An id and a subject are put together as in training, so that they match those in a run's predictions.csv.
    """
    columns = present_columns(cells, config.data.columns)
    if not config.traits.is_volume:
        columns = _as_among_pictures(table, cells, columns)
    kept = {}
    for name in names:
        if name in ("id", "subject"):
            kept[name] = _identifiers(table, cells, columns, name)
        elif name in _KEPT_ROLES:
            kept[name] = cells[_need_role(table, cells, columns, name)]
        else:
            kept[name] = cells[need_column(cells, name, table, "--keep")]
    return pd.DataFrame(kept, index=cells.index, dtype=object)


def _about_the_people(table: Path, cells: pd.DataFrame, config: Config) -> pd.DataFrame:
    """Return the subjects, sites and ages, each empty if the table does not give it."""
    found = pd.DataFrame("", cells.index, ["its subject", "its site", "its age"], dtype=object)
    for role in ("subject", "site", "age"):
        with suppress(InputError):
            found[f"its {role}"] = kept_cells(table, cells, [role], config)[role]
    return found


def present_columns(cells: pd.DataFrame, columns: Columns) -> Columns:
    """Return the training recipe's `data.columns` without those that this table lacks, which get the usual headers."""
    present = {}
    for role, name in columns:
        if name == "none" or (name and find_column(cells, name)):
            present[role] = name
    return Columns(**present)


def _as_among_pictures(table: Path, cells: pd.DataFrame, columns: Columns) -> Columns:
    """A picture without an id goes by its path, and a column called `study` is a visit and no part of a name."""
    id_column = role_column(table, cells, columns, "id", "data") or role_column(table, cells, columns, "path", "data")
    return columns.model_copy(update={"id": id_column, "study": columns.study or "none"})


def _identifiers(table: Path, cells: pd.DataFrame, columns: Columns, role: str) -> list[str]:
    id_column = role_column(table, cells, columns, "id", "data")
    if role == "id" and id_column:
        subject_column = role_column(table, cells, columns, "subject", "data") or id_column
    else:
        subject_column = _need_role(table, cells, columns, "subject", asked=role)
    # With the subject's column named, `identify_rows` does not ask whether another one names the people.
    samples = identify_rows(table, cells, columns.model_copy(update={"subject": subject_column}), "data")
    return samples[role].tolist()


def _need_role(table: Path, cells: pd.DataFrame, columns: Columns, role: str, asked: str | None = None) -> str:
    column = role_column(table, cells, columns, role, "data") or find_column(cells, role)
    if column is None:
        asked = asked or role
        raise InputError(
            f"{table}: no column gives the {asked} (--keep). Call one {ROLES[asked][0]}, or keep one by its own name: "
            f"{listing(cells, 40)}."
        )
    return column
