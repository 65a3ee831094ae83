"""Ages as people write them: under any header, with a unit, or capped for privacy."""

import re

from medkdu.data.spelling import as_number, words_of

_AGE = {"age", "alter", "âge", "edad", "età", "leeftijd", "idade", "ålder", "alder"}
_AGE |= {"ptage", "agey", "ageyr", "ageyrs", "ageyears", "ageatscan"}
# With one of these, a header names something other than an age in years.
_OTHER = {"gap", "diff", "delta", "z", "centred", "centered", "group", "band", "range", "category", "unit", "units"}
_OTHER |= {"m", "mo", "month", "months", "w", "wk", "wks", "week", "weeks", "d", "day", "days"}
_OTHER |= {"gestational", "postmenstrual", "adj", "adjusted", "corrected", "score"}

_NUMBER = r"(\d+(?:\.\d+)?)"
_CAPPED = re.compile(
    rf"(?:>=?|≥|over|above) ?{_NUMBER}(?: ?y\w*)?|{_NUMBER} ?(?:y\w* ?)?(?:\+|(?:or|and) (?:older|over|above|more))",
    re.IGNORECASE,
)
# DICOM writes 058Y, 018M, 003W and 010D.
_WITH_A_UNIT = re.compile(
    rf"{_NUMBER} ?(?P<unit>y(?:/?o|rs?|ears?(?: old)?)?|m(?:o|os|onths?)?|w(?:ks?|eeks?)?|d(?:ays?)?)\.?", re.IGNORECASE
)
_IN_A_YEAR = {"y": 1, "m": 12, "w": 365.25 / 7, "d": 365.25}


def is_age(header: object) -> bool:
    """Return whether a header, such as `Age at scan (y)` or `PatientAge`, names an age in years."""
    words = set(words_of(str(header)))
    return bool(words & _AGE) and not words & _OTHER


def is_capped(text: str) -> bool:
    return bool(_CAPPED.fullmatch(text))


def is_in_another_unit(text: str) -> bool:
    match = _WITH_A_UNIT.fullmatch(text)
    return bool(match and match["unit"][0].lower() != "y")


def as_years(text: str) -> float | None:
    """`89+` and `>89` count as 89."""
    if match := _CAPPED.fullmatch(text):
        return float(match[1] or match[2])
    if match := _WITH_A_UNIT.fullmatch(text):
        return float(match[1]) / _IN_A_YEAR[match["unit"][0].lower()]
    return as_number(text)
