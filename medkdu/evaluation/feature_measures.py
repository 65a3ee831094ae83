"""Measures of a kernel and of an encoder's features, which need no probe."""

import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import entr

_NEIGHBOURS = 10


def purity(kernel: np.ndarray, labels: np.ndarray, allowed: np.ndarray | None = None) -> dict[str, float]:
    """Return the share of each sample's 10 nearest that have its label, and the same for neighbours drawn at random.

    `allowed` is a mask of the pairs that may be neighbours. Samples that tie for the last places share them, so a
    table's order earns nothing.
    """
    allowed = ~np.eye(len(kernel), dtype=bool) & (True if allowed is None else allowed)
    own = kernel.diagonal()
    same = labels == labels[:, None]
    # Without each row's own term, which would round away the tiny values of a narrow kernel.
    distances = np.where(allowed, own - own.max() - 2 * kernel, np.inf)
    k = min(_NEIGHBOURS, int(allowed.sum(1).min()))
    last = np.partition(distances, k - 1, axis=1)[:, k - 1, None]
    nearer, tied = distances < last, distances == last
    weights = nearer + tied * (k - nearer.sum(1, keepdims=True)) / tied.sum(1, keepdims=True)
    return {
        "value": float((weights * same).sum(1).mean() / k),
        "chance": float(((allowed & same).sum(1) / allowed.sum(1)).mean()),
    }


def effective_rank(features: np.ndarray) -> float:
    """Return the exponential of the entropy of the centred features' singular values."""
    centred = features - features.mean(0, dtype=float)
    smaller_gram = centred @ centred.T if len(centred) < centred.shape[1] else centred.T @ centred
    singular = np.sqrt(np.linalg.eigvalsh(smaller_gram).clip(0))
    singular = singular[singular > 1e-6 * singular.max()]
    return float(np.exp(entr(singular / singular.sum()).sum())) if len(singular) else 0.0


def alignment(views: np.ndarray) -> float:
    """Return the mean squared distance between two views of one sample, of unit vectors (n, views, d)."""
    return float(np.mean([pdist(own, "sqeuclidean") for own in views]))
