"""The augmentation-aware error bound of Cui, Wen and Wang. `views` are (n, views, d)."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import binom
from sklearn.metrics import euclidean_distances

_DRAWS = 4000
_IMAGES_AT_ONCE = 16


def distances(views: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """A minimum or maximum is over the views that were drawn, so compare figures only at one number of views."""
    count, nearest, widest = views.shape[1], list[float](), list[float]()
    for label in np.unique(labels):
        own = views[labels == label]
        flat, n = own.reshape(-1, own.shape[2]).astype(float), len(own)
        flat -= flat.mean(0)
        for start in range(0, n, _IMAGES_AT_ONCE):
            block = euclidean_distances(flat[start * count : (start + _IMAGES_AT_ONCE) * count], flat)
            between = block.reshape(-1, count, n, count)
            widest += between.max((1, 3)).diagonal(start).tolist()
            closest = between.min(3).mean(1)
            nearest += ((closest.sum(1) - closest.diagonal(start)) / (n - 1)).tolist() if n > 1 else []
    found = {"same_class": float(np.mean(nearest)), "same_image": float(np.mean(widest))}
    return found | {"sum": sum(found.values())}


def collisions(shares: np.ndarray, negatives: int) -> tuple[float, float]:
    """τ, the chance that a negative is of the anchor's class, and the mean of log(their count + 1) when one is."""
    counts = np.arange(1, negatives + 1)
    chances = shares @ binom.pmf(counts, negatives, shares[:, None])
    return float(chances.sum()), float(chances @ np.log(counts + 1) / chances.sum())


def bound(views: np.ndarray, plain: np.ndarray, labels: np.ndarray, negatives: int, seed: int) -> dict[str, float]:
    """For unit vectors. `plain` (n, d) is of the images without augmentation."""
    numbers, sizes = np.unique(labels, return_inverse=True, return_counts=True)[1:]
    random, (n, count) = np.random.default_rng(seed), views.shape[:2]
    flat = views.reshape(n * count, -1)
    anchors = random.integers(n * count, size=_DRAWS)
    positives = anchors // count * count + (anchors + random.integers(1, count, _DRAWS)) % count
    others = np.column_stack([positives, random.integers(n * count, size=(_DRAWS, negatives))])
    logits = np.column_stack([(flat[anchors] * flat[column]).sum(1) for column in others.T])
    info_nce = float((logsumexp(logits, axis=1) - logits[:, 0]).mean())
    scores = plain @ np.array([plain[numbers == at].mean(0) for at in range(len(sizes))]).T
    supervised = float((logsumexp(scores, axis=1) - scores[np.arange(n), numbers]).mean())
    (tau, collided), far = collisions(sizes / n, negatives), distances(views, labels)
    base = (info_nce - tau * collided) / (1 - tau) + far["same_class"]
    return {
        "negatives": negatives,
        "info_nce": info_nce,
        "tau": tau,
        "log_collisions": collided,
        **far,
        "mean_classifier": supervised,
        "bound_1": base + far["same_image"],
        "bound_5": base + 5 * far["same_image"],
    }
