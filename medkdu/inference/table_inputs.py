"""Reads the columns that a model takes beside the image: features and covariates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from medkdu.data.preprocessing import TIV
from medkdu.data.seen import row_digests, short_digests
from medkdu.data.tables.headers import header_key, is_age
from medkdu.data.tables.implausible import codes_in_columns, failed_cells, masked, unmeasured_rows
from medkdu.data.tables.numbers import as_number, as_years
from medkdu.data.tables.spelling import meaning_key, value_key, without_missing
from medkdu.data.tables.values import Encoding, plain_matrix
from medkdu.errors import listing
from medkdu.model.predictor import COLUMNS
from medkdu.model.saved import Model, TableModel

OUT_OF_RANGE = "values outside the range of the training table"
_MOST_OUT_OF_RANGE = 0.25
# A value is in another unit, or a code, if it lies so many ranges outside the training table's, or so many times off.
_MOST_RANGES = 30
_MOST_TIMES = 4
_ROWS_FOR_A_COLUMN = 5


@dataclass(frozen=True)
class TableInputs:
    """What a table gives a model, with an entry for every row. A row whose fault is not "" is not to be scored."""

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
    measures = model.info.measures_head_size
    return [name for name in model.predictor.columns if measures and header_key(name) == TIV]


def failed_in(model: Model, table: pd.DataFrame) -> np.ndarray:
    """Return a mask of the cells that training would have taken for failed measurements, or for codes such as 88."""
    failed = np.zeros(table.shape, bool)
    for encoding in model.predictor.encodings.values():
        names = [name for name, levels in encoding.levels.items() if levels is None and name in table]
        if not names:
            continue
        # The training table's range stands beside the new rows, so that a single row can be judged too.
        usual = pd.DataFrame([encoding.lows, encoding.means, encoding.highs], columns=encoding.names)[names]
        values = table[names].astype(float)
        are_codes = codes_in_columns(pd.concat([values, usual]))[: len(values)]
        is_new = (values.to_numpy() < usual.to_numpy()[0]) | (values.to_numpy() > usual.to_numpy()[2])
        failed[:, table.columns.get_indexer(names)] |= failed_cells(values, encoding.limits) | (are_codes & is_new)
    return failed


def table_inputs(model: Model, cells: pd.DataFrame, head_sizes: Sequence[float | None]) -> TableInputs:
    """Return the model's inputs from the text of its `given_columns`, and from what was measured in each row's scan."""
    encodings = model.predictor.encodings
    cells = cells.assign(**{name: list(map(str, head_sizes)) for name in measured_columns(model)})
    cells = without_missing(cells[model.predictor.columns], model.config.data.missing)
    given, faults = _parsed(cells, {name: own for each in encodings.values() for name, own in each.levels.items()})
    failed = failed_in(model, given)
    table = masked(given, failed)
    missing = cells.isna().to_numpy()

    # As in training, one failed measurement takes the mean. Where most of a column has failed, it is in another unit.
    is_off = failed & given.ne(0).to_numpy()
    is_off &= is_off.sum(0) > (~missing).sum(0) / 2
    for encoding in encodings.values():
        numbers, is_far = _far_off(encoding, table)
        is_off[:, table.columns.get_indexer(numbers)] |= is_far
    for row in np.flatnonzero(is_off.any(1)):
        faults[row] = faults[row] or (
            f"{listing(table.columns[is_off[row]], 3)} is in another unit than in training, or holds a code. Convert "
            "it, or empty the cell."
        )
    features = table.columns.isin(feature_columns(model))
    lacking = (missing | failed)[:, features]
    for row in np.flatnonzero(unmeasured_rows(lacking)):
        count = f"{lacking[row].sum()} of the model's {features.sum()} features"
        faults[row] = faults[row] or f"{count} are empty, 0 or in another unit. Correct them."

    inputs = {name: encoding(table) for name, encoding in encodings.items()}
    notes: list[list[str]] = [[] for _ in faults]
    for mask, words in ((missing, "no {}"), (failed, "{} is 0, a code or in another unit")):
        for row in np.flatnonzero(mask.any(1)):
            notes[row].append(f"{words.format(listing(table.columns[mask[row]], 3))}, so the training mean was used")
    unusual = [_out_of_range(encoding, inputs[name]) for name, encoding in encodings.items() if encoding.levels]
    for row in np.flatnonzero(np.any(unusual, axis=0)):
        notes[row].append(OUT_OF_RANGE)
    return TableInputs(inputs, notes, faults, _training_rows(model, table))


def _parsed(cells: pd.DataFrame, levels: dict[str, list[str] | None]) -> tuple[pd.DataFrame, list[str]]:
    """Return the cells as numbers and as the model's categories, and for each row its fault or ""."""
    numbers, is_plain = plain_matrix(cells)
    categories = {}
    faults = [""] * len(cells)
    for at, (name, own) in enumerate(levels.items()):
        if own is None and is_plain[at] and not is_age(name):
            continue
        column = cells.iloc[:, at]
        texts = column.fillna("")
        if own is None:
            values = texts.map(as_years if is_age(name) else as_number).astype(float).replace([np.inf, -np.inf], np.nan)
            numbers[:, at] = values
            remedy = "Give a number."
        else:
            by_spelling = texts.map(value_key).map({value_key(level): level for level in own}).astype(object)
            by_meaning = texts.map(meaning_key).map({meaning_key(level): level for level in own})
            values = categories[name] = by_spelling.where(by_spelling.notna(), by_meaning)
            remedy = f"The model knows {listing(own, 10)}."
        for row in np.flatnonzero(values.isna() & column.notna()):
            faults[row] = f'"{column.iloc[row]}" in column "{name}" cannot be used. {remedy}'
    table = pd.DataFrame(numbers, cells.index, cells.columns)
    for name, values in categories.items():
        table[name] = values
    return table, faults


