"""Reads columns of text as numbers or as categories, and finds the values that stand for no value."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from medkdu import limits
from medkdu.data.ages import as_years, is_age, is_capped, is_in_another_unit
from medkdu.data.measurements import failed_cells, measurement_limits
from medkdu.data.spelling import as_number, header_key, meaning_key, usual_spellings, words_of
from medkdu.data.tables import each, unify
from medkdu.errors import Problem, ProblemsError, refuse_rows

# Codes that stand for "not recorded" in many clinical tables.
_CODES = (-1, -9, -99, -999, -9999, -99999, 999, 9999, 99999)
# These are as often true values, so they count only far above the others.
_POSSIBLE_CODES = (77, 88, 97, 98, 99, 777, 888, 997, 998, 7777, 8888, 9997, 9998)
_ALL_CODES = np.array(_CODES + _POSSIBLE_CODES)
_MOST_NEGATIVE_CODES = 4
# The highest score of some common scales that begin at 0.
_SCALES = {"mmse": 30, "moca": 30, "bdi": 63, "madrs": 60, "ymrs": 60, "edss": 10, "nihss": 42, "gaf": 100}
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
_OLDEST = 130
_FEWEST_LEVELS = 8
_FEW_CATEGORIES = 20
_SIGNED = {"change", "diff", "difference", "delta", "gap", "z"}
_NOT_RECORDED = re.compile(
    r"unknown|unk|missing|not (known|recorded|available|assessed|done|reported|applicable)"
    r"|n\.[ad]\.?|tbd",
    re.IGNORECASE,
)


def typed(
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
        return one_word_a_meaning(column)

    named = f'column "{column.name}" of {other_table}' if other_table else f'column "{column.name}"'

    def refuse(rows: pd.Index, cause: str, quote: str = "") -> None:
        problems = [
            ([places[row]], f"{places[row]}: {quote}{present[row]}{quote} in {named} {cause}. {remedy}") for row in rows
        ]
        refuse_rows("Bad values", problems)

    refuse(present.index[~np.isfinite(numbers)], "is not a plain number such as 1234.5", '"')
    if is_checked(str(column.name), unchecked):
        refuse(numbers.index[_are_codes(str(column.name), numbers.to_numpy())], "looks like a code, not a value")
    return numbers.reindex(column.index)


def typed_columns(
    cells: pd.DataFrame,
    places: Mapping[int, str],
    remedy: str,
    other_tables: Mapping[str, str],
    unchecked: Sequence[str],
) -> pd.DataFrame:
    """Return columns that are to be encoded, each as `typed` gives it. Free text is refused.

    `other_tables` has the file of each column that does not come from the one in `places`.
    """
    names = cells.columns.tolist()
    numbers, is_plain = plain_matrix(cells)
    may_hold_codes = np.isin(numbers, _CODES).any(0) | _has_whole_negatives(numbers)
    categories = {}
    for at, name in enumerate(names):
        if is_plain[at] and not is_age(name) and not (may_hold_codes[at] and _are_codes(name, numbers[:, at]).any()):
            continue
        column = typed(unify(cells.iloc[:, at]), places, remedy, other_tables.get(name, ""), unchecked)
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


def is_checked(name: str, unchecked: Iterable[str]) -> bool:
    """Return whether no name or pattern of `data.unchecked` stands for this column."""
    return not any(fnmatchcase(header_key(name), header_key(pattern)) for pattern in unchecked)


def one_word_a_meaning(column: pd.Series) -> pd.Series:
    """Return the column with F and Female, or HC and control, in the spelling that it uses most."""
    keys = each(column, meaning_key)
    if keys.nunique() == column.nunique():
        return column
    usual = usual_spellings(column.dropna().tolist(), meaning_key)
    return each(keys, usual.get)


def means_missing(text: str) -> bool:
    """Return whether a category, such as `unknown` or -9999, more likely says that there is no value."""
    return bool(_NOT_RECORDED.fullmatch(text)) or (as_number(text) in _CODES and as_number(text) != -1)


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
    changed = sorted(text for text in texts if is_capped(text) or is_in_another_unit(text))
    return [f'"{text}" as {as_years(text):.3g} years' for text in changed]


def improbable_values(column: pd.Series) -> np.ndarray:
    """Return a mask of the numbers in a target or covariate that nobody measured.

    They are codes such as 88, values beyond a known scale, failed measurements, and slips of the hand.
    """
    name, numbers = str(column.name), column.to_numpy(float)
    table = column.to_frame(name)
    odd = codes_and_impossible(name, numbers) | failed_cells(table, measurement_limits(table))[:, 0]
    if _SIGNED.isdisjoint(words_of(name)) and _has_negative_codes(numbers):
        odd |= numbers < 0
    levels = np.unique(numbers[~odd & ~np.isnan(numbers)])
    if is_age(name):  # a few old people among students are true
        return odd | ((numbers > _OLDEST) & bool(len(levels) and np.median(levels) < 110))
    if len(levels) > _FEWEST_LEVELS and not _has_a_long_tail(numbers[~odd & (numbers < levels[-1])]):
        odd |= numbers > levels[-2] + 3 * (levels[-2] - levels[0])
    return odd


def codes_in_columns(table: pd.DataFrame) -> np.ndarray:
    """Return a mask, in the table's shape, of what `codes_and_impossible` finds in each column of floats."""
    odd = np.zeros(table.shape, bool)
    positions = np.flatnonzero(table.dtypes.eq(float))
    numbers = table.iloc[:, positions].to_numpy(float)
    ends_in_a_code = np.isin(np.fmax.reduce(numbers, axis=0, initial=-np.inf), _ALL_CODES)
    for at, name in enumerate(table.columns[positions].tolist()):
        if ends_in_a_code[at] or _top_of_scale(name):
            odd[:, positions[at]] = codes_and_impossible(name, numbers[:, at])
    return odd


