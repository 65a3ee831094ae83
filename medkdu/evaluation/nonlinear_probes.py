"""Probes that are not linear in the features: an SVM, any scikit-learn estimator, and the nearest neighbours' vote.

Each is a `Probe` with a `feature_map`, which turns the features into values that the probe is linear in. So they are
calibrated, combined and saved as the linear ones are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import logit

from medkdu import plugins
from medkdu.errors import InputError
from medkdu.evaluation.linear_models import Matrix, row_blocks, scaling, take_rows
from medkdu.evaluation.probes import NEVER, Learner, Probe, fit_platt
from medkdu.recipe.eval_keys import Eval

# The kernel matrix of so many rows takes 3 GiB.
MOST_ROWS_FOR_AN_SVM = 20_000
_LEAST_PROBABILITY = 1e-6
VOTERS = 20
VOTE_TEMPERATURE = 0.07


@dataclass(frozen=True)
class SupportVectors:
    """An SVM's feature map: exp(-|x - v|²) for each vector v.

    With a total variance of 1, that is scikit-learn's gamma="scale".
    """

    vectors: np.ndarray

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        from sklearn.metrics.pairwise import rbf_kernel

        return rbf_kernel(scaled.astype(float), self.vectors, gamma=1.0)


def _svm_path(
    features: np.ndarray, truth: np.ndarray, classes: int, standardise: bool, penalties: Sequence[float]
) -> Iterator[Probe]:
    """Yield an SVM for each penalty, which is 1 / C. Of several classes, each has a machine against the rest."""
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.svm import SVC, SVR

    mean, scale, _ = scaling(features, standardise)
    scaled = (features - mean) / scale
    kernel = rbf_kernel(scaled, gamma=1.0)
    present = np.unique(truth.astype(int))
    for penalty in penalties:
        weight = np.zeros((classes or 1, len(truth)))
        bias = np.full(classes or 1, NEVER)
        if classes:
            bias[present] = 0
            for label in present[1:] if len(present) <= 2 else present:
                machine = SVC(C=1 / penalty, kernel="precomputed").fit(kernel, truth == label)
                weight[label, machine.support_] = machine.dual_coef_[0]
                bias[label] = machine.intercept_[0]
        else:
            spread = truth.std() or 1.0
            machine = SVR(C=1 / penalty, kernel="precomputed").fit(kernel, (truth - truth.mean()) / spread)
            weight[0, machine.support_] = spread * machine.dual_coef_[0]
            bias[0] = spread * machine.intercept_[0] + truth.mean()
        used = np.abs(weight).sum(0) > 0
        used[0] = True  # a constant target needs no vector, and a kernel needs one
        yield Probe(mean, scale, weight[:, used], bias, penalty, feature_map=SupportVectors(scaled[used]))


SVM = Learner(_svm_path, penalties=(10.0, 1.0, 0.1, 0.01))


@dataclass(frozen=True)
class EstimatorScores:
    """An estimator's feature map: its values, or its score for each class that it was fitted on.

    It is stored as the rows that it was fitted on, since the estimator itself could only be pickled.
    """

    estimator: Any
    rows: np.ndarray
    truth: np.ndarray

    @cached_property
    def _fitted(self) -> Any:
        from sklearn.base import clone

        estimator = clone(self.estimator)
        unseeded = [key for key, value in estimator.get_params().items() if "random_state" in key and value is None]
        return estimator.set_params(**dict.fromkeys(unseeded, 0)).fit(self.rows, self.truth)

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        try:
            return self._scores(scaled)
        except ValueError as error:
            raise InputError(
                f"eval.probe: {self.estimator} fails on {len(self.rows)} training rows ({error}). Change it or its "
                "options, and keep the training with --reuse."
            ) from error

    def _scores(self, scaled: np.ndarray) -> np.ndarray:
        fitted = self._fitted
        if self.truth.dtype.kind == "f":
            return fitted.predict(scaled).reshape(-1, 1)
        if hasattr(fitted, "decision_function"):
            scores = fitted.decision_function(scaled)
            return scores if scores.ndim == 2 else np.column_stack([np.zeros(len(scores)), scores])
        if hasattr(fitted, "predict_proba"):
            return logit(fitted.predict_proba(scaled).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
        return (fitted.predict(scaled)[:, None] == fitted.classes_).astype(float)


def _estimator_path(
    estimator: Any, features: np.ndarray, truth: np.ndarray, classes: int, standardise: bool, penalties: Sequence[float]
) -> Iterator[Probe]:
    mean, scale, varies = scaling(features, standardise)
    if standardise:  # to a variance of 1 each, which scikit-learn's defaults expect
        scale = np.where(varies, scale / np.sqrt(max(1, varies.sum())), scale)
    scaled = (features - mean) / scale
    if classes:
        truth = truth.astype(int)
        present = np.unique(truth)
        weight = np.eye(classes)[:, present]
        bias = np.full(classes, NEVER)
        bias[present] = 0
    else:
        weight, bias = np.ones((1, 1)), np.zeros(1)
    yield Probe(mean, scale, weight, bias, 0.0, feature_map=EstimatorScores(estimator, scaled, truth))


def estimator_learner(estimator: Any) -> Learner:
    """Return a learner for an estimator, which keeps its own settings. The inner folds only calibrate it."""
    return Learner(partial(_estimator_path, estimator), penalties=(0.0,))


@dataclass(frozen=True)
class NeighbourVotes:
    """The nearest neighbours' feature map: the log of each class's share of the vote among the training `rows`.

    The 20 nearest by cosine vote, each with a weight of exp(cosine / 0.07). No vote counts as half of one.
    """

    rows: Matrix
    truth: np.ndarray
    classes: int

    def __call__(self, features: np.ndarray) -> np.ndarray:
        distances, rows = _nearest(self.rows, features)
        weights = np.exp(-(distances**2) / 2 / VOTE_TEMPERATURE)
        shares = np.zeros((len(features), self.classes))
        np.add.at(shares, (np.arange(len(features))[:, None], self.truth[rows].astype(int)), weights)
        return np.log(shares / weights.sum(1, keepdims=True) + 0.5 / VOTERS)


def knn_probe(features: Matrix, truth: np.ndarray, classes: int, held: np.ndarray) -> Probe:
    """Return the nearest neighbours' vote, calibrated on the training rows in the mask `held`."""
    slope = 1.0
    if len(np.unique(truth[held])) > 1 and not held.all():
        trial = NeighbourVotes(take_rows(features, ~held), truth[~held], classes)(features[held])
        slope = fit_platt(trial, truth[held], np.zeros(len(trial)), None).slope
    zeros = np.zeros(features.shape[1], np.float32)
    votes = NeighbourVotes(features, truth, classes)
    return Probe(zeros, zeros + 1, slope * np.eye(classes), np.zeros(classes), 0.0, feature_map=votes)


