"""Reads a table as people save it: finds the header, leaves out titles, units and totals, and gives cells as text."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from medkdu.data.tables import file_formats
from medkdu.data.tables.file_formats import Sheet
from medkdu.data.tables.headers import FREESURFER_IDS, ROLES, find_column, header_key, is_age
from medkdu.data.tables.numbers import as_number, as_years, contradict, converted_ages, plain_numbers
from medkdu.data.tables.spelling import is_missing, person_key, tidy, unify_case
from medkdu.errors import InputError, Problem, listing, with_private

# Each row's number in the file, and its cells.
_NumberedRows = list[tuple[int, list[str]]]

_NAMING = {name for names in ROLES.values() for name in names}
_STANDARD = (_NAMING | {"age", "sex", "diagnosis"}) - {"sitexacq", *FREESURFER_IDS}

_ROWS_FOR_HEADER = 30


_UNIT = re.compile(
    r"[(\[].*[)\]]|units?|y|yrs?|years?|months?|weeks?|days?|[mcµu]?[ml]\^?[23²³]?|cc|[kmµu]?g|m?s|t|%|points?|score"
    r"|mmhg|bpm|voxels?|a\.?u\.?|[a-zµ]+/[a-z]+\^?[23²³]?",
    re.IGNORECASE,
)
_SUMMARY = re.compile(
    r"((grand|sub) ?)?(totals?|sum|summe|gesamt|mean|average|avg|median|sd|std|st\.? ?dev\.?|standard deviation"
    r"|min(imum)?|max(imum)?|count|n|overall)\s*([:(=±].*)?",
    re.IGNORECASE,
)
# These are nobody's id, wherever they stand.
_TOTAL = re.compile(r"((grand|sub|group|site)[ -]?)?(totals?|mean|average|median):?", re.IGNORECASE)
_ROWS_FOR_UNITS = 200


@dataclass(frozen=True)
class Table:
    """A table as it was read from its file.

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

    Args:
        path: The file. Its encoding, delimiter, decimal mark and header row are found from its content.

    Raises:
        InputError: The file is missing, is no table, or is ambiguous. The message says where, and what to do.

    Example:
        >>> participants = medkdu.read_table("scans/participants.tsv")
        >>> mean_ages = participants.groupby("site")["age"].mean()
    """
    table = read_with_notes(Path(path))
    cells = table.cells.reset_index(drop=True)
    frame = pd.DataFrame({name: _typed(cells[name]) for name in cells})
    notes = list(table.notes)
    for name in filter(is_age, frame.select_dtypes("number")):
        changed = converted_ages(cells[name].unique())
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
        return unify_case(column)
    has_leading_zeros = not is_age(cells.name) and any(re.fullmatch(r"0\d+", text) for text in present)
    if key in _NAMING or key.endswith("_id") or has_leading_zeros:
        return column

    numbers = present.map(as_years if is_age(cells.name) else as_number)
    if numbers.isna().any():
        return unify_case(column)
    is_complete = len(present) == len(column)
    is_whole = is_complete and all(re.fullmatch(r"-?\d{1,15}", text) for text in present)
    return numbers.reindex(column.index).astype(int if is_whole else float)


def read_cells(path: Path) -> pd.DataFrame:
    """Return every cell as text, with numbers written plainly, indexed by its row number in the file."""
    return read_with_notes(path).cells


def read_with_notes(path: Path, may_be_empty: bool = False) -> Table:
    """Return a table's cells as text, with notes on how they were read."""
    sheet, delimiter = _rows_of_file(path)
    header_row, body = _header_and_body(list(enumerate(sheet, start=1)))
    if not body and may_be_empty:
        return Table(path, pd.DataFrame())
    if not body:
        raise InputError(f"{path}: the table has no rows. It needs a header, then one row per scan.")
    body, odd = _without_odd_rows(body)
    # A column without a name, such as a saved index, is left out.
    names = {position: tidy(cell) for position, cell in enumerate(header_row) if cell}
    width = max(names) + 1
    _check_widths(path, width, body)
    file_formats.check_cells(path, width * len(body))

    by_position = list(zip_longest(*(row[:width] for _, row in body), fillvalue=""))
    by_position += [("",) * len(body)] * (width - len(by_position))
    row_numbers = [number for number, _ in body]
    written = {at: list(by_position[at]) for at in names}
    measured = {at: cells for at, cells in written.items() if not _is_naming(names[at])}
    plain, with_thousands_points = plain_numbers(measured, delimiter)
    columns = _one_column_a_name(path, [(names[at], cells) for at, cells in (written | plain).items()], row_numbers)
    _check_pasted_rows(path, columns, row_numbers)
    texts = np.array(list(columns.values()), dtype=object).T
    cells = pd.DataFrame(texts, row_numbers, list(columns), dtype=object)
    return Table(path, cells, _notes(path, odd, [names[at] for at in with_thousands_points]))


