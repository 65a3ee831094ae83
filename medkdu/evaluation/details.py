"""Beside the headline: calibration, errors at a threshold, and scores by group."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.special import expit

from medkdu.evaluation.intervals import interval
from medkdu.evaluation.jackknife import SiteScores, Units, score_sites
from medkdu.evaluation.scores import Record, Scored
from medkdu.evaluation.targets import Target

_BINS = 10
_FEWEST = 10
AGE_BANDS = {"under 18": (-np.inf, 18), "18 to 39": (18, 40), "40 to 59": (40, 60), "60 and over": (60, np.inf)}


def calibration(target: Target, predicted: np.ndarray) -> Record:
    """Over all held-out scans, in bins of equal size. Of many classes, the predicted one's probability is judged."""
    truth, predicted = target.values[target.known], predicted[target.known]
    if target.kind == "multiclass":
        truth = (predicted.argmax(1) == truth).astype(float)
        predicted = expit(predicted.max(1))
    elif target.kind == "binary":
        predicted = expit(predicted[:, 1])
    edges = np.quantile(predicted, np.linspace(0, 1, int(np.clip(len(truth) // 20, 2, _BINS)) + 1)[1:-1])
    bins = np.searchsorted(edges, predicted)
    points = np.array(
        [[(bins == x).mean(), predicted[bins == x].mean(), truth[bins == x].mean()] for x in np.unique(bins)]
    )
    return {
        "predicted": points[:, 1].tolist(),
        "observed": points[:, 2].tolist(),
        "error": float(points[:, 0] @ np.abs(points[:, 1] - points[:, 2])),
        "bias": float((predicted - truth).mean()),
        "brier": float(np.square(predicted - truth).mean()) if target.kind == "binary" else None,
    }


def at_thresholds(target: Target, predicted: np.ndarray, thresholds: Mapping[int, float], units: Units) -> Record:
    """`thresholds` has each fold's probability, chosen without that fold. A share of no scans is None.

    Sensitivity and specificity both weight the sites as the AUC does. By their own counts they would be pooled, and
    calling everyone positive where most people are would raise their sum.
    """
    called = expit(predicted[:, 1]) >= np.array([thresholds[fold] for fold in units.folds])
    calls = np.column_stack([~called, called])
    sizes = score_sites("auc", target.values, calls, units).sizes
    return {
        "thresholds": {str(fold): value for fold, value in thresholds.items()},
        "sensitivity": _score(target, calls, target.values == 1, "accuracy", units, sizes),
        "specificity": _score(target, calls, target.values == 0, "accuracy", units, sizes),
        "ppv": _score(target, calls, called, "accuracy", units),
        "npv": _score(target, calls, ~called, "accuracy", units),
        # Calling everyone positive is right as often as people are.
        "prevalence": _score(target, np.tile([False, True], (len(called), 1)), target.known, "accuracy", units),
    }


def by_group(target: Target, predicted: np.ndarray, groups: Mapping[str, np.ndarray], units: Units) -> Iterator[Record]:
    """A value is judged by its MAE, since a correlation falls with the range of a group."""
    metric = target.metrics[0] if target.classes else "mae"
    for name, rows in groups.items():
        if (rows & target.known).sum() >= _FEWEST and (score := _score(target, predicted, rows, metric, units)):
            yield {"group": name, "metric": metric, **score}


def _site_scores(metric: str, target: Target, predicted: np.ndarray, units: Units) -> SiteScores:
    scores = score_sites(metric, target.values, predicted, units)
    assert isinstance(scores, SiteScores)  # only an AUC of several classes is not
    return scores


def _score(
    target: Target, predicted: np.ndarray, rows: np.ndarray, metric: str, units: Units, sizes: np.ndarray | None = None
) -> Record | None:
    """`sizes` weight the sites, in place of their own numbers of these rows."""
    if sizes is not None:
        rows = rows & (sizes > 0)[units.site_of_scan]
    part = replace(target, values=np.where(rows, target.values, np.nan))
    if sizes is None:
        scored = Scored.of(metric, part, [predicted], units)
    else:
        scored = Scored(metric, units, [[replace(_site_scores(metric, part, predicted, units), sizes=sizes)]])
    if not scored.sites:
        return None
    return {
        "value": scored.mean.value,
        "ci95": interval(scored.mean),
        "scans": int(part.known.sum()),
        "sites": len(scored.sites),
    }