def _training_rows(model: Model, table: pd.DataFrame) -> list[bool]:
    if not isinstance(model, TableModel):
        return [False] * len(table)
    digests = row_digests(table[feature_columns(model)])
    return np.isin(short_digests(digest or "0" for digest in digests), model.seen.images).tolist()


def _far_off(encoding: Encoding, table: pd.DataFrame) -> tuple[list[str], np.ndarray]:
    """Return the columns of numbers, and a mask of their values that no new hospital explains."""
    ranges = dict(zip(encoding.names, zip(encoding.lows, encoding.highs, strict=True), strict=True))
    names = [name for name, levels in encoding.levels.items() if levels is None and len(set(ranges[name])) > 1]
    values = table[names].to_numpy(float)
    low, high = np.array([ranges[name] for name in names]).reshape(-1, 2).T

    is_far = np.maximum(low - values, values - high) > _MOST_RANGES * (high - low)
    is_off = np.abs(values) > _MOST_TIMES * np.maximum(high, -low)
    is_off |= (values < low / _MOST_TIMES) & (low > 0) & (values != 0)  # a 0 is a failed measurement in any unit
    known = (~np.isnan(values)).sum(0)
    # Of a size that varies little, one value shows the unit. Of any other column, most values must.
    is_narrow = (high < _MOST_TIMES * low) & np.array([name not in encoding.limits for name in names], bool)
    is_converted = (known >= _ROWS_FOR_A_COLUMN) & (is_off.sum(0) > known / 2)
    return names, is_far | (is_off & is_narrow) | (is_converted & ~np.isnan(values))


def _out_of_range(encoding: Encoding, matrix: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that are unusual: in many columns, or far in one."""
    lows, highs = np.array(encoding.lows), np.array(encoding.highs)
    beyond = np.maximum(lows - matrix, matrix - highs)
    is_far = (beyond > 3 * (highs - lows)) & (highs > lows)
    return ((beyond > 0).mean(1) > _MOST_OUT_OF_RANGE) | is_far.any(1)
