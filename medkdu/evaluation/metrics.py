"""Metrics under many weightings at once, which is what makes resampling cheap.

Each takes `truth` (n,), `predicted` (n,) or (n, classes), and `weights` (draws, n), and returns
(draws,), with NaN where it is undefined.
"""

from collections.abc import Callable

import numpy as np


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)


def _binary_auc(positive: np.ndarray, score: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = score.argsort()
    ties = np.unique(score[order], return_index=True)[1]
    cases = np.add.reduceat((weights * positive)[:, order], ties, axis=1)
    controls = np.add.reduceat((weights * ~positive)[:, order], ties, axis=1)
    wins = (cases * (controls.cumsum(1) - controls / 2)).sum(1)
    return _ratio(wins, cases.sum(1) * controls.sum(1))


def auc(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With more than two classes, the mean of one-against-the-rest over the classes present."""
    classes = [1] if predicted.shape[1] == 2 else np.unique(truth).astype(int).tolist()
    return np.mean([_binary_auc(truth == c, predicted[:, c], weights) for c in classes], axis=0)


def accuracy(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _ratio(weights @ (predicted.argmax(1) == truth), weights.sum(1))


def mae(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _ratio(weights @ np.abs(predicted - truth), weights.sum(1))


def pearson(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A constant prediction scores 0. Two points always lie on a line, so they are not scored."""
    if len(truth) < 3 or np.ptp(truth) == 0:
        return np.full(len(weights), np.nan)
    if np.ptp(predicted) <= 1e-12 * np.abs(predicted).max():
        return np.zeros(len(weights))
    a, b = ((x - x.mean()) / x.std() for x in (truth, predicted))
    shares = weights / weights.sum(1, keepdims=True).clip(1e-12)

    def covariance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return shares @ (x * y) - (shares @ x) * (shares @ y)

    spread = covariance(a, a) * covariance(b, b)
    r = covariance(a, b) / np.sqrt(spread.clip(1e-24))
    return np.where(spread > 1e-12, r.clip(-1, 1), 0.0)


METRICS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "auc": auc,
    "accuracy": accuracy,
    "mae": mae,
    "r": pearson,
}
CHANCE = {"auc": 0.5, "r": 0.0}
LOWER_IS_BETTER = {"mae"}


def measure(metric: str, truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(METRICS[metric](truth, predicted, np.ones((1, len(truth))))[0])
