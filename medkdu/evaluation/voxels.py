"""A linear model on voxels, without ever holding the cohort's voxels in memory.

An ℓ2-penalised linear model sees its inputs only through their inner products. So the scans'
Gram matrix gives coordinates, at most one per training scan, on which a probe equals one on voxels.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import cho_factor, solve_triangular

from medkdu.evaluation import bases

# Centred scans are linearly dependent. This share of their variance, added to each, lets them be factorised.
_JITTER = 1e-8


def equalising_factors(grams: Sequence[np.ndarray], train: np.ndarray) -> list[float]:
    """Return what each channel's Gram matrix is multiplied by, to have the first one's variance in training."""
    shares = train / train.sum()
    variances = [shares @ np.diag(gram) - shares @ gram @ shares for gram in grams]
    floors = [1e-12 * shares @ np.diag(gram) for gram in grams]  # a constant channel's rounding error
    others = zip(variances[1:], floors[1:], strict=True)
    return [1.0, *(variances[0] / variance if variance > floor else 0.0 for variance, floor in others)]


def coordinates(gram: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Every scan in an orthonormal basis of the centred training scans. `train` is a mask.

    The basis is that of their principal axes. For a large cohort it is Cholesky's, which is far quicker to find.
    """
    if train.sum() <= bases.WIDE:
        products = _centred(gram, train, np.ones_like(train))
        return products @ _principal_axes(products[train])
    upper = _factorised(_centred(gram, train, train))
    found = np.zeros((len(train), len(upper)), np.float32)
    for position, row in enumerate(np.flatnonzero(train)):
        found[row, : position + 1] = upper[: position + 1, position]
    found[~train] = solve_triangular(upper, _centred(gram, train, ~train).T, trans="T", check_finite=False).T
    return found


def as_sums_of_scans(gram: np.ndarray, train: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return `directions` (count, coordinates) as weights (training scans, count) of the centred training scans."""
    products = _centred(gram, train, train)
    if train.sum() <= bases.WIDE:
        return _principal_axes(products) @ directions.T
    return solve_triangular(_factorised(products), directions.T, check_finite=False)


def _centred(gram: np.ndarray, train: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the inner products of `rows` with the training scans, once the mean of those is taken from all."""
    with_the_mean = gram @ (train / train.sum())
    offsets = with_the_mean[train] - with_the_mean[train].mean()
    products = np.empty((rows.sum(), train.sum()))
    for position, row in enumerate(np.flatnonzero(rows)):  # a row stays in the CPU's cache, and the matrix would not
        products[position] = gram[row][train] - offsets - with_the_mean[row]
    return products


def _principal_axes(products: np.ndarray) -> np.ndarray:
    spectrum, vectors = np.linalg.eigh(products)
    kept = spectrum > 1e-10 * spectrum[-1]
    return vectors[:, kept] / np.sqrt(spectrum[kept])


def _factorised(products: np.ndarray) -> np.ndarray:
    """Return the upper triangle U of `products` = UᵀU, in their place. What lies below it is left as it was."""
    products[np.diag_indices_from(products)] += _JITTER * np.diag(products).mean()
    return cho_factor(products.T, overwrite_a=True, check_finite=False)[0]
