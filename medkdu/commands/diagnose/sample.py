"""The labelled scans that one fold may be diagnosed on."""

from dataclasses import dataclass

import numpy as np

from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.scans import Scans
from medkdu.errors import InputError
from medkdu.evaluation.metrics import Target

_BANDS = 4


@dataclass(frozen=True)
class Sample:
    """One scan of each subject, in an order that follows from the ids, so that any first part is a fair draw."""

    scans: Scans
    labels: np.ndarray

    def first(self, count: int) -> "Sample":
        if not 2 <= len(np.unique(self.labels[:count])) < len(self.labels[:count]):
            raise InputError(f"{count} training subjects hold one class only, or none twice. Raise --scans.")
        return Sample(self.scans.take(np.arange(min(count, len(self.labels)))), self.labels[:count])


def training_sample(data: LabelledCohort, target: Target, fold: int, most: int) -> Sample:
    """A continuous target is cut at its quartiles among these scans."""
    assert data.scans is not None
    order = data.scans.keys.argsort()
    order = order[((data.design.folds != fold) & target.known)[order]]
    rows = order[np.sort(np.unique(data.cohort.subjects[order], return_index=True)[1])][:most]
    values = target.values[rows]
    labels = values if target.classes else np.searchsorted(np.quantile(values, np.arange(1, _BANDS) / _BANDS), values)
    if not 2 <= len(np.unique(labels)) < len(labels):
        raise InputError(f'Fold {fold} has too few training subjects for the classes of "{target.name}". Add data.')
    return Sample(data.scans.take(rows), labels.astype(int))
