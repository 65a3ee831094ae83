"""Probes. They are given training rows only, and choose their penalty and calibration among those."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import expit, softmax
from sklearn.metrics import roc_curve

from medkdu.evaluation import log_odds
from medkdu.evaluation.bases import LARGE, is_wide, rotate, scaling
from medkdu.evaluation.folds import assign_folds
from medkdu.evaluation.merit import Merit
from medkdu.evaluation.platt import fit_platt
from medkdu.evaluation.rows import Matrix, Rows, take
from medkdu.evaluation.solvers import fit_logistic, ridge_path

# Strongest first. Features are scaled to a total variance of 1, and the penalty is added to the mean
# loss, so one grid serves every width and cohort size.
PENALTIES = tuple(10.0 ** np.arange(1, -7.5, -0.5))
INNER_FOLDS = 5
# A probe that was fitted without more of the rows than this says little about one that is fitted on all.
_MOST_HELD_OUT = 0.6
# An inner fold of subjects holds no more rows than this, so that its predictions stay small.
_MOST_ROWS_HELD_OUT = 50_000
# Wide features are slow to fit on, so their inner folds end once so many rows have been tested.
_ENOUGH_ROWS_TESTED = 1500
# The bias of a class that the training rows lack, which gives it a probability of 0.
NEVER = -1e9


@dataclass(frozen=True)
class Probe:
    """((x - mean) / scale) @ weight.T + bias. With several rows of `weight`, a softmax follows.

    For two classes, `threshold` is the probability that parted them best in the inner folds. A probe that is not
    linear has a `lift`, which the scaled features go through before `weight`. `merits` (inner folds, 2) is how
    its penalty did in each: their `Merit`, divided by the number of training rows.
    """

    mean: np.ndarray
    scale: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    penalty: float
    threshold: float = 0.5
    lift: Callable[[np.ndarray], np.ndarray] | None = None
    merits: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))

    def outputs(self, features: np.ndarray) -> np.ndarray:
        """Return one column of values, or a column of logits for each class."""
        scaled = (features - self.mean) / self.scale
        return (self.lift(scaled) if self.lift else scaled) @ self.weight.T + self.bias

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return values (n,), or class probabilities (n, classes)."""
        outputs = self.outputs(features)
        return outputs[:, 0] if len(self.weight) == 1 else softmax(outputs, axis=1)

    def decide(self, features: np.ndarray) -> np.ndarray:
        """Return what is scored: values (n,), or each class's log odds (n, classes), which never saturate."""
        return log_odds.decided(self.outputs(features))


@dataclass(frozen=True)
class Learner:
    """A kind of probe. `path` takes (features, truth, classes, standardise, penalties), and yields one a penalty."""

    path: Callable[[Any, np.ndarray, int, bool, Sequence[float]], Iterator[Probe]]
    penalties: Sequence[float]


@dataclass(frozen=True)
class Trial:
    """A probe that was fitted without the rows in the mask `held`, and the features that it gives those rows."""

    probe: Probe
    held: np.ndarray
    features: np.ndarray


def inner_folds(sites: np.ndarray, subjects: np.ndarray, count: int = INNER_FOLDS) -> list[np.ndarray]:
    """Return masks of rows to hold out: whole sites, or whole subjects where sites are few or one dominates."""
    sizes = np.unique(sites, return_counts=True)[1]
    by_site = len(sizes) >= 3 and sizes.max() <= _MOST_HELD_OUT * len(sites)
    groups = sites if by_site else subjects
    if not by_site:
        count = max(count, math.ceil(len(groups) / _MOST_ROWS_HELD_OUT))
    assigned = assign_folds(groups, count)
    folds = np.array([assigned[group] for group in groups])
    used = np.unique(folds)
    if len(folds) > LARGE and not by_site:  # one fold of subjects is then enough to choose by
        used = used[:1]
    return [folds == fold for fold in used]


def fit_probe(
    features: Matrix,
    truth: np.ndarray,
    classes: int,
    sites: np.ndarray,
    subjects: np.ndarray,
    standardise: bool = True,
    metric: str = "auc",
    learner: Learner | None = None,
    hospitals: np.ndarray | None = None,
) -> Probe:
    """Fit a probe that is tuned for `metric`, and calibrate it unless `classes` is 0.

    Without a `learner` it is ridge or logistic regression. Sites with one name in `hospitals` share an inner fold.
    """
    is_linear = learner is None
    learner = learner or Learner(_path, PENALTIES)
    penalties = learner.penalties
    large = len(features) > LARGE
    wide = is_linear and is_wide(features)
    if wide:  # the score changes little between neighbouring penalties, and each one costs seconds
        penalties = penalties[::2]
    if not (is_linear and isinstance(features, Rows)):
        whole = features[:]
        features = whole.astype(np.float32 if large and whole.dtype != float else float, copy=False)
    merit = Merit(truth, sites, metric)
    by_fold = []
    paths: list[list[Trial]] = []
    for held in inner_folds(sites if hospitals is None else hospitals, subjects):
        if len(np.unique(truth[~held])) < 2:
            continue
        if wide and sum(path[0].held.sum() for path in paths) >= _ENOUGH_ROWS_TESTED:
            break
        tested = features[held]
        others = take(features, ~held) if is_linear else features[~held]
        trials: list[Trial] = []
        scores: list[tuple[float, float]] = []
        for probe in learner.path(others, truth[~held], classes, standardise, penalties):
            trials.append(Trial(probe, held, tested))
            predicted = _decide_in_float32(probe, tested) if wide else probe.decide(tested)
            scores.append(merit(held, predicted))
            # Light penalties are the slowest to fit, so the search ends once they only do harm.
            if large and len(scores) > 3 and (np.array(scores[-2:]) < scores[-3]).all():
                break
        by_fold.append(scores + [(-np.inf, -np.inf)] * (len(penalties) - len(scores)))
        paths.append(trials)
        del others
    merits = np.reshape(by_fold, (-1, len(penalties), 2))
    totals = merits.sum(0).round(9)
    best = max(range(len(penalties)), key=lambda index: tuple(totals[index]))
    probe = next(learner.path(features, truth, classes, standardise, [penalties[best]]))
    probe = replace(probe, merits=merits[:, best] / len(truth))
    if not classes:
        return probe
    return calibrate(probe, [trials[best] for trials in paths], truth, sites, metric)


