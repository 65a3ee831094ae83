"""Scales a probe's features, and turns them to axes on which a linear model is quick to fit.

Every basis here keeps all inner products, so an ℓ2-penalised model is the same on each.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator
from sklearn.utils.extmath import randomized_svd

from medkdu.evaluation.rows import Matrix, Rows, blocks

LARGE = 2000
# With more rows and more columns than this, finding every principal axis takes longer than fitting without them.
WIDE = 3000
_LEADING_AXES = 128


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

    def parts(self, outputs: int = 1) -> Iterator[tuple[slice, Any]]:
        for block in blocks(self.count, max(outputs, len(self.variances))):
            yield block, self.read(block)


def scaling(features: Matrix, standardise: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean and scale that give the features a total variance of 1, and a mask of those that vary."""
    count, width = features.shape
    mean = np.zeros(width)
    squares = np.zeros(width)
    for block in blocks(count, width):
        mean += features[block].sum(0, dtype=float)
    mean /= count
    for block in blocks(count, width):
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
    if is_wide(features) and (width > count / 2 or not isinstance(features, Rows)):
        return _on_leading_axes(features, mean, factor)
    if count > max(LARGE, width):
        return _through_the_covariance(features, mean, factor)
    rows = (features[:] - mean) * factor
    if width > count:  # through the rows' inner products, which a read-out's thousands of features make far cheaper
        spectrum, left = np.linalg.eigh(rows @ rows.T)
        kept = spectrum >= 1e-12 * spectrum[-1]
        left, singular = left[:, kept], np.sqrt(spectrum[kept].clip(1e-300))
        basis = (left / singular).T @ rows
    else:
        left, singular, basis = np.linalg.svd(rows, full_matrices=False)
    return Rotated(count, (left * singular).__getitem__, singular**2 / count, basis)


def _scaled(rows: np.ndarray, mean: np.ndarray, factor: np.ndarray) -> np.ndarray:
    centred = (rows - mean.astype(np.result_type(rows, np.float32))).astype(np.float32, copy=False)
    centred *= factor.astype(np.float32)
    return centred


def _through_the_covariance(features: Matrix, mean: np.ndarray, factor: np.ndarray) -> Rotated:
    count, width = features.shape
    covariance = np.zeros((width, width))
    for block in blocks(count, width):
        scaled = _scaled(features[block], mean, factor)
        covariance += scaled.T @ scaled
    variances, axes = np.linalg.eigh(covariance / count)
    rotation = axes.astype(np.float32)

    def read_again(block: slice) -> Any:
        """As an operator it turns the weights, which are far fewer than the rows."""
        return aslinearoperator(_scaled(features[block], mean, factor)) @ aslinearoperator(rotation)

    if isinstance(features, Rows):
        return Rotated(count, read_again, variances.clip(0), axes.T)
    rotated = np.empty((count, width), np.float32)
    for block in blocks(count, width):
        rotated[block] = _scaled(features[block], mean, factor) @ rotation
    return Rotated(count, rotated.__getitem__, variances.clip(0), axes.T)


def _on_leading_axes(features: Matrix, mean: np.ndarray, factor: np.ndarray) -> Rotated:
    """The first columns are the leading principal components. What they leave of each feature follows."""
    count, width = features.shape
    leading = min(_LEADING_AXES, WIDE // 2)
    rotated = np.empty((count, leading + width), np.float32)
    rest = rotated[:, leading:]
    for block in blocks(count, width):
        rest[block] = _scaled(features[block], mean, factor)
    _, singular, axes = randomized_svd(rest, leading, n_iter=1, transpose=False, random_state=0)
    for block in blocks(count, width):
        rotated[block, :leading] = rest[block] @ axes.T
        rest[block] -= rotated[block, :leading] @ axes
    variances = np.pad(singular.astype(float) ** 2 / count, (0, width), mode="edge")
    basis = sparse.vstack([sparse.csr_array(axes), sparse.csr_array(sparse.identity(width))])
    return Rotated(count, rotated.__getitem__, variances, basis, is_uncorrelated=False)
