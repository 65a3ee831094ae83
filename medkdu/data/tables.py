"""Reads tables as people save them: finds the header, and gives every cell as text."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

from medkdu.data import table_files
from medkdu.data.ages import as_years, is_age, is_capped, is_in_another_unit
from medkdu.data.number_formats import plain_numbers
from medkdu.data.odd_rows import Rows, without_odd_rows
from medkdu.data.spelling import as_number, header_key, is_missing, tidy, usual_spellings, value_key
from medkdu.data.table_files import Sheet
from medkdu.errors import InputError, Problem, did_you_mean, listing

USUAL_SUFFIXES = (".tsv", ".csv", ".xlsx")
SUFFIXES = (".tsv", ".csv", *table_files.WORKBOOKS, *table_files.COMPRESSED_TEXT, *table_files.FRAMES)

# The headers that each role is found under when the recipe names none, best first.
ROLES = {
    "id": ("id", "sample_id", "scan_id"),
    "subject": ("participant_id", "subject_id", "subject", "participant", "patient_id", "id"),
    "session": ("session", "session_id"),
    "study": ("study",),
    "site": ("site", "site_id", "sitexacq"),
    "split": ("split",),
    "path": ("path",),
}
_NAMING = {name for names in ROLES.values() for name in names}
_STANDARD = (_NAMING | {"age", "sex", "diagnosis"}) - {"sitexacq"}

_ROWS_FOR_HEADER = 30


@dataclass(frozen=True)
class Table:
    """
    Attributes:
        cells: Text, with numbers written plainly. The index names each row as a user finds it in the file.
        notes: What a user should know of how it was read.
        faults: What is wrong with single rows.
    """

    path: Path
    cells: pd.DataFrame
    notes: tuple[str, ...] = ()
    faults: tuple[Problem, ...] = ()

    def where(self, row: object) -> str:
        return f"{self.path}, row {row}"

    def fault(self, kind: str, row: object, text: str) -> Problem:
        return Problem(kind, f"{self.where(row)}: {text}", (self.where(row),))

    def changed(self, cells: pd.DataFrame, notes: Iterable[str] = (), faults: Iterable[Problem] = ()) -> Self:
        return replace(self, cells=cells, notes=(*self.notes, *notes), faults=(*self.faults, *faults))


def read_table(path: str | Path) -> pd.DataFrame:
    """Read a table: CSV or TSV, plain or compressed, a workbook, or a Stata, SPSS, SAS or Parquet file.

    Columns that name something (ids, sessions, sites, paths) stay text, other columns become numbers
    where all their values are, and `n/a`, `NA` and empty cells are missing. Standard headers such as
    `Participant ID` and `Age` come back as `participant_id` and `age`. A row of units or totals is left
    out, and an age such as `89+` is read as 89, each with a warning.
    """
    table = read_with_notes(Path(path))
    cells = table.cells.reset_index(drop=True)
    frame = pd.DataFrame({name: _typed(cells[name]) for name in cells})
    notes = list(table.notes)
    for name in filter(is_age, frame.select_dtypes("number")):
        changed = sorted(text for text in cells[name].unique() if is_capped(text) or is_in_another_unit(text))
        notes += [f'{path}: "{text}" in column "{name}" is read as {as_years(text):.3g}.' for text in changed[:5]]
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return frame


def _typed(cells: pd.Series) -> pd.Series:
    """Return the column as text, whole numbers or floats."""
    key = header_key(cells.name)
    column = cells.mask(cells.map(is_missing))
    present = column.dropna()
    if key in (*ROLES["site"], "split"):
        return unify(column)
    has_leading_zeros = not is_age(cells.name) and any(re.fullmatch(r"0\d+", text) for text in present)
    if key in _NAMING or key.endswith("_id") or has_leading_zeros:
        return column

    numbers = present.map(as_years if is_age(cells.name) else as_number)
    if numbers.isna().any():
        return unify(column)
    is_complete = len(present) == len(column)
    is_whole = is_complete and all(re.fullmatch(r"-?\d{1,15}", text) for text in present)
    return numbers.reindex(column.index).astype(int if is_whole else float)


def unify(column: pd.Series) -> pd.Series:
    """One spelling for values that differ only in case."""
    usual = usual_spellings(column.dropna().tolist(), value_key)
    return each(column, lambda text: usual[value_key(text)])


def each(column: pd.Series, function: Callable[[str], object]) -> pd.Series:
    """`function` of every cell that is not missing, called once for each distinct value."""
    return column.map({text: function(text) for text in column.dropna().unique()})


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def read_cells(path: Path) -> pd.DataFrame:
    """Return every cell as text, with numbers written plainly, indexed by its row number in the file."""
    return read_with_notes(path).cells


def read_with_notes(path: Path, may_be_empty: bool = False) -> Table:
    delimiter = ""
    if path.suffix.lower() in table_files.FRAMES:
        sheet = table_files.frame_rows(path)
    elif path.suffix.lower() in table_files.WORKBOOKS:
        sheet = _sheet_with_the_table(path)
    else:
        sheet, delimiter = table_files.text_rows(path)
    header_row, body = _header_and_body(list(enumerate(sheet, start=1)))
    if not body and may_be_empty:
        return Table(path, pd.DataFrame())
    if not body:
        raise InputError(f"{path}: the table has no rows. It needs a header, then one row per scan.")
    body, odd = without_odd_rows(body)
    header = _column_names(path, header_row)
    _check_widths(path, max(header) + 1, body)
    table_files.check_cells(path, len(header) * len(body))

    columns = {}
    for position, name in header.items():
        cells = [row[position] if position < len(row) else "" for _, row in body]
        columns[name] = cells if header_key(name) in _NAMING else plain_numbers(cells, delimiter)
    notes = tuple(f"{path}, row {number}: it holds {what}, and is left out." for number, what in odd)
    return Table(path, pd.DataFrame(columns, index=[number for number, _ in body], dtype=object), notes)


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """Return the first of `names` that the table has, in the table's spelling."""
    by_key = {header_key(column): column for column in columns}
    for name in names:
        if header_key(name) in by_key:
            return by_key[header_key(name)]
    return None


