"""The rows that a model is fitted on and scored on, and which of the former keep their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from medkdu.evaluation.metrics import Target
from medkdu.evaluation.probes import INNER_FOLDS, inner_folds

_FOLDS_FOR_WEIGHING = 3
_FEWEST_AT_EACH_OF_TWO_SITES = 40
_FEWEST_OF_A_CLASS = 10


@dataclass(frozen=True)
class Split:
    """The rows that a model is fitted on and those that it is scored on, as masks over the cohort.

    The saved model's `fold` is -1. `part` numbers the inner splits of a fold. `hospitals` and `targets` are the
    cohort's.
    """

    fold: int
    train: np.ndarray
    held_out: np.ndarray
    sites: np.ndarray
    subjects: np.ndarray
    part: int | None = None
    hospitals: np.ndarray | None = None
    targets: Sequence[Target] = ()

    @property
    def whole_sites(self) -> np.ndarray:
        """The sites that inner folds hold out: those that may be one hospital have one name."""
        return self.sites if self.hospitals is None else self.hospitals

    @property
    def name(self) -> str:
        return "saved" if self.fold < 0 else f"fold-{self.fold}"

    def only(self, rows: np.ndarray) -> "Split":
        """Return the split that fits on those of its training rows that are in the mask `rows`."""
        return replace(self, train=self.train & rows)

    def inner(self, count: int = INNER_FOLDS) -> list["Split"]:
        """Return splits of the training rows alone, to choose and calibrate by."""
        splits = []
        masks = inner_folds(self.whole_sites[self.train], self.subjects[self.train], count)
        for part, among_training_rows in enumerate(masks):
            held_out = np.zeros(len(self.train), bool)
            held_out[self.train] = among_training_rows
            splits.append(replace(self, train=self.train & ~held_out, held_out=held_out, part=part))
        return splits

    def can_fit(self, target: Target) -> bool:
        """Return whether the training rows hold two values of the target."""
        return len(np.unique(target.values[self.train & target.known])) > 1

    def weighing_folds(self, target: Target) -> np.ndarray:
        """Return for each training row the split of `for_weighing` that predicts its target, or -1."""
        parts = np.full(len(self.train), -1)
        for inner in self.for_weighing():
            if inner.can_fit(target):
                parts[inner.held_out] = inner.part
        return parts[self.train]

    def for_weighing(self) -> list["Split"]:
        """Return the inner splits by which whole models are weighed or chosen. Each may need a training of its own."""
        if not self.has_two_fair_sites:
            return [split for split in self.inner(_FOLDS_FOR_WEIGHING) if split.train.any()]
        sites = enumerate(self._training_sites())
        return [replace(self, train=self.train & ~rows, held_out=rows, part=part) for part, rows in sites]

    @property
    def has_two_fair_sites(self) -> bool:
        """Whether there are just two training sites, and a model can be fitted on each and judged on the other.

        Folds of subjects would hide how far off it is at a site that it has not seen.
        """
        sites = self._training_sites()
        if len(sites) != 2 or not self.targets:
            return False
        return all(_can_stand_alone(target, rows) for target in self.targets for rows in sites)

    def _training_sites(self) -> list[np.ndarray]:
        return [self.train & (self.whole_sites == site) for site in np.unique(self.whole_sites[self.train])]


def _can_stand_alone(target: Target, rows: np.ndarray) -> bool:
    values = target.values[rows & target.known]
    if len(values) < _FEWEST_AT_EACH_OF_TWO_SITES or np.ptp(values) == 0:
        return False
    if not target.classes:
        return True
    counts = np.bincount(values.astype(int), minlength=len(target.classes))
    return counts.min() >= _FEWEST_OF_A_CLASS


class Draw(NamedTuple):
    """One choice of labelled scans. `budget` is as in `ModelId`, and `number` counts its draws from 0."""

    budget: float
    number: int


ALL_LABELS = Draw(1.0, 0)
