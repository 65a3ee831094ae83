"""The features of each of a study's models: how they are fitted on a split, and how a saved model gets them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from medkdu import plugins
from medkdu.data.tables.implausible import MeasurementLimits
from medkdu.data.tables.values import Encoding, encode_columns
from medkdu.evaluation.confounds import CovariateEffect
from medkdu.evaluation.feature_source import Adjustment, FeatureSource
from medkdu.evaluation.model_ids import DEMOGRAPHICS, FEATURES, INITIAL, PRIOR, RANDOM, REGIONS, SELECTED, ModelId
from medkdu.evaluation.nonlinear_probes import learner_of
from medkdu.evaluation.probes import Probe
from medkdu.evaluation.splits import Split
from medkdu.model.predictor import COLUMNS, ENCODER, NUISANCE, Predictor
from medkdu.model.saved import MOST_PIXELS, Projection
from medkdu.runs.folder import FitFolder, RunFolder
from medkdu.study.pretraining import Pretraining
from medkdu.study.study import Study
from medkdu.study.voxels import Voxels


@dataclass
class ModelParts:
    """What the sources of the saved model add up to.

    Attributes:
        networks: The networks whose features are inputs, beside the saved encoder's.
        projection: What gives the input `raw` of a volume.
        prior: What gives the input `prior`, and its description.
    """

    predictor: Predictor
    networks: dict[str, nn.Module] = field(default_factory=dict)
    projection: Projection | None = None
    prior: tuple[nn.Module, dict[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class StudySource(FeatureSource):
    """A source of features that a saved model can take for a new scan too."""

    study: Study

    @property
    def input_name(self) -> str:
        """What a saved model calls these features."""
        return str(self.model)

    def export(self, split: Split, probes: Mapping[str, Probe], name: str, parts: ModelParts) -> None:
        """Add each target's probe to the saved model, with all that turns a new scan into its input `name`."""
        predictor, settings = parts.predictor, self.study.config.eval
        for target, probe in probes.items():
            predictor.probes[target][name] = probe
        if self.learner and plugins.is_own(settings.probe):
            predictor.estimators[name] = {"name": settings.probe, "options": settings.probe_options}
        if self.adjustment.removed:
            removed = self.adjusted(split).removed
            assert removed is not None
            predictor.removed[name] = removed
            predictor.encodings[NUISANCE] = Encoding.fit(self.study.data.columns.removed[split.train])


@dataclass(frozen=True, kw_only=True)
class EncoderSource(StudySource):
    """An encoder's stored embedding. `baseline` is `random` or `initial`, or None for the trained encoder."""

    pretraining: Pretraining
    run: RunFolder
    baseline: ModelId | None = None

    def folder(self, split: Split) -> FitFolder:
        return self.run.fit(self.baseline.base if self.baseline else self.pretraining.fit_for(split).name)

    def network(self, split: Split) -> nn.Module:
        if self.baseline:
            return self.pretraining.untrained_network(self.baseline)
        return self.pretraining.trained_network(self.folder(split))

    def features(self, split: Split) -> np.ndarray:
        return self.folder(split).embedding().rows(self.study.data.cohort.ids)

    def views(self, split: Split) -> np.ndarray | None:
        if not self.study.config.eval.probe_views:
            return None
        return self.folder(split).views().rows(self.study.data.cohort.ids)

    def export(self, split: Split, probes: Mapping[str, Probe], name: str, parts: ModelParts) -> None:
        super().export(split, probes, name, parts)
        if name != ENCODER:  # which is saved in any case
            parts.networks[name] = self.network(split)


@dataclass(frozen=True, kw_only=True)
class TableSource(StudySource):
    """Columns of the table, as numbers. `limits` are those beyond which a measurement has failed."""

    table: pd.DataFrame
    name: str
    limits: MeasurementLimits = field(default_factory=dict)

    @property
    def input_name(self) -> str:
        return self.name

    def features(self, split: Split) -> np.ndarray:
        return _encoded(self.table, split)

    def export(self, split: Split, probes: Mapping[str, Probe], name: str, parts: ModelParts) -> None:
        super().export(split, probes, name, parts)
        parts.predictor.encodings[name] = Encoding.fit(self.table[split.train], self.limits)


@dataclass(frozen=True, kw_only=True)
class PriorSource(StudySource):
    """The values of each fold's prior."""

    pretraining: Pretraining
    run: RunFolder

    def features(self, split: Split) -> np.ndarray:
        prior = self.run.fit(self.pretraining.fit_of(split.fold).name).scored_prior()
        assert prior is not None, "the prior covers the cohort"
        return prior.rows(self.study.data.cohort.ids)

    def export(self, split: Split, probes: Mapping[str, Probe], name: str, parts: ModelParts) -> None:
        super().export(split, probes, name, parts)
        fit = self.pretraining.fit_of(split.fold)
        assert self.pretraining.prior is not None
        parts.prior = self.pretraining.prior.as_network(fit.train, self.run.fit(fit.name))


@dataclass(frozen=True, kw_only=True)
class MeasuredSource(StudySource):
    """What is measured in each scan by itself, as its pixels or its regions' volumes are."""

    measure: Callable[[], np.ndarray]

    def features(self, split: Split) -> np.ndarray:
        return self.measure()


