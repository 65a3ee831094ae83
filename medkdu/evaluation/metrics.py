"""The metrics, of one set of scans.

`truth` is (n,). `predicted` is (n,) for a value, and for classes (n, classes) with each class's log odds.
A metric that is undefined is NaN.
"""

from collections.abc import Callable

import numpy as np

CHANCE = {"auc": 0.5, "r": 0.0}
LOWER_IS_BETTER = {"mae"}
# A metric that is taken within sites -> the one of all scans together that stands beside it.
POOLED = {"auc": "balanced_accuracy", "accuracy": "balanced_accuracy", "mae": "mae", "r": "r2"}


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
    """A constant prediction scores 0. Two points always lie on a line, so they are not scored."""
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
