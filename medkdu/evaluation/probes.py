"""Probes: models on frozen features, which choose their penalty and calibration among their training rows alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from threadpoolctl import threadpool_limits

from medkdu.evaluation import log_odds
from medkdu.evaluation.groups import assign_folds
from medkdu.evaluation.linear_models import (
    LARGE,
    LazyRows,
    Matrix,
    blas_libraries,
    fit_logistic,
    is_wide,
    ridge_path,
    rotate,
    scaling,
    take_rows,
)
from medkdu.evaluation.metrics import Merit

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

# Platt scaling's least slope, in standard deviations of the logits. Above 0, it never changes the order of two scans.
_LEAST_SLOPE = 0.01
_OFFSET_PRIOR_SD = 2.0
# As multiples of the usual spread of the logits within a site.
_FARTHEST_SITE = 3.0
_WIDEST_SITE = 2.0


@dataclass(frozen=True)
class Probe:
    """A fitted probe: ((x - mean) / scale) @ weight.T + bias. With several rows of `weight`, a softmax follows.

    Attributes:
        threshold: For two classes, the probability that parted them best in the inner folds.
        feature_map: In a probe that is not linear, what the scaled features go through before `weight`.
        merits: (inner folds, 2), the `Merit` of its penalty in each, divided by the number of training rows.
    """

    mean: np.ndarray
    scale: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    penalty: float
    threshold: float = 0.5
    feature_map: Callable[[np.ndarray], np.ndarray] | None = None
    merits: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))

    def outputs(self, features: np.ndarray) -> np.ndarray:
        """Return one column of values, or a column of logits for each class."""
        scaled = (features - self.mean) / self.scale
        return (self.feature_map(scaled) if self.feature_map else scaled) @ self.weight.T + self.bias

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return values (n,), or class probabilities (n, classes)."""
        outputs = self.outputs(features)
        return outputs[:, 0] if len(self.weight) == 1 else softmax(outputs, axis=1)

    def decide(self, features: np.ndarray) -> np.ndarray:
        """Return what is scored: values (n,), or each class's log odds (n, classes), which never saturate."""
        return log_odds.from_outputs(self.outputs(features))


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
    folds = inner_folds(sites if hospitals is None else hospitals, subjects)
    with _few_threads(len(features), is_linear=learner is None):
        probe, trials = _tune(features, Merit(truth, sites, metric), classes, standardise, learner, folds)
        return calibrate(probe, trials, truth, sites, metric) if classes else probe


def _few_threads(rows: int, is_linear: bool) -> AbstractContextManager[object]:
    """Limit a small fit to one thread, on which the solver's many small products are faster."""
    if rows > LARGE:
        return nullcontext()
    # An estimator may bring thread pools of its own, which have to be searched for.
    return blas_libraries().limit(limits=1) if is_linear else threadpool_limits(1)


def _tune(
    features: Matrix, merit: Merit, classes: int, standardise: bool, learner: Learner | None, folds: list[np.ndarray]
) -> tuple[Probe, list[Trial]]:
    """Return the probe with the penalty that does best in the inner `folds`, and that penalty's trial in each."""
    truth = merit.truth
    is_linear = learner is None
    learner = learner or Learner(_linear_path, PENALTIES)
    penalties = learner.penalties
    large = len(features) > LARGE
    wide = is_linear and is_wide(features)
    if wide:  # the score changes little between neighbouring penalties, and each one costs seconds
        penalties = penalties[::2]
    if not (is_linear and isinstance(features, LazyRows)):
        whole = features[:]
        features = whole.astype(np.float32 if large and whole.dtype != float else float, copy=False)

    by_fold = []
    paths: list[list[Trial]] = []
    for held in folds:
        if len(np.unique(truth[~held])) < 2:
            continue
        if wide and sum(path[0].held.sum() for path in paths) >= _ENOUGH_ROWS_TESTED:
            break
        tested = features[held]
        others = take_rows(features, ~held) if is_linear else features[~held]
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
    return replace(probe, merits=merits[:, best] / len(truth)), [trials[best] for trials in paths]


