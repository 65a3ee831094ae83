"""Reads CSV, TSV and xlsx tables as people save them."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

import pandas as pd

from medkdu import limits
from medkdu.data.spelling import as_number, header_key, is_missing, tidy, usual_spellings, value_key
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.files import read_text

SUFFIXES = (".tsv", ".csv", ".xlsx")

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

Rows = list[tuple[int, list[str]]]


def read_table(path: str | Path) -> pd.DataFrame:
    """Read a CSV, TSV or xlsx table.

    Columns that name something (ids, sessions, sites, paths) stay text, other columns become numbers
    where all their values are, and `n/a`, `NA` and empty cells are missing. Standard headers such as
    `Participant ID` and `Age` come back as `participant_id` and `age`.
    """
    cells = read_cells(Path(path)).reset_index(drop=True)
    table = {}
    for name in cells:
        column, key = cells[name].mask(cells[name].map(is_missing)), header_key(name)
        present = column.dropna()
        padded = present.map(lambda text: bool(re.fullmatch(r"0\d+", text))).any() and key != "age"
        numbers = present.map(as_number)
        if key in _NAMING or key.endswith("_id") or padded:
            table[name] = unify(column) if key in (*ROLES["site"], "split") else column
        elif numbers.notna().all():
            whole = len(present) == len(column) and all(re.fullmatch(r"-?\d{1,15}", text) for text in present)
            table[name] = numbers.reindex(column.index).astype(int if whole else float)
        else:
            table[name] = unify(column)
    return pd.DataFrame(table)


def unify(column: pd.Series) -> pd.Series:
    """One spelling for values that differ only in case."""
    usual = usual_spellings(column.dropna().tolist(), value_key)
    return each(column, lambda text: usual[value_key(text)])


def each(column: pd.Series, function: Callable[[str], object]) -> pd.Series:
    """`function` of every cell that is not missing, called once for each distinct value."""
    return column.map({text: function(text) for text in column.dropna().unique()})


def read_cells(path: Path) -> pd.DataFrame:
    """Every cell as text, with decimal points, indexed by its row number in the file."""
    rows, delimiter = (_sheet_rows(path), "") if path.suffix.lower() == ".xlsx" else _text_rows(path)
    rows = [(number, [cell.strip() for cell in row]) for number, row in rows]
    rows = [(number, row) for number, row in rows if _filled(row) > (1 if row and row[0][:1] == "#" else 0)]
    start = _header_position(rows) if rows else 0
    body = [(number, row) for number, row in rows[start + 1 :] if row != rows[start][1]]
    if not body:
        raise InputError(f"{path}: the table has no rows. It needs a header, then one row per scan.")
    header = _header(path, rows[start][1])
    for number, row in body:
        if any(row[max(header) + 1 :]):
            raise InputError(
                f"{path}, row {number}: more cells than the header's {max(header) + 1}. "
                "Put quotes around any value that holds the separator."
            )
    _check_cells(path, len(header) * len(body))
    columns = {name: [row[at] if at < len(row) else "" for _, row in body] for at, name in header.items()}
    for name, cells in columns.items():
        if header_key(name) not in _NAMING:
            columns[name] = _with_decimal_points(cells, delimiter)
    return pd.DataFrame(columns, index=[number for number, _ in body], dtype=object)


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The first of `names` that the table has, in the table's spelling."""
    have = {header_key(column): column for column in columns}
    return next((have[header_key(name)] for name in names if header_key(name) in have), None)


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


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _text_rows(path: Path) -> tuple[Rows, str]:
    text = read_text(path)
    _check_cells(path, text.count("\n") + max(map(text.count, ",\t;|")))

    def reader(delimiter: str) -> Iterable[list[str]]:
        lines = io.StringIO(text, newline="")
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)

    def fit(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(row) for _, row in zip(range(200), reader(delimiter), strict=False))
        return sum(n for width, n in widths.items() if width > 1), max(widths, key=widths.__getitem__, default=0)

    try:
        delimiter = max(",\t;|", key=fit)
        # Most cells repeat a few values, and are kept once.
        rows = [(number, list(map(sys.intern, row))) for number, row in enumerate(reader(delimiter), start=1)]
    except csv.Error as error:
        raise InputError(f"{path}: not a readable table ({error}). Look for an unclosed quote.") from error
    for number, row in rows:
        # An unclosed quote swallows the rows after it into one cell.
        if len(row) > 1 and any("\n" in cell.strip() and cell.count(delimiter) >= len(row) - 1 for cell in row):
            raise InputError(f"{path}, row {number}: a quote opens and does not close. Close or remove it.")
    return rows, delimiter


