"""Judges the features of short trial trainings by labelled training scans, and chooses one of the trials."""

from collections.abc import Sequence

import numpy as np

from medkdu.evaluation.groups import centre_within
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.probes import inner_folds

# With fewer labels, a target says nothing of which features are better.
FEWEST_LABELS = 20
_PENALTIES = np.logspace(-5, 1, 13)
_STANDARD_ERRORS_TO_WIN = 2


def can_judge(target: Target) -> bool:
    values = target.values[target.known]
    return len(values) >= FEWEST_LABELS and np.ptp(values) > 0


def errors_of_scans(
    features: np.ndarray, targets: Sequence[Target], sites: np.ndarray, hospitals: np.ndarray
) -> np.ndarray:
    """Return each scan's squared error, added over the targets, from ridge regressions that were fitted without it.

    Each row is another person's. A target has a variance of 1, and classes are compared within sites, as by an AUC.
    The folds are a probe's inner folds, which hold out whole `hospitals` where there are enough.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import cross_val_predict

    centred = features - features.mean(0, dtype=float)
    scaled = centred / (np.linalg.norm(centred) or 1)
    errors = np.zeros(len(features))
    for target in filter(can_judge, targets):
        rows = np.flatnonzero(target.known)
        values = target.values[rows]
        truth = np.eye(len(target.classes))[values.astype(int)] if target.classes else values[:, None]
        truth = (truth - truth.mean(0)) / np.sqrt(truth.var(0).sum())
        masks = inner_folds(hospitals[rows], rows.astype(str))
        folds = [(np.flatnonzero(~held_out), np.flatnonzero(held_out)) for held_out in masks]
        predicted = cross_val_predict(RidgeCV(_PENALTIES), scaled[rows], truth, cv=folds)
        misses = predicted.reshape(truth.shape) - truth
        if target.classes:
            misses = centre_within(misses, sites[rows])
        errors[rows] += np.square(misses).sum(1)
    return errors


def clear_winner(errors: Sequence[np.ndarray]) -> int:
    """Return the number of the trial with the least errors, among the first and those that are clearly better."""
    contenders = [0]
    for number, own in enumerate(errors):
        gains = errors[0] - own
        if gains.mean() > _STANDARD_ERRORS_TO_WIN * gains.std() / np.sqrt(len(gains)):
            contenders.append(number)
    return min(contenders, key=lambda number: errors[number].mean())
