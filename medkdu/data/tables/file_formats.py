"""Turns each kind of table file into rows of text: delimited text, workbooks, and statistical packages' files."""

import bz2
import csv
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medkdu import limits
from medkdu.errors import InputError
from medkdu.files import decode_text, read_text, require_fetched

Sheet = list[list[str]]

_DELIMITERS = ",\t;|"
_ROWS_FOR_DELIMITER = 200
_CHARACTERS_FOR_DELIMITER = 2**22
_ESCAPED_FORMULA = re.compile(r"'[=+@-]")  # as `files.escape_formula` writes it
_CELLS_A_SHEET_ROW_COSTS = 20  # even an empty one takes memory
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
# The name of each one's reader in pyreadstat.
_STATISTICAL = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
FRAMES = (*_STATISTICAL, ".parquet")


USUAL_SUFFIXES = (".tsv", ".csv", ".xlsx")


def _open_zipped(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise InputError(f"{path}: it holds {len(names)} files. Unpack it, and give the one table.")
        return archive.open(names[0])


_COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zipped,
}
_COMPRESSED_TEXT = tuple(plain + packed for plain in (".csv", ".tsv") for packed in _COMPRESSED)
SUFFIXES = (".tsv", ".csv", *WORKBOOKS, *_COMPRESSED_TEXT, *FRAMES)


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def check_cells(path: Path, count: int) -> None:
    if count > limits.TABLE_CELLS:
        raise InputError(f"{path}: the table is past the limit of {limits.TABLE_CELLS:,} cells. Remove unused columns.")


def table_text(path: Path) -> str:
    """Return the text of a CSV or TSV file, which may be compressed."""
    require_fetched(path)
    opener = _COMPRESSED.get(path.suffix.lower())
    if opener is None:
        return read_text(path)
    try:
        with opener(path) as file:
            raw = file.read(min(limits.TABLE_BYTES, limits.most_inflated(path)) + 1)
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: cannot be unpacked ({error}). Check the path, or download it again.") from error
    limits.check_inflated(path, len(raw), limits.TABLE_BYTES)
    return decode_text(path, raw)


def text_rows(path: Path) -> tuple[Sheet, str]:
    """Return the rows of a text file, and the delimiter between their cells."""
    text = table_text(path)
    check_cells(path, text.count("\n") + max(map(text.count, _DELIMITERS)))
    try:
        delimiter = _delimiter(text[:_CHARACTERS_FOR_DELIMITER])
        check_cells(path, text.count(delimiter))
        # Most cells repeat a few values, which interning keeps once.
        rows = [list(map(sys.intern, row)) for row in _split(text, delimiter)]
    except csv.Error as error:
        raise InputError(f"{path}: not a readable table ({error}). Look for an unclosed quote.") from error

    for number, row in enumerate(rows if '"' in text else [], start=1):
        if _has_unclosed_quote(row, delimiter):
            raise InputError(f"{path}, row {number}: a quote opens and does not close. Close or remove it.")
    if _ESCAPED_FORMULA.search(text):
        rows = [[cell[1:] if _ESCAPED_FORMULA.match(cell) else cell for cell in row] for row in rows]
    if _has_row_names(text, rows, delimiter):
        is_numbered = all(row[0].isdigit() for row in rows[1:] if row)
        rows[0].insert(0, "" if is_numbered else "row_names")
    return rows, delimiter


