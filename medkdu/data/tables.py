"""Reads tables as people save them: finds the header, and gives every cell as text."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product, zip_longest
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from medkdu.data import table_files
from medkdu.data.ages import as_years, is_age, is_capped, is_in_another_unit
from medkdu.data.number_formats import plain_numbers
from medkdu.data.odd_rows import Rows, without_odd_rows
from medkdu.data.spelling import as_number, header_key, is_missing, person_key, tidy, usual_spellings, value_key
from medkdu.data.table_files import Sheet
from medkdu.errors import InputError, Problem, did_you_mean, listing, with_private

USUAL_SUFFIXES = (".tsv", ".csv", ".xlsx")
SUFFIXES = (".tsv", ".csv", *table_files.WORKBOOKS, *table_files.COMPRESSED_TEXT, *table_files.FRAMES)

# What aparcstats2table and asegstats2table write above the subjects' folder names.
_PARCELLATIONS = ("aparc", "aparc.a2009s", "aparc.dktatlas", "aparc.dktatlas40", "aparc.pial", "ba_exvivo")
_SURFACE_MEASURES = ("thickness", "thicknessstd", "area", "volume", "meancurv", "gauscurv", "foldind", "curvind")
FREESURFER_IDS = (
    *map(".".join, product(("lh", "rh"), _PARCELLATIONS, _SURFACE_MEASURES)),
    *(f"measure:{measure}" for measure in ("volume", "mean", "std", "area_mm2")),
)

# The headers that each role is found under when the recipe names none, best first.
ROLES = {
    "id": ("id", "sample_id", "scan_id"),
    "subject": ("participant_id", "subject_id", "subject", "participant", "patient_id", "id", *FREESURFER_IDS),
    "session": ("session", "session_id"),
    "study": ("study",),
    "site": ("site", "site_id", "sitexacq"),
    "split": ("split",),
    "path": ("path",),
}
_NAMING = {name for names in ROLES.values() for name in names}
_STANDARD = (_NAMING | {"age", "sex", "diagnosis"}) - {"sitexacq", *FREESURFER_IDS}

_ROWS_FOR_HEADER = 30
_SCIENTIFIC = re.compile(r"[1-9](?:[.,](?P<decimals>\d+))?[eE]\+(?P<exponent>\d\d)")
_ALWAYS_ROUNDED = 10  # R writes 100000 as 1e+05, and loses nothing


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


def without_missing(cells: pd.DataFrame, codes: Iterable[str] = ()) -> pd.DataFrame:
    """Return the cells with NaN for those that are empty, say `n/a` or the like, or hold one of `codes`."""
    declared = set(map(value_key, codes))
    texts = cells.to_numpy(object)
    distinct = [text for text in set(texts.ravel("K")) if isinstance(text, str)]
    blank = [text for text in distinct if is_missing(text) or (declared and value_key(text) in declared)]
    return pd.DataFrame(np.where(cells.isin(blank), np.nan, texts), cells.index, cells.columns, dtype=object)


def require_whole_ids(path: Path, column: pd.Series) -> None:
    """Refuse ids that a spreadsheet has rounded, as 204500123456 to 2.04500E+11."""
    written = [match for match in map(_SCIENTIFIC.fullmatch, column.dropna()) if match]
    short = [match for match in written if len(match["decimals"] or "") < int(match["exponent"])]
    if len(short) > len(column) / 2 or any(int(match["exponent"]) >= _ALWAYS_ROUNDED for match in short):
        raise InputError(
            f'{path}: a spreadsheet has rounded the ids in "{column.name}", as to {short[0].string}, so different '
            "people may share one. Export the table again from its source, with that column formatted as text."
        )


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
    # A column without a name, such as a saved index, is left out.
    names = {position: tidy(cell) for position, cell in enumerate(header_row) if cell}
    _check_widths(path, max(names) + 1, body)
    table_files.check_cells(path, (max(names) + 1) * len(body))

    by_position = list(zip_longest(*(row[: max(names) + 1] for _, row in body), fillvalue=""))
    by_position += [("",) * len(body)] * (max(names) + 1 - len(by_position))
    columns = _one_column_a_name(path, [(name, list(by_position[position])) for position, name in names.items()])
    _check_pasted_rows(path, columns, [number for number, _ in body])
    measured = {name: cells for name, cells in columns.items() if not _is_naming(name)}
    plain, with_thousands_points = plain_numbers(measured, delimiter)
    texts = np.array(list((columns | plain).values()), dtype=object).T
    cells = pd.DataFrame(texts, [number for number, _ in body], list(columns), dtype=object)
    return Table(path, cells, _notes(path, odd, with_thousands_points))


def _notes(path: Path, odd_rows: Sequence[tuple[int, str]], with_thousands_points: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if odd_rows:
        places = listing(f"row {number}: it holds {what}" for number, what in odd_rows)
        notes.append(with_private(f"{len(odd_rows)} row(s) of units or totals are left out.", f"{path}, {places}."))
    if with_thousands_points:
        note = f"In {listing(with_thousands_points, 5)}, the point separates thousands: 1.234 is read as 1234."
        notes.append(with_private(note, f"If it is a decimal point, write {path} with one decimal mark throughout."))
    return tuple(notes)


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """Return the first of `names` that the table has, in the table's spelling."""
    by_key = {header_key(column): column for column in _headers(columns)}
    for name in names:
        if header_key(name) in by_key:
            return by_key[header_key(name)]
    return None


