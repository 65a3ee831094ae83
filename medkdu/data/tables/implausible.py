"""Finds the numbers that nobody measured: codes such as -9999, scores beyond their scale, and failed measurements.

A failed measurement is a thickness of 0, or a volume in another unit than the rest of its column.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from medkdu.data.tables.headers import header_key, is_age, words_of
from medkdu.data.tables.numbers import as_number

# For each column that measures a size, the least and the most that a measurement can be.
MeasurementLimits = Mapping[str, Sequence[float]]


# Codes that stand for "not recorded" in many clinical tables.
_CODES = (-1, -9, -99, -999, -9999, -99999, 999, 9999, 99999)
# These are as often true values, so they count only far above the others.
_POSSIBLE_CODES = (77, 88, 97, 98, 99, 777, 888, 997, 998, 7777, 8888, 9997, 9998)
_ALL_CODES = np.array(_CODES + _POSSIBLE_CODES)
_MOST_NEGATIVE_CODES = 4
# The highest score of some common scales that begin at 0.
_SCALES = {"mmse": 30, "moca": 30, "bdi": 63, "madrs": 60, "ymrs": 60, "edss": 10, "nihss": 42, "gaf": 100}
_OLDEST = 130
_SIGNED = {"change", "diff", "difference", "delta", "gap", "z"}
_NOT_RECORDED = re.compile(
    r"unknown|unk|missing|not (known|recorded|available|assessed|done|reported|applicable)"
    r"|n\.[ad]\.?|tbd",
    re.IGNORECASE,
)


# A value is apart where it is this many times the next one, or as small a part of it.
_GAP = 5
_GAP_BELOW_A_WIDE_COLUMN = 30
# Standard deviations as a share of the median. Cortical thickness has under 0.125, and regional volumes under 0.3.
_NARROW, _WIDE = 0.125, 0.3
_FEWEST_LEVELS = 8
# More zeros than this share of a column are true, as those of years smoked are. Segmentations fail more often.
_MOST_FAILED_ZEROS, _MOST_FAILED_IN_ANATOMY = 0.03, 0.25
_ANATOMY = re.compile(
    r"vol|area|hippoc|amygd|thalam|cort|matter|left|right|(?<![a-z])([lr]h|[et]?icv|e?tiv)(?![a-z])", re.I
)
_FEW_COLUMNS = 5
_MAY_BE_ABSENT = re.compile(
    r"ventric|(?<![a-z])vent(?![a-z])|lesion|intensit|wmh|vessel|tumou?r|count|dos(e|age)", re.I
)
_NEVER_ABSENT = re.compile(r"thick", re.I)


def is_checked(name: str, unchecked: Iterable[str]) -> bool:
    """Return whether no name or pattern of `data.unchecked` stands for this column."""
    return not any(fnmatchcase(header_key(name), header_key(pattern)) for pattern in unchecked)


def means_missing(text: str) -> bool:
    """Return whether a category, such as `unknown` or -9999, more likely says that there is no value."""
    return bool(_NOT_RECORDED.fullmatch(text)) or (as_number(text) in _CODES and as_number(text) != -1)


def may_hold_codes(numbers: np.ndarray) -> np.ndarray:
    """Return a mask of a matrix's columns that are worth giving to `certain_codes`, which is slow on a wide table."""
    return np.isin(numbers, _CODES).any(0) | _has_whole_negatives(numbers)


def certain_codes(name: str, numbers: np.ndarray) -> np.ndarray:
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


def improbable_values(column: pd.Series) -> np.ndarray:
    """Return a mask of the numbers in a target or covariate that nobody measured.

    They are codes such as 88, values beyond a known scale, failed measurements, and slips of the hand.
    """
    name, numbers = str(column.name), column.to_numpy(float)
    table = column.to_frame(name)
    odd = _codes_and_impossible(name, numbers) | failed_cells(table, measurement_limits(table))[:, 0]
    if _SIGNED.isdisjoint(words_of(name)) and _has_negative_codes(numbers):
        odd |= numbers < 0
    levels = np.unique(numbers[~odd & ~np.isnan(numbers)])
    if is_age(name):  # a few old people among students are true
        return odd | ((numbers > _OLDEST) & bool(len(levels) and np.median(levels) < 110))
    if len(levels) > _FEWEST_LEVELS and not _has_a_long_tail(numbers[~odd & (numbers < levels[-1])]):
        odd |= numbers > levels[-2] + 3 * (levels[-2] - levels[0])
    return odd


def codes_in_columns(table: pd.DataFrame) -> np.ndarray:
    """Return a mask, in the table's shape, of codes and of values beyond a known scale in its columns of floats."""
    odd = np.zeros(table.shape, bool)
    positions = np.flatnonzero(table.dtypes.eq(float))
    numbers = table.iloc[:, positions].to_numpy(float)
    ends_in_a_code = np.isin(np.fmax.reduce(numbers, axis=0, initial=-np.inf), _ALL_CODES)
    for at, name in enumerate(table.columns[positions].tolist()):
        if ends_in_a_code[at] or _top_of_scale(name):
            odd[:, positions[at]] = _codes_and_impossible(name, numbers[:, at])
    return odd