def _rows_of_file(path: Path) -> tuple[Sheet, str]:
    """Return a file's rows, and the delimiter between their cells if it is a text file."""
    if path.suffix.lower() in file_formats.FRAMES:
        return file_formats.frame_rows(path), ""
    if path.suffix.lower() in file_formats.WORKBOOKS:
        return _sheet_with_the_table(path), ""
    return file_formats.text_rows(path)


def _notes(path: Path, odd_rows: Sequence[tuple[int, str]], with_thousands_points: Sequence[str]) -> tuple[str, ...]:
    notes = []
    if odd_rows:
        places = listing(f"row {number}: it holds {what}" for number, what in odd_rows)
        notes.append(with_private(f"{len(odd_rows)} row(s) of units or totals are left out.", f"{path}, {places}."))
    if with_thousands_points:
        note = f"In {listing(with_thousands_points, 5)}, the point separates thousands: 1.234 is read as 1234."
        notes.append(with_private(note, f"If it is a decimal point, write {path} with one decimal mark throughout."))
    return tuple(notes)


def _sheet_with_the_table(path: Path) -> Sheet:
    """Return the one sheet of a workbook that holds a table. Others may hold notes."""
    sheets = file_formats.visible_sheets(path)
    tables = [name for name, sheet in sheets.items() if _holds_a_table(sheet)]
    with_roles = [name for name in tables if any(map(_names_a_role, sheets[name][:_ROWS_FOR_HEADER]))]
    candidates = with_roles or tables or list(sheets)[:1]
    if len(candidates) > 1:
        raise InputError(f"{path}: the sheets {listing(candidates)} all hold a table. Save one of them alone.")
    return sheets[candidates[0]] if candidates else []


def _holds_a_table(sheet: Sheet) -> bool:
    wide_rows = sum(_count_filled(row) > 1 for row in sheet)
    return wide_rows > 1


def _header_and_body(rows: _NumberedRows) -> tuple[list[str], _NumberedRows]:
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


def _header_position(rows: _NumberedRows) -> int:
    """Return where the header is. Titles and notes above it fill fewer cells."""
    top = [row for _, row in rows[:_ROWS_FOR_HEADER]]
    widest = max(map(_count_filled, top))
    wide = [position for position, row in enumerate(top) if _count_filled(row) > widest / 2]
    return next((position for position in wide if _names_a_role(top[position])), wide[0])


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


def _count_filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith(("#", "```")) and _count_filled(row) == 1


def _is_naming(header: str) -> bool:
    return header_key(header) in _NAMING


def _names_a_role(row: list[str]) -> bool:
    return any(_is_naming(cell) for cell in row if cell and cell[0] not in "-0123456789")


def _without_odd_rows(body: _NumberedRows) -> tuple[_NumberedRows, list[tuple[int, str]]]:
    """Return the other rows, and the number of each odd one with what it holds."""
    odd = []
    if len(body) > 1 and _holds_units(body[0][1], [row for _, row in body[1:_ROWS_FOR_UNITS]]):
        odd.append((body[0][0], "units"))
        body = body[1:]
    while len(body) > 1 and (_is_summary(body[-1][1]) or _is_unnamed_sum(body)):
        odd.append((body[-1][0], "a total or other summary"))
        body = body[:-1]
    totals = {number for number, row in body if _is_summary(row, _TOTAL)}
    odd += [(number, "a total or other summary") for number in totals]
    return [(number, row) for number, row in body if number not in totals], sorted(odd)


