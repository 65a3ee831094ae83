"""Scores models as results.json holds them: weighted means of within-site scores, and their paired differences.

Beside those stand the calibration, the errors at a threshold, and the scores of groups such as the sexes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import expit

from medkdu.evaluation import intervals
from medkdu.evaluation.intervals import Estimate
from medkdu.evaluation.jackknife import Scores, SiteScores, Units, score_sites
from medkdu.evaluation.metrics import POOLED, Target, measure
from medkdu.evaluation.model_ids import DEMOGRAPHICS, ModelId, Variant
from medkdu.evaluation.records import Comparison, Score

Record = dict[str, Any]
# Model -> its predictions for each draw of the labelled subjects. A model that had all labels has one.
Models = Mapping[ModelId, Sequence[np.ndarray]]
# Target -> model -> for each draw of the labels, values (n,) or each class's log odds (n, classes) of the tested
# scans. The method comes first.
Predictions = dict[str, dict[ModelId, list[np.ndarray]]]

MEAN = "mean"
# The version of the statistics, which runs and models record. `upgrade.rules` says how the others differ.
SCORING = 3


_MOST_BINS = 10
_FEWEST_IN_A_GROUP = 10
AGE_BANDS = {"under 18": (-np.inf, 18), "18 to 39": (18, 40), "40 to 59": (40, 60), "60 and over": (60, np.inf)}


@dataclass(frozen=True)
class Scored:
    """One model's scores by one metric: for each target, those of each draw."""

    metric: str
    units: Units
    by_target: Sequence[Sequence[Scores]]

    @classmethod
    def of(cls, metric: str, target: Target, draws: Sequence[np.ndarray], units: Units) -> Self:
        return cls(metric, units, [[score_sites(metric, target.values, predicted, units) for predicted in draws]])

    @classmethod
    def of_mean(
        cls, metric: str, targets: Sequence[Target], draws: Sequence[Sequence[np.ndarray]], units: Units
    ) -> Self:
        """Score the mean of several targets. `draws` has each target's."""
        each = [cls.of(metric, target, own, units) for target, own in zip(targets, draws, strict=True)]
        return cls(metric, units, [scored.by_target[0] for scored in each])

    @cached_property
    def sites(self) -> list[int]:
        """The numbers of the sites that have a score for any target."""
        scored = [~np.isnan(draws[0].values) for draws in self.by_target]
        return np.flatnonzero(np.any(scored, axis=0)).tolist()

    @cached_property
    def mean(self) -> Estimate:
        return self.at(self.sites)

    @cached_property
    def parts(self) -> intervals.SiteParts:
        by_target = [intervals.mean_parts(list(map(intervals.site_parts, draws))) for draws in self.by_target]
        return intervals.mean_parts(by_target)

    def at(self, sites: Sequence[int]) -> Estimate:
        """Average over these sites, then over draws, and then over the targets that have a score there."""
        targets = []
        for draws in self.by_target:
            if not np.isnan(draws[0].values[sites]).all():
                each = [intervals.over_sites(self.metric, draw, self.units, sites) for draw in draws]
                targets.append(intervals.over_draws(each))
        return intervals.over_targets(targets)

    def interval_over_sites(self) -> intervals.Interval | None:
        """Cover the choice of hospitals too. Only sites that were held out whole say anything about that."""
        units = self.units
        one_cell_a_site = units.cell_of_scan.max() == units.site_of_scan.max()
        if not one_cell_a_site or np.ptp(units.folds) == 0:
            return None
        fewest = min(int(np.count_nonzero(~np.isnan(draws[0].values))) for draws in self.by_target)
        return intervals.interval_over_sites(self.mean, self.parts, fewest)


def without_a_model(metric: str, target: Target, units: Units) -> Scored:
    """Score a constant prediction. Labels alone decide which sites get a score, and which an interval."""
    shape = (len(target.values), len(target.classes)) if target.classes else len(target.values)
    return Scored.of(metric, target, [np.zeros(shape)], units)


