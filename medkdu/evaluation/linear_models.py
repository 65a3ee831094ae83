"""Ridge and ℓ2-penalised logistic regression, on feature matrices of any size.

They are scikit-learn's models, fitted faster. Such a model sees its inputs only through their inner products, so it
is the same on every basis that keeps those. `rotate` turns the features to their principal axes, where L-BFGS starts
from nearly the right curvature, and needs tens of steps where scikit-learn's needs hundreds. `coordinates` finds
such a basis from the scans' Gram matrix, so that a model on voxels never holds the cohort's voxels in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, solve_triangular
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg
from threadpoolctl import ThreadpoolController

# With more rows than this, a probe is fitted in float32, and on several threads.
LARGE = 2000
# With more rows and more columns than this, finding every principal axis takes longer than fitting without them.
WIDE = 3000
_LEADING_AXES = 128


_MOST_BYTES_COPIED = 2**29
_VALUES_AT_ONCE = 2**23


_MOST_STEPS = 500


# Centred scans are linearly dependent. This share of their variance, added to each, lets them be factorised.
_JITTER = 1e-8


@dataclass(frozen=True)
class LazyRows:
    """`values[index]`, read a slice at a time, for a matrix too large to copy, such as ImageNet's features on disk."""

    values: np.ndarray
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.values.shape[1]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        return self.values[self.index[which]]


Matrix = np.ndarray | LazyRows


def take_rows(matrix: Matrix, which: np.ndarray) -> Matrix:
    """Return the rows that a mask or an index names: a copy if that is small."""
    if isinstance(matrix, LazyRows):
        return take_rows(matrix.values, matrix.index[which])
    index = np.arange(len(matrix))[which]
    is_small = len(index) * matrix[:1].nbytes <= _MOST_BYTES_COPIED
    return matrix[index] if is_small else LazyRows(matrix, index)


