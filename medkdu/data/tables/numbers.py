"""Reads numbers as people and spreadsheets write them: with decimal commas, thousands separators, or an age's unit."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import pandas as pd

from medkdu.data.tables.spelling import bare_id, is_missing, value_key
from medkdu.errors import InputError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# A typesetter's minus, and the full-width signs of East Asian keyboards. Python reads their digits by itself.
_PLAIN_SIGNS = str.maketrans("−－＋．", "--+.")


_AGE = r"(\d+(?:\.\d+)?)"
_CAPPED = re.compile(
    rf"(?:>=?|≥|over|above) ?{_AGE}(?: ?y\w*)?|{_AGE} ?(?:y\w* ?)?(?:\+|(?:or|and) (?:older|over|above|more))",
    re.IGNORECASE,
)
# DICOM writes 058Y, 018M, 003W and 010D.
_WITH_A_UNIT = re.compile(
    rf"{_AGE} ?(?P<unit>y(?:/?o|rs?|ears?(?: old)?)?|m(?:o|os|onths?)?|w(?:ks?|eeks?)?|d(?:ays?)?)\.?", re.IGNORECASE
)
_IN_A_YEAR = {"y": 1, "m": 12, "w": 365.25 / 7, "d": 365.25}

_SCIENTIFIC = re.compile(r"[1-9](?:[.,](?P<decimals>\d+))?[eE]\+(?P<exponent>\d\d)")
_ALWAYS_ROUNDED = 10  # R writes 100000 as 1e+05, and loses nothing


# Each thousands separator, with the decimal marks that go with it. Spreadsheets write a space as a no-break one.
_DECIMAL_MARKS = {",": ".", ".": ",", " ": ",.", "\xa0": ",.", "\u202f": ",.", "'": ".", "’": "."}
_SEPARATOR_BUT_THE_POINT = re.compile(r"[, \xa0\u202f'’]\d")
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<separator>[^\w+-])\d{3}(?:(?P=separator)\d{3})*"
    r"(?:(?!(?P=separator))(?P<mark>[.,])\d+)?"
)
# Whole numbers with this mark between their thousands, and what can only be a fraction with this mark.
_THOUSANDS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+") for mark in ",."}
_FRACTION = {mark: re.compile(rf"[+-]?(?:\d+[{mark}](?:\d\d?|\d{{4,}})|(?:0|\d{{4,}})[{mark}]\d+)") for mark in ",."}
_HUNDREDS = re.compile(r"[1-9]\d\d")
_CODES = {"777", "888", "997", "998", "999"}
_OTHER_MARK = {",": ".", ".": ","}


def as_number(text: str) -> float | None:
    """Return the number that the text is, if it is written plainly."""
    if not text.isascii():
        text = text.translate(_PLAIN_SIGNS)
    return float(text) if _NUMBER.fullmatch(text) else None


def contradict(first: str, second: str) -> bool:
    """Return whether two cells hold different values. An empty one contradicts nothing, and 2.50 is 2.5."""
    if first == second or is_missing(first) or is_missing(second):
        return False
    return _cell_key(first) != _cell_key(second)


def _cell_key(text: str) -> str:
    number = None if text.isdigit() else as_number(text)  # the id 007 is not 7
    # Past 15 digits, programs write one number differently: 2.954 and 2.9539999999999997.
    return bare_id(value_key(text)) if number is None else f"{number:.15g}"


def as_years(text: str) -> float | None:
    """Return an age in years, whatever its unit. `89+` and `>89` count as 89."""
    if match := _CAPPED.fullmatch(text):
        return float(match[1] or match[2])
    if match := _WITH_A_UNIT.fullmatch(text):
        return float(match[1]) / _IN_A_YEAR[match["unit"][0].lower()]
    return as_number(text)


def converted_ages(texts: Iterable[str]) -> list[str]:
    """Return, sorted, the ages that `as_years` changes: those that are capped, or in another unit than years."""

    def is_in_another_unit(text: str) -> bool:
        match = _WITH_A_UNIT.fullmatch(text)
        return bool(match and match["unit"][0].lower() != "y")

    return sorted(text for text in texts if _CAPPED.fullmatch(text) or is_in_another_unit(text))


def require_whole_ids(path: Path, column: pd.Series) -> None:
    """Refuse ids that a spreadsheet has rounded, as 204500123456 to 2.04500E+11."""
    written = [match for match in map(_SCIENTIFIC.fullmatch, column.dropna()) if match]
    short = [match for match in written if len(match["decimals"] or "") < int(match["exponent"])]
    if len(short) > len(column) / 2 or any(int(match["exponent"]) >= _ALWAYS_ROUNDED for match in short):
        raise InputError(
            f'{path}: a spreadsheet has rounded the ids in "{column.name}", as to {short[0].string}, so different '
            "people may share one. Export the table again from its source, with that column formatted as text."
        )


def plain_numbers(columns: Mapping[int, list[str]], delimiter: str) -> tuple[dict[int, list[str]], list[int]]:
    """Turn 35,8 into 35.8, and 1,412.25 into 1412.25.

    1,234 and 1.234 can be read two ways. The column's other cells decide, and then the other columns. Where nothing
    does, 1,234 stays text.

    Args:
        columns: The cells of each column, by its position.
        delimiter: That of a text file. It is empty for other files, whose numbers have a point in every language.

    Returns:
        The columns, and the positions of those in which a point was taken to separate thousands.
    """
    decimal_mark = _usual_decimal_mark(columns.values()) if delimiter else ""
    plain = {}
    with_thousands_points = []
    for at, cells in columns.items():
        if _separates_thousands(",", cells, decimal_mark):
            plain[at] = _without(",", cells)
        elif delimiter and _separates_thousands(".", cells, decimal_mark):
            plain[at] = _without(".", cells)
            with_thousands_points.append(at)
        elif _SEPARATOR_BUT_THE_POINT.search("\n".join(cells)):
            # Spreadsheets put semicolons between cells where the comma is the decimal mark.
            has_decimal_commas = decimal_mark == "," or (delimiter == ";" and not decimal_mark)
            plain[at] = _without_thousands_separators(cells) or _with_decimal_points(cells, has_decimal_commas)
        else:
            plain[at] = cells
    return plain, with_thousands_points


def has_two_readings(text: str) -> bool:
    """Return whether a cell that was left as text is a number such as 1,234."""
    return bool(_THOUSANDS[","].fullmatch(text))


def _usual_decimal_mark(columns: Collection[list[str]]) -> str:
    """Return the mark that more columns have in a fraction, or nothing."""
    commas, points = (
        sum(mark in "".join(cells) and any(map(_FRACTION[mark].fullmatch, cells)) for cells in columns) for mark in ",."
    )
    if commas == points:
        return ""
    return "," if commas > points else "."


def _separates_thousands(mark: str, cells: list[str], decimal_mark: str) -> bool:
    """Return whether a column such as 1.197, 537, 1.020 holds whole numbers."""
    if mark not in "".join(cells):
        return False
    has_thousands = False
    for cell in cells:
        if _THOUSANDS[mark].fullmatch(cell):
            has_thousands = True
        elif ("," in cell or "." in cell) and not is_missing(cell) and any(map(str.isdigit, cell)):
            return False
    if not has_thousands:
        return False
    if decimal_mark == _OTHER_MARK[mark]:
        return True
    # As fractions, all small values would have three decimals, and all large ones none.
    hundreds = set(filter(_HUNDREDS.fullmatch, cells)) - _CODES
    return len(hundreds) >= 3 and not any(_HUNDREDS.match(cell) and mark in cell for cell in cells)


def _without(separator: str, cells: list[str]) -> list[str]:
    return [cell.replace(separator, "") if _THOUSANDS[separator].fullmatch(cell) else cell for cell in cells]


def _without_thousands_separators(cells: list[str]) -> list[str] | None:
    """Return the cells as plain numbers, or None unless some cell shows the separator and none contradicts it."""
    distinct = set(cells)
    grouped = [match for match in map(_GROUPED.fullmatch, distinct) if match]
    separators = {match["separator"] for match in grouped if _shows_its_separator(match)}
    if len(separators) != 1:
        return None
    (separator,) = separators

    grouped_cells = {match.string for match in grouped if match["separator"] == separator}
    numbers = grouped_cells | {cell for cell in distinct if as_number(cell.replace(",", ".")) is not None}
    bare = {cell: cell.replace(separator, "") if cell in grouped_cells else cell for cell in numbers}
    marks = {mark for mark in ",." if any(mark in cell for cell in bare.values())}
    if len(marks) > 1 or not marks <= set(_DECIMAL_MARKS[separator]):
        return None
    return [bare[cell].replace(",", ".") if cell in bare else cell for cell in cells]


def _shows_its_separator(number: re.Match[str]) -> bool:
    """Return whether the mark between a number's groups of digits can only separate thousands.

    1,234 may be a fraction, and 1.234.567 or 123 456 may be somebody's id. With decimals, none of them is.
    """
    separator = number["separator"]
    if separator not in _DECIMAL_MARKS:
        return False
    if number["mark"]:
        return True
    if separator == ",":
        return number.string.count(",") > 1
    return separator not in ". "


def _with_decimal_points(cells: list[str], has_decimal_commas: bool) -> list[str]:
    with_comma = {cell for cell in cells if "," in cell and as_number(cell.replace(",", ".")) is not None}
    if not has_decimal_commas and all(map(has_two_readings, with_comma)):
        return cells
    if any(map(_THOUSANDS["."].fullmatch, cells)):  # 1.234 beside 987,5
        return cells
    return [cell.replace(",", ".") if cell in with_comma else cell for cell in cells]