def score_models(
    target: Target, models: Models, units: Units, leads: Sequence[ModelId] = ()
) -> tuple[list[Score], list[Comparison]]:
    """Return every model's scores, and the paired differences of the first model and the `leads` with the others."""
    scores = []
    comparisons = []
    for metric in target.metrics:
        scored = {model: Scored.of(metric, target, draws, units) for model, draws in models.items()}
        for model, each in scored.items():
            pooled = pooled_score(metric, target, models[model])
            by_fold = _by_fold(metric, target, models[model], units.folds)
            scores.append(_score(model, target.name, each, pooled, by_fold))
        comparisons += _comparisons(target.name, scored, leads)
    return scores, comparisons


def score_mean(
    targets: Sequence[Target], predictions: Mapping[str, Models], units: Units, leads: Sequence[ModelId] = ()
) -> tuple[list[Score], list[Comparison]]:
    """Return the same for the mean of the targets' scores. Each target counts equally, at the sites that score it."""
    scores = []
    comparisons = []
    models = [model for model in predictions[targets[0].name] if all(model in predictions[x.name] for x in targets)]
    for metric in targets[0].metrics:
        scored = {}
        for model in models:
            draws = [predictions[target.name][model] for target in targets]
            scored[model] = Scored.of_mean(metric, targets, draws, units)
            pooled = np.mean([pooled_score(metric, *each) for each in zip(targets, draws, strict=True)])
            scores.append(_score(model, MEAN, scored[model], float(pooled)))
        comparisons += _comparisons(MEAN, scored, leads)
    return scores, comparisons


def _score(model: ModelId, target: str, scored: Scored, pooled: float, by_fold: Sequence[float] = ()) -> Score:
    names, mean = scored.units.site_names, scored.mean
    by_site = {names[site]: scored.at([site]) for site in scored.sites}
    return {
        "model": str(model),
        "target": target,
        "metric": scored.metric,
        "value": mean.value,
        "ci95": intervals.interval(mean),
        "ci95_over_sites": scored.interval_over_sites(),
        "by_site": {site: estimate.value for site, estimate in by_site.items()},
        "by_site_ci95": {site: intervals.interval(estimate) for site, estimate in by_site.items()},
        "site_weights": {names[site]: float(scored.parts.shares[site]) for site in scored.sites},
        "unscored_sites": [site for site in names if site not in by_site],
        "by_draw": list(mean.by_draw),
        "site_mean": float(scored.parts.unweighted.sum()),
        "pooled": {} if np.isnan(pooled) else {POOLED[scored.metric]: pooled},
        "fold_mean": float(np.mean(by_fold)) if by_fold else None,
        "fold_sd": float(np.std(by_fold, ddof=1)) if len(by_fold) > 1 else None,
        "marks": [],
    }


def _comparisons(target: str, scored: Mapping[ModelId, Scored], leads: Sequence[ModelId]) -> list[Comparison]:
    # A model that had only a share of the labels, as in raw@10%, is held against those with that share.
    pairs = [(lead.with_budget(other.budget), other) for lead in (next(iter(scored)), *leads) for other in scored]
    pairs += [
        (model, DEMOGRAPHICS.with_budget(model.budget)) for model in scored if model.variant == Variant.COVARIATES
    ]
    comparisons: list[Comparison] = []
    for model, baseline in dict.fromkeys(pairs):
        if model != baseline and model in scored and baseline in scored:
            first, second = scored[model].mean, scored[baseline].mean
            comparisons.append(
                {
                    "model": str(model),
                    "baseline": str(baseline),
                    "target": target,
                    "metric": scored[model].metric,
                    "difference": first.value - second.value,
                    "ci95": intervals.difference_interval(first, second),
                }
            )
    return comparisons


