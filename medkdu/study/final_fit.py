"""Fits the model that is saved, on all that may be trained on, exactly as each fold's was fitted."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import nn

from medkdu import plugins
from medkdu.data.tables.values import Encoding
from medkdu.evaluation.confounds import CovariateEffect
from medkdu.evaluation.model_ids import (
    DEMOGRAPHICS,
    FEATURES,
    INITIAL,
    RANDOM,
    RAW,
    REGIONS,
    SELECTED,
    ModelId,
    Variant,
)
from medkdu.evaluation.probes import Probe
from medkdu.study import selection, stages
from medkdu.study.combining import combinations
from medkdu.study.feature_sources import FeatureSource, all_sources, covariates_for, encoder_sources
from medkdu.study.fitting import probe_source, probed_features
from medkdu.study.folder import RunFolder
from medkdu.study.labels import ALL_LABELS
from medkdu.study.lineup import Lineup
from medkdu.study.networks import random_network
from medkdu.study.outcomes import Outcome
from medkdu.study.plan import Plan
from medkdu.study.predictor import COLUMNS, ENCODER, NUISANCE, Predictor
from medkdu.study.raw import Pixels, Projection, Voxels
from medkdu.study.start import initial_network


@dataclass
class FinalFit:
    """
    Attributes:
        plan, run: Those of the encoder that is saved: the study's own, or the chosen candidate's.
        networks: The further networks whose features are inputs. They are built as the study's own recipe says.
        projection: What gives the input `raw` of a volume.
        choice: The candidate that was chosen, if the model holds one.
    """

    plan: Plan
    run: RunFolder
    predictor: Predictor
    networks: dict[str, nn.Module] = field(default_factory=dict)
    projection: Projection | None = None
    choice: str | None = None


def final_fit(plan: Plan, run: RunFolder, lineup: Lineup, raw: Pixels | Voxels | None) -> FinalFit:
    """A fine-tuned model gets the linear probes that its training starts from."""
    saved = plan.model if lineup.saved.variant == Variant.FINETUNED else lineup.saved
    leaves = lineup.leaves(saved)
    split = plan.final_split()
    draws = {ALL_LABELS: split}
    final = FinalFit(plan, run, Predictor({target.name: {} for target in plan.targets}))

    sources = [source for source in all_sources(plan, run, raw) if source.model in leaves]
    outcomes = [each for source in sources for each in probe_source(plan, source, split, draws, len(leaves) > 1)]
    if SELECTED in leaves:
        choice = selection.choose(plan, run, split, draws, lambda name, compute: list(compute()))[ALL_LABELS]
        final.plan, final.run = choice.candidate.plan, selection.folder_of(run, choice.candidate)
        final.choice = choice.candidate.name
        sources.append(replace(encoder_sources(final.plan, final.run)[0], model=SELECTED))
        outcomes += choice.outcomes
    if len(leaves) > 1:
        outcomes += combinations(lineup, plan.targets, draws, outcomes)

    known = {(outcome.target, outcome.model): outcome for outcome in outcomes}
    folded = {target.name: _folded(lineup, known, target.name, saved) for target in plan.targets}
    for source in sources:
        name = _input_name(plan, source, is_own=source.model == (SELECTED if SELECTED in leaves else plan.model))
        for target in source.targets:
            threshold = known[target.name, saved].threshold
            final.predictor.probes[target.name][name] = replace(folded[target.name][source.model], threshold=threshold)
        _add_input(final, plan, run, source, name)
    if RAW in leaves and isinstance(raw, Voxels):
        _project(final, raw)
    return final


def _folded(
    lineup: Lineup, known: dict[tuple[str, ModelId], Outcome], target: str, model: ModelId
) -> dict[ModelId, Probe]:
    """Return probes whose outputs add up to the model's."""
    outcome = known[target, model]
    if outcome.stack is None:
        assert outcome.probe is not None
        return {model: outcome.probe}
    probes = {}
    for weight, member in zip(outcome.stack.weights, lineup.members(model), strict=True):
        for leaf, probe in _folded(lineup, known, target, member).items():
            probes[leaf] = replace(probe, weight=weight * probe.weight, bias=weight * probe.bias)
    first = next(iter(probes))
    return probes | {first: replace(probes[first], bias=probes[first].bias + outcome.stack.bias)}


def _input_name(plan: Plan, source: FeatureSource, is_own: bool) -> str:
    if source.model == DEMOGRAPHICS:  # each target has the covariates but itself
        position = [target.name for target in plan.targets].index(source.targets[0].name)
        return f"{DEMOGRAPHICS}_{position}"
    if source.model == FEATURES or not plan.scans.has_images:
        return COLUMNS if source.model == FEATURES else f"{COLUMNS}_{source.model}"
    return ENCODER if is_own else str(source.model)


def _add_input(final: FinalFit, plan: Plan, run: RunFolder, source: FeatureSource, name: str) -> None:
    """Record all that turns a new scan into this source's features."""
    predictor, split = final.predictor, plan.final_split()
    settings = (final.plan if source.model == SELECTED else plan).config.eval
    if source.learner and plugins.is_own(settings.probe):
        predictor.estimators[name] = {"name": settings.probe, "options": settings.probe_options}
    if source.residualise and len(plan.columns.removed.columns):
        removed = probed_features(plan, source, split).removed
        assert removed is not None
        predictor.removed[name] = removed
        predictor.encodings[NUISANCE] = Encoding.fit(plan.columns.removed[split.train])

    if source.model == DEMOGRAPHICS:
        predictor.encodings[name] = Encoding.fit(covariates_for(plan, source.targets[0])[split.train])
    elif source.model == FEATURES or not plan.scans.has_images:
        predictor.encodings[name] = Encoding.fit(plan.columns.features[split.train], plan.columns.limits)
    elif name != ENCODER and source.model not in (RAW, REGIONS):
        final.networks[name] = _network(plan, run, source.model)


def _network(plan: Plan, run: RunFolder, model: ModelId) -> nn.Module:
    if model == RANDOM:
        return random_network(plan.config)
    if model == INITIAL:
        return initial_network(plan.config, plan.training.start)
    return stages.trained_network(run.store(plan.fits[-1].name), plan.training)


def _project(final: FinalFit, voxels: Voxels) -> None:
    """Replace the principal axes, of which there is one a scan, by the few directions that the probes look along."""
    predictor, name = final.predictor, str(RAW)
    probes = {target: own[name] for target, own in predictor.probes.items()}
    weights = np.vstack([probe.weight / probe.scale for probe in probes.values()])
    final.projection = voxels.projection(final.plan.final_split(), weights)
    if name in predictor.removed:
        effect = predictor.removed[name]
        predictor.removed[name] = CovariateEffect(effect.centre, effect.slopes @ weights.T)
    start = 0
    for target, probe in probes.items():
        own_rows = np.eye(len(weights))[start : start + len(probe.weight)]
        projected = replace(probe, mean=weights @ probe.mean, scale=np.ones(len(weights)), weight=own_rows)
        predictor.probes[target][name] = projected
        start += len(probe.weight)