def _decide_in_float32(probe: Probe, features: np.ndarray) -> np.ndarray:
    """As a linear probe's `decide`, without a scaled copy of the features."""
    weight = probe.weight / probe.scale
    return log_odds.decided(features @ weight.T.astype(np.float32) + (probe.bias - weight @ probe.mean))


def calibrate(probe: Probe, trials: Sequence[Trial], truth: np.ndarray, sites: np.ndarray, metric: str) -> Probe:
    """Rescale `probe` as its `trials` should have been, for the rows that they held out, and choose its threshold.

    A penalty that ranks well often squeezes all probabilities together. A probe that was tuned for accuracy gets a
    temperature alone, which keeps its accuracy.
    """
    present = np.unique(truth).astype(int)
    labels = np.searchsorted(present, truth)

    def log_prevalence(rows: np.ndarray) -> np.ndarray:
        """It is taken out of the logits, since it differs between the trials and says nothing about a scan."""
        counts = np.bincount(labels[rows], minlength=len(present))
        return np.zeros(len(present)) if metric == "accuracy" else np.log(counts.clip(1) / counts.sum())

    is_held = np.zeros(len(truth), bool)
    for trial in trials:
        is_held |= trial.held
    held = np.flatnonzero(is_held)
    evidence = np.full((len(held), len(present)), np.nan)
    for trial in trials:
        logits = trial.probe.outputs(trial.features)[:, present] - log_prevalence(~trial.held)
        # A class that the trial never saw counts as its least likely one, and scans of that class do not count.
        seen = np.isin(np.arange(len(present)), labels[~trial.held])
        logits[:, ~seen] = logits[:, seen].min(1, keepdims=True)
        logits[~seen[labels[trial.held]]] = np.nan
        evidence[trial.held[held]] = logits
    has_evidence = ~np.isnan(evidence[:, 0])
    tried = held[has_evidence]
    evidence = evidence[has_evidence]
    overall = log_prevalence(np.ones(len(truth), bool))
    if len(np.unique(labels[tried])) < 2:
        return probe

    slope, offsets = fit_platt(evidence, labels[tried], sites[tried], None if metric == "accuracy" else overall)
    bias = np.full(len(probe.bias), NEVER)
    bias[present] = slope * (probe.bias[present] - overall) + offsets
    calibrated = replace(probe, weight=slope * probe.weight, bias=bias)
    if len(bias) != 2:
        return calibrated
    margins = np.diff(slope * evidence + offsets, axis=1)[:, 0]
    return replace(calibrated, threshold=float(expit(youden_cut(truth[tried], margins))))


def youden_cut(truth: np.ndarray, margins: np.ndarray) -> float:
    """Return the score midway between the two where sensitivity plus specificity peaks."""
    false, true, cuts = roc_curve(truth, margins, drop_intermediate=False)
    best = int((true - false).argmax())
    return float(cuts[best : best + 2].mean()) if best else float(np.median(margins))


def _path(
    features: Matrix, truth: np.ndarray, classes: int, standardise: bool, penalties: Sequence[float]
) -> Iterator[Probe]:
    mean, scale, varies = scaling(features, standardise)
    rotated = rotate(features, mean, varies / scale)
    if not classes:
        for penalty, found in zip(penalties, ridge_path(rotated, truth - truth.mean(), penalties), strict=True):
            yield Probe(mean, scale, found[None] @ rotated.basis * varies, truth.mean()[None], penalty)
        return
    present, labels = np.unique(truth.astype(int), return_inverse=True)
    solution = None
    for penalty in penalties:
        solution = fit_logistic(rotated, labels, penalty, solution)
        weight, bias = np.zeros((classes, len(mean))), np.full(classes, NEVER)
        bias[present] = 0
        fitted = present[-solution.shape[1] :]
        weight[fitted], bias[fitted] = solution[:-1].T @ rotated.basis * varies, solution[-1]
        yield Probe(mean, scale, weight, bias, penalty)
