"""An encoder's geometry, and the bounds of the Kernel Decoupled Uniformity paper.

`views` are unit vectors (n, views, d). Expectations are over the samples as they are, a sample with itself
included, so that Theorem 7 holds exactly.
"""

import numpy as np
from scipy.spatial.distance import cdist, pdist
from scipy.special import entr


def effective_rank(features: np.ndarray) -> float:
    """The exponential of the entropy of the centred features' singular values."""
    centred = features - features.mean(0, dtype=float)
    singular = np.sqrt(np.linalg.eigvalsh(centred @ centred.T).clip(0))
    singular = singular[singular > 1e-6 * singular.max()]
    return float(np.exp(entr(singular / singular.sum()).sum())) if len(singular) else 0.0


def alignment_and_uniformity(views: np.ndarray) -> dict[str, float]:
    """Wang and Isola's two losses. `widest` is the ε of Definition 3.4, as far as these views show it."""
    squares = np.array([pdist(own, "sqeuclidean") for own in views])
    uniformity = np.log(np.exp(-2 * pdist(views[:, 0], "sqeuclidean")).mean())
    return {
        "alignment": float(squares.mean()),
        "widest": float(np.sqrt(squares.max())),
        "uniformity": float(uniformity),
    }


def _uniformity(points: np.ndarray) -> float:
    return float(np.log(np.exp(-cdist(points, points, "sqeuclidean")).mean()))


def theorem_7(views: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """lower ≤ supervised ≤ upper_variance ≤ upper_distance. The upper ones take the most scattered class."""
    centroids, numbers = views.mean(1), np.unique(labels, return_inverse=True)[1]
    classes, lower = [centroids[numbers == at] for at in range(numbers.max() + 1)], _uniformity(centroids)
    return {
        "lower": lower,
        "supervised": _uniformity(np.array([own.mean(0) for own in classes])[numbers]),
        "upper_variance": lower + 2 * float(max(own.var(0).sum() for own in classes)),
        "upper_distance": lower + 4 * float(max(cdist(own, own).mean() for own in classes)),
    }


def theorem_4(views: np.ndarray, kernel: np.ndarray, ridge: float, graph: dict[str, float]) -> dict[str, float]:
    """Without its O(n^-1/4) terms. `graph` has the ε and diameter at which the kernel alone connects every class."""
    n, widest = len(kernel), alignment_and_uniformity(views)["widest"]
    centroids = np.linalg.solve(kernel + ridge * np.eye(n), kernel @ views.mean(1))
    loss = float(np.log(np.exp(-pdist(centroids, "sqeuclidean")).mean()))
    beta = float(np.sqrt(n) / (max(np.linalg.eigvalsh(kernel)[0], 0) + ridge))
    return {
        "loss": loss,
        "beta": beta,
        **graph,
        "upper": loss + 4 * graph["diameter"] * (2 * widest + beta * graph["epsilon"]),
    }