def _codes_and_impossible(name: str, numbers: np.ndarray) -> np.ndarray:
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


def measurement_limits(table: pd.DataFrame, sites: np.ndarray | None = None) -> dict[str, list[float]]:
    """Return the limits of each column that measures a size, whose usual values lie together and well above zero.

    Other columns, such as counts, z-scores and skewed laboratory values, have none. The lower limit is 0 where a size
    can truly be 0, as a ventricle's can. No label is looked at.

    Args:
        table: Columns of floats. Others are passed over.
        sites: Each row's site. A column that is 0 throughout one was not measured there.
    """
    table = table.loc[:, table.dtypes.eq(float)]
    if len(table) < _FEWEST_LEVELS or table.columns.empty:
        return {}
    values = table.to_numpy(float)
    ordered = np.sort(np.where(values > 0, values, np.nan), axis=0)
    usual = _around_the_median(ordered)
    low, lower_quartile, median, upper_quartile, high = (_quantile(ordered, usual, q) for q in (0, 0.25, 0.5, 0.75, 1))
    spread = (upper_quartile - lower_quartile) / 1.35 / median
    levels = 1 + (usual[1:] & usual[:-1] & (ordered[1:] > ordered[:-1])).sum(0)
    is_signed = ((values < 0) & (values != np.round(values))).any(0) | ((values < 0).mean(0) > _MOST_FAILED_ZEROS)
    is_size = (spread <= _WIDE) & (levels >= _FEWEST_LEVELS) & ~is_signed

    floors = low / np.where(spread <= _NARROW, _GAP, _GAP_BELOW_A_WIDE_COLUMN)
    is_a_score_from_zero = low <= 3 * (high - low) / np.maximum(levels - 1, 1)
    is_a_score_from_zero &= (np.isnan(values) | (2 * values == np.round(2 * values))).all(0)
    zeros = _unexplained_zeros(values, is_size, sites).sum(0)
    limits = {}
    for at, name in zip(np.flatnonzero(is_size), table.columns[is_size].tolist(), strict=True):
        share = _MOST_FAILED_IN_ANATOMY if _ANATOMY.search(name) else _MOST_FAILED_ZEROS
        has_many_zeros = zeros[at] > max(2, share * len(values))
        may_be_zero = is_a_score_from_zero[at] or has_many_zeros or _MAY_BE_ABSENT.search(name)
        floor = 0.0 if may_be_zero and not _NEVER_ABSENT.search(name) else float(floors[at])
        limits[name] = [floor, float(high[at] * _GAP)]
    return limits


def failed_cells(table: pd.DataFrame, limits: MeasurementLimits) -> np.ndarray:
    """Return a mask, in the table's shape, of the numbers that lie outside their column's limits."""
    failed = np.zeros(table.shape, bool)
    is_limited = table.columns.isin(list(limits))
    if is_limited.any():
        floors, ceilings = np.array([limits[name] for name in table.columns[is_limited].tolist()]).T
        values = table.loc[:, is_limited].to_numpy(float)
        failed[:, is_limited] = (values < floors) | (values > ceilings)
    return failed


def masked(table: pd.DataFrame, cells: np.ndarray) -> pd.DataFrame:
    """Return the table with NaN where the mask is set."""
    return table.mask(cells) if cells.any() else table


def unmeasured_rows(lacking: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that say nothing of their person, from a mask of the missing and failed cells.

    Such a row has no value at all, or lacks most of many.
    """
    counts, columns = lacking.sum(1), lacking.shape[1]
    return (counts > max(_FEW_COLUMNS, columns / 2)) | ((counts == columns) & (columns > 0))


def _around_the_median(ordered: np.ndarray) -> np.ndarray:
    """Return a mask of each sorted column's values that no gap separates from its median."""
    is_known = ~np.isnan(ordered)
    clusters = np.cumsum(np.vstack([np.zeros_like(is_known[:1]), ordered[1:] >= _GAP * ordered[:-1]]), axis=0)
    return is_known & (clusters == np.take_along_axis(clusters, is_known.sum(0, keepdims=True) // 2, axis=0))


def _quantile(ordered: np.ndarray, chosen: np.ndarray, share: float) -> np.ndarray:
    """Return a quantile of each sorted column's chosen values, which follow each other."""
    positions = chosen.argmax(0) + np.round(share * np.maximum(chosen.sum(0) - 1, 0)).astype(int)
    return np.take_along_axis(ordered, positions[None], axis=0)[0]


def _unexplained_zeros(values: np.ndarray, is_size: np.ndarray, sites: np.ndarray | None) -> np.ndarray:
    """Return a mask of the zeros, but for those that fill a row, or a column at a site."""
    zeros = values == 0
    unexplained = zeros.copy()
    if is_size.sum() > _FEW_COLUMNS:
        unexplained[zeros[:, is_size].mean(1) > 0.9] = False
    for site in np.unique(sites) if sites is not None else ():
        if (sites == site).sum() >= _FEW_COLUMNS:
            unexplained[sites == site] &= ~zeros[sites == site].all(0)
    return unexplained
