"""Table columns as a matrix, for the `columns` prior and the `demographics` baseline."""

import numpy as np
import pandas as pd


def encode(train: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
    """Numbers as they are and categories one-hot, with levels and fill-in values from `train` alone.

    A missing value, or a category that `train` lacks, becomes the training mean.
    """
    blocks = []
    for name, seen in train.items():
        column = table[name]
        if seen.dtype != float:
            levels = sorted(seen.dropna().astype(str).str.casefold().unique())
            seen, column = _one_hot(seen, levels), _one_hot(column, levels)
        blocks.append(pd.DataFrame(column).fillna(pd.DataFrame(seen).mean()).fillna(0.0).to_numpy(float))
    return np.hstack(blocks)


def _one_hot(column: pd.Series, levels: list[str]) -> pd.DataFrame:
    folded = column.fillna("").astype(str).str.casefold()
    table = pd.DataFrame({at: (folded == level).astype(float) for at, level in enumerate(levels or [""])})
    return table.where(folded.isin(levels), axis=0)