@dataclass(frozen=True, kw_only=True)
class VoxelSource(StudySource):
    """Every voxel of a volume, as coordinates along the training scans' principal axes."""

    voxels: Voxels

    def features(self, split: Split) -> np.ndarray:
        return self.voxels.features(split)

    def export(self, split: Split, probes: Mapping[str, Probe], name: str, parts: ModelParts) -> None:
        """Save the few directions that the probes look along, in place of a principal axis for each scan."""
        weights = np.vstack([probe.weight / probe.scale for probe in probes.values()])
        parts.projection = self.voxels.projection(split, weights)
        projected = {}
        start = 0
        for target, probe in probes.items():
            own_rows = np.eye(len(weights))[start : start + len(probe.weight)]
            projected[target] = replace(probe, mean=weights @ probe.mean, scale=np.ones(len(weights)), weight=own_rows)
            start += len(probe.weight)
        super().export(split, projected, name, parts)
        if name in parts.predictor.removed:
            effect = parts.predictor.removed[name]
            parts.predictor.removed[name] = CovariateEffect(effect.centre, effect.slopes @ weights.T)


def sources_of(study: Study, run: RunFolder) -> list[StudySource]:
    """Return the source of the study's own model, and then those of its baselines."""
    baselines = [source for model in study.baselines for source in _baseline_sources(study, run, model)]
    return [own_source(study, run), *baselines]


def own_source(study: Study, run: RunFolder, model: ModelId | None = None) -> StudySource:
    """Return the trained encoder's features, or without images the table's. `model` scores them under another name."""
    if study.pretraining is None:
        return _table_source(study, model or FEATURES)
    source = _encoder_source(study, study.pretraining, run, model or study.model)
    return replace(source, has_inner_fits=bool(study.pretraining.inner_fits))


def candidate_sources(study: Study, run: RunFolder, split: Split) -> dict[int, StudySource]:
    """Return the source of each candidate that a split chooses among, by its number."""
    return {each.number: own_source(each.study, each.folder(run), SELECTED) for each in study.finalists(run, split)}


def _baseline_sources(study: Study, run: RunFolder, model: ModelId) -> list[StudySource]:
    config, data, pretraining = study.config, study.data, study.pretraining
    adjustment, learner = _adjustment(study), learner_of(config.eval)
    if model == FEATURES:
        return [_table_source(study, model)]
    if model == DEMOGRAPHICS:  # each target has the covariates but itself
        return [
            TableSource(
                study=study, model=model, targets=[target], table=data.covariates_of(target), name=f"{model}_{number}"
            )
            for number, target in enumerate(data.targets)
        ]
    assert pretraining is not None, "the other baselines need images"
    if model in (INITIAL, RANDOM):
        return [replace(_encoder_source(study, pretraining, run, model), baseline=model)]
    shared: dict[str, Any] = {"study": study, "model": model, "targets": data.targets, "adjustment": adjustment}
    if model == PRIOR:
        # A prior that holds a target would just read the held-out label back.
        shared["targets"] = [target for target in data.targets if target.name not in pretraining.supervised]
        shared["adjustment"] = replace(adjustment, harmonise="none")
        return [PriorSource(**shared, learner=learner, pretraining=pretraining, run=run)]
    if model == REGIONS:
        return [MeasuredSource(**shared, learner=learner, measure=partial(np.asarray, study.regions))]
    if adjustment.harmonise != "none":
        # ComBat depends on the basis, and voxels are here in that of their principal axes. Centring does not.
        shared["adjustment"] = replace(adjustment, harmonise="centre")
    if config.traits.is_volume:
        return [VoxelSource(**shared, standardise=False, voxels=Voxels(pretraining.scans, config))]
    return [MeasuredSource(**shared, standardise=False, measure=cache(partial(pretraining.scans.coarse, MOST_PIXELS)))]


def _encoder_source(study: Study, pretraining: Pretraining, run: RunFolder, model: ModelId) -> EncoderSource:
    settings = study.config.eval
    return EncoderSource(
        study=study,
        model=model,
        targets=study.data.targets,
        adjustment=_adjustment(study),
        standardise=settings.standardise,
        learner=learner_of(settings),
        pretraining=pretraining,
        run=run,
    )


def _table_source(study: Study, model: ModelId) -> TableSource:
    return TableSource(
        study=study,
        model=model,
        targets=study.data.targets,
        adjustment=_adjustment(study),
        learner=learner_of(study.config.eval),
        table=study.data.columns.features,
        name=COLUMNS if model == FEATURES else f"{COLUMNS}_{model}",
        limits=study.data.columns.limits,
    )


def _adjustment(study: Study) -> Adjustment:
    settings, columns = study.config.eval, study.data.columns
    kept, removed = (
        partial(_encoded, table) if len(table.columns) else None for table in (columns.kept, columns.removed)
    )
    return Adjustment(settings.harmonise, settings.adapt, kept, removed, columns.controls)


def _encoded(table: pd.DataFrame, split: Split) -> np.ndarray:
    return encode_columns(table[split.train], table)