def pooled_score(metric: str, target: Target, draws: Sequence[np.ndarray]) -> float:
    """Return the figure that other papers give in this metric's place, of all held-out scans together."""
    known = target.known
    return float(np.mean([measure(POOLED[metric], target.values[known], predicted[known]) for predicted in draws]))


def _by_fold(metric: str, target: Target, draws: Sequence[np.ndarray], folds: np.ndarray) -> list[float]:
    """Score the paper's way: each fold's sites pooled."""
    values = []
    for fold in np.unique(folds[target.known]):
        rows = target.known & (folds == fold)
        value = np.mean([measure(metric, target.values[rows], predicted[rows]) for predicted in draws])
        if not np.isnan(value):
            values.append(float(value))
    return values


def calibration_curve(target: Target, predicted: np.ndarray) -> Record:
    """Return mean predictions against what was observed, and the errors between the two.

    Over all held-out scans, in bins of equal size. Of many classes, the predicted one's probability is judged.
    """
    truth, predicted = target.values[target.known], predicted[target.known]
    if target.kind == "multiclass":
        truth = (predicted.argmax(1) == truth).astype(float)
        predicted = expit(predicted.max(1))
    elif target.kind == "binary":
        predicted = expit(predicted[:, 1])
    bin_count = int(np.clip(len(truth) // 20, 2, _MOST_BINS))
    edges = np.quantile(predicted, np.linspace(0, 1, bin_count + 1)[1:-1])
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


def scores_at_thresholds(
    target: Target, predicted: np.ndarray, thresholds: Mapping[int, float], units: Units
) -> Record:
    """Return sensitivity, specificity, predictive values and prevalence. A share of no scans is None.

    `thresholds` has each fold's probability, chosen without that fold.

    Sensitivity and specificity both weight the sites as the AUC does. By their own counts they would be pooled, and
    calling everyone positive where most people are would raise their sum.
    """
    called = expit(predicted[:, 1]) >= np.array([thresholds[fold] for fold in units.folds])
    calls = np.column_stack([~called, called])
    sizes = score_sites("auc", target.values, calls, units).sizes
    return {
        "thresholds": {str(fold): value for fold, value in thresholds.items()},
        "sensitivity": _score_of_rows(target, calls, target.values == 1, "accuracy", units, sizes),
        "specificity": _score_of_rows(target, calls, target.values == 0, "accuracy", units, sizes),
        "ppv": _score_of_rows(target, calls, called, "accuracy", units),
        "npv": _score_of_rows(target, calls, ~called, "accuracy", units),
        # Calling everyone positive is right as often as people are.
        "prevalence": _score_of_rows(target, np.tile([False, True], (len(called), 1)), target.known, "accuracy", units),
    }


def scores_by_group(
    target: Target, predicted: np.ndarray, groups: Mapping[str, np.ndarray], units: Units
) -> Iterator[Record]:
    """Yield each group's score. A value gets its MAE, since a correlation falls with the range of a group."""
    metric = target.metrics[0] if target.classes else "mae"
    for name, rows in groups.items():
        if (rows & target.known).sum() >= _FEWEST_IN_A_GROUP and (
            score := _score_of_rows(target, predicted, rows, metric, units)
        ):
            yield {"group": name, "metric": metric, **score}


def _score_of_rows(
    target: Target, predicted: np.ndarray, rows: np.ndarray, metric: str, units: Units, sizes: np.ndarray | None = None
) -> Record | None:
    """Score some rows. `sizes` weight the sites, in place of their own numbers of these rows."""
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
        "ci95": intervals.interval(scored.mean),
        "scans": int(part.known.sum()),
        "sites": len(scored.sites),
    }


def _site_scores(metric: str, target: Target, predicted: np.ndarray, units: Units) -> SiteScores:
    scores = score_sites(metric, target.values, predicted, units)
    assert isinstance(scores, SiteScores)  # only an AUC of several classes is not
    return scores
