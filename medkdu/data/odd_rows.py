"""Finds the rows of a spreadsheet that are nobody's: units under the header, and totals at the end."""

import math
import re

from medkdu.data.spelling import as_number, is_missing

# Each row's number in the file, and its cells.
Rows = list[tuple[int, list[str]]]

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
_ROWS_LOOKED_AT = 200


def without_odd_rows(body: Rows) -> tuple[Rows, list[tuple[int, str]]]:
    """Return the other rows, and the number of each odd one with what it holds."""
    odd = []
    if len(body) > 1 and _holds_units(body[0][1], [row for _, row in body[1:_ROWS_LOOKED_AT]]):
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
    """It has no digit where a value would, and each of its words above a column of numbers is a unit."""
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
    """Its only word is one such as Total, and it comes first. A person with the initials SD has a site or a sex."""
    filled = (cell for cell in row if not is_missing(cell))
    if not words.fullmatch(next(filled, "")):
        return False
    return not any(re.search(r"[^\W\d_]", re.sub(r"^[nN] ?=", "", cell)) for cell in filled)


def _is_unnamed_sum(body: Rows) -> bool:
    """Its first cell is empty, and each of the others is empty or the sum of those above."""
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
