"""How well the site can be read from features."""

from collections.abc import Callable

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.svm import SVC

from medkdu.evaluation.folds import deal_subjects
from medkdu.evaluation.voxels import coordinates

_FOLDS = 5


def site_accuracy(
    features: np.ndarray | Callable[[np.ndarray], np.ndarray], sites: np.ndarray, subjects: np.ndarray
) -> dict[str, float] | None:
    """Balanced accuracy over five folds of whole subjects, among the sites that have five. None without two such.

    Features that are fitted to the sites are a function of the rows that they may be fitted on. Centred on all rows,
    a test fold would lean against its own site, and the probe would be reliably wrong.
    """
    names, counts = np.unique(sites[np.unique(subjects, return_index=True)[1]], return_counts=True)
    if (counts >= _FOLDS).sum() < 2:
        return None
    rows, dealt = np.isin(sites, names[counts >= _FOLDS]), deal_subjects(subjects, sites, _FOLDS)
    folds, fixed = np.array([dealt[x] for x in subjects]), None if callable(features) else _compact(features)
    probes = {
        "linear": RidgeClassifierCV(np.logspace(-3, 2, 6), class_weight="balanced"),
        "nonlinear": SVC(C=10, gamma=1.0, class_weight="balanced"),
    }
    named = {name: sites.copy() for name in probes}
    for held in (folds == fold for fold in range(_FOLDS)):
        x = _compact(features(~held)) if callable(features) else fixed
        if x is None:
            return None
        for name, probe in probes.items():
            # Rounded, since sites with one mean leave a linear probe nothing but rounding error to go by.
            votes = probe.fit(x[rows & ~held], sites[rows & ~held]).decision_function(x[held]).round(4)
            named[name][held] = probe.classes_[votes.argmax(1) if votes.ndim == 2 else (votes > 0).astype(int)]
    found = {name: float(balanced_accuracy_score(sites[rows], own[rows])) for name, own in named.items()}
    return found | {"chance": 1 / len(set(sites[rows]))}


def _compact(features: np.ndarray) -> np.ndarray | None:
    """The same distances at a total variance of 1, in no more columns than rows. None if nothing varies."""
    if not np.ptp(features, axis=0).any():
        return None
    features = features - features.mean(0)
    if features.shape[1] > len(features):
        features = coordinates((features @ features.T).astype(float), np.ones(len(features), bool))
    return features / np.sqrt(features.var(0).sum())


def openbhb_score(mae: float, site_accuracy: float) -> float:
    """Lower is better."""
    return mae * site_accuracy**0.3
