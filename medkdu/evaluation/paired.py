"""Paired tests between two methods' predictions for the same scans."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from medkdu.evaluation.scores import Units, at_one_site
from medkdu.evaluation.targets import Target

_WEIGHTS_AT_ONCE = 2**22


def permutation_test(
    target: Target, metric: str, first: Sequence[np.ndarray], second: Sequence[np.ndarray], units: Units
) -> float:
    """The two-sided p of the mean within-site difference. Each side has a prediction for each of its seeds.

    If the methods are alike, a subject's two predictions may be swapped. Nothing moves between subjects or sites.
    """
    random, differences = np.random.default_rng(units.seed), []
    pairs = [(first[at % len(first)], second[at % len(second)]) for at in range(math.lcm(len(first), len(second)))]
    for site in np.unique(units.sites[target.known]):
        rows = target.known & (units.sites == site)
        owners, folds = np.unique(units.subjects[rows], return_inverse=True)[1], units.folds[rows]
        both = [np.concatenate([_on_one_scale(metric, x[rows], folds) for x in pair]) for pair in pairs]
        truth, step, parts = np.tile(target.values[rows], 2), max(1, _WEIGHTS_AT_ONCE // rows.sum()), []
        for count in [0, *(min(step, units.resamples - x) for x in range(0, units.resamples, step))]:
            swapped = (random.random((count or 1, owners.max() + 1)) < 0.5 * bool(count))[:, owners]
            weights = np.hstack([~swapped, swapped]).astype(float)
            sides = [
                [at_one_site(metric, truth, x, np.tile(folds, 2), w) for x in both] for w in (weights, 1 - weights)
            ]
            parts.append(np.mean(sides[0], axis=0) - np.mean(sides[1], axis=0))
        if not np.isnan(parts[0][0]) and (metric != "r" or rows.sum() > 2):
            differences.append(np.concatenate(parts))
    sizes = np.abs(np.mean(differences, axis=0))
    return float((sizes >= sizes[0] - 1e-12).mean())


def _on_one_scale(metric: str, predicted: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """AUC and r ignore a model's scale. So must the swap, or a mixture of two scales would be worse than either."""
    scaled = predicted.astype(float)
    for rows in (folds == fold for fold in np.unique(folds)) if metric in ("auc", "r") else ():
        own = scaled[rows]
        scaled[rows] = rankdata(own, axis=0) if metric == "auc" else (own - own.mean()) / (own.std() or 1)
    return scaled


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them stays at the level."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[order.argsort()].tolist()
