"""ℓ2-penalised logistic regression on uncorrelated features.

It is scikit-learn's model. Knowing the features' variances lets L-BFGS start from nearly the right
curvature, so that it needs tens of steps where scikit-learn's needs hundreds.
"""

import numpy as np
from scipy.optimize import minimize

_VALUES_AT_ONCE = 2**23


def fit_logistic(
    features: np.ndarray, variances: np.ndarray, labels: np.ndarray, penalty: float, start: np.ndarray | None
) -> np.ndarray:
    """Weights (d + 1, classes), with the intercepts last. For two classes, only the second's column."""
    n, classes = len(features), int(labels.max()) + 1
    width = 1 if classes == 2 else classes
    penalties = np.append(np.full(len(variances), penalty), 0)[:, None]
    steps = 1 / np.sqrt(np.append(variances, 1)[:, None] * (classes - 1) / classes**2 + penalties)
    chunk = max(1, _VALUES_AT_ONCE // classes)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, width) * steps
        loss, gradient = (penalties * weights**2).sum() / 2, penalties * weights
        for at in range(0, n, chunk):
            x, y = features[at : at + chunk], labels[at : at + chunk]
            logits = np.zeros((classes, len(x)))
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
    exact = features.dtype == np.float64
    options = {"maxiter": 500, "ftol": 1e-12 if exact else 1e-7, "gtol": 1e-6 if exact else 1e-4}
    return minimize(objective, first.ravel(), jac=True, method="L-BFGS-B", options=options).x.reshape(-1, width) * steps
