"""Turns columns of text into numbers, categories or lists of findings, and those into a matrix."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

import numpy as np
import pandas as pd

from medkdu import limits
from medkdu.data.tables.headers import is_age
from medkdu.data.tables.implausible import (
    MeasurementLimits,
    certain_codes,
    is_checked,
    may_hold_codes,
)
from medkdu.data.tables.numbers import as_number, as_years, converted_ages
from medkdu.data.tables.spelling import map_cells, tidy, unify_case, unify_synonyms, usual_spellings, value_key
from medkdu.errors import Problem, ProblemsError, refuse_rows

_PLAIN_CHARACTERS = re.compile(r"[0-9.eE+-]*")
_LIKE_A_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d.{0,8}")
# A spreadsheet shows 2.5 as 02. Mai or 2-May, and 5.13 as May-13.
_MONTH = (
    r"(jan|ene|gen|f[eé][bv]|m[aä]r|mrz|a[pvb]r|ma[iyg]|ju[nli]|giu|lug|aug|ao[uû]|ago|se[pt]|o[ckt]t|nov|d[eéi][cz])"
    r"[^\W\d]*\.?"
)
_DAY_AND_MONTH = re.compile(rf"\d\d?\.?[ -]{_MONTH}|{_MONTH}[ -]\d\d", re.IGNORECASE)
_WHOLE_DATE = re.compile(r"\d{4}-\d\d-\d\d( 00:00:00)?|\d\d?([./])\d\d?\2(\d\d){1,2}")
_BAND = re.compile(r"[(\[]?\d+(\.\d+)? ?([-–]|to) ?\d+(\.\d+)?\D{0,8}|[(\[]\d+(\.\d+)?, ?\d+(\.\d+)?[)\]]|\d0'?s")
_FEW_CATEGORIES = 20


_NO_FINDING = {"no finding", "no findings", "normal", "none", "healthy"}
_MOST_FINDINGS = 200
_MOST_COMBINATIONS = 20_000


def parse_column(
    column: pd.Series, places: Mapping[int, str], remedy: str, other_table: str = "", unchecked: Sequence[str] = ()
) -> pd.Series:
    """Return a column as floats or as text. A stray word among numbers is refused, and so is a code such as -9999.

    Args:
        column: Text, with NaN where it is missing.
        places: Each row's file and number, for messages.
        remedy: The end of those messages.
        other_table: The file that holds the column, where that is not the one in `places`.
        unchecked: The recipe's `data.unchecked`.
    """
    present = column.dropna().astype(str)
    numbers = _numbers(present)
    if _are_categories(present, numbers):
        return unify_synonyms(column)

    named = f'column "{column.name}" of {other_table}' if other_table else f'column "{column.name}"'

    def refuse(rows: pd.Index, cause: str, quote: str = "") -> None:
        problems = [
            ([places[row]], f"{places[row]}: {quote}{present[row]}{quote} in {named} {cause}. {remedy}") for row in rows
        ]
        refuse_rows("Bad values", problems)

    refuse(present.index[~np.isfinite(numbers)], "is not a plain number such as 1234.5", '"')
    if is_checked(str(column.name), unchecked):
        refuse(numbers.index[certain_codes(str(column.name), numbers.to_numpy())], "looks like a code, not a value")
    return numbers.reindex(column.index)


def _numbers(present: pd.Series) -> pd.Series:
    return map_cells(present, as_years if is_age(present.name) else as_number).astype(float)


def _are_categories(present: pd.Series, numbers: pd.Series) -> bool:
    if numbers.notna().all():
        return False
    is_band = map_cells(present, lambda text: bool(_BAND.fullmatch(text)) and not is_date(text)).astype(bool)
    is_open_band = map_cells(present, lambda text: bool(re.fullmatch(r"[<>≤≥]=? ?\d+|\d+ ?\+", text))).astype(bool)
    if is_band.any() and (is_band | is_open_band).all():
        return True
    numeric = map_cells(present, lambda text: bool(_LIKE_A_NUMBER.fullmatch(text))).astype(bool) | numbers.notna()
    if numbers.notna().any():  # a spreadsheet has turned the others into dates
        numeric |= map_cells(present, is_date).astype(bool)
    return numeric.mean() <= 0.5


def parse_columns(
    cells: pd.DataFrame,
    places: Mapping[int, str],
    remedy: str,
    other_tables: Mapping[str, str],
    unchecked: Sequence[str],
) -> pd.DataFrame:
    """Return columns that are to be encoded, each as `parse_column` gives it. Free text is refused.

    `other_tables` has the file of each column that does not come from the one in `places`.
    """
    names = cells.columns.tolist()
    numbers, is_plain = plain_matrix(cells)
    is_suspect = may_hold_codes(numbers)
    categories = {}
    for at, name in enumerate(names):
        if is_plain[at] and not is_age(name) and not (is_suspect[at] and certain_codes(name, numbers[:, at]).any()):
            continue
        column = parse_column(unify_case(cells.iloc[:, at]), places, remedy, other_tables.get(name, ""), unchecked)
        if column.dtype == float:
            numbers[:, at] = column
        else:
            refuse_free_text(column)
            categories[name] = column
    table = pd.DataFrame(numbers, cells.index, cells.columns, copy=False)
    if not categories:
        return table
    return pd.concat([table.drop(columns=list(categories)), pd.DataFrame(categories)], axis=1)[names]


def plain_matrix(cells: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells as floats, and a mask of the columns that hold only plain numbers. The others are left NaN."""
    texts = cells.to_numpy(object)
    is_present = ~pd.isna(texts)
    numbers = np.full(texts.shape, np.nan, order="F")
    is_plain = np.zeros(texts.shape[1], bool)
    for at, (column, present) in enumerate(zip(texts.T, is_present.T, strict=True)):
        if not _PLAIN_CHARACTERS.fullmatch("".join(column[present].tolist())):  # Python also reads 1_2 and inf
            continue
        try:
            numbers[:, at] = column.astype(float)
        except ValueError:
            numbers[:, at] = np.nan
        else:
            is_plain[at] = True
    return numbers, is_plain & ~np.isinf(numbers).any(0)


