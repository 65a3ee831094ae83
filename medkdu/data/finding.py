"""Finds a cohort's table, and the files that it lists."""

from dataclasses import replace
from pathlib import Path

from medkdu.config.schema import Data
from medkdu.data import tables
from medkdu.data.assemble import assemble, role_column
from medkdu.data.cohort import Cohort
from medkdu.data.sites import load_site_file
from medkdu.errors import InputError, listing, refuse


def require_folder(section: str, data: Data) -> None:
    if not data.folder.is_dir():
        raise InputError(f"{data.folder}: no such folder. Check {section}.root.")


def visible(folder: Path, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$", "__MACOSX"))]
    return [path for path in paths if path.name.lower().endswith(suffixes)]


def find_table(section: str, data: Data, found: list[Path]) -> Path:
    """The recipe's table, or the one of those `found` in the root that lists the participants."""
    if data.table:
        return data.table
    named = [path for path in found if "participants" in path.stem.lower()] or found
    named = [path for path in named if path.stem.lower() == "participants"] or named
    if len(named) != 1:
        cause = f"there are several tables ({listing(path.name for path in named)})" if named else "no table found"
        raise InputError(f"{data.folder}: {cause}. Name the participants table with {section}.table=FILE.")
    return named[0]


def listed_paths(cohort: Cohort) -> list[Path]:
    paths, problems, root = [], [], cohort.data.folder
    for listed, where in cohort.samples[["path", "where"]].to_numpy():
        path = root / Path(listed.replace("\\", "/")).expanduser()
        if not listed:
            problems.append(f"{where}: the path is empty. Fill it in, or remove the row.")
        elif not path.is_file():
            problems.append(
                f"{where}: the file {path} does not exist. Correct the path or {cohort.section}.root, "
                "or remove the row."
            )
        paths.append(path)
    refuse(problems)
    return paths


def table_of_pictures(section: str, data: Data, path: Path) -> tuple[Cohort, bool]:
    """A table with a path column, and whether it names subjects. A picture's id is its path, unless it has one."""
    cells = tables.read_cells(path)
    site_file = load_site_file(data.sites)[1] if data.sites not in (None, "auto") else None
    columns = (site_file or data).columns.model_copy(update=data.columns.model_dump(exclude_none=True))
    found = {role: role_column(path, cells, columns, role, section) for role in ("id", "subject", "path")}
    if not found["path"]:
        raise InputError(
            f"{path}: no column gives the images' files. Call one path, or set {section}.columns.path to one of: "
            f"{listing(cells, 40)}."
        )
    # Among pictures, "study" is a visit. Taken for a cohort, it would split one patient into several.
    roles = {"study": columns.study or "none"} | ({} if found["id"] else {"id": found["path"]})
    cohort = assemble(
        section, data.model_copy(update={"columns": data.columns.model_copy(update=roles)}), {path: cells}
    )
    samples = cohort.samples.assign(path=listed_paths(cohort), item=-1)
    data = cohort.data.model_copy(update={"columns": data.columns})
    return replace(cohort, samples=samples, data=data), bool(
        columns.subject or found["subject"] not in (None, found["id"])
    )
