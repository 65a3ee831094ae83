"""What a kernel matrix says about labels and sites, before any training."""

import numpy as np
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree, shortest_path

NEIGHBOURS = 10


def gaps(kernel: np.ndarray) -> np.ndarray:
    """Two samples are joined in the ε-kernel graph where this is at most ε (Definition 3.6)."""
    own = kernel.diagonal()
    return (np.maximum(own, own[:, None]) - kernel).clip(0)


def purity(kernel: np.ndarray, labels: np.ndarray, allowed: np.ndarray | None = None) -> dict[str, float]:
    """The share of each sample's 10 nearest that have its label, and the same for neighbours drawn at random.

    Samples that tie for the last places share them, so a table's order earns nothing.
    """
    allowed = ~np.eye(len(kernel), dtype=bool) & (True if allowed is None else allowed)
    own, same = kernel.diagonal(), labels == labels[:, None]
    # Without each row's own term, which would round away the tiny values of a narrow kernel.
    distances = np.where(allowed, own - own.max() - 2 * kernel, np.inf)
    k = min(NEIGHBOURS, int(allowed.sum(1).min()))
    last = np.partition(distances, k - 1, axis=1)[:, k - 1, None]
    nearer, tied = distances < last, distances == last
    weights = nearer + tied * (k - nearer.sum(1, keepdims=True)) / tied.sum(1, keepdims=True)
    return {
        "value": float((weights * same).sum(1).mean() / k),
        "chance": float(((allowed & same).sum(1) / allowed.sum(1)).mean()),
    }


def epsilon_graph(kernel: np.ndarray, labels: np.ndarray, edges: int) -> dict[str, float]:
    """The least ε that gives so many within-class edges, and what the graph is then like."""
    gap, same = gaps(kernel), labels == labels[:, None]
    upper = np.triu(np.ones_like(same), 1)
    within = np.sort(gap[upper & same])
    joined = gap <= (epsilon := within[min(edges, len(within)) - 1])
    pieces = connected_components(joined & same, directed=False)[1]
    largest = sum(np.bincount(pieces[labels == label]).max() for label in np.unique(labels))
    return {
        "epsilon": float(epsilon),
        "within_edges": int((joined & upper & same).sum()),
        "across_edges": int((joined & upper & ~same).sum()),
        "components": int(pieces.max() + 1),
        "connected_share": float(largest / len(labels)),
    }


def connecting(kernel: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The least ε at which every class is connected (Assumption 2), and the largest diameter of a class there."""
    gap = gaps(kernel) + 1  # SciPy takes 0 for no edge
    classes = [gap[np.ix_(labels == label, labels == label)] for label in np.unique(labels)]
    top = max(1.0, *(minimum_spanning_tree(own).max() for own in classes))
    diameter = max(shortest_path(own <= top, unweighted=True, directed=False).max() for own in classes)
    return {"epsilon": float(top - 1), "diameter": int(diameter)}