def _nearest(features: Matrix, tested: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and rows of each tested row's neighbours among unit vectors, a block at a time."""
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    tested = normalize(tested)
    distances = np.empty((len(tested), 0))
    rows = np.empty((len(tested), 0), int)
    for block in row_blocks(*features.shape):
        candidates = normalize(features[block])
        search = NearestNeighbors(n_neighbors=min(VOTERS, len(candidates))).fit(candidates)
        found_distances, found_rows = search.kneighbors(tested)
        distances = np.hstack([distances, found_distances])
        rows = np.hstack([rows, found_rows + block.start])
        nearest = distances.argsort(axis=1, kind="stable")[:, :VOTERS]
        distances = np.take_along_axis(distances, nearest, 1)
        rows = np.take_along_axis(rows, nearest, 1)
    return distances, rows


def learner_of(settings: Eval) -> Learner | None:
    """Return the recipe's kind of probe, or None for the linear one."""
    if plugins.is_own(settings.probe):
        return estimator_learner(estimator_named(settings.probe, settings.probe_options))
    return SVM if settings.probe == "svm" else None


def estimator_named(name: str, options: Mapping[str, Any]) -> Any:
    """Return the scikit-learn estimator of this name, which may also be a class or function that makes one."""
    from sklearn.base import BaseEstimator, clone

    part = plugins.resolve(name, "eval.probe")
    try:
        estimator = clone(part).set_params(**options) if isinstance(part, BaseEstimator) else part(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"eval.probe={name} cannot be made ({error}). Check it and eval.probe_options.") from error
    if not isinstance(estimator, BaseEstimator):
        raise InputError(f"eval.probe={name} is no scikit-learn estimator. Name one, as in sklearn.svm:LinearSVC.")
    return estimator
