"""The columns that `--keep` carries from a table of scans into the output."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from medkdu.data.cohort_builders import identify_rows, role_column
from medkdu.data.tables.headers import ROLES, find_column, header_key, need_column
from medkdu.errors import InputError, listing
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.data import Columns

_KEPT_ROLES = ("id", "subject", "session", "site")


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


def subjects_and_sites(table: Path, cells: pd.DataFrame, config: Config) -> pd.DataFrame:
    """Return those two columns, each empty if the table does not give it."""
    found = pd.DataFrame("", cells.index, ["its subject", "its site"], dtype=object)
    for role in ("subject", "site"):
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
    # With the subject's column named, `identify` does not ask whether another one names the people.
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
