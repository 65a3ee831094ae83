"""The nearest-neighbour classifier of the natural-image benchmarks."""

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from medkdu.evaluation import log_odds
from medkdu.evaluation.platt import fit_platt
from medkdu.evaluation.rows import Matrix, blocks, take

_NEIGHBOURS = 20
_TEMPERATURE = 0.07


def nearest_neighbours(
    features: Matrix, truth: np.ndarray, classes: int, tested: np.ndarray, held: np.ndarray
) -> np.ndarray:
    """Return the log odds of each class for `tested`. They are calibrated on the training rows in the mask `held`."""
    slope = 1.0
    if len(np.unique(truth[held])) > 1 and not held.all():
        trial = _log_votes(take(features, ~held), truth[~held], classes, features[held])
        slope = fit_platt(trial, truth[held], np.zeros(len(trial)), None).slope
    return log_odds.from_logits(slope * _log_votes(features, truth, classes, tested))


def _log_votes(features: Matrix, truth: np.ndarray, classes: int, tested: np.ndarray) -> np.ndarray:
    """The 20 nearest by cosine vote, each with a weight of exp(cosine / 0.07). No vote counts as half of one."""
    distances, rows = _nearest(features, normalize(tested))
    weights = np.exp(-(distances**2) / 2 / _TEMPERATURE)
    shares = np.zeros((len(tested), classes))
    np.add.at(shares, (np.arange(len(tested))[:, None], truth[rows].astype(int)), weights)
    return np.log(shares / weights.sum(1, keepdims=True) + 0.5 / _NEIGHBOURS)


def _nearest(features: Matrix, tested: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and rows of each tested row's neighbours, searching a block at a time."""
    distances = np.empty((len(tested), 0))
    rows = np.empty((len(tested), 0), int)
    for block in blocks(*features.shape):
        candidates = normalize(features[block])
        search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(candidates))).fit(candidates)
        found_distances, found_rows = search.kneighbors(tested)
        distances = np.hstack([distances, found_distances])
        rows = np.hstack([rows, found_rows + block.start])
        nearest = distances.argsort(axis=1, kind="stable")[:, :_NEIGHBOURS]
        distances = np.take_along_axis(distances, nearest, 1)
        rows = np.take_along_axis(rows, nearest, 1)
    return distances, rows
