"""Simulated studies whose true scores are known, for coverage.py.

A prediction is the truth plus noise. Sites differ in how noisy they are. The noise is partly the subject's own, so
shared between their visits, and partly shared between the models.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtri

from medkdu.evaluation import log_odds
from medkdu.evaluation.groups import deal_subjects
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target, measure

# The first two models are equally good, and so is the second seed of the second.
MODEL_NOISE = {"method": 1.0, "equal": 1.0, "equal, seed 2": 1.0, "worse": 1.6}
# Each draw of labelled subjects takes one of these factors on a model's noise.
DRAW_NOISE = (0.6, 0.8, 1.0, 1.3, 2.0)
_POPULATION = 400_000
# It puts a failed scan's prediction seven standard deviations of the noise away.
_FAILURE = 10


@dataclass(frozen=True)
class Scenario:
    """What is predicted, and how well.

    Attributes:
        classes: 0 for a value.
        signal: The truth's weight in a prediction, where the noise has a standard deviation of about 1.
        prevalence: Of the second of two classes. None gives each site exactly one patient.
        visits: The most scans of one subject.
        changing: The truth is drawn anew for some visits.
        awkward: Patients vary three times as much as controls. A value is skewed, and its errors have long tails.
        failing: The share of subjects whose predicted value is far off, as after a failed preprocessing.
        rare_class: The last of several classes is rare, and cannot be told from the rest.
        offset: Added to every predicted value, as at a scanner that the model reads too high.
        site_noise: Each site draws one of these factors on its noise.
    """

    classes: int
    signal: float
    prevalence: float | None = 0.4
    visits: int = 1
    changing: bool = False
    awkward: bool = False
    by_accuracy: bool = False
    targets: int = 1
    draws: int = 1
    failing: float = 0
    rare_class: bool = False
    offset: float = 0
    site_noise: tuple[float, ...] = (0.7, 0.85, 1.0, 1.15, 1.4)


@dataclass(frozen=True)
class Study:
    """`predictions` is by target, model and draw. `site_noise` is by site."""

    units: Units
    targets: list[Target]
    predictions: dict[str, dict[str, list[np.ndarray]]]
    site_noise: np.ndarray


def make_units(sizes: list[int], protocol: str, visits: int, random: np.random.Generator) -> Units:
    site_of_subject = np.repeat(np.arange(len(sizes)), sizes)
    subjects = np.repeat(np.arange(sum(sizes)), random.integers(1, visits + 1, sum(sizes)))
    sites = site_of_subject[subjects]
    if protocol == "sites":
        folds = sites
    elif protocol == "subjects":
        dealt = deal_subjects(subjects.astype(str), sites.astype(str), 5)
        folds = np.array([dealt[subject] for subject in subjects.astype(str)])
    else:
        folds = np.zeros(len(sites), int)
    return Units(sites.astype(str), subjects, folds)


def simulate(scenario: Scenario, sizes: list[int], protocol: str, random: np.random.Generator) -> Study:
    units = make_units(sizes, protocol, scenario.visits, random)
    site_noise = random.choice(scenario.site_noise, len(sizes))
    frailty = random.random(sum(sizes))
    targets, predictions = [], {}
    for number in range(scenario.targets):
        truth = _truth(scenario, units.subjects, frailty, random)
        if scenario.prevalence is None:
            truth = np.isin(units.subjects, np.cumsum(sizes) - 1).astype(float)
        classes = tuple(map(str, range(scenario.classes)))
        targets.append(Target(str(number), truth, classes, by_accuracy=scenario.by_accuracy))
        shared = _shared_noise(scenario, units.subjects, random)
        predictions[str(number)] = {}
        for model, model_noise in MODEL_NOISE.items():
            noise = 0.7 * shared + 0.7 * _noise(scenario, units.subjects, random)
            noise *= model_noise * site_noise[units.site_of_scan, None]
            factors = random.choice(DRAW_NOISE, scenario.draws) if scenario.draws > 1 else [1]
            predictions[str(number)][model] = [_predict(scenario, truth, factor * noise) for factor in factors]
    return Study(units, targets, predictions, site_noise)


@cache
def true_score(scenario: Scenario, metric: str, noise: float) -> float:
    """Return the score on a very large sample, with this factor on the noise."""
    factors = DRAW_NOISE if scenario.draws > 1 else [1]
    return float(np.mean([_population_score(scenario, metric, noise * factor) for factor in factors]))


@cache
def _population_score(scenario: Scenario, metric: str, factor: float) -> float:
    if scenario.signal == 0 and metric in ("auc", "r"):
        return 0.5 if metric == "auc" else 0.0
    random, subjects = np.random.default_rng(0), np.arange(_POPULATION)
    if metric == "auc" and scenario.classes == 2:
        # It does not depend on the prevalence, and even classes give it most exactly.
        truth = (subjects % scenario.classes).astype(float)
    else:
        truth = _truth(scenario, subjects, random.random(_POPULATION), random)
    noise = 0.7 * _shared_noise(scenario, subjects, random) + 0.7 * _noise(scenario, subjects, random)
    return measure(metric, truth, _predict(scenario, truth, factor * noise))


def _truth(scenario: Scenario, subjects: np.ndarray, frailty: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Half of the subjects take their `frailty`, which all targets share, so that findings go together."""
    quantiles = np.where(random.random(len(frailty)) < 0.5, frailty, random.random(len(frailty)))[subjects]
    if scenario.changing:
        quantiles = np.where(random.random(len(subjects)) < 0.5, quantiles, random.random(len(subjects)))
    if scenario.classes == 2:
        return (quantiles < (scenario.prevalence or 0)).astype(float)
    if scenario.rare_class:
        return np.floor(quantiles / 0.95 * (scenario.classes - 1))
    if scenario.classes:
        return np.floor(scenario.classes * quantiles**1.5)
    return -np.log1p(-quantiles) if scenario.awkward else ndtri(quantiles)


def _shared_noise(scenario: Scenario, subjects: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return the noise that all models have in common. A failed scan fails for all."""
    failed = random.random(subjects.max() + 1) < scenario.failing
    return _noise(scenario, subjects, random) + _FAILURE * failed[subjects, None]


def _noise(scenario: Scenario, subjects: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return a column of noise for each class, or one."""
    columns = scenario.classes if scenario.classes > 2 else 1
    long_tails = scenario.awkward and not scenario.classes

    def draw(count: int) -> np.ndarray:
        return random.standard_t(3, (count, columns)) / 3**0.5 if long_tails else random.normal(size=(count, columns))

    if scenario.visits == 1:
        return draw(len(subjects))
    return 0.9 * draw(subjects.max() + 1)[subjects] + 0.44 * draw(len(subjects))


def _predict(scenario: Scenario, truth: np.ndarray, noise: np.ndarray) -> np.ndarray:
    if not scenario.classes:
        return truth + scenario.offset + noise[:, 0] / scenario.signal if scenario.signal else noise[:, 0]
    if scenario.classes > 2:
        signals = scenario.signal * np.eye(scenario.classes)
        if scenario.rare_class:
            signals[-1] = 0
        return log_odds.from_logits(signals[truth.astype(int)] + noise)
    spread = 1 + 2 * truth if scenario.awkward else 1
    margins = scenario.signal * (truth - 0.5) + spread * noise[:, 0]
    return np.column_stack([-margins, margins])
