"""A matrix joined to a cohort by sample id. Priors and embeddings are both this."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from medkdu.errors import InputError
from medkdu.files import read_tensors, write_tensors


@dataclass(frozen=True)
class Features:
    """`fitted_on` lists the subjects that the model behind the values is known to have seen.

    `labels` names the targets that it was trained with.
    """

    ids: Sequence[str]
    values: np.ndarray
    source: str
    fitted_on: Sequence[str] = ()
    labels: Sequence[str] = ()

    def rows(self, ids: Sequence[str] | np.ndarray) -> np.ndarray:
        positions = pd.Index(self.ids).get_indexer(pd.Index(ids))
        if (positions < 0).any():
            raise KeyError(f"{self.source} has no row for {np.asarray(ids)[positions < 0][:5]}")
        return self.values[positions]

    def save(self, path: Path) -> None:
        header = {
            "ids": list(self.ids),
            "source": self.source,
            "fitted_on": sorted(set(self.fitted_on)),
            "labels": list(self.labels),
        }
        write_tensors(path, {"values": self.values}, header)

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors, header = read_tensors(path)
        if "ids" not in header:
            raise InputError(f"{path}: this file holds weights, not features. Use a run's embedding file.")
        return cls(header["ids"], tensors["values"], header["source"], header["fitted_on"], header["labels"])