def _number(cell: str) -> float | None:
    return as_number(cell.replace(",", ".")) if cell.count(",") + cell.count(".") < 2 else None


def _holds_units(row: list[str], others: list[list[str]]) -> bool:
    """Return whether a row has no digit where a value would, and only units above the columns of numbers."""
    if set(row) <= {"", "-", "–", "—"}:  # a dash for "no unit"
        return True
    above_numbers = []
    for position, cell in enumerate(row):
        if is_missing(cell):
            continue
        if any(map(str.isdigit, cell)) and not re.match(r"[(\[]", cell) and not _UNIT.fullmatch(cell):
            return False
        below = [other[position] for other in others if position < len(other) and not is_missing(other[position])]
        if sum(text.lstrip("+-")[:1].isdigit() for text in below) > len(below) / 2:
            above_numbers.append(cell)
    return bool(above_numbers) and all(map(_UNIT.fullmatch, above_numbers))


def _is_summary(row: list[str], words: re.Pattern[str] = _SUMMARY) -> bool:
    """Return whether a row holds totals or means.

    Its only word is one such as Total, and it comes first. A person with the initials SD has a site or a sex.
    """
    filled = (cell for cell in row if not is_missing(cell))
    if not words.fullmatch(next(filled, "")):
        return False
    return not any(re.search(r"[^\W\d_]", re.sub(r"^[nN] ?=", "", cell)) for cell in filled)


def _is_unnamed_sum(body: _NumberedRows) -> bool:
    """Return whether the last row's first cell is empty, and each other one empty or the sum of those above."""
    last = body[-1][1]
    if last[0] or len(body) < 4:
        return False
    for position, cell in enumerate(last):
        if cell:
            above = [_number(row[position]) for _, row in body[:-1] if position < len(row)]
            total = _number(cell)
            if not total or not math.isclose(total, sum(filter(None, above)), rel_tol=1e-4):
                return False
    return True


def _check_widths(path: Path, width: int, body: _NumberedRows) -> None:
    for number, row in body:
        if any(row[width:]):
            raise InputError(
                f"{path}, row {number}: more cells than the header's {width}. "
                "Put quotes around any value that holds the separator, or give the column a header. R's row names "
                "have none: write with row.names = FALSE."
            )


def _one_column_a_name(path: Path, columns: list[tuple[str, list[str]]], numbers: list[int]) -> dict[str, list[str]]:
    """Return the cells under each header, where merged tables repeat a column or spell its name in two ways.

    Such columns are one, and fill each other's gaps. They are refused if they differ in any row.
    """
    by_key: dict[str, tuple[str, list[str]]] = {}
    for name, cells in columns:
        key = header_key(name)
        if key not in by_key:
            by_key[key] = name, cells
            continue
        first_name, first = by_key[key]
        for at, (ours, theirs) in enumerate(zip(first, cells, strict=True)):
            if contradict(ours, theirs):
                raise InputError(
                    f'{path}, row {numbers[at]}: more than one column is called {key}, and they differ: "{first_name}" '
                    f'is {ours} and "{name}" is {theirs}. Rename or remove one. If tables were pasted side by side, '
                    "their rows may be in different orders: join them by id, with data.join or eval.features_table."
                )
            if is_missing(ours) and not is_missing(theirs):
                first[at] = theirs
    return {key if key in _STANDARD else name: cells for key, (name, cells) in by_key.items()}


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


def csv_of(table: pd.DataFrame) -> bytes:
    """Return a user's DataFrame as a file that this module reads. A named index becomes a column."""
    has_named_index = any(name is not None and name not in table.columns for name in table.index.names)
    return table.to_csv(index=has_named_index, lineterminator="\n").encode()
