"""Finds failed measurements: a thickness of 0, or a volume in another unit than the rest of its column."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

# For each column that measures a size, the least and the most that a measurement can be.
Limits = Mapping[str, Sequence[float]]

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


def failed_cells(table: pd.DataFrame, limits: Limits) -> np.ndarray:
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
