"""Takes the effects of sites and covariates out of features, and measures how much of the site is left in them.

No target is looked at.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from medkdu.evaluation.groups import centre_within, deal_subjects
from medkdu.evaluation.linear_models import coordinates

# A site with fewer scans is not harmonised.
FEWEST_SCANS = 5


_SITE_PROBE_FOLDS = 5


@dataclass(frozen=True)
class Harmoniser:
    """Takes each site's offset, and with ComBat its scale, out of features.

    `mean` and `spread` are the training scans' overall mean and their pooled spread within sites.
    """

    kind: str
    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, kind: str, features: np.ndarray, sites: np.ndarray) -> Self:
        squares = sum(features[sites == x].var(0, dtype=float) * (sites == x).sum() for x in np.unique(sites))
        return cls(kind, features.mean(0, dtype=float), np.sqrt(squares / len(features)))

    def __call__(self, features: np.ndarray, sites: np.ndarray, known: np.ndarray | bool = True) -> np.ndarray:
        """Move each site, by its own `known` scans alone. One that has too few is left as it is."""
        moved = features.copy()
        for rows in (sites == site for site in np.unique(sites)):
            if (rows & known).sum() >= FEWEST_SCANS:
                moved[rows] = self._one_site(features[rows], features[rows & known])
        return moved

    def _one_site(self, features: np.ndarray, known: np.ndarray) -> np.ndarray:
        moved = features - known.mean(0, dtype=float) + self.mean
        # A unit that is silent in training has no scale to restore, and would distort the priors of all the others.
        varies = self.spread > 1e-6 * self.spread.max()
        if self.kind == "combat" and varies.sum() > 1:
            mean = self.mean[varies]
            spread = self.spread[varies]
            offset, variance = _site_effects((known[:, varies] - mean) / spread)
            scores = (features[:, varies] - mean) / spread
            moved[:, varies] = (scores - offset) / np.sqrt(variance) * spread + mean
        return moved


def harmonised(
    kind: str, features: np.ndarray, sites: np.ndarray, train: np.ndarray, kept: np.ndarray | None = None
) -> np.ndarray:
    """Move every site, by its own scans, to where the scans in the mask `train` are.

    As in ComBat, the effect of the `kept` covariates is taken out before, and put back after.
    """
    if kept is None:
        return Harmoniser.fit(kind, features[train], sites[train])(features, sites)
    effect = CovariateEffect.fit(kept[train], features[train], sites[train])(kept)
    return harmonised(kind, features - effect, sites, train) + effect


def _site_effects(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's offset and variance at one site, from that site's standardised `scores` (n, features).

    This is ComBat's parametric empirical Bayes (Johnson et al., 2007), as neuroCombat computes it. The offsets have
    a normal prior and the variances an inverse gamma one, both fitted to all the features by their moments.
    """
    n = len(scores)
    means = scores.mean(0)
    variances = scores.var(0, ddof=1)
    offset = means
    # As in neuroCombat, a feature that is constant at this site enters the prior with a variance of 1.
    variance = np.where(variances < 1e-20, 1.0, variances)

    prior_mean = offset.mean()
    prior_variance = offset.var(ddof=1)
    prior_shape = 2 + variance.mean() ** 2 / max(variance.var(ddof=1), 1e-24)
    prior_scale = variance.mean() * (prior_shape - 1)
    for _ in range(200):
        previous = offset
        offset = (n * prior_variance * means + variance * prior_mean) / (n * prior_variance + variance)
        squares = (n - 1) * variances + n * (means - offset) ** 2
        variance = (prior_scale + squares / 2) / (n / 2 + prior_shape - 1)
        if np.abs(offset - previous).max() < 1e-8:
            break
    return offset, variance


@dataclass(frozen=True)
class CovariateEffect:
    """The linear effect of covariates on features.

    `centre` is the covariates' mean where it was fitted, and `slopes` is (covariates, features).
    """

    centre: np.ndarray
    slopes: np.ndarray

    @classmethod
    def fit(cls, covariates: np.ndarray, features: np.ndarray, sites: np.ndarray) -> Self:
        """Fit within sites, so that a scanner's offset is not put down to its people's age."""
        within_sites = centre_within(covariates, sites)
        # Scaled, so that a volume in mm³ does not make a column of 0 and 1 look like rounding error.
        spread = covariates.std(0)
        spread = np.where(spread > 0, spread, 1)
        scaled = (within_sites / spread).round(12)
        slopes = np.linalg.pinv(scaled, 1e-8) @ (features - features.mean(0, dtype=float))
        return cls(covariates.mean(0), slopes / spread[:, None])

    def __call__(self, covariates: np.ndarray) -> np.ndarray:
        return (covariates - self.centre) @ self.slopes


def site_accuracy(
    features: np.ndarray | Callable[[np.ndarray], np.ndarray], sites: np.ndarray, subjects: np.ndarray
) -> dict[str, float] | None:
    """Return how well probes read the site from features, or None without two sites that have five subjects.

    It is the balanced accuracy over five folds of whole subjects, among those sites.

    Features that are fitted to the sites are a function of the rows that they may be fitted on. Centred on all rows,
    a test fold would lean against its own site, and the probe would be reliably wrong.
    """
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.svm import SVC

    first_scans = np.unique(subjects, return_index=True)[1]
    names, counts = np.unique(sites[first_scans], return_counts=True)
    if (counts >= _SITE_PROBE_FOLDS).sum() < 2:
        return None
    rows = np.isin(sites, names[counts >= _SITE_PROBE_FOLDS])
    fold_of_subject = deal_subjects(subjects, sites, _SITE_PROBE_FOLDS)
    folds = np.array([fold_of_subject[subject] for subject in subjects])
    fixed = None if callable(features) else _compact(features)
    probes = {
        "linear": RidgeClassifierCV(np.logspace(-3, 2, 6), class_weight="balanced"),
        "nonlinear": SVC(C=10, gamma=1.0, class_weight="balanced"),
    }
    predicted = {name: sites.copy() for name in probes}
    for held in (folds == fold for fold in range(_SITE_PROBE_FOLDS)):
        x = _compact(features(~held)) if callable(features) else fixed
        if x is None:
            return None
        for name, probe in probes.items():
            # Rounded, since sites with one mean leave a linear probe nothing but rounding error to go by.
            votes = probe.fit(x[rows & ~held], sites[rows & ~held]).decision_function(x[held]).round(4)
            predicted[name][held] = probe.classes_[votes.argmax(1) if votes.ndim == 2 else (votes > 0).astype(int)]
    found = {name: float(balanced_accuracy_score(sites[rows], own[rows])) for name, own in predicted.items()}
    return found | {"chance": 1 / len(set(sites[rows]))}


def _compact(features: np.ndarray) -> np.ndarray | None:
    """Return the same distances at a total variance of 1, in no more columns than rows, or None if nothing varies."""
    if not np.ptp(features, axis=0).any():
        return None
    features = features - features.mean(0)
    if features.shape[1] > len(features):
        features = coordinates((features @ features.T).astype(float), np.ones(len(features), bool))
    return features / np.sqrt(features.var(0).sum())


def openbhb_score(mae: float, site_accuracy: float) -> float:
    """Return the score of the OpenBHB challenge, for which lower is better."""
    return mae * site_accuracy**0.3