def _linear_path(
    features: Matrix, truth: np.ndarray, classes: int, standardise: bool, penalties: Sequence[float]
) -> Iterator[Probe]:
    """Yield a ridge or logistic probe for each penalty. Each solution starts from the one before."""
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
        weight = np.zeros((classes, len(mean)))
        bias = np.full(classes, NEVER)
        bias[present] = 0
        fitted = present[-solution.shape[1] :]
        weight[fitted] = solution[:-1].T @ rotated.basis * varies
        bias[fitted] = solution[-1]
        yield Probe(mean, scale, weight, bias, penalty)


def _decide_in_float32(probe: Probe, features: np.ndarray) -> np.ndarray:
    """Return a linear probe's `decide`, without a scaled copy of the features."""
    weight = probe.weight / probe.scale
    return log_odds.from_outputs(features @ weight.T.astype(np.float32) + (probe.bias - weight @ probe.mean))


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
    from sklearn.metrics import roc_curve

    false, true, cuts = roc_curve(truth, margins, drop_intermediate=False)
    best = int((true - false).argmax())
    return float(cuts[best : best + 2].mean()) if best else float(np.median(margins))


class PlattScaling(NamedTuple):
    """Calibrates a model's logits, as slope × logits + offsets."""

    slope: float
    offsets: np.ndarray


def fit_platt(logits: np.ndarray, truth: np.ndarray, sites: np.ndarray, prevalence: np.ndarray | None) -> PlattScaling:
    """Fit Platt scaling on logits (n, classes) of scans that the model was not trained on.

    Args:
        prevalence: Each class's log prevalence, which its offset starts from. With None there are no offsets, so the
            likeliest class stays the same. That is temperature scaling.
    """
    classes = logits.shape[1]
    logits = logits - logits.mean(1, keepdims=True)
    start = np.zeros(classes)
    if prevalence is not None:
        start = prevalence
        logits = _without_wild_sites(logits, sites)
    spread = float(np.sqrt(np.square(logits).mean()))
    if spread < 1e-12:
        return PlattScaling(1.0, start)
    logits = logits / spread
    wanted = _smoothed(truth.astype(int), classes)

    def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, moves = parameters[0], parameters[1:]
        logs = log_softmax(slope * logits + start + moves, axis=1)
        errors = np.exp(logs) - wanted
        loss = -(wanted * logs).sum() + moves @ moves / (2 * _OFFSET_PRIOR_SD**2)
        gradient = np.append((errors * logits).sum(), errors.sum(0) + moves / _OFFSET_PRIOR_SD**2)
        return loss / len(truth), gradient / len(truth)

    move_bounds = (0, 0) if prevalence is None else (None, None)
    bounds = [(_LEAST_SLOPE, None), *[move_bounds] * classes]
    first = np.append(1.0, np.zeros(classes))
    fitted = minimize(objective, first, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-12}).x
    return PlattScaling(fitted[0] / spread, start + fitted[1:])


def _smoothed(labels: np.ndarray, classes: int) -> np.ndarray:
    """Return Platt's soft labels, with which a few scans that are all in the right order do not give certainty."""
    doubt = 2 / (classes * (np.bincount(labels, minlength=classes)[labels] + 2))
    wanted = np.repeat(doubt[:, None] / (classes - 1), classes, axis=1)
    wanted[np.arange(len(labels)), labels] = 1 - doubt
    return wanted


def _without_wild_sites(logits: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Pull in a site whose logits are far off or far wider than usual, or it alone would flatten every probability.

    Ordinary differences between sites stay, since a new site will differ by as much.
    """
    site_of_scan = np.unique(sites, return_inverse=True)[1]
    centres = np.array([logits[site_of_scan == site].mean(0) for site in range(site_of_scan.max() + 1)])[site_of_scan]
    within = logits - centres
    widths = np.sqrt(np.bincount(site_of_scan, np.square(within).sum(1)) / np.bincount(site_of_scan))[site_of_scan]
    if not widths.any():
        return logits
    usual_width = np.quantile(widths[widths > 0], 0.5, method="lower")
    # A model's logits are near 0 for its mean training scan.
    centres[np.linalg.norm(centres, axis=1) > _FARTHEST_SITE * usual_width] = 0
    within = within / np.maximum(widths / (_WIDEST_SITE * usual_width), 1)[:, None]
    return centres + within