def refuse_free_text(column: pd.Series) -> None:
    """Refuse categories that are too many to get a column each."""
    count = column.nunique()
    if count > max(_FEW_CATEGORIES, column.count() / 2) or count * len(column) > limits.TABLE_CELLS:
        text = (
            f'The column "{column.name}" holds {count} different texts in {column.count()} rows, so it is free text '
            "or an id, and no category. Take it out of the recipe, or group its values."
        )
        raise ProblemsError([Problem("Bad values", text)])


def is_day_and_month(text: str) -> bool:
    return bool(_DAY_AND_MONTH.fullmatch(text))


def is_date(text: str) -> bool:
    return is_day_and_month(text) or bool(_WHOLE_DATE.fullmatch(text))


def age_readings(column: pd.Series) -> list[str]:
    """Return how the ages that are capped or in another unit are read, as in `"89+" as 89`."""
    if not is_age(column.name):
        return []
    texts = column.dropna().unique()
    if any(as_years(text) is None for text in texts):  # they are bands
        return []
    return [f'"{text}" as {as_years(text):.3g} years' for text in converted_ages(texts)]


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
    return map_cells(column, lambda text: str(int(wanted in map(value_key, _split(text, separator))))).rename(finding)


def _split(text: str, separator: str) -> list[str]:
    """Return the findings in a cell, without the brackets and quotes of a Python list."""
    parts = (tidy(part).strip("'\"") for part in re.sub(r"^\[(.*)\]$", r"\1", text).split(separator))
    return [part for part in parts if part]


def _separator(texts: list[str]) -> str:
    """Return the mark between the findings in a column's cells, or nothing.

    A comma may be part of a name, as in `bipolar, type I`. So two of the parts must also stand alone.
    """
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


@dataclass(frozen=True)
class Encoding:
    """Turns a table's columns into a matrix, for covariates, a table's features and the `columns` prior.

    Numbers stay as they are, and categories are one-hot. A missing value, or an unknown category, becomes the mean.

    Attributes:
        levels: For each column its categories in small letters, or None if it holds numbers.
        means, lows, highs: Of the matrix's columns, in the rows that it was fitted on.
        limits: For a table's features, those beyond which a measurement counted as failed.
    """

    levels: dict[str, list[str] | None]
    means: list[float]
    lows: list[float]
    highs: list[float]
    limits: MeasurementLimits = field(default_factory=dict)

    @classmethod
    def fit(cls, train: pd.DataFrame, limits: MeasurementLimits | None = None) -> Self:
        levels: dict[str, list[str] | None] = dict.fromkeys(train.columns.tolist())
        for name in train.columns[train.dtypes.ne(float)]:
            levels[name] = sorted(train[name].dropna().astype(str).str.casefold().unique())
        matrix = pd.DataFrame(_with_gaps(levels, train))
        means, lows, highs = (values.fillna(0.0).tolist() for values in (matrix.mean(), matrix.min(), matrix.max()))
        return cls(levels, means, lows, highs, limits or {})

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        """Return the matrix. Without any column it has one of zeros, on which a probe predicts a constant."""
        if not self.levels:
            return np.zeros((len(table), 1))
        matrix = _with_gaps(self.levels, table)
        return np.where(np.isnan(matrix), self.means, matrix)

    @property
    def names(self) -> list[str]:
        """The names of the matrix's columns."""
        names = []
        for name, levels in self.levels.items():
            names += [name] if levels is None else [f"{name}={level}" for level in levels or [""]]
        return names


def encode_columns(train: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
    """Return `table` as a matrix, with categories and means from `train` alone."""
    return Encoding.fit(train)(table)


def _with_gaps(levels: dict[str, list[str] | None], table: pd.DataFrame) -> np.ndarray:
    blocks = [np.empty((len(table), 0))]
    for is_numeric, names in groupby(levels, key=lambda name: levels[name] is None):
        if is_numeric:
            blocks.append(table[list(names)].to_numpy(float))
        else:
            blocks += [_one_hot(table[name], levels[name] or []) for name in names]
    return np.ascontiguousarray(np.hstack(blocks))


def _one_hot(column: pd.Series, levels: list[str]) -> np.ndarray:
    folded = column.fillna("").astype(str).str.casefold()
    ones = folded.to_numpy(object)[:, None] == np.array(levels or [""], object)
    return np.where(folded.isin(levels).to_numpy()[:, None], ones, np.nan)
