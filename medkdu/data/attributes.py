"""Table columns as a matrix: covariates, a table's features, and the `columns` prior."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

import numpy as np
import pandas as pd

from medkdu.data.measurements import Limits


@dataclass(frozen=True)
class Encoding:
    """Numbers as they are, and categories one-hot. A missing value, or an unknown category, becomes the mean.

    Attributes:
        levels: For each column its categories in small letters, or None if it holds numbers.
        means, lows, highs: Of the matrix's columns, in the rows that it was fitted on.
        limits: For a table's features, those beyond which a measurement counted as failed.
    """

    levels: dict[str, list[str] | None]
    means: list[float]
    lows: list[float]
    highs: list[float]
    limits: Limits = field(default_factory=dict)

    @classmethod
    def fit(cls, train: pd.DataFrame, limits: Limits | None = None) -> Self:
        levels: dict[str, list[str] | None] = dict.fromkeys(train.columns.tolist())
        for name in train.columns[train.dtypes.ne(float)]:
            levels[name] = sorted(train[name].dropna().astype(str).str.casefold().unique())
        matrix = pd.DataFrame(_with_gaps(levels, train))
        means, lows, highs = (values.fillna(0.0).tolist() for values in (matrix.mean(), matrix.min(), matrix.max()))
        return cls(levels, means, lows, highs, limits or {})

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        """Without any column, the matrix has one of zeros, on which a probe predicts a constant."""
        if not self.levels:
            return np.zeros((len(table), 1))
        matrix = _with_gaps(self.levels, table)
        return np.where(np.isnan(matrix), self.means, matrix)

    @property
    def names(self) -> list[str]:
        """Of the matrix's columns."""
        names = []
        for name, levels in self.levels.items():
            names += [name] if levels is None else [f"{name}={level}" for level in levels or [""]]
        return names


def encode(train: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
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
