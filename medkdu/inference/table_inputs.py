"""Reads the columns that a model takes beside the image: features and covariates."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from medkdu.data.ages import as_years, is_age
from medkdu.data.attributes import Encoding
from medkdu.data.facts import TIV
from medkdu.data.seen import row_digests, short_digests
from medkdu.data.spelling import as_number, header_key, is_missing, meaning_key, value_key
from medkdu.errors import listing
from medkdu.study.predictor import COLUMNS
from medkdu.study.saved import Model, TableModel

OUT_OF_RANGE = "values outside the range of the training table"
_MOST_OUT_OF_RANGE = 0.25
_MOST_MISSING = 0.5
# One covariate of two may be missing. A table of features that is mostly empty says nothing of the person.
_FEW_COLUMNS = 5
# A value is in another unit, or a code, if it lies so many ranges outside the training table's, or so many times off.
_MOST_RANGES = 30
_MOST_TIMES = 4
_ROWS_FOR_A_MEDIAN = 5


@dataclass(frozen=True)
class TableInputs:
    """Each has an entry for every row. A row with a fault, which is otherwise "", is not to be scored."""

    inputs: dict[str, np.ndarray]
    notes: list[list[str]]
    faults: list[str]
    seen: list[bool]


def given_columns(model: Model) -> list[str]:
    """Return the columns that a table must give. The head size may be measured instead."""
    return [name for name in model.predictor.columns if name not in measured_columns(model)]


def feature_columns(model: Model) -> list[str]:
    """Return the columns of `eval.features`, in their order."""
    encodings = [each for name, each in model.predictor.encodings.items() if name.startswith(COLUMNS)]
    return list(encodings[0].levels) if encodings else []


def measured_columns(model: Model) -> list[str]:
    measures = model.about.get("measures_head_size", False)
    return [name for name in model.predictor.columns if measures and header_key(name) == TIV]


def table_inputs(model: Model, cells: pd.DataFrame) -> TableInputs:
    """`cells` has the text of each of the model's columns."""
    encodings = model.predictor.encodings
    levels = {name: own for encoding in encodings.values() for name, own in encoding.levels.items()}
    codes = set(map(value_key, model.config.data.missing))
    cells = cells.fillna("").astype(object)
    missing = cells.map(lambda text: is_missing(text) or value_key(text) in codes).astype(bool)

    faults = [""] * len(cells)
    values = {}
    for name, own in levels.items():
        if own is None:
            values[name] = (
                cells[name]
                .map(as_years if is_age(name) else as_number)
                .astype(float)
                .replace([np.inf, -np.inf], np.nan)
            )
            remedy = "Give a number."
        else:
            by_spelling = cells[name].map(value_key).map({value_key(level): level for level in own}).astype(object)
            by_meaning = cells[name].map(meaning_key).map({meaning_key(level): level for level in own})
            values[name] = by_spelling.where(by_spelling.notna(), by_meaning)
            remedy = f"The model knows {listing(own, 10)}."
        values[name] = values[name].mask(missing[name])
        for row in np.flatnonzero(values[name].isna() & ~missing[name]):
            faults[row] = f'"{cells[name].iloc[row]}" in column "{name}" cannot be used. {remedy}'
    table = pd.DataFrame(values, index=cells.index)

    inputs = {name: encoding(table) for name, encoding in encodings.items()}
    notes: list[list[str]] = [[] for _ in faults]
    for row in np.flatnonzero(missing.any(axis=1)):
        lacking = missing.columns[missing.iloc[row]]
        notes[row].append(f"no {listing(lacking, 3)}, so the training mean was used")
        if len(lacking) > max(_FEW_COLUMNS, _MOST_MISSING * len(levels)):
            faults[row] = f"{len(lacking)} of the model's {len(levels)} columns are empty. Fill them in."
    unusual = [_out_of_range(encoding, inputs[name]) for name, encoding in encodings.items() if encoding.levels]
    for row in np.flatnonzero(np.any(unusual, axis=0)):
        notes[row].append(OUT_OF_RANGE)
    seen = _training_rows(model, table)
    for encoding in encodings.values():
        for row, fault in _in_other_units(encoding, table):
            faults[row] = faults[row] or fault
    return TableInputs(inputs, notes, faults, seen)


def _training_rows(model: Model, table: pd.DataFrame) -> list[bool]:
    if not isinstance(model, TableModel):
        return [False] * len(table)
    digests = row_digests(table[feature_columns(model)])
    return np.isin(short_digests(digest or "0" for digest in digests), model.seen.images).tolist()


def _in_other_units(encoding: Encoding, table: pd.DataFrame) -> Iterator[tuple[int, str]]:
    """Yield a fault for each value that no new hospital explains: by itself, or by the median of its column."""
    ranges = dict(zip(encoding.names, zip(encoding.lows, encoding.highs, strict=True), strict=True))
    for name in (name for name, levels in encoding.levels.items() if levels is None):
        values, (low, high) = table[name].to_numpy(float), ranges[name]
        if low == high:  # no probe gives it any weight
            continue
        known = ~np.isnan(values)
        is_far = np.maximum(low - values, values - high) > _MOST_RANGES * (high - low)
        # Of a size that varies little, as a thickness does, one value shows the unit. A lone 0 is a failed measurement.
        if 0 < high < _MOST_TIMES * low:
            is_far |= _is_many_times_off(values, low, high) & (values != 0)
        if known.sum() >= _ROWS_FOR_A_MEDIAN and high > 0 and _is_many_times_off(np.median(values[known]), low, high):
            is_far = known
        cause = f"is on another scale than in training, where it ran from {low:.4g} to {high:.4g}"
        for row in np.flatnonzero(is_far):
            yield row, f'{values[row]:.6g} in column "{name}" {cause}. Give that unit, or empty a code for no value.'


def _is_many_times_off(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return (values > _MOST_TIMES * max(high, -low)) | ((values < low / _MOST_TIMES) & (low > 0))


def _out_of_range(encoding: Encoding, matrix: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are unusual: in many columns, or far in one."""
    lows, highs = np.array(encoding.lows), np.array(encoding.highs)
    beyond = np.maximum(lows - matrix, matrix - highs)
    is_far = (beyond > 3 * (highs - lows)) & (highs > lows)
    return ((beyond > 0).mean(1) > _MOST_OUT_OF_RANGE) | is_far.any(1)