def _split(text: str, delimiter: str) -> Iterable[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _widths(text: str, delimiter: str) -> list[int]:
    widths = []
    with suppress(csv.Error):  # with the wrong delimiter, a very wide row is a cell past the reader's limit
        for row in filter(None, islice(_split(text, delimiter), _ROWS_FOR_DELIMITER)):
            widths.append(len(row))
    return widths


def _delimiter(text: str) -> str:
    """Return the delimiter that fits the text best.

    Spaces, which R writes by default, separate cells only where nothing else does, and they split all rows alike.
    """
    best = max(_DELIMITERS, key=lambda candidate: _fit_of_delimiter(text, candidate))
    if max(_widths(text, best)[:1], default=0) > 1:
        return best
    header, *body = _widths(text, " ") or [0]
    return " " if header > 1 and set(body) in ({header}, {header + 1}) else best


def _fit_of_delimiter(text: str, delimiter: str) -> tuple[int, int]:
    """Return how many of the first rows it splits, and then their usual number of cells. More is better."""
    widths = Counter(_widths(text, delimiter))
    split_rows = sum(count for width, count in widths.items() if width > 1)
    usual_width = max(widths, key=lambda width: widths[width], default=0)
    return split_rows, usual_width


def _has_unclosed_quote(row: list[str], delimiter: str) -> bool:
    """Return whether a quote has swallowed the rows after it into one cell."""
    if len(row) < 2:
        return False
    return any("\n" in cell.strip() and cell.count(delimiter) >= len(row) - 1 for cell in row)


def _has_row_names(text: str, rows: Sheet, delimiter: str) -> bool:
    """Return whether each row starts with a name that has no header, as R's write.table has it.

    A decimal comma, or a last column without a header, also makes each row a cell longer. So R's quotes must be there,
    or else its numbers from 1, before a column that could be the ids.
    """
    body = [row for row in rows[1:] if row]
    if not body or len(rows[0]) < 2 or any(len(row) != len(rows[0]) + 1 or not row[-1] for row in body):
        return False
    if text.startswith('"'):
        return len({row[0] for row in body}) == len(body)
    is_numbered = [row[0] for row in body] == [str(number + 1) for number in range(len(body))]
    return delimiter != "," and is_numbered and len({row[1] for row in body}) == len(body)


@contextmanager
def _refusing(path: Path, kind: str, remedy: str) -> Iterator[None]:
    """Check a file's size, and turn whatever its library raises into an InputError."""
    require_fetched(path)
    try:
        if path.stat().st_size > limits.TABLE_BYTES:
            raise InputError(f"{path}: the file is past the limit of {limits.TABLE_BYTES >> 20} MiB. Check the path.")
        limits.check_archive(path, limits.TABLE_BYTES)
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except Exception as error:  # each library passes on whatever its parsers raise
        raise InputError(f"{path}: not a readable {kind} ({error}). {remedy}") from error


def visible_sheets(path: Path) -> dict[str, Sheet]:
    with _refusing(path, "workbook", "Save it again as xlsx or CSV, or if it holds text, rename it to .csv."):
        readers = {".xlsx": _xlsx_sheets, ".xlsm": _xlsx_sheets, ".xls": _xls_sheets}
        return readers.get(path.suffix.lower(), _other_sheets)(path)


def _xlsx_sheets(path: Path) -> dict[str, Sheet]:
    from openpyxl import load_workbook

    sheets: dict[str, Sheet] = {}
    cells = 0
    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            if sheet.sheet_state != "visible":
                continue
            sheet.reset_dimensions()  # the stated ones may be wrong, or take in a million formatted, empty rows
            rows = []
            for row in sheet.iter_rows():
                cells += len(row) + _CELLS_A_SHEET_ROW_COSTS
                check_cells(path, cells)
                rows.append([_xlsx_text(cell) for cell in row])
            sheets[sheet.title] = rows
    _fill_merged_xlsx(path, sheets)
    return sheets


def _fill_merged_xlsx(path: Path, sheets: dict[str, Sheet]) -> None:
    """Fill merged cells in place. openpyxl does not list them where it reads row by row."""
    from python_calamine import CalamineWorkbook

    with closing(CalamineWorkbook.from_path(path)) as book:
        for name, rows in sheets.items():
            filled = [number for number, row in enumerate(rows, start=1) if any(row)]
            if not filled:
                continue
            check_cells(path, filled[-1] * max(len(rows[number - 1]) for number in filled))  # calamine holds them all
            merged = book.get_sheet_by_name(name, load_merged_cells=True).merged_cell_ranges
            for (top, left), (bottom, _) in merged or ():
                _fill_down(rows, top, bottom + 1, left)


def _fill_down(rows: Sheet, top: int, stop: int, column: int) -> None:
    """Give each row the value of a cell that is merged over them. Across columns, such a cell is a title."""
    if top >= len(rows) or column >= len(rows[top]):
        return
    for row in rows[top + 1 : stop]:
        if any(row):
            row += [""] * (column + 1 - len(row))
            row[column] = rows[top][column]


def _xlsx_text(cell: Any) -> str:
    """Return a cell as text. The number 7 in the format 000 is the id 007."""
    if cell.value is None:
        return ""
    number_format = cell.number_format or ""
    if isinstance(cell.value, int) and re.fullmatch("0+", number_format):
        return str(cell.value).zfill(len(number_format))
    return str(cell.value)


def _xls_sheets(path: Path) -> dict[str, Sheet]:
    """Read a workbook with xlrd, which also knows the oldest kinds, as calamine does not."""
    import xlrd

    def text(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_DATE:
            return str(xlrd.xldate_as_datetime(cell.value, book.datemode))
        if cell.ctype == xlrd.XL_CELL_ERROR:  # whose value is a number
            return xlrd.error_text_from_code[cell.value]
        return _as_text(cell.value)

    with xlrd.open_workbook(path, logfile=io.StringIO(), ragged_rows=True, formatting_info=True) as book:
        visible = [sheet for sheet in book.sheets() if not sheet.visibility]
        check_cells(path, sum(sheet.nrows * (sheet.ncols + _CELLS_A_SHEET_ROW_COSTS) for sheet in visible))
        sheets = {sheet.name: [list(map(text, row)) for row in sheet.get_rows()] for sheet in visible}
        for sheet in visible:
            for top, stop, left, _ in sheet.merged_cells:
                _fill_down(sheets[sheet.name], top, stop, left)
        return sheets


def _other_sheets(path: Path) -> dict[str, Sheet]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    sheets: dict[str, Sheet] = {}
    cells = 0
    with closing(CalamineWorkbook.from_path(path)) as book:
        for about in book.sheets_metadata:
            if about.visible != SheetVisibleEnum.Visible:
                continue
            sheet = book.get_sheet_by_name(about.name, load_merged_cells=False)
            cells += (sheet.total_height + 1) * (sheet.total_width + _CELLS_A_SHEET_ROW_COSTS)
            check_cells(path, cells)
            sheets[about.name] = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    return sheets


def frame_rows(path: Path) -> Sheet:
    """Return the header and rows of a Stata, SPSS, SAS or Parquet file."""
    with _refusing(path, f"{path.suffix} file", "Save it again, or export it as CSV."):
        frame = _parquet_frame(path) if path.suffix.lower() == ".parquet" else _statistical_frame(path)
    columns = [[str(name), *map(_as_text, column.array)] for name, column in frame.items()]
    return [list(row) for row in zip(*columns, strict=True)]


def _statistical_frame(path: Path) -> pd.DataFrame:
    """Read a Stata, SPSS or SAS file, with values as their labels and declared missing values as missing."""
    import pyreadstat

    read = getattr(pyreadstat, _STATISTICAL[path.suffix.lower()])
    _, about = read(str(path), metadataonly=True)
    check_cells(path, (about.number_rows or 0) * about.number_columns)
    # Some files do not say how many rows they have.
    frame, about = read(str(path), row_limit=limits.TABLE_CELLS // max(1, about.number_columns) + 1)
    check_cells(path, frame.size)
    for name in frame:
        if about.readstat_variable_types[name] == "float" and frame[name].dtype == float:
            frame[name] = frame[name].astype(np.float32)  # so that 35.8 is not written as 35.79999923706055
        labels = about.variable_value_labels.get(name)
        if labels:
            frame[name] = [labels.get(value, _as_text(value)) for value in frame[name].array]
    return frame


def _parquet_frame(path: Path) -> pd.DataFrame:
    from pyarrow.parquet import read_metadata

    about = read_metadata(path)
    check_cells(path, about.num_rows * about.num_columns)
    size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    limits.check_inflated(path, size, limits.TABLE_BYTES)
    frame = pd.read_parquet(path)
    return frame.reset_index(drop=not any(frame.index.names))


def _as_text(value: Any) -> str:
    """Return a value as text. These formats store the id 50772 as 50772.0."""
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)
