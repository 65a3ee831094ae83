"""How well the site can be read from features."""

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.svm import SVC

from medkdu.evaluation.folds import deal_subjects
from medkdu.evaluation.voxels import coordinates

_FOLDS = 5


def site_accuracy(features: np.ndarray, sites: np.ndarray, subjects: np.ndarray) -> dict[str, float] | None:
    """Balanced accuracy over five folds of whole subjects, among the sites that have five. None without two such."""
    names, counts = np.unique(sites[np.unique(subjects, return_index=True)[1]], return_counts=True)
    rows = np.isin(sites, names[counts >= _FOLDS])
    if (counts >= _FOLDS).sum() < 2 or not np.ptp(features[rows], axis=0).any():
        return None
    features, sites, dealt = (
        features[rows] - features[rows].mean(0),
        sites[rows],
        deal_subjects(subjects[rows], sites[rows], _FOLDS),
    )
    if features.shape[1] > len(features):  # the same distances, in fewer columns
        features = coordinates((features @ features.T).astype(float), np.ones(len(features), bool))
    features, folds = features / np.sqrt(features.var(0).sum()), PredefinedSplit([dealt[x] for x in subjects[rows]])
    probes = {
        "linear": RidgeClassifierCV(np.logspace(-3, 2, 6), class_weight="balanced"),
        "nonlinear": SVC(C=10, gamma=1.0, class_weight="balanced"),
    }
    found = {x: balanced_accuracy_score(sites, cross_val_predict(probes[x], features, sites, cv=folds)) for x in probes}
    return {name: float(value) for name, value in found.items()} | {"chance": 1 / len(set(sites))}


def openbhb_score(mae: float, site_accuracy: float) -> float:
    """Lower is better."""
    return mae * site_accuracy**0.3
