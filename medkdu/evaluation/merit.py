"""The score by which a penalty, a candidate or the saved model is chosen among the training scans.

It follows the scores that a report shows. An AUC is taken within sites. A value is judged by its whole error, since
most of a value such as age may lie between sites, and a constant would win within each.
"""

import numpy as np
from scipy.special import log_expit

from medkdu.evaluation.metrics import measure

# In standard deviations of the target. A failed scan's error counts as no more, or it alone would flatten a probe.
_LARGEST_ERROR = 4


def scan_weights(truth: np.ndarray, sites: np.ndarray, metric: str) -> np.ndarray:
    """Return what each training scan counts for in `merit`.

    For an AUC, that makes a site count by its two class counts, as in the headline. For a value it is one over the
    variance, so that errors in different units can be added.
    """
    weights = np.ones(len(truth))
    if metric == "accuracy":
        return weights
    if metric != "auc":
        return weights / (truth.var() or 1)
    for rows in (sites == site for site in np.unique(sites)):
        shares = np.unique(truth[rows], return_counts=True)[1] / rows.sum()
        weights[rows] = 1 - shares @ shares
    return weights / (weights.mean() or 1)


def merit(
    truth: np.ndarray, predicted: np.ndarray, sites: np.ndarray, metric: str, weights: np.ndarray
) -> tuple[float, float]:
    """Return the skill, and the plain fit that breaks ties. Both are sums over the scans, and higher is better.

    Args:
        predicted: Values (n,), or each class's log odds (n, classes).
        weights: These scans' part of `scan_weights`.
    """
    if predicted.ndim == 1:
        squares = weights * np.square(predicted - truth)
        return -squares.clip(max=_LARGEST_ERROR**2).sum(), -squares.sum()

    skill = 0.0
    for rows in (sites == site for site in np.unique(sites)):
        skill += np.nan_to_num(measure(metric, truth[rows], predicted[rows])) * weights[rows].sum()
    log_likelihoods = log_expit(predicted[np.arange(len(truth)), truth.astype(int)])
    return skill, log_likelihoods.clip(np.log(1e-12)).sum()
