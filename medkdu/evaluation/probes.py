"""Linear probes. They are given training rows only, and choose their penalty among those."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from medkdu.evaluation.folds import assign_folds
from medkdu.evaluation.metrics import measure

# Strongest first. Features are scaled to a total variance of 1, and the penalty is added to the mean
# loss, so one grid serves every width and cohort size.
PENALTIES = tuple(10.0 ** np.arange(1, -5.5, -0.5))
_INNER_FOLDS = 5


@dataclass(frozen=True)
class Probe:
    """((x - mean) / scale) @ weight.T + bias. With several rows of `weight`, a softmax follows."""

    mean: np.ndarray
    scale: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    penalty: float

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Values (n,), or class probabilities (n, classes)."""
        outputs = ((features - self.mean) / self.scale) @ self.weight.T + self.bias
        return outputs[:, 0] if len(self.weight) == 1 else softmax(outputs, axis=1)


def fit_probe(
    features: np.ndarray,
    truth: np.ndarray,
    classes: int,
    sites: np.ndarray,
    subjects: np.ndarray,
    standardise: bool = True,
) -> Probe:
    """Ridge regression when `classes` is 0, and otherwise logistic regression.

    The inner folds are whole sites where there are at least three, and otherwise whole subjects.
    """
    features = features.astype(float)
    groups = sites if len(set(sites)) >= 3 else subjects
    assigned = assign_folds(groups, _INNER_FOLDS)
    inner = np.array([assigned[group] for group in groups])
    merits = np.zeros((len(PENALTIES), 2))
    for held in (inner == fold for fold in np.unique(inner)):
        if len(np.unique(truth[~held])) > 1:
            path = _path(features[~held], truth[~held], classes, standardise, PENALTIES)
            merits += [_merit(truth[held], probe.predict(features[held]), sites[held]) for probe in path]
    best = max(range(len(PENALTIES)), key=lambda at: tuple(merits[at].round(9)))
    return next(_path(features, truth, classes, standardise, [PENALTIES[best]]))


def _merit(truth: np.ndarray, predicted: np.ndarray, sites: np.ndarray) -> tuple[float, float]:
    """Within-site skill, then plain fit to break ties. Higher is better."""
    skill = 0.0
    for rows in (sites == site for site in np.unique(sites)):
        if predicted.ndim == 2:
            skill += np.nan_to_num(measure("auc", truth[rows], predicted[rows])) * rows.sum()
        else:
            # Without the site's offset, which only shrinking every prediction could reduce.
            skill -= (predicted[rows] - truth[rows]).var() * rows.sum() / (truth.var() or 1)
    if predicted.ndim == 2:
        return skill, np.log(predicted[np.arange(len(truth)), truth.astype(int)].clip(1e-12)).sum()
    return skill, -np.square(predicted - truth).sum()


def _path(
    features: np.ndarray, truth: np.ndarray, classes: int, standardise: bool, penalties: Sequence[float]
) -> Iterator[Probe]:
    mean, spread = features.mean(0), features.std(0)
    # A feature that varies only by rounding would otherwise be blown up into noise.
    varies = spread > 1e-6 * np.abs(mean)
    scale = spread * np.sqrt(varies.sum()) if standardise else np.full(len(mean), np.linalg.norm(spread))
    scale = np.where(varies, scale, 1.0)
    # The solution lies in the span of the rows, so this basis loses nothing and bounds the width by n.
    left, singular, basis = np.linalg.svd((features - mean) / scale * varies, full_matrices=False)
    n, basis = len(features), basis * varies
    if not classes:
        projected = singular * (left.T @ (truth - truth.mean()))
        for penalty in penalties:
            weight = (projected / (singular**2 + n * penalty)) @ basis
            yield Probe(mean, scale, weight[None], truth.mean()[None], penalty)
        return
    model = LogisticRegression(warm_start=True, tol=1e-6, max_iter=500)
    for penalty in penalties:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # an unfinished fit is still judged held-out
            model.set_params(C=1 / (n * penalty)).fit(left * singular, truth.astype(int))
        # A class that the training rows lack gets probability 0.
        weight, bias = np.zeros((classes, len(mean))), np.full(classes, -1e9)
        bias[model.classes_] = 0
        fitted = model.classes_[-len(model.coef_) :]
        weight[fitted], bias[fitted] = model.coef_ @ basis, model.intercept_
        yield Probe(mean, scale, weight, bias, penalty)