def need_column(columns: Iterable[str], name: str, source: object, key: str) -> str:
    """As `find_column`, for a name that the recipe gives under `key`."""
    columns = list(columns)
    found = find_column(columns, name)
    if found is None:
        raise InputError(
            f'{source}: there is no column "{name}" ({key}).{did_you_mean(name, columns)} '
            f"The columns are: {listing(columns, 40)}."
        )
    return found


def _sheet_with_the_table(path: Path) -> Sheet:
    """Other sheets may hold notes."""
    sheets = table_files.visible_sheets(path)
    tables = [name for name, sheet in sheets.items() if _holds_a_table(sheet)]
    with_roles = [name for name in tables if any(map(_names_a_role, sheets[name][:_ROWS_FOR_HEADER]))]
    candidates = with_roles or tables or list(sheets)[:1]
    if len(candidates) > 1:
        raise InputError(f"{path}: the sheets {listing(candidates)} all hold a table. Save one of them alone.")
    return sheets[candidates[0]] if candidates else []


def _holds_a_table(sheet: Sheet) -> bool:
    wide_rows = sum(_count_filled(row) > 1 for row in sheet)
    return wide_rows > 1


def _header_and_body(rows: Rows) -> tuple[list[str], Rows]:
    """Leave out titles, comments, empty rows, and the header where it is repeated."""
    rows = [(number, [cell.strip() for cell in row]) for number, row in rows]
    rows = [(number, row) for number, row in rows if any(row) and not _is_comment(row)]
    start = _header_position(rows) if rows else 0
    header_row = rows[start][1] if rows else []
    return header_row, [(number, row) for number, row in rows[start + 1 :] if row != header_row]


def _check_widths(path: Path, width: int, body: Rows) -> None:
    for number, row in body:
        if any(row[width:]):
            raise InputError(
                f"{path}, row {number}: more cells than the header's {width}. "
                "Put quotes around any value that holds the separator, or give the column a header. R's row names "
                "have none: write with row.names = FALSE."
            )


def _count_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith(("#", "```")) and _count_filled(row) == 1


def _names_a_role(row: list[str]) -> bool:
    return any(header_key(cell) in _NAMING for cell in row)


def _header_position(rows: Rows) -> int:
    """Skip titles and notes, which fill fewer cells than the header does."""
    top = [row for _, row in rows[:_ROWS_FOR_HEADER]]
    widest = max(map(_count_filled, top))
    wide = [position for position, row in enumerate(top) if _count_filled(row) > widest / 2]
    with_roles = [position for position in wide if _names_a_role(top[position])]
    return (with_roles or wide)[0]


def _column_names(path: Path, row: list[str]) -> dict[int, str]:
    """Return the name at each position. A column without one, such as a saved index, is left out."""
    names = {position: tidy(cell) for position, cell in enumerate(row) if cell}
    counts = Counter(map(header_key, names.values()))
    repeated = [key for key, count in counts.items() if count > 1]
    if repeated:
        raise InputError(f"{path}: more than one column is called {listing(repeated)}. Rename or remove one.")
    for position, name in names.items():
        if header_key(name) in _STANDARD:
            names[position] = header_key(name)
    return names
