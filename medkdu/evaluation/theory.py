"""The quantities and bounds of contrastive learning's theory, which `medkdu diagnose` reports.

Definitions and theorems are numbered as in the Kernel Decoupled Uniformity paper. `views` are (n, views, d), and in
the theorems they are unit vectors. Expectations are over the samples as they are, a sample with itself included, so
that Theorem 7 holds exactly.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree, shortest_path
from scipy.spatial.distance import cdist, pdist
from scipy.special import entr, logsumexp

_NEIGHBOURS = 10


_DRAWS = 4000
_IMAGES_AT_ONCE = 16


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


def epsilon_graph(kernel: np.ndarray, labels: np.ndarray, edges: int) -> dict[str, float]:
    """Return the least ε that gives so many edges within classes, and what the ε-kernel graph is then like."""
    gaps = _gaps(kernel)
    same = labels == labels[:, None]
    upper = np.triu(np.ones_like(same), 1)
    within = np.sort(gaps[upper & same])
    epsilon = within[min(edges, len(within)) - 1]
    joined = gaps <= epsilon
    pieces = connected_components(joined & same, directed=False)[1]
    largest = sum(np.bincount(pieces[labels == label]).max() for label in np.unique(labels))
    return {
        "epsilon": float(epsilon),
        "within_edges": int((joined & upper & same).sum()),
        "across_edges": int((joined & upper & ~same).sum()),
        "components": int(pieces.max() + 1),
        "connected_share": float(largest / len(labels)),
    }


def connecting_epsilon(kernel: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return the least ε at which every class is connected (Assumption 2), and the largest diameter of one there."""
    gaps = _gaps(kernel) + 1  # SciPy takes 0 for no edge
    classes = [gaps[np.ix_(labels == label, labels == label)] for label in np.unique(labels)]
    top = max(1.0, *(minimum_spanning_tree(own).max() for own in classes))
    diameter = max(shortest_path(own <= top, unweighted=True, directed=False).max() for own in classes)
    return {"epsilon": float(top - 1), "diameter": int(diameter)}


def _gaps(kernel: np.ndarray) -> np.ndarray:
    """Return for each pair of samples the least ε at which the ε-kernel graph joins them (Definition 3.6)."""
    own = kernel.diagonal()
    return (np.maximum(own, own[:, None]) - kernel).clip(0)


def effective_rank(features: np.ndarray) -> float:
    """Return the exponential of the entropy of the centred features' singular values."""
    centred = features - features.mean(0, dtype=float)
    smaller_gram = centred @ centred.T if len(centred) < centred.shape[1] else centred.T @ centred
    singular = np.sqrt(np.linalg.eigvalsh(smaller_gram).clip(0))
    singular = singular[singular > 1e-6 * singular.max()]
    return float(np.exp(entr(singular / singular.sum()).sum())) if len(singular) else 0.0


def alignment_and_uniformity(views: np.ndarray) -> dict[str, float]:
    """Return Wang and Isola's two losses, and as `widest` the ε of Definition 3.4, as far as these views show it."""
    squares = np.array([pdist(own, "sqeuclidean") for own in views])
    uniformity = np.log(np.exp(-2 * pdist(views[:, 0], "sqeuclidean")).mean())
    return {
        "alignment": float(squares.mean()),
        "widest": float(np.sqrt(squares.max())),
        "uniformity": float(uniformity),
    }


