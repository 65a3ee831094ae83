"""Everything that probes are fitted on: the encoder, and each baseline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from medkdu.data.tables.headers import header_key
from medkdu.data.tables.values import encode_columns
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import DEMOGRAPHICS, FEATURES, INITIAL, PRIOR, RANDOM, RAW, REGIONS, ModelId
from medkdu.evaluation.probes import Learner
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Plan
from medkdu.study.probing import learner_of
from medkdu.study.raw import Pixels, Voxels
from medkdu.study.splits import Split
from medkdu.study.store import Store


@dataclass(frozen=True)
class FeatureSource:
    """
    Attributes:
        fit_transform: Learns from a split's training rows alone, and returns a row of features for every scan.
        targets: Those that it is scored on.
        standardise: Whether a probe scales each feature to one variance.
        harmonise: How sites are moved together, as `eval.harmonise` names it.
        residualise: Whether `eval.residualise` applies.
        learner: The kind of probe, if it is not linear.
        views: As `fit_transform`, and gives (scans, views, features) of augmented views to fit the probe on too.
        has_inner_fits: `fit_transform` learns from the labels, and gives other features for each inner split.
    """

    model: ModelId
    fit_transform: Callable[[Split], np.ndarray]
    targets: list[Target]
    standardise: bool = True
    harmonise: str = "none"
    residualise: bool = True
    learner: Learner | None = None
    views: Callable[[Split], np.ndarray] | None = None
    has_inner_fits: bool = False


def all_sources(plan: Plan, run: RunFolder, raw: Pixels | Voxels | None) -> list[FeatureSource]:
    """The study's own model comes first."""
    baselines = [source for source in _baseline_sources(plan, run, raw) if not plan.skips(source.model)]
    return [*encoder_sources(plan, run), *baselines]


def encoder_sources(plan: Plan, run: RunFolder) -> list[FeatureSource]:
    """Return the study's own encoder, then the baselines that are the same network with other weights.

    Without images, the table's features take the encoder's place.
    """
    if not plan.scans.has_images:
        return [_features_source(plan)]
    own = _encoder_source(plan, plan.model, lambda split: run.store(plan.fit_for(split).name))
    sources = [replace(own, has_inner_fits=bool(plan.inner_fits))]
    if plan.training.start and plan.model != INITIAL:
        sources.append(_encoder_source(plan, INITIAL, lambda split: run.store(INITIAL.base)))
    if plan.training.has_random_baseline:
        sources.append(_encoder_source(plan, RANDOM, lambda split: run.store(RANDOM.base)))
    return [source for source in sources if not plan.skips(source.model)]


def _encoder_source(plan: Plan, model: ModelId, store: Callable[[Split], Store]) -> FeatureSource:
    settings, ids = plan.config.eval, plan.cohort.ids
    return FeatureSource(
        model,
        lambda split: store(split).embedding().rows(ids),
        plan.targets,
        settings.standardise,
        settings.harmonise,
        learner=learner_of(settings),
        views=(lambda split: store(split).views().rows(ids)) if settings.probe_views else None,
    )


def _features_source(plan: Plan) -> FeatureSource:
    settings = plan.config.eval
    transform = partial(_encoded, plan.columns.features)
    return FeatureSource(FEATURES, transform, plan.targets, harmonise=settings.harmonise, learner=learner_of(settings))


def _baseline_sources(plan: Plan, run: RunFolder, raw: Pixels | Voxels | None) -> Iterator[FeatureSource]:
    """Yield the baselines that need no encoder."""
    harmonise = plan.config.eval.harmonise
    learner = learner_of(plan.config.eval)
    if plan.prior and not plan.prior.source.lacks(plan.cohort):
        # A prior that holds a target would just read the held-out label back.
        targets = [target for target in plan.targets if target.name not in plan.supervised]
        yield FeatureSource(PRIOR, partial(_stored_prior, plan, run), targets, learner=learner)
    if raw:
        # ComBat depends on the basis, and voxels are here in that of their principal axes. Centring does not.
        centre = "none" if harmonise == "none" else "centre"
        yield FeatureSource(RAW, raw.features, plan.targets, standardise=False, harmonise=centre)
    if plan.regions is not None:
        regions = plan.regions
        yield FeatureSource(REGIONS, lambda split: regions, plan.targets, harmonise=harmonise, learner=learner)
    if plan.config.eval.has_features and plan.model != FEATURES:
        yield _features_source(plan)
    for target in plan.targets:
        transform = partial(_encoded, covariates_for(plan, target))
        yield FeatureSource(DEMOGRAPHICS, transform, [target], residualise=False)


def covariates_for(plan: Plan, target: Target) -> pd.DataFrame:
    return plan.covariates[[name for name in plan.covariates if header_key(name) != header_key(target.name)]]


def _stored_prior(plan: Plan, run: RunFolder, split: Split) -> np.ndarray:
    prior = run.store(plan.fit_of(split.fold).name).scored_prior()
    assert prior is not None, "the prior covers the cohort"
    return prior.rows(plan.cohort.ids)


def _encoded(table: pd.DataFrame, split: Split) -> np.ndarray:
    return encode_columns(table[split.train], table)
