"""What is predicted, the metrics of one set of scans, and the merit by which models are chosen in training.

`truth` is (n,). `predicted` is (n,) for a value, and for classes (n, classes) with each class's log odds.
A metric that is undefined is NaN.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import log_expit

CHANCE = {"auc": 0.5, "r": 0.0}
LOWER_IS_BETTER = {"mae"}
# A metric that is taken within sites -> the one of all scans together that stands beside it.
POOLED = {"auc": "balanced_accuracy", "accuracy": "balanced_accuracy", "mae": "mae", "r": "r2"}


# Only a constant escapes the errors of a failed scan, or of a site whose scans are on another scale, so they alone
# would flatten a probe. These limit what they count for, in standard deviations of the target: a scan's error, and
# how far a site's errors may exceed a constant's.
_LARGEST_ERROR = 4
_LARGEST_EXCESS = 0.5


@dataclass(frozen=True)
class Target:
    """What is predicted. `values` are floats, NaN where unknown. With `classes` they index it, and 1 is positive.

    `guessed` marks uncertain labels that a policy filled in. They are fitted on, and never scored.
    """

    name: str
    values: np.ndarray
    classes: tuple[str, ...] = ()
    guessed: np.ndarray | None = None
    by_accuracy: bool = False

    def scored(self, rows: np.ndarray) -> "Target":
        """Return the target for some rows, without the labels that were guessed."""
        values = self.values if self.guessed is None else np.where(self.guessed, np.nan, self.values)
        return replace(self, values=values[rows], guessed=None)

    @property
    def kind(self) -> str:
        return {0: "continuous", 2: "binary"}.get(len(self.classes), "multiclass")

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The metrics that it is scored by, the headline's first."""
        if self.classes and self.by_accuracy:
            return ("accuracy",)
        return {"continuous": ("r", "mae"), "binary": ("auc",), "multiclass": ("auc", "accuracy")}[self.kind]


def ranked_classes(truth: np.ndarray, predicted: np.ndarray) -> list[int]:
    """Return the classes that get an AUC against the rest: the second of two, or else each one that is present."""
    if predicted.shape[1] == 2:
        return [1]
    return np.unique(truth).astype(int).tolist()


def auc(truth: np.ndarray, predicted: np.ndarray) -> float:
    if np.ptp(truth) == 0 or np.isnan(predicted).any():
        return np.nan
    areas = []
    for label in ranked_classes(truth, predicted):
        positive = truth == label
        cases, controls = predicted[positive, label], np.sort(predicted[~positive, label])
        # A tie is half a win.
        wins = (controls.searchsorted(cases, "left") + controls.searchsorted(cases, "right")).sum() / 2
        areas.append(wins / (len(cases) * len(controls)))
    return float(np.mean(areas))


def accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.mean(predicted.argmax(1) == truth))


def balanced_accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Average, over the classes that are present, the share of scans whose likeliest class is right."""
    classes = np.unique(truth, return_inverse=True)[1]
    return float(np.mean(np.bincount(classes, predicted.argmax(1) == truth) / np.bincount(classes)))


def r2(truth: np.ndarray, predicted: np.ndarray) -> float:
    if np.ptp(truth) == 0:
        return np.nan
    return float(1 - np.square(predicted - truth).mean() / truth.var())


def mae(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.abs(predicted - truth).mean())


def pearson(truth: np.ndarray, predicted: np.ndarray) -> float:
    """Return Pearson's r. A constant prediction scores 0. Two points always lie on a line, so they are not scored."""
    if len(truth) < 3 or np.ptp(truth) == 0:
        return np.nan
    if np.ptp(predicted) <= 1e-12 * np.abs(predicted).max():
        return 0.0
    return float(np.corrcoef(truth, predicted)[0, 1])


METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "auc": auc,
    "accuracy": accuracy,
    "balanced_accuracy": balanced_accuracy,
    "mae": mae,
    "r2": r2,
    "r": pearson,
}


def measure(metric: str, truth: np.ndarray, predicted: np.ndarray) -> float:
    return METRICS[metric](truth, predicted)


@dataclass(frozen=True)
class Merit:
    """The score by which a penalty, a candidate or the saved model is chosen among the training scans.

    It follows the scores that a report shows. An AUC is taken within sites. A value is judged by its whole error, since
    most of a value such as age may lie between sites, and a constant would win within each.

    It holds the training scans' `truth` and `sites`. Its methods take the mask of one inner fold's rows, and the
    predictions for those rows.
    """

    truth: np.ndarray
    sites: np.ndarray
    metric: str

    def __call__(self, held: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
        """Return the skill, and the plain fit that breaks ties. Both add up over folds, and higher is better."""
        truth = self.truth[held]
        if predicted.ndim == 1:
            limited = self.limited_errors(held, predicted) / self._spread
            whole = (predicted - truth) / self._spread
            return -(limited @ limited), -(whole @ whole)

        skill = 0.0
        weights = self._weights[held]
        for rows in _each_site(self.sites[held]):
            skill += np.nan_to_num(measure(self.metric, truth[rows], predicted[rows])) * weights[rows].sum()
        log_likelihoods = log_expit(predicted[np.arange(len(truth)), truth.astype(int)])
        return skill, log_likelihoods.clip(np.log(1e-12)).sum()

    def limited_errors(self, held: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the errors of values, with those of a failed scan or site scaled down."""
        errors = ((predicted - self.truth[held]) / self._spread).clip(-_LARGEST_ERROR, _LARGEST_ERROR)
        of_a_constant = (self.truth[held] - self.truth.mean()) / self._spread
        for rows in _each_site(self.sites[held]):
            # One large error more is allowed, so that a site of a few scans is not limited by chance.
            most = np.square(of_a_constant[rows]).sum() + rows.sum() * _LARGEST_EXCESS**2 + _LARGEST_ERROR**2
            errors[rows] *= np.sqrt(most / max(most, np.square(errors[rows]).sum()))
        return errors * self._spread

    @cached_property
    def _spread(self) -> float:
        return float(self.truth.std()) or 1.0

    @cached_property
    def _weights(self) -> np.ndarray:
        """What each scan counts for. For an AUC, a site then counts by its class counts, as in the headline."""
        weights = np.ones(len(self.truth))
        if self.metric == "auc":
            for rows in _each_site(self.sites):
                shares = np.unique(self.truth[rows], return_counts=True)[1] / rows.sum()
                weights[rows] = 1 - shares @ shares
        return weights / (weights.mean() or 1)


def _each_site(sites: np.ndarray) -> Iterator[np.ndarray]:
    return (sites == site for site in np.unique(sites))