def _check_cells(path: Path, count: int) -> None:
    if count > limits.TABLE_CELLS:
        raise InputError(f"{path}: the table is past the limit of {limits.TABLE_CELLS:,} cells. Remove unused columns.")


def _sheet_rows(path: Path) -> Rows:
    from openpyxl import load_workbook

    def text(cell: object) -> str:
        value, shown = getattr(cell, "value", None), getattr(cell, "number_format", None) or ""
        if isinstance(value, int) and re.fullmatch("0+", shown):
            return str(value).zfill(len(shown))
        return "" if value is None else str(value)

    sheets, cells = dict[str, list[list[str]]](), 0
    try:
        limits.check_archive(path, limits.TABLE_BYTES)
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in filter(lambda sheet: sheet.sheet_state == "visible", book.worksheets):
                sheet.reset_dimensions()  # the stated ones may be wrong, or take in a million formatted, empty rows
                rows = sheets[sheet.title] = []
                for row in sheet.iter_rows():
                    _check_cells(path, cells := cells + len(row) + 20)
                    rows.append([text(cell) for cell in row])
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile and the XML parser raise
        raise InputError(f"{path}: not a readable workbook ({error}). Save it again as xlsx or CSV.") from error
    tables = {name: rows for name, rows in sheets.items() if sum(_filled(row) > 1 for row in rows) > 1}
    keyed = {name: rows for name, rows in tables.items() if any(map(_names_a_role, rows[:30]))}
    candidates = keyed or tables or dict(list(sheets.items())[:1])
    if len(candidates) > 1:
        raise InputError(f"{path}: the sheets {listing(candidates)} all hold a table. Save one of them alone.")
    return list(enumerate(next(iter(candidates.values()), []), start=1))


def _names_a_role(row: list[str]) -> bool:
    return any(header_key(cell) in _NAMING for cell in row)


def _header_position(rows: Rows) -> int:
    """Skips titles and notes, which fill fewer cells than the header does."""
    top = [row for _, row in rows[:30]]
    width = max(map(_filled, top))
    wide = [at for at, row in enumerate(top) if _filled(row) > width / 2]
    return next((at for at in wide if _names_a_role(top[at])), wide[0])


def _header(path: Path, row: list[str]) -> dict[int, str]:
    """Position -> name. A column without a name, such as a saved index, is left out."""
    header = {at: tidy(cell) for at, cell in enumerate(row) if cell}
    twice = [key for key, count in Counter(map(header_key, header.values())).items() if count > 1]
    if twice:
        raise InputError(f"{path}: more than one column is called {listing(twice)}. Rename or remove one.")
    return {at: header_key(name) if header_key(name) in _STANDARD else name for at, name in header.items()}


def _with_decimal_points(cells: list[str], delimiter: str) -> list[str]:
    """Turns 35,8 into 35.8. Where 1,234 could be either reading, the column stays text."""
    commas = [cell for cell in cells if "," in cell and as_number(cell.replace(",", ".")) is not None]
    if all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas) and delimiter != ";":
        return cells
    if any(re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", cell) for cell in cells):  # 1.234 beside 987,5
        return cells
    convertible = set(commas)
    return [cell.replace(",", ".") if cell in convertible else cell for cell in cells]
