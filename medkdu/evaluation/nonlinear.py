"""Probes that are not linear in the features: an SVM, and any scikit-learn estimator.

Each is a `Probe` with a `lift`, which turns the features into values that it is linear in. So they are calibrated and
combined as the linear ones are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import clone
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR

from medkdu.errors import InputError
from medkdu.evaluation.bases import scaling
from medkdu.evaluation.probes import NEVER, Learner, Probe

# The kernel matrix of so many rows takes 3 GiB.
MOST_ROWS_FOR_AN_SVM = 20_000
_LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class SupportVectors:
    """exp(-|x - v|²) for each vector v. With a total variance of 1, that is scikit-learn's gamma="scale"."""

    vectors: np.ndarray

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        return rbf_kernel(scaled.astype(float), self.vectors, gamma=1.0)


@dataclass(frozen=True)
class EstimatorScores:
    """An estimator's values, or its score for each class that it was fitted on.

    It is stored as the rows that it was fitted on, since the estimator itself could only be pickled.
    """

    estimator: Any
    rows: np.ndarray
    truth: np.ndarray

    @cached_property
    def _fitted(self) -> Any:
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


def _svm_path(
    features: np.ndarray, truth: np.ndarray, classes: int, standardise: bool, penalties: Sequence[float]
) -> Iterator[Probe]:
    """A penalty is 1 / C. Of several classes, each has a machine against the rest."""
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
        yield Probe(mean, scale, weight[:, used], bias, penalty, lift=SupportVectors(scaled[used]))


SVM = Learner(_svm_path, penalties=(10.0, 1.0, 0.1, 0.01))


def _estimator_path(
    estimator: Any, features: np.ndarray, truth: np.ndarray, classes: int, standardise: bool, penalties: Sequence[float]
) -> Iterator[Probe]:
    mean, scale, varies = scaling(features, standardise)
    if standardise:  # to a variance of 1 each, which scikit-learn's defaults expect
        scale = np.where(varies, scale / np.sqrt(max(1, varies.sum())), scale)
    scaled = (features - mean) / scale
    if not classes:
        yield Probe(mean, scale, np.ones((1, 1)), np.zeros(1), 0.0, lift=EstimatorScores(estimator, scaled, truth))
        return
    labels = truth.astype(int)
    present = np.unique(labels)
    bias = np.full(classes, NEVER)
    bias[present] = 0
    yield Probe(mean, scale, np.eye(classes)[:, present], bias, 0.0, lift=EstimatorScores(estimator, scaled, labels))


def estimator_learner(estimator: Any) -> Learner:
    """The estimator keeps its own settings. The inner folds only calibrate it."""
    return Learner(partial(_estimator_path, estimator), penalties=(0.0,))
