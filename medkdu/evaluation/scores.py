"""Every model's weighted mean of within-site scores, and the paired differences, as results.json holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from medkdu.evaluation import estimates, intervals
from medkdu.evaluation.estimates import Estimate
from medkdu.evaluation.jackknife import Scores, Units, score_sites
from medkdu.evaluation.metrics import POOLED, measure
from medkdu.evaluation.model_ids import DEMOGRAPHICS, ModelId, Variant
from medkdu.evaluation.records import Comparison, Score
from medkdu.evaluation.targets import Target

Record = dict[str, Any]
# Model -> its predictions for each draw of the labelled subjects. A model that had all labels has one.
Models = Mapping[ModelId, Sequence[np.ndarray]]
# Target -> model -> for each draw of the labels, values (n,) or each class's log odds (n, classes) of the tested
# scans. The method comes first.
Predictions = dict[str, dict[ModelId, list[np.ndarray]]]

MEAN = "mean"
# The version of the statistics, which runs and models record. Those without one have version 1.
# Up to version 2, every site counted equally.
SCORING = 3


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
        """`draws` has each target's."""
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
    def parts(self) -> estimates.SiteParts:
        by_target = [estimates.mean_parts(list(map(estimates.site_parts, draws))) for draws in self.by_target]
        return estimates.mean_parts(by_target)

    def at(self, sites: Sequence[int]) -> Estimate:
        """Average over these sites, then over draws, and then over the targets that have a score there."""
        targets = []
        for draws in self.by_target:
            if not np.isnan(draws[0].values[sites]).all():
                each = [estimates.over_sites(self.metric, draw, self.units, sites) for draw in draws]
                targets.append(estimates.over_draws(each))
        return estimates.over_targets(targets)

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
