"""Rows of a matrix that is too large to copy, such as ImageNet's features in a memory-mapped file."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_MOST_BYTES_COPIED = 2**29
_VALUES_AT_ONCE = 2**23


@dataclass(frozen=True)
class Rows:
    """`values[index]`, which is read only a slice at a time."""

    values: np.ndarray
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.values.shape[1]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        return self.values[self.index[which]]


Matrix = np.ndarray | Rows


def take(matrix: Matrix, which: np.ndarray) -> Matrix:
    """Return the rows that a mask or an index names: a copy if that is small."""
    if isinstance(matrix, Rows):
        return take(matrix.values, matrix.index[which])
    index = np.arange(len(matrix))[which]
    is_small = len(index) * matrix[:1].nbytes <= _MOST_BYTES_COPIED
    return matrix[index] if is_small else Rows(matrix, index)


def blocks(count: int, width: int) -> Iterator[slice]:
    """Yield slices of `count` rows, each of which holds a few million values."""
    rows = max(1, _VALUES_AT_ONCE // max(1, width))
    return (slice(at, min(at + rows, count)) for at in range(0, count, rows))
