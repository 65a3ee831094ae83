"""Linear probes. They are given training rows only, and choose their penalty among those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, softmax
from sklearn.metrics import roc_curve
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from medkdu.evaluation.folds import assign_folds
from medkdu.evaluation.logistic import fit_logistic
from medkdu.evaluation.metrics import measure

# Strongest first. Features are scaled to a total variance of 1, and the penalty is added to the mean
# loss, so one grid serves every width and cohort size.
PENALTIES = tuple(10.0 ** np.arange(1, -7.5, -0.5))
_INNER_FOLDS = 5
LARGE = 2000


@dataclass(frozen=True)
class Probe:
    """((x - mean) / scale) @ weight.T + bias. With several rows of `weight`, a softmax follows.

    For two classes, `threshold` is the probability that parted them best in the inner folds.
    """

    mean: np.ndarray
    scale: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    penalty: float
    threshold: float = 0.5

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
    metric: str = "auc",
) -> Probe:
    """Ridge regression when `classes` is 0, and otherwise logistic regression, tuned for `metric`.

    The inner folds are whole sites where there are at least three, and otherwise whole subjects.
    """
    large = len(features) > LARGE
    features = features.astype(np.float32 if large and features.dtype != float else float, copy=False)
    groups = sites if len(set(sites)) >= 3 else subjects
    assigned = assign_folds(groups, _INNER_FOLDS)
    inner = np.array([assigned[group] for group in groups])
    # In a large cohort, one fold of subjects is enough to choose by.
    folds = np.unique(inner)[: 1 if large and groups is subjects else None]
    merits = np.zeros((len(PENALTIES), 2))
    margins = np.full((len(PENALTIES), len(truth) * (classes == 2)), np.nan)
    for held in (inner == fold for fold in folds):
        if len(np.unique(truth[~held])) > 1:
            found, tested = list[tuple[float, float]](), features[held]
            for probe in _path(features[~held], truth[~held], classes, standardise, PENALTIES):
                if classes == 2:  # without the intercept, which follows each inner fold's prevalence
                    margins[len(found), held] = (tested - probe.mean) / probe.scale @ probe.weight[1]
                found.append(_merit(truth[held], probe.predict(tested), sites[held], metric))
                # Light penalties are the slowest to fit, so the search ends once they only do harm.
                if large and len(found) > 3 and (np.array(found[-2:]) < found[-3]).all():
                    break
            merits += found + [(-np.inf, -np.inf)] * (len(PENALTIES) - len(found))
    best = max(range(len(PENALTIES)), key=lambda at: tuple(merits[at].round(9)))
    probe = next(_path(features, truth, classes, standardise, [PENALTIES[best]]))
    if classes != 2:
        return probe
    return replace(probe, threshold=float(expit(youden_cut(truth, margins[best]) + probe.bias[1] - probe.bias[0])))


def youden_cut(truth: np.ndarray, margins: np.ndarray) -> float:
    """Midway between the two scores where sensitivity plus specificity peaks. Without any to go by, 0."""
    known = ~np.isnan(margins)
    if len(np.unique(truth[known])) < 2:
        return 0.0
    false, true, cuts = roc_curve(truth[known], margins[known], drop_intermediate=False)
    best = int((true - false).argmax())
    return float(cuts[best : best + 2].mean()) if best else 0.0


def nearest_neighbours(features: np.ndarray, truth: np.ndarray, classes: int, tested: np.ndarray) -> np.ndarray:
    """Each class's share of the votes of the 20 nearest by cosine, weighted by exp(cosine / 0.07)."""
    voters = KNeighborsClassifier(min(20, len(truth)), weights=lambda far: np.exp(-(far**2) / 2 / 0.07))
    shares = np.zeros((len(tested), classes))
    voters.fit(normalize(features), truth.astype(int))
    shares[:, voters.classes_] = voters.predict_proba(normalize(tested))
    return shares


def _merit(truth: np.ndarray, predicted: np.ndarray, sites: np.ndarray, metric: str) -> tuple[float, float]:
    """Within-site skill, then plain fit to break ties. Higher is better."""
    skill = 0.0
    for rows in (sites == site for site in np.unique(sites)):
        if predicted.ndim == 2:
            skill += np.nan_to_num(measure(metric, truth[rows], predicted[rows])) * rows.sum()
        else:
            # Without the site's offset, which only shrinking every prediction could reduce.
            skill -= (predicted[rows] - truth[rows]).var() * rows.sum() / (truth.var() or 1)
    if predicted.ndim == 2:
        return skill, np.log(predicted[np.arange(len(truth)), truth.astype(int)].clip(1e-12)).sum()
    return skill, -np.square(predicted - truth).sum()


def _path(
    features: np.ndarray, truth: np.ndarray, classes: int, standardise: bool, penalties: Sequence[float]
) -> Iterator[Probe]:
    mean, spread = features.mean(0, dtype=float), features.std(0, dtype=float)
    # A feature that varies only by rounding would otherwise be blown up into noise.
    varies = spread > 1e-6 * np.abs(mean)
    scale = spread * np.sqrt(varies.sum()) if standardise else np.full(len(mean), np.linalg.norm(spread))
    scale = np.where(varies, scale, 1.0)
    rotated, variances, basis = _principal(features, mean, varies / scale)
    basis = basis * varies
    if not classes:
        projected = (truth - truth.mean()).astype(rotated.dtype) @ rotated / len(truth)
        for penalty in penalties:
            yield Probe(mean, scale, ((projected / (variances + penalty)) @ basis)[None], truth.mean()[None], penalty)
        return
    present, labels = np.unique(truth.astype(int), return_inverse=True)
    found = None
    for penalty in penalties:
        found = fit_logistic(rotated, variances, labels, penalty, found)
        # A class that the training rows lack gets probability 0.
        weight, bias = np.zeros((classes, len(mean))), np.full(classes, -1e9)
        bias[present] = 0
        fitted = present[-found.shape[1] :]
        weight[fitted], bias[fitted] = found[:-1].T @ basis, found[-1]
        yield Probe(mean, scale, weight, bias, penalty)


def _principal(features: np.ndarray, mean: np.ndarray, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scaled rows on their principal axes, with those axes' variances and directions.

    The solution lies in the span of the rows, so this basis loses nothing and bounds the width by n.
    """
    n, width = features.shape
    if width > n:  # through the rows' inner products, which a read-out's thousands of features make far cheaper
        rows = (features - mean) * factor
        spectrum, left = np.linalg.eigh(rows @ rows.T)
        kept = spectrum >= 1e-12 * spectrum[-1]
        left, singular = left[:, kept], np.sqrt(spectrum[kept].clip(1e-300))
        return left * singular, singular**2 / n, (left / singular).T @ rows
    if n <= LARGE:
        left, singular, basis = np.linalg.svd((features - mean) * factor, full_matrices=False)
        return left * singular, singular**2 / n, basis
    blocks = [slice(at, at + 4096) for at in range(0, n, 4096)]

    def scaled(block: slice) -> np.ndarray:
        return ((features[block] - mean) * factor).astype(np.float32)

    covariance = sum(((x := scaled(block)).T @ x for block in blocks), np.zeros((width, width))) / n
    variances, axes = np.linalg.eigh(covariance)
    rotated, single = np.empty((n, width), np.float32), axes.astype(np.float32)
    for block in blocks:
        rotated[block] = scaled(block) @ single
    return rotated, variances.clip(0), axes.T