def need_column(columns: Iterable[str], name: str, source: object, key: str) -> str:
    """As `find_column`, for a name that the recipe gives under `key`."""
    if isinstance(columns, pd.DataFrame) and name in columns:  # or else reading every column would be quadratic
        return name
    columns = _headers(columns)
    found = find_column(columns, name)
    if found is None:
        raise InputError(
            f'{source}: there is no column "{name}" ({key}).{did_you_mean(name, columns)} '
            f"The columns are: {listing(columns, 40)}."
        )
    return found


def _headers(columns: Iterable[str]) -> list[str]:
    return columns.columns.tolist() if isinstance(columns, pd.DataFrame) else list(columns)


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
    rows = [(number, list(map(str.strip, row))) for number, row in rows]
    rows = [(number, row) for number, row in rows if any(row) and not _is_comment(row)]
    if not rows:
        return [], []
    start = _header_position(rows)
    header, stop = rows[start][1], start + 1
    if start and (stacked := _under_groups(rows[start - 1][1], header)):
        header, start = stacked, start - 1
    elif stop < len(rows) and (stacked := _over_parts(header, rows[stop][1])):
        header, stop = stacked, stop + 1
    header_rows = [row for _, row in rows[start:stop]]
    return header, [(number, row) for number, row in rows[stop:] if row not in header_rows]


def _under_groups(above: list[str], header: list[str]) -> list[str] | None:
    """Return the header with the row above it, where that names the ids or tells repeated names apart."""
    counts = Counter(map(header_key, filter(None, header)))
    repeated = {key for key, count in counts.items() if count > 1}
    has_ids_above = any(_is_naming(upper) and not lower for upper, lower in zip(above, header, strict=False))
    if _count_filled(above) < 2 or not (has_ids_above or repeated):
        return None
    names = [
        f"{group}_{lower}" if group and header_key(lower) in repeated and not _is_naming(lower) else lower or upper
        for upper, group, lower in _stacked(above, header)
    ]
    return names if has_ids_above or _are_distinct(names) else None


def _over_parts(header: list[str], below: list[str]) -> list[str] | None:
    """Return the header with the row below it, where that divides its names, as into left and right."""
    cells = _stacked(header, below)
    has_an_id = any(_is_naming(upper) and lower not in ("", upper) for upper, _, lower in cells)
    if has_an_id or not _names_a_role(header) or any(as_number(cell.replace(",", ".")) is not None for cell in below):
        return None
    if _are_distinct(header) and all(upper or not lower for upper, _, lower in cells):
        return None
    names = [
        f"{group}_{lower}" if group and lower not in ("", upper) else upper or lower for upper, group, lower in cells
    ]
    return names if _are_distinct(names) else None


def _stacked(upper: list[str], lower: list[str]) -> list[tuple[str, str, str]]:
    """Return each column's upper cell, the last filled one up to there, and its lower cell."""
    pairs = list(zip_longest(upper, lower, fillvalue=""))
    groups: Iterable[str] = accumulate([cell for cell, _ in pairs], lambda last, cell: cell or last)
    return [(above, group, below) for (above, below), group in zip(pairs, groups, strict=True)]


def _are_distinct(names: list[str]) -> bool:
    return len(set(map(header_key, filter(None, names)))) == _count_filled(names)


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


def _is_naming(header: str) -> bool:
    return header_key(header) in _NAMING


def _names_a_role(row: list[str]) -> bool:
    return any(_is_naming(cell) for cell in row if cell and cell[0] not in "-0123456789")


def _header_position(rows: Rows) -> int:
    """Skip titles and notes, which fill fewer cells than the header does."""
    top = [row for _, row in rows[:_ROWS_FOR_HEADER]]
    widest = max(map(_count_filled, top))
    wide = [position for position, row in enumerate(top) if _count_filled(row) > widest / 2]
    return next((position for position in wide if _names_a_role(top[position])), wide[0])


def _one_column_a_name(path: Path, columns: list[tuple[str, list[str]]]) -> dict[str, list[str]]:
    """Return the cells under each header. Tables that are pasted side by side repeat columns, which count once."""
    by_key: dict[str, tuple[str, list[str]]] = {}
    differing = []
    for name, cells in columns:
        key = header_key(name)
        _, first = by_key.setdefault(key, (key if key in _STANDARD else name, cells))
        if first != cells and list(map(value_key, first)) != list(map(value_key, cells)):
            differing.append(key)
    if differing:
        raise InputError(
            f"{path}: more than one column is called {listing(dict.fromkeys(differing))}, and their values differ. "
            "Rename or remove one. If tables were pasted side by side, their rows are in different orders: join them "
            "by id, with data.join or eval.features_table."
        )
    return dict(by_key.values())


def _check_pasted_rows(path: Path, columns: dict[str, list[str]], numbers: list[int]) -> None:
    """Refuse a FreeSurfer table that was pasted beside another whose rows are other people's."""
    pasted = [name for name in columns if header_key(name) in FREESURFER_IDS]
    first = find_column(columns, *ROLES["subject"]) if pasted else None
    if first is None:
        return
    ours = list(map(person_key, columns[first]))
    everyone = set(ours)
    for name in pasted:
        for row, theirs in enumerate(map(person_key, columns[name])):
            if theirs and theirs != ours[row] and (theirs in everyone or first in pasted):
                raise InputError(
                    f'{path}, row {numbers[row]}: "{first}" is {columns[first][row]} and "{name}" is '
                    f"{columns[name][row]}, so tables were pasted side by side with their rows in different orders. "
                    "Join them by id, with data.join or eval.features_table."
                )
