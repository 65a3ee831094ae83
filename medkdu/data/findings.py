"""Columns that list several findings in a cell, as `Edema|Mass` does."""

import re
from collections import Counter

import pandas as pd

from medkdu.data.spelling import as_number, tidy, usual_spellings, value_key
from medkdu.data.tables import each

_NO_FINDING = {"no finding", "no findings", "normal", "none", "healthy"}
_MOST_FINDINGS = 200
_MOST_COMBINATIONS = 20_000


def listed_findings(column: pd.Series) -> dict[str, int]:
    """Return how many rows have each finding, commonest first, or nothing if no cell lists several."""
    cells = column.dropna().value_counts()
    separator = _separator(list(cells.index))
    if not separator:
        return {}
    counts: Counter[str] = Counter()
    spellings = []
    for text, count in cells.items():
        findings = _split(text, separator)
        spellings += findings
        counts.update(dict.fromkeys(map(value_key, findings), count))
    usual = usual_spellings(spellings, value_key)
    return {usual[key]: count for key, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))}


def is_no_finding(name: str) -> bool:
    return value_key(name) in _NO_FINDING


def has_finding(column: pd.Series, finding: str) -> pd.Series:
    """Return "1" or "0" for each cell that is not missing."""
    separator = _separator(list(column.dropna().unique())) or "|"
    wanted = value_key(finding)
    return each(column, lambda text: str(int(wanted in map(value_key, _split(text, separator))))).rename(finding)


def _split(text: str, separator: str) -> list[str]:
    """The brackets and quotes of a Python list are left out."""
    parts = (tidy(part).strip("'\"") for part in re.sub(r"^\[(.*)\]$", r"\1", text).split(separator))
    return [part for part in parts if part]


def _separator(texts: list[str]) -> str:
    """A comma may be part of a name, as in `bipolar, type I`. So two of the parts must also stand alone."""
    if len(texts) > _MOST_COMBINATIONS:
        return ""
    for separator in "|;,":
        if not any(separator in text for text in texts):
            continue
        lists = [list(map(value_key, _split(text, separator))) for text in texts]
        joined = {part for parts in lists if len(parts) > 1 for part in parts}
        alone = {parts[0] for parts in lists if len(parts) == 1}
        if not joined or len(joined | alone) > _MOST_FINDINGS or any(as_number(part) is not None for part in joined):
            continue
        if separator == "|" or len(joined & alone) > 1:
            return separator
    return ""
