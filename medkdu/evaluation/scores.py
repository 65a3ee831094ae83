"""The mean of within-site scores, with intervals from resampling subjects within sites."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from medkdu.evaluation.metrics import METRICS, measure
from medkdu.evaluation.targets import Target

Record = dict[str, Any]


def score_models(
    target: Target,
    predictions: Mapping[str, np.ndarray],
    sites: np.ndarray,
    subjects: np.ndarray,
    folds: np.ndarray,
    resamples: int,
    seed: int,
) -> tuple[list[Record], list[Record]]:
    """The scores of every model, and the paired differences between the first model and each other one.

    All models are scored on the same resamples, which is what pairs them.
    """
    truth, known = target.values, target.known
    # Row 0 of each array is the observed score, and the rest are its resamples.
    by_site: dict[tuple[str, str], dict[str, np.ndarray]] = {
        (metric, model): {} for metric in target.metrics for model in predictions
    }
    for site in np.unique(sites[known]).tolist():
        rows = known & (sites == site)
        random = np.random.default_rng([seed, zlib.crc32(site.encode())])
        strata = truth[rows] if target.classes else np.zeros(rows.sum())
        weights = np.vstack([np.ones(rows.sum()), _resample(subjects[rows], strata, resamples, random)])
        for (metric, model), found in by_site.items():
            values = METRICS[metric](truth[rows], predictions[model][rows], weights)
            if not np.isnan(values[0]):
                found[site] = values

    means = {key: np.mean(list(found.values()), axis=0) for key, found in by_site.items()}
    scores = [
        {
            "model": model,
            "target": target.name,
            "metric": metric,
            "value": float(means[metric, model][0]),
            "ci95": _interval(means[metric, model]),
            "by_site": {site: float(values[0]) for site, values in found.items()},
            "by_site_ci95": {site: _interval(values) for site, values in found.items()},
            "unscored_sites": sorted(set(sites.tolist()) - set(found)),
            **_over_folds(metric, truth[known], predictions[model][known], folds[known]),
        }
        for (metric, model), found in by_site.items()
    ]
    first, *others = predictions
    comparisons = [
        {
            "model": first,
            "baseline": other,
            "target": target.name,
            "metric": metric,
            "difference": float(means[metric, first][0] - means[metric, other][0]),
            "ci95": _interval(means[metric, first] - means[metric, other]),
        }
        for metric in target.metrics
        for other in others
    ]
    return scores, comparisons


def _resample(subjects: np.ndarray, strata: np.ndarray, draws: int, random: np.random.Generator) -> np.ndarray:
    """Weights (draws, scans) that resample whole subjects within each stratum.

    Drawing m - 1 of m subjects, weighted up, undoes the plain bootstrap's shrinking of small strata.
    """
    _, first, owner = np.unique(subjects, return_index=True, return_inverse=True)
    weights = np.ones((draws, len(first)))
    for stratum in np.unique(strata[first]):
        members = strata[first] == stratum
        if (m := members.sum()) > 1:
            weights[:, members] = random.multinomial(m - 1, np.full(m, 1 / m), draws) * m / (m - 1)
    return weights[:, owner]


def _interval(values: np.ndarray) -> list[float]:
    return np.nanpercentile(values, [2.5, 97.5]).tolist()


def _over_folds(metric: str, truth: np.ndarray, predicted: np.ndarray, folds: np.ndarray) -> Record:
    """The paper's way: each fold's sites pooled, then the mean and standard deviation over folds."""
    values = np.array([measure(metric, truth[folds == f], predicted[folds == f]) for f in np.unique(folds)])
    values = values[~np.isnan(values)]
    return {
        "fold_mean": float(values.mean()),
        "fold_sd": float(values.std(ddof=1)) if len(values) > 1 else None,
    }