def codes_and_impossible(name: str, numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the values beyond the scale that the header names, and of codes far above the rest."""
    known = numbers[~np.isnan(numbers)]
    top = _top_of_scale(name)
    if top and ((known >= 0) & (known <= top) & (2 * known % 1 == 0)).sum() > len(known) / 2:
        return (numbers < 0) | (numbers > top)
    is_listed = np.isin(numbers, _ALL_CODES)
    usual = numbers[~is_listed & ~np.isnan(numbers)]
    if len(np.unique(usual)) < 3:
        return np.zeros(len(numbers), bool)
    is_far_above = is_listed & (numbers > usual.max() + np.ptp(usual) / 2)
    is_repeated = is_far_above.sum() > len(np.unique(numbers[is_far_above]))
    is_a_true_age = is_age(name) and not is_repeated and bool((numbers[is_far_above] < _OLDEST).all())
    return is_far_above & (is_repeated or not (_has_a_long_tail(usual) or is_a_true_age))


def _top_of_scale(name: str) -> int | None:
    if not any(scale in name.casefold() for scale in _SCALES):
        return None
    words = words_of(name)
    if not _SIGNED.isdisjoint(words) or {"days", "age", "date", "to", "time", "percent"}.intersection(words):
        return None
    return next((_SCALES[word] for word in (*words, *re.findall("[a-z]+", name.casefold())) if word in _SCALES), None)


def _has_a_long_tail(numbers: np.ndarray) -> bool:
    """Return whether the values thin out upwards, as lengths of stay do, so that one more may lie far above."""
    low, median, high = np.quantile(numbers, [0.05, 0.5, 1])
    return bool(high - median > 3 * (median - low))


def _numbers(present: pd.Series) -> pd.Series:
    return each(present, as_years if is_age(present.name) else as_number).astype(float)


def _are_categories(present: pd.Series, numbers: pd.Series) -> bool:
    if numbers.notna().all():
        return False
    is_band = each(present, lambda text: bool(_BAND.fullmatch(text)) and not is_date(text)).astype(bool)
    is_open_band = each(present, lambda text: bool(re.fullmatch(r"[<>≤≥]=? ?\d+|\d+ ?\+", text))).astype(bool)
    if is_band.any() and (is_band | is_open_band).all():
        return True
    numeric = each(present, lambda text: bool(_LIKE_A_NUMBER.fullmatch(text))).astype(bool) | numbers.notna()
    if numbers.notna().any():  # a spreadsheet has turned the others into dates
        numeric |= each(present, is_date).astype(bool)
    return numeric.mean() <= 0.5


def _are_codes(name: str, numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the values that cannot be true, whatever the column measures."""
    usual = numbers[~np.isin(numbers, _CODES) & ~np.isnan(numbers)]
    if not len(usual) or not np.ptp(usual):
        return np.zeros(len(numbers), bool)
    odd = (numbers < usual.min() - np.ptp(usual)) | (numbers > usual.max() + np.ptp(usual))
    if is_age(name) and np.median(usual) > 5:
        odd |= numbers < 0
    if is_age(name) and np.median(usual) < 110:  # or else they are months
        odd |= numbers > max(_OLDEST, 1.4 * numbers[numbers <= _OLDEST].max())

    if _has_negative_codes(numbers) and _SIGNED.isdisjoint(words_of(name)):
        levels = np.unique(numbers[numbers >= 0])
        if levels[0] > max(4, 2 * np.diff(levels).max()):  # as -1 and -4 are among scores from 15 to 30
            odd |= numbers < 0
    return odd


def _has_whole_negatives(numbers: np.ndarray) -> np.ndarray:
    """Return for each column whether it has negative values, and all of them are whole."""
    is_negative = numbers < 0
    return is_negative.any(0) & ~(is_negative & (numbers != np.round(numbers))).any(0)


def _has_negative_codes(numbers: np.ndarray) -> bool:
    """Return whether its only negative values are a few whole numbers, beside many others."""
    if not _has_whole_negatives(numbers):
        return False
    count = len(np.unique(numbers[numbers < 0]))
    return count <= _MOST_NEGATIVE_CODES and len(np.unique(numbers[numbers >= 0])) >= 4 + 2 * count
