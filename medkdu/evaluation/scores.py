"""The mean of within-site scores, with intervals from resampling subjects within sites."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from medkdu.evaluation.metrics import METRICS, measure
from medkdu.evaluation.targets import Target

Record = dict[str, Any]
# (metric, model) -> site -> the observed score, followed by its resamples.
Draws = dict[tuple[str, str], dict[str, np.ndarray]]

MEAN = "mean"
_WEIGHTS_AT_ONCE = 2**22


class Units(NamedTuple):
    """Each scan's site, subject and fold, and how they are resampled."""

    sites: np.ndarray
    subjects: np.ndarray
    folds: np.ndarray
    resamples: int
    seed: int


def score_models(
    target: Target,
    predictions: Mapping[str, np.ndarray],
    units: Units,
) -> tuple[list[Record], list[Record]]:
    """The scores of every model, and the paired differences between the first model and each other one.

    All models are scored on the same resamples, which is what pairs them.
    """
    draws = draw_scores(target, predictions, units)
    scores, comparisons = _summarise(
        target.name, draws, {key: over_sites(found) for key, found in draws.items()}, units.sites
    )
    known = target.known
    for score in scores:
        score |= _over_folds(
            score["metric"], target.values[known], predictions[score["model"]][known], units.folds[known]
        )
    return scores, comparisons


def score_mean(
    targets: Sequence[Target],
    predictions: Mapping[str, Mapping[str, np.ndarray]],
    units: Units,
) -> tuple[list[Record], list[Record]]:
    """The same for the mean over targets. One resample of subjects serves them all, as findings go together."""
    each = [draw_scores(x, predictions[x.name], units, joint=True) for x in targets]
    keys = [key for key in each[0] if all(key in draws for draws in each)]
    means = {key: np.mean([over_sites(draws[key]) for draws in each], axis=0) for key in keys}
    whole = {key: [site for site in each[0][key] if all(site in draws[key] for draws in each)] for key in keys}
    by_site = {key: {site: np.mean([x[key][site] for x in each], axis=0) for site in whole[key]} for key in keys}
    scores, comparisons = _summarise(MEAN, by_site, means, units.sites)
    return [score | {"fold_mean": None, "fold_sd": None} for score in scores], comparisons


def draw_scores(
    target: Target,
    predictions: Mapping[str, np.ndarray],
    units: Units,
    joint: bool = False,
) -> Draws:
    """With `joint`, the resamples do not depend on the target."""
    truth, known, (sites, subjects, folds, resamples, seed) = target.values, target.known, units
    draws: Draws = {(metric, model): {} for metric in target.metrics for model in predictions}
    for site in np.unique(sites[known]).tolist():
        rows = known & (sites == site)
        drawn = sites == site if joint else rows
        random = np.random.default_rng([seed, zlib.crc32(site.encode())])
        strata = truth[drawn] if "auc" in target.metrics and not joint else np.zeros(drawn.sum())
        owners, step = np.unique(subjects[drawn], return_inverse=True)[1], max(1, _WEIGHTS_AT_ONCE // drawn.sum())
        parts = defaultdict(list)
        for count in [0, *(min(step, resamples - done) for done in range(0, resamples, step))]:
            weights = _resample(owners, strata, count, random)[:, known[drawn]] if count else np.ones((1, rows.sum()))
            for metric, model in draws:
                parts[metric, model].append(
                    at_one_site(metric, truth[rows], predictions[model][rows], folds[rows], weights)
                )
        for key, values in parts.items():
            if not np.isnan(values[0][0]):
                draws[key][site] = np.concatenate(values)
    return draws


def over_sites(found: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.mean(list(found.values()), axis=0)


def at_one_site(
    metric: str, truth: np.ndarray, predicted: np.ndarray, folds: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """AUC and r compare predictions with each other. Those of two folds come from two models, and are kept apart."""
    if metric not in ("auc", "r") or not np.ptp(folds):
        return METRICS[metric](truth, predicted, weights)
    cells = [folds == fold for fold in np.unique(folds)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mean of empty slice")
        return np.nanmean([METRICS[metric](truth[x], predicted[x], weights[:, x]) for x in cells], axis=0)


def _summarise(
    target: str, draws: Draws, means: Mapping[tuple[str, str], np.ndarray], sites: np.ndarray
) -> tuple[list[Record], list[Record]]:
    scores = [
        {
            "model": model,
            "target": target,
            "metric": metric,
            "value": float(means[metric, model][0]),
            "ci95": interval(means[metric, model]),
            "by_site": {site: float(values[0]) for site, values in found.items()},
            "by_site_ci95": {site: interval(values) for site, values in found.items()},
            "unscored_sites": sorted(set(sites.tolist()) - set(found)),
        }
        for (metric, model), found in draws.items()
    ]
    # A model that had only a share of the labels, as in raw@10%, is held against the method with that share.
    method = next(iter(draws))[1]
    pairs = [(metric, method + "".join(other.partition("@")[1:]), other) for metric, other in draws]
    comparisons = [
        {
            "model": first,
            "baseline": other,
            "target": target,
            "metric": metric,
            "difference": float(means[metric, first][0] - means[metric, other][0]),
            "ci95": interval(means[metric, first] - means[metric, other]),
        }
        for metric, first, other in pairs
        if other != first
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


def interval(values: np.ndarray) -> list[float]:
    return np.nanpercentile(values, [2.5, 97.5]).tolist()


def _over_folds(metric: str, truth: np.ndarray, predicted: np.ndarray, folds: np.ndarray) -> Record:
    """The paper's way: each fold's sites pooled, then the mean and standard deviation over folds."""
    values = np.array([measure(metric, truth[folds == f], predicted[folds == f]) for f in np.unique(folds)])
    values = values[~np.isnan(values)]
    return {
        "fold_mean": float(values.mean()),
        "fold_sd": float(values.std(ddof=1)) if len(values) > 1 else None,
    }
