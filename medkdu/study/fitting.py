"""Fits the probes of one source of features on one split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from medkdu.data.tables.values import encode_columns
from medkdu.evaluation.confounds import CovariateEffect, harmonised
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import Variant
from medkdu.evaluation.probes import Probe
from medkdu.study.feature_sources import FeatureSource
from medkdu.study.labels import Draw
from medkdu.study.outcomes import Outcome
from medkdu.study.plan import Plan
from medkdu.study.probing import fit_on
from medkdu.study.splits import Split


@dataclass(frozen=True)
class Probed:
    """Every scan's features, as a split's probes get them.

    Attributes:
        values: With the training sites moved together, and covariates regressed out, where the recipe asks.
        adapted: The same with the held-out sites moved too, if any were.
        views: Those of augmented views, if the probes are fitted on such.
        removed: What was regressed out.
    """

    values: np.ndarray
    adapted: np.ndarray | None = None
    views: np.ndarray | None = None
    removed: CovariateEffect | None = None


def probed_features(plan: Plan, source: FeatureSource, split: Split, plain: np.ndarray | None = None) -> Probed:
    """`plain` is the source's `fit_transform`, if that is at hand."""
    plain = source.fit_transform(split) if plain is None else plain
    values, adapted, removed = plain, None, None
    if source.harmonise != "none":
        adapted = _harmonised(source.harmonise, plain, plan.columns.kept, split)
        values = np.where(split.train[:, None], adapted, plain)
    if source.residualise and len(plan.columns.removed.columns):
        rows = split.train & plan.columns.controls
        rows = rows if rows.any() else split.train  # an inner split may hold out every control
        covariates = encode_columns(plan.columns.removed[split.train], plan.columns.removed)
        removed = CovariateEffect.fit(covariates[rows], values[rows], split.sites[rows])
        effect = removed(covariates)
        values = values - effect
        adapted = None if adapted is None else adapted - effect
    # A scan's views are moved as far as the scan is.
    views = source.views(split) + (values - plain)[:, None] if source.views else None
    return Probed(values, adapted, views, removed)


def _harmonised(kind: str, features: np.ndarray, kept: pd.DataFrame, split: Split) -> np.ndarray:
    """As in ComBat, the effect of the kept covariates is taken out before, and put back after."""
    if kept.columns.empty:
        return harmonised(kind, features, split.sites, split.train)
    covariates = encode_columns(kept[split.train], kept)
    effect = CovariateEffect.fit(covariates[split.train], features[split.train], split.sites[split.train])(covariates)
    return harmonised(kind, features - effect, split.sites, split.train) + effect


def probe_source(
    plan: Plan, source: FeatureSource, split: Split, draws: Mapping[Draw, Split], is_judged: bool
) -> Iterator[Outcome]:
    """Yield an outcome for each draw of the labels and each target. If `is_judged`, it has its inner predictions."""
    plain = source.fit_transform(split)
    probed = probed_features(plan, source, split, plain)
    for draw, with_labels in draws.items():
        model = source.model.with_budget(draw.budget)
        inner = _inner_predictions(plan, source, split, with_labels, plain) if is_judged else {}
        for target in source.targets:
            probe = _fit(source, with_labels, target, probed)
            predicted = _decide(probe, probed.values[split.held_out])
            outcome = Outcome(target.name, model, draw.number, predicted, probe, probe.threshold)
            yield replace(outcome, inner=inner.get(target.name), merits=probe.merits)
            if plan.config.eval.adapt and probed.adapted is not None:
                predicted = _decide(probe, probed.adapted[split.held_out])
                adapted = model.with_variant(Variant.ADAPTED)
                yield Outcome(target.name, adapted, draw.number, predicted, probe, probe.threshold)


def _fit(source: FeatureSource, split: Split, target: Target, probed: Probed) -> Probe:
    return fit_on(split, target, probed.values, source.standardise, source.learner, probed.views)


def _decide(probe: Probe, features: np.ndarray) -> np.ndarray:
    """The saved model's split holds out no scan, and scikit-learn refuses to predict none."""
    return probe.decide(features) if len(features) else probe.decide(probe.mean[None])[:0]


def _inner_predictions(
    plan: Plan, source: FeatureSource, split: Split, with_labels: Split, plain: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each target's predictions for the rows of `with_labels.train`, from the whole fit without them."""
    count = int(with_labels.train.sum())
    predictions = {
        target.name: np.full((count, len(target.classes)) if target.classes else count, np.nan)
        for target in source.targets
    }
    for inner in with_labels.for_weighing():
        # Features are adjusted by the unlabelled training scans too, as they are for the outer fold.
        every_scan = replace(inner, train=split.train & ~inner.held_out)
        probed = probed_features(plan, source, every_scan, None if source.has_inner_fits else plain)
        for target in source.targets:
            if can_fit(target, inner):
                predicted = _fit(source, inner, target, probed).decide(probed.values[inner.held_out])
                predictions[target.name][inner.held_out[with_labels.train]] = predicted
    return predictions


def can_fit(target: Target, split: Split) -> bool:
    return len(np.unique(target.values[split.train & target.known])) > 1


def inner_parts(target: Target, with_labels: Split) -> np.ndarray:
    """Return for each row of `with_labels.train` the inner fold that predicts it, or -1."""
    parts = np.full(len(with_labels.train), -1)
    for inner in with_labels.for_weighing():
        if can_fit(target, inner):
            parts[inner.held_out] = inner.part
    return parts[with_labels.train]
