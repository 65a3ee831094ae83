"""Simulated studies whose predictions come from probes that are fitted fold by fold, for coverage.py.

A subject's label then moves the predictions of the other folds, as in a real run. Two models see equally good
features, which share half of their noise. The true score is that of the fitted probes on fifty times as many people.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from simulated_studies import make_units

from medkdu.evaluation.intervals import Estimate
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.probes import Probe, fit_probe
from medkdu.evaluation.scores import Scored

_FEATURES = 30
_POPULATION_FACTOR = 50


@dataclass(frozen=True)
class Fitted:
    """`signal` is the truth's weight in one feature. Two classes are fitted by ridge, for speed, unless `logistic`."""

    classes: int
    signal: float
    logistic: bool = False


@dataclass(frozen=True)
class Sample:
    units: Units
    target: Target
    features: list[np.ndarray]


def draw_sample(scenario: Fitted, units: Units, random: np.random.Generator) -> Sample:
    count = len(units.sites)
    truth = (random.random(count) < 0.4).astype(float) if scenario.classes else random.normal(size=count)
    shared = random.normal(size=(count, _FEATURES))
    features = [0.7 * shared + 0.7 * random.normal(size=shared.shape) for _ in range(2)]
    for each in features:
        each[:, 0] += scenario.signal * truth
    return Sample(units, Target("y", truth, ("0", "1") if scenario.classes else ()), features)


def draw_population(scenario: Fitted, units: Units, random: np.random.Generator) -> Sample:
    sites, folds = (np.tile(column, _POPULATION_FACTOR) for column in (units.sites, units.folds))
    return draw_sample(scenario, Units(sites, np.arange(len(sites)), folds), random)


def fitted_design(sizes: list[int], protocol: str, random: np.random.Generator) -> Units:
    """Whole sites go into at most five folds."""
    units = make_units(sizes, protocol, 1, random)
    return replace(units, subjects=units.subjects.astype(str), folds=units.folds % 5)


def estimates_and_truths(
    scenario: Fitted, sample: Sample, population: Sample
) -> Iterator[tuple[list[Estimate], list[float]]]:
    """Yield, for each metric, both models' scores and their true values."""
    probes = [_fit_folds(scenario, sample, features) for features in sample.features]
    on_sample = [_predict(own, sample, model) for model, own in enumerate(probes)]
    on_population = [_predict(own, population, model) for model, own in enumerate(probes)]
    for metric in sample.target.metrics:
        scores = [Scored.of(metric, sample.target, [predicted], sample.units) for predicted in on_sample]
        truths = [Scored.of(metric, population.target, [predicted], population.units) for predicted in on_population]
        yield [scored.mean for scored in scores], [_true_mean(truth, scores[0]) for truth in truths]


def _true_mean(population: Scored, sample: Scored) -> float:
    return float(np.nan_to_num(population.by_target[0][0].values) @ sample.parts.shares)


def _fit_folds(scenario: Fitted, sample: Sample, features: np.ndarray) -> list[Probe]:
    units, classes = sample.units, scenario.classes if scenario.logistic else 0
    probes = []
    for fold in np.unique(units.folds):
        train = units.folds != fold
        truth = sample.target.values[train]
        probes.append(fit_probe(features[train], truth, classes, units.sites[train], units.subjects[train]))
    return probes


def _predict(probes: list[Probe], sample: Sample, model: int) -> np.ndarray:
    scores = np.zeros(len(sample.units.folds))
    for fold, probe in enumerate(probes):
        held = sample.units.folds == fold
        scores[held] = probe.outputs(sample.features[model][held])[:, -1]
    return np.column_stack([-scores, scores]) if sample.target.classes else scores