def theorem_7(views: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return the supervised loss and its bounds: lower ≤ supervised ≤ upper_variance ≤ upper_distance.

    The upper ones take the most scattered class.
    """
    centroids = views.mean(1)
    class_of_sample = np.unique(labels, return_inverse=True)[1]
    classes = [centroids[class_of_sample == number] for number in range(class_of_sample.max() + 1)]
    class_means = np.array([own.mean(0) for own in classes])
    lower = _uniformity(centroids)
    return {
        "lower": lower,
        "supervised": _uniformity(class_means[class_of_sample]),
        "upper_variance": lower + 2 * float(max(own.var(0).sum() for own in classes)),
        "upper_distance": lower + 4 * float(max(cdist(own, own).mean() for own in classes)),
    }


def _uniformity(points: np.ndarray) -> float:
    return float(np.log(np.exp(-cdist(points, points, "sqeuclidean")).mean()))


def theorem_4(views: np.ndarray, kernel: np.ndarray, ridge: float, graph: dict[str, float]) -> dict[str, float]:
    """Return the bound with a kernel, without its O(n^-1/4) terms. `graph` is what `connecting_epsilon` gives."""
    n = len(kernel)
    widest = alignment_and_uniformity(views)["widest"]
    centroids = np.linalg.solve(kernel + ridge * np.eye(n), kernel @ views.mean(1))
    loss = float(np.log(np.exp(-pdist(centroids, "sqeuclidean")).mean()))
    beta = float(np.sqrt(n) / (max(np.linalg.eigvalsh(kernel)[0], 0) + ridge))
    return {
        "loss": loss,
        "beta": beta,
        **graph,
        "upper": loss + 4 * graph["diameter"] * (2 * widest + beta * graph["epsilon"]),
    }


def augmentation_bound(
    views: np.ndarray, plain: np.ndarray, labels: np.ndarray, negatives: int, seed: int
) -> dict[str, float]:
    """Return the augmentation-aware error bound of Cui, Wen and Wang, with its terms.

    `views` are unit vectors, and `plain` (n, d) are those of the images without augmentation.
    """
    _, class_of_sample, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    n = len(views)
    info_nce = _sampled_info_nce(views, negatives, seed)
    class_means = np.array([plain[class_of_sample == number].mean(0) for number in range(len(sizes))])
    scores = plain @ class_means.T
    supervised = float((logsumexp(scores, axis=1) - scores[np.arange(n), class_of_sample]).mean())
    tau, log_collisions = collisions(sizes / n, negatives)
    distances = view_distances(views, labels)
    base = (info_nce - tau * log_collisions) / (1 - tau) + distances["same_class"]
    return {
        "negatives": negatives,
        "info_nce": info_nce,
        "tau": tau,
        "log_collisions": log_collisions,
        **distances,
        "mean_classifier": supervised,
        "bound_1": base + distances["same_image"],
        "bound_5": base + 5 * distances["same_image"],
    }


def _sampled_info_nce(views: np.ndarray, negatives: int, seed: int) -> float:
    """Return the InfoNCE loss of random anchors, each with another view of its image and with random negatives."""
    random = np.random.default_rng(seed)
    n, count = views.shape[:2]
    flat = views.reshape(n * count, -1)
    anchors = random.integers(n * count, size=_DRAWS)
    positives = anchors // count * count + (anchors + random.integers(1, count, _DRAWS)) % count
    others = np.column_stack([positives, random.integers(n * count, size=(_DRAWS, negatives))])
    logits = np.column_stack([(flat[anchors] * flat[column]).sum(1) for column in others.T])
    return float((logsumexp(logits, axis=1) - logits[:, 0]).mean())


def collisions(shares: np.ndarray, negatives: int) -> tuple[float, float]:
    """Return τ, the chance that some negative is of the anchor's class, and the mean of log(their count + 1) then."""
    from scipy.stats import binom

    counts = np.arange(1, negatives + 1)
    chances = shares @ binom.pmf(counts, negatives, shares[:, None])
    return float(chances.sum()), float(chances @ np.log(counts + 1) / chances.sum())


def view_distances(views: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return how near the views of two images of one class come, and how far those of one image lie apart.

    A minimum or maximum is over the views that were drawn, so compare figures only at one number of views.
    """
    from sklearn.metrics import euclidean_distances

    count = views.shape[1]
    nearest: list[float] = []
    widest: list[float] = []
    for label in np.unique(labels):
        own = views[labels == label]
        n = len(own)
        flat = own.reshape(-1, own.shape[2]).astype(float)
        flat -= flat.mean(0)
        for start in range(0, n, _IMAGES_AT_ONCE):
            block = euclidean_distances(flat[start * count : (start + _IMAGES_AT_ONCE) * count], flat)
            between = block.reshape(-1, count, n, count)
            widest += between.max((1, 3)).diagonal(start).tolist()
            if n > 1:
                closest = between.min(3).mean(1)
                nearest += ((closest.sum(1) - closest.diagonal(start)) / (n - 1)).tolist()
    found = {"same_class": float(np.mean(nearest)), "same_image": float(np.mean(widest))}
    return found | {"sum": sum(found.values())}
