"""Ridge and ℓ2-penalised logistic regression, on features that are nearly or wholly uncorrelated.

They are scikit-learn's models. Knowing the features' variances lets L-BFGS start from nearly the right
curvature, so that it needs tens of steps where scikit-learn's needs hundreds.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import ThreadpoolController

from medkdu.evaluation.bases import Rotated

_MOST_STEPS = 500


def ridge_path(features: Rotated, truth: np.ndarray, penalties: Sequence[float]) -> Iterator[np.ndarray]:
    """Yield the weights for each penalty. `truth` has a mean of 0."""
    projected = np.zeros(len(features.variances))
    for block, x in features.parts():
        projected += truth[block].astype(x.dtype) @ x / features.count
    weights = None
    for penalty in penalties:
        if features.is_uncorrelated:
            weights = projected / (features.variances + penalty)
        else:
            weights = _by_conjugate_gradients(features, projected, penalty, weights)
        yield weights


def _by_conjugate_gradients(
    features: Rotated, projected: np.ndarray, penalty: float, start: np.ndarray | None
) -> np.ndarray:
    def curvature(weights: np.ndarray) -> np.ndarray:
        products = ((x @ weights.astype(x.dtype)) @ x for _, x in features.parts())
        return sum(products, np.zeros(len(weights))) / features.count + penalty * weights

    shape = (len(projected),) * 2
    guide = LinearOperator(shape, lambda residual: residual / (features.variances + penalty), dtype=float)
    return cg(LinearOperator(shape, curvature, dtype=float), projected, start, maxiter=_MOST_STEPS, M=guide)[0]


def fit_logistic(features: Rotated, labels: np.ndarray, penalty: float, start: np.ndarray | None) -> np.ndarray:
    """Weights (d + 1, classes), with the intercepts last. For two classes, only the second's column."""
    n, classes, variances = features.count, int(labels.max()) + 1, features.variances
    width = 1 if classes == 2 else classes
    penalties = np.append(np.full(len(variances), penalty), 0)[:, None]
    steps = 1 / np.sqrt(np.append(variances, 1)[:, None] * (classes - 1) / classes**2 + penalties)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, width) * steps
        loss, gradient = (penalties * weights**2).sum() / 2, penalties * weights
        for block, x in features.parts(classes):
            y = labels[block]
            logits = np.zeros((classes, len(y)))
            logits[-width:] = (x @ weights[:-1].astype(x.dtype) + weights[-1]).T
            logits -= logits.max(0)
            errors, own = np.exp(logits), (y, np.arange(len(y)))
            totals = errors.sum(0)
            loss += (np.log(totals) - logits[own]).sum() / n
            errors /= totals
            errors[own] -= 1
            gradient[:-1] += (errors[-width:].astype(x.dtype) @ x).T / n
            gradient[-1] += errors[-width:].sum(1) / n
        return loss, (gradient * steps).ravel()

    first = np.zeros((len(steps), width)) if start is None else start / steps
    exact = features.read(slice(1)).dtype == np.float64
    options = {"maxiter": _MOST_STEPS, "ftol": 1e-12 if exact else 1e-7, "gtol": 1e-6 if exact else 1e-4}
    return _lbfgs(objective, first.ravel(), options).reshape(-1, width) * steps


def _lbfgs(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, options: dict[str, float]
) -> np.ndarray:
    """Only the objective gets several threads. SciPy's own would spin after each step, on the cores that it needs."""
    blas = _blas_libraries()
    threads = max((library["num_threads"] for library in blas.info()), default=1)

    def on_all_threads(weights: np.ndarray) -> tuple[float, np.ndarray]:
        with blas.limit(limits=threads):
            return objective(weights)

    with blas.limit(limits=1):
        return minimize(on_all_threads, start, jac=True, method="L-BFGS-B", options=options).x


@cache
def _blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
