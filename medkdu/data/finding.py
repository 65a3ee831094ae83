"""Finds a cohort's table, and the files that it lists."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from medkdu.data import tables
from medkdu.data.assemble import assemble, read_whole_table, role_column, site_settings
from medkdu.data.channels import as_files, without_extension
from medkdu.data.cohort import Cohort
from medkdu.data.listed_files import FileFinder, listed_path
from medkdu.data.people import with_participants_from_paths
from medkdu.data.spelling import is_missing, usual_spellings, value_key
from medkdu.errors import InputError, listing, refuse_rows
from medkdu.recipe.sections.data import Data


def require_folder(section: str, data: Data) -> None:
    if data.folder.is_file():
        raise InputError(f"{data.folder}: this is a file. Set {section}.root to the folder that holds it.")
    if not data.folder.is_dir():
        raise InputError(f"{data.folder}: no such folder. Check {section}.root.")


def visible(folder: Path, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$", "__MACOSX"))]
    return [path for path in paths if path.name.lower().endswith(suffixes)]


def tables_in(folder: Path) -> list[Path]:
    """Return its CSV, TSV and xlsx files. Others, which are often older copies, count where those cannot serve."""
    every = visible(folder, tables.SUFFIXES)
    usual = visible(folder, tables.USUAL_SUFFIXES)
    serve = any(map(lists_participants, usual)) or not any(map(lists_participants, every))
    return usual if usual and serve else every


def lists_participants(path: Path) -> bool:
    return "participants" in path.stem.lower()


def find_table(section: str, data: Data, found: list[Path]) -> Path:
    """The recipe's table, or the one of those `found` in the root that lists the participants."""
    if data.table:
        return data.table
    found = [path for path in found if path not in {join.table for join in data.join}]
    named = list(filter(lists_participants, found)) or found
    named = [path for path in named if without_extension(path.name).lower() == "participants"] or named
    if len(named) != 1:
        cause = f"there are several tables ({listing(path.name for path in named)})" if named else "no table found"
        raise InputError(f"{data.folder}: {cause}. Name the participants table with {section}.table=FILE.")
    return named[0]


def at_listed_paths(cohort: Cohort) -> Cohort:
    """Give each row the file that its path column names."""
    return _at_paths(cohort, {"": cohort.samples["path"]})


def at_channel_paths(cohort: Cohort, columns: Mapping[str, str]) -> Cohort:
    """Give each row a file for each channel. `columns` maps the channels, in order, to the columns that list them."""
    return _at_paths(cohort, {channel: cohort.cells[column].fillna("") for channel, column in columns.items()})


def _at_paths(cohort: Cohort, listed: Mapping[str, Iterable[str]]) -> Cohort:
    root = cohort.data.folder
    finder = FileFinder(root)
    files = []
    problems = []
    for channel, column in listed.items():
        of_channel = f" of the channel {channel}" if channel else ""
        names = list(column)
        candidates = finder.candidates(names)
        for name, paths, where in zip(names, candidates, cohort.samples["where"], strict=True):
            if len(paths) == 1:
                continue
            if not name:
                text = f"the path{of_channel} is empty. Fill it in, or remove the row."
            elif paths:
                text = (
                    f'"{name}"{of_channel} could be {listing(paths, 3)}. Give its whole path, or set '
                    f"{cohort.section}.root to the folder that holds the right ones."
                )
            else:
                remedy = f"Correct the path or {cohort.section}.root, or remove the row."
                text = f"the file {listed_path(root, name)}{of_channel} does not exist. {remedy}"
            problems.append(([where], f"{where}: {text}"))
        files.append(candidates)
    refuse_rows("Missing files", problems)
    return cohort.at([as_files([paths[0] for paths in sample]) for sample in zip(*files, strict=True)])


def table_of_pictures(section: str, data: Data, path: Path) -> Cohort:
    """Read a table with a path column. A picture's id is its path, unless it has one."""
    table = read_whole_table(section, data, path)
    columns = site_settings(data)[2]
    found = {role: role_column(path, table.cells, columns, role, section) for role in tables.ROLES}
    if not found["path"]:
        raise InputError(
            f"{path}: no column gives the images' files. Call one path, or set {section}.columns.path to one of: "
            f"{listing(table.cells, 40)}."
        )
    # Among pictures, "study" is a visit. Taken for a cohort, it would split one patient into several.
    roles = {"study": columns.study or "none"}
    if not found["id"]:
        roles["id"] = found["path"]
    if found["subject"] == found["path"]:  # the files are named for the people
        roles["subject"] = found["path"]
    table = _one_row_a_picture(table, [name for name in dict.fromkeys(found.values()) if name], found["path"])
    with_roles = data.model_copy(update={"columns": data.columns.model_copy(update=roles)})
    cohort = assemble(section, with_roles, [table]).sifted(at_listed_paths)
    return with_participants_from_paths(replace(cohort, data=cohort.data.model_copy(update={"columns": data.columns})))


def _one_row_a_picture(table: tables.Table, roles: list[str], path: str) -> tables.Table:
    """An archive may give a row for each box or finding. Where a picture's rows differ, its cell lists them all."""
    is_repeated = table.cells.duplicated(roles, keep=False) & (table.cells[path] != "")
    if not is_repeated.any():
        return table
    pictures = table.cells[is_repeated].groupby(roles, sort=False).ngroup()
    merged = table.cells[is_repeated].groupby(pictures).agg(_all_values)
    first_rows = pictures.drop_duplicates()
    cells = table.cells.drop(index=pictures.index.difference(first_rows.index))
    differing = [name for name in cells if (merged[name].to_numpy() != cells.loc[first_rows.index, name]).any()]
    cells.loc[first_rows.index] = merged.to_numpy()
    note = f"{len(merged)} image(s) have several rows, and count once."
    if differing:
        note += f" Their rows differ in {listing(differing)}, so those cells list all values, as in a|b."
    return table.changed(cells, [note])


def _all_values(cells: Iterable[str]) -> str:
    given = usual_spellings((text for text in cells if not is_missing(text)), value_key)
    return "|".join(sorted(given.values()))