def row_blocks(count: int, width: int) -> Iterator[slice]:
    """Yield slices of `count` rows, each of which holds a few million values."""
    rows = max(1, _VALUES_AT_ONCE // max(1, width))
    return (slice(at, min(at + rows, count)) for at in range(0, count, rows))


@dataclass(frozen=True)
class Rotated:
    """The scaled rows on other axes.

    Attributes:
        read: Gives a slice of the rows, as an array or as an operator that multiplies like one.
        variances: Along each axis.
        basis: Each axis's direction among the scaled features, as a dense or a sparse matrix.
        is_uncorrelated: If not, `variances` are only a guide to the solver.
    """

    count: int
    read: Callable[[slice], Any]
    variances: np.ndarray
    basis: Any
    is_uncorrelated: bool = True

    def blocks(self, outputs: int = 1) -> list[slice]:
        """Return the slices to read the rows in, for a model with so many outputs."""
        return list(row_blocks(self.count, max(outputs, len(self.variances))))


def scaling(features: Matrix, standardise: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean and scale that give the features a total variance of 1, and a mask of those that vary."""
    count, width = features.shape
    mean = np.zeros(width)
    squares = np.zeros(width)
    for block in row_blocks(count, width):
        mean += features[block].sum(0, dtype=float)
    mean /= count
    for block in row_blocks(count, width):
        deviations = features[block] - mean
        squares += np.einsum("ij,ij->j", deviations, deviations)
    spread = np.sqrt(squares / count)
    # A feature that varies only by rounding would otherwise be blown up into noise.
    varies = spread > 1e-6 * np.abs(mean)
    scale = spread * np.sqrt(varies.sum()) if standardise else np.full(width, np.linalg.norm(spread))
    return mean, np.where(varies, scale, 1.0), varies


def is_wide(features: Matrix) -> bool:
    return min(features.shape) > WIDE


def rotate(features: Matrix, mean: np.ndarray, factor: np.ndarray) -> Rotated:
    """Return `(features - mean) * factor` on its principal axes, or as near to them as is quick."""
    count, width = features.shape
    if is_wide(features) and (width > count / 2 or not isinstance(features, LazyRows)):
        return _on_leading_axes(features, mean, factor)
    if count > max(LARGE, width):
        return _through_the_covariance(features, mean, factor)
    rows = (features[:] - mean) * factor
    # The inner products along the shorter side give the axes in a fraction of an SVD's time.
    if width <= count:
        spectrum, axes = np.linalg.eigh(rows.T @ rows)
        return Rotated(count, (rows @ axes).__getitem__, spectrum.clip(0) / count, axes.T)
    spectrum, left = np.linalg.eigh(rows @ rows.T)
    kept = spectrum >= 1e-12 * spectrum[-1]
    left, singular = left[:, kept], np.sqrt(spectrum[kept].clip(1e-300))
    basis = (left / singular).T @ rows
    return Rotated(count, (left * singular).__getitem__, singular**2 / count, basis)


def _scaled(rows: np.ndarray, mean: np.ndarray, factor: np.ndarray) -> np.ndarray:
    centred = (rows - mean.astype(np.result_type(rows, np.float32))).astype(np.float32, copy=False)
    centred *= factor.astype(np.float32)
    return centred


def _through_the_covariance(features: Matrix, mean: np.ndarray, factor: np.ndarray) -> Rotated:
    count, width = features.shape
    covariance = np.zeros((width, width))
    for block in row_blocks(count, width):
        scaled = _scaled(features[block], mean, factor)
        covariance += scaled.T @ scaled
    variances, axes = np.linalg.eigh(covariance / count)
    rotation = axes.astype(np.float32)

    def read_again(block: slice) -> Any:
        """As an operator it turns the weights, which are far fewer than the rows."""
        return aslinearoperator(_scaled(features[block], mean, factor)) @ aslinearoperator(rotation)

    if isinstance(features, LazyRows):
        return Rotated(count, read_again, variances.clip(0), axes.T)
    rotated = np.empty((count, width), np.float32)
    for block in row_blocks(count, width):
        rotated[block] = _scaled(features[block], mean, factor) @ rotation
    return Rotated(count, rotated.__getitem__, variances.clip(0), axes.T)


def _on_leading_axes(features: Matrix, mean: np.ndarray, factor: np.ndarray) -> Rotated:
    """Return the leading principal components, followed by what they leave of each feature."""
    from sklearn.utils.extmath import randomized_svd

    count, width = features.shape
    leading = min(_LEADING_AXES, WIDE // 2)
    rotated = np.empty((count, leading + width), np.float32)
    rest = rotated[:, leading:]
    for block in row_blocks(count, width):
        rest[block] = _scaled(features[block], mean, factor)
    _, singular, axes = randomized_svd(rest, leading, n_iter=1, transpose=False, random_state=0)
    for block in row_blocks(count, width):
        rotated[block, :leading] = rest[block] @ axes.T
        rest[block] -= rotated[block, :leading] @ axes
    variances = np.pad(singular.astype(float) ** 2 / count, (0, width), mode="edge")
    basis = sparse.vstack([sparse.csr_array(axes), sparse.csr_array(sparse.identity(width))])
    return Rotated(count, rotated.__getitem__, variances, basis, is_uncorrelated=False)


def ridge_path(features: Rotated, truth: np.ndarray, penalties: Sequence[float]) -> Iterator[np.ndarray]:
    """Yield the weights for each penalty. `truth` has a mean of 0."""
    projected = np.zeros(len(features.variances))
    for block in features.blocks():
        x = features.read(block)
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
        products = ((x @ weights.astype(x.dtype)) @ x for x in map(features.read, features.blocks()))
        return sum(products, np.zeros(len(weights))) / features.count + penalty * weights

    shape = (len(projected),) * 2
    guide = LinearOperator(shape, lambda residual: residual / (features.variances + penalty), dtype=float)
    return cg(LinearOperator(shape, curvature, dtype=float), projected, start, maxiter=_MOST_STEPS, M=guide)[0]


def fit_logistic(features: Rotated, labels: np.ndarray, penalty: float, start: np.ndarray | None) -> np.ndarray:
    """Return the weights (d + 1, classes), with the intercepts last. Of two classes, only the second has any."""
    count = features.count
    classes = int(labels.max()) + 1
    width = 1 if classes == 2 else classes
    penalties = np.append(np.full(len(features.variances), penalty), 0)[:, None]
    # L-BFGS sees the weights in units of `steps`, in which the loss curves about equally along every axis.
    steps = 1 / np.sqrt(np.append(features.variances, 1)[:, None] * (classes - 1) / classes**2 + penalties)
    blocks = features.blocks(classes)
    true_classes = [(labels[block], np.arange(block.stop - block.start)) for block in blocks]

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, width) * steps
        loss = (penalties * weights**2).sum() / 2
        gradient = penalties * weights
        for block, true in zip(blocks, true_classes, strict=True):
            x = features.read(block)
            logits = np.zeros((classes, x.shape[0]))
            logits[-width:] = (x @ weights[:-1].astype(x.dtype) + weights[-1]).T
            logits -= logits.max(0)
            errors = np.exp(logits)
            totals = errors.sum(0)
            loss += (np.log(totals) - logits[true]).sum() / count
            errors /= totals
            errors[true] -= 1
            gradient[:-1] += (errors[-width:].astype(x.dtype) @ x).T / count
            gradient[-1] += errors[-width:].sum(1) / count
        return loss, (gradient * steps).ravel()

    first = np.zeros((len(steps), width)) if start is None else start / steps
    exact = features.read(slice(1)).dtype == np.float64
    options = {"maxiter": _MOST_STEPS, "ftol": 1e-12 if exact else 1e-7, "gtol": 1e-6 if exact else 1e-4}
    return _lbfgs(objective, first.ravel(), options).reshape(-1, width) * steps


def _lbfgs(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, options: dict[str, float]
) -> np.ndarray:
    """Minimise, with several threads for the objective alone. SciPy's own would spin on the cores that it needs."""
    blas = blas_libraries()
    threads = max((library["num_threads"] for library in blas.info()), default=1)
    if threads == 1:  # switching would take a quarter of a small fit's time
        return minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x

    def on_all_threads(weights: np.ndarray) -> tuple[float, np.ndarray]:
        with blas.limit(limits=threads):
            return objective(weights)

    with blas.limit(limits=1):
        return minimize(on_all_threads, start, jac=True, method="L-BFGS-B", options=options).x


@cache
def blas_libraries() -> ThreadpoolController:
    """Return NumPy's and SciPy's BLAS. They are kept, since finding them searches every library that is loaded."""
    return ThreadpoolController().select(user_api="blas")


def coordinates(gram: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Return every scan in an orthonormal basis of the centred training scans, which the mask `train` names.

    The basis is that of their principal axes. For a large cohort it is Cholesky's, which is far quicker to find.
    """
    if train.sum() <= WIDE:
        products = _centred_products(gram, train, np.ones_like(train))
        return products @ _principal_axes(products[train])
    upper = _factorised(_centred_products(gram, train, train))
    found = np.zeros((len(train), len(upper)), np.float32)
    for position, row in enumerate(np.flatnonzero(train)):
        found[row, : position + 1] = upper[: position + 1, position]
    found[~train] = solve_triangular(upper, _centred_products(gram, train, ~train).T, trans="T", check_finite=False).T
    return found


def as_sums_of_scans(gram: np.ndarray, train: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return `directions` (count, coordinates) as weights (training scans, count) of the centred training scans."""
    products = _centred_products(gram, train, train)
    if train.sum() <= WIDE:
        return _principal_axes(products) @ directions.T
    return solve_triangular(_factorised(products), directions.T, check_finite=False)


def equalising_factors(grams: Sequence[np.ndarray], train: np.ndarray) -> list[float]:
    """Return what each channel's Gram matrix is multiplied by, to have the first one's variance in training."""
    shares = train / train.sum()
    variances = [shares @ np.diag(gram) - shares @ gram @ shares for gram in grams]
    floors = [1e-12 * shares @ np.diag(gram) for gram in grams]  # a constant channel's rounding error
    others = zip(variances[1:], floors[1:], strict=True)
    return [1.0, *(variances[0] / variance if variance > floor else 0.0 for variance, floor in others)]


def _centred_products(gram: np.ndarray, train: np.ndarray, rows: np.ndarray) -> np.ndarray:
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
