"""Finds images that are one image saved twice: rescaled, rounded, recompressed or resampled.

A high correlation does not show that, since registered brains of different people have one too. So an
image is compared with each of its nearest neighbours on what is left of both once the other neighbours
are regressed out. Two people then have little in common, and a copy still has nearly everything.
A few alike brains among unlike ones have no such neighbours, so a pair of volumes must also agree inside its outline.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from medkdu.data import sketches
from medkdu.data.cache import cached_arrays, digest
from medkdu.data.scans import Scans

# Part of the names of cached results. Raise it whenever `search` changes its output.
_VERSION = 3
_NEIGHBOURS = 32
# The partial correlation from which two images are copies. Chance reaches less far where an image has
# many points, as a volume does, and a full list of neighbours to be judged against.
_THRESHOLD = 0.9
_THRESHOLD_WITH_MANY_POINTS = 0.8
_MANY_POINTS = 8192
# An image whose nearest neighbour is less alike than this is not looked at further.
_LEAST_COSINE = 0.6
# Two images this much closer to each other than to the typical image are copies, whatever their neighbours.
_CLOSER = 500
# So are two whose squared distance is no more than rounding to 8 bits gives.
_ROUNDING = 1e-3
# Where a whole cohort lies that close together, as phantoms do, copies must be closer than its other pairs.
_LEAST_ROUNDING = 1e-4
_FEWEST_FOR_A_SPREAD = 8
# Inside two brains, detail correlates at up to 0.96 on a 12 mm grid, 0.89 at 8 mm and 0.63 at 4 mm, and in copies at
# 0.98, 0.97 and 0.88 or more. So a copy falls short of 1 by at most this, over the square of the spacing in mm.
_INNER_SHORTFALL = 4.3
_LEAST_INNER = 0.7
_RIDGE = 1e-5
_MOST_ROUNDS = 3
_NO_NUISANCE = np.empty((0, sketches.LENGTH))


# The forest of random k-d trees in which neighbours are searched.
_TREES = 16
_LEAF = 256
_TREE_AXES = 16
_CHUNK = 8192


class Search(NamedTuple):
    """The near-copies that a search found.

    Attributes:
        pairs: (m, 2), the rows of images that are near-copies. They link each group, and may not be all its pairs.
        likeness: (m,), each pair's correlation, without what it shares with similar images.
        compared: How many pairs were compared.
    """

    pairs: np.ndarray
    likeness: np.ndarray
    compared: int


def find_near_copies(cohorts: Sequence[Scans], cache: Path) -> pd.DataFrame:
    """Return the images that have a near-copy in any of the cohorts, indexed by digest.

    The columns are `group`, which an image shares with its copies, and `likeness`, to the closest of them.
    """
    # Sorted by content, so that neither ids nor the order of rows can change the result.
    digests, first_rows = np.unique(np.concatenate([scans.digests for scans in cohorts]), return_index=True)
    shape = cohorts[0].shape
    key = digest(_VERSION, sketches.VERSION, shape, cohorts[0].image.spacing, digests, _examples(cohorts[0]).digests)

    def search_each_channel() -> dict[str, np.ndarray]:
        channels = sketches.sketched_channels(shape)
        results = [
            search(sketches.read_sketches(cohorts, first_rows, channel), shape, read_nuisance(cohorts[0], channel))
            for channel in channels
        ]
        if len(shape) == 4:
            results = [_alike_inside(results[channel], cohorts, first_rows, channel) for channel in channels]
        return {
            "pairs": np.concatenate([result.pairs for result in results]),
            "likeness": np.concatenate([result.likeness for result in results]),
        }

    found = cached_arrays(cache, f"copies/{key[:32]}", search_each_channel)
    likeness = np.zeros(len(digests))
    np.maximum.at(likeness, found["pairs"], found["likeness"][:, None])
    table = pd.DataFrame({"group": linked_groups(found["pairs"], len(digests)), "likeness": likeness})
    rows = np.unique(found["pairs"])
    return table.iloc[rows].set_axis(digests[rows].tolist())


def _alike_inside(found: Search, cohorts: Sequence[Scans], rows: np.ndarray, channel: int) -> Search:
    """Return the pairs of volumes that are alike inside too. `rows` count through one cohort after another."""
    places = [(scans, row) for scans in cohorts for row in range(len(scans))]
    shape = cohorts[0].shape
    spacing = np.mean(np.multiply(cohorts[0].image.spacing, shape[1:]) / sketches.detail_shape(shape))
    least = max(_LEAST_INNER, 1 - _INNER_SHORTFALL / spacing**2)
    pairs, first_places = np.unique(np.sort(found.pairs), axis=0, return_index=True)
    is_copy = np.ones(len(pairs), bool)
    for position, pair in enumerate(rows[pairs]):
        volumes = [scans.stored([row])[0, channel].numpy() for scans, row in (places[each] for each in pair)]
        if sketches.inner_correlation(*volumes) < least:
            is_copy[position] = False
    return Search(pairs[is_copy], found.likeness[first_places][is_copy], found.compared)


def read_nuisance(scans: Scans, channel: int = 0) -> np.ndarray:
    """Return the directions in which copying moves the sketches of a cohort. Pictures need none."""
    if len(scans.shape) < 4:
        return _NO_NUISANCE
    examples = _examples(scans)
    volumes = (examples.stored([row])[0, [channel]].numpy() for row in range(len(examples)))
    return sketches.resampling_effects(volumes)


def _examples(scans: Scans) -> Scans:
    """Return a few scans, chosen by their content alone."""
    return scans.take(np.argsort(scans.digests)[:6])


def linked_groups(pairs: np.ndarray, count: int) -> np.ndarray:
    """Return a number for each of `count` images, the same for those that a chain of pairs links."""
    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return connected_components(links, directed=False)[1]


def search(vectors: np.ndarray, shape: tuple[int, ...], nuisance: np.ndarray = _NO_NUISANCE) -> Search:
    """Find the near-copies among the sketches of images of one (C, ...) shape.

    `nuisance` holds directions in which two sketches may differ and still be copies.
    """
    points = math.prod(sketches.detail_shape(shape))
    # Many neighbours would explain a small image away.
    neighbours = min(_NEIGHBOURS, max(2, points // 16))
    rows = np.flatnonzero(vectors.any(axis=1))  # a plain image has a sketch of zeros
    pairs = np.empty((0, 2), int)
    likeness = np.empty(0)
    compared = 0
    for _ in range(_MOST_ROUNDS):
        if len(rows) < 2:
            break
        is_well_judged = points >= _MANY_POINTS and len(rows) > _NEIGHBOURS
        threshold = _THRESHOLD_WITH_MANY_POINTS if is_well_judged else _THRESHOLD
        remaining = vectors if len(rows) == len(vectors) else vectors[rows]
        found = _search_once(remaining, min(neighbours, len(rows) - 1), threshold, nuisance)
        pairs = np.concatenate([pairs, rows[found.pairs]])
        likeness = np.concatenate([likeness, found.likeness])
        compared += found.compared

        # A crowd of copies fills its members' lists of neighbours, and so hides a rougher copy.
        # The next round has one image of each group.
        groups = linked_groups(pairs, len(vectors))[rows]
        _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
        if sizes.max() <= neighbours // 2:
            break
        rows = rows[np.sort(firsts)]
    return Search(pairs, likeness, compared)


def _search_once(vectors: np.ndarray, count: int, threshold: float, nuisance: np.ndarray) -> Search:
    sample = vectors[:: math.ceil(len(vectors) / 1024)].astype(np.float32)
    typical = np.median(sample, axis=0)
    rounding = _ROUNDING
    if len(vectors) >= _FEWEST_FOR_A_SPREAD:
        spread = np.quantile(np.square(sample - typical).sum(axis=1), 0.9)  # most of them may be copies
        rounding = float(np.clip(spread / 4, _LEAST_ROUNDING, _ROUNDING))
    neighbours = nearest_neighbours(vectors, sample.mean(axis=0), count)
    # The mean of a few images is no place to look from: it lies between a copy and its original.
    least_cosine = _LEAST_COSINE if len(vectors) > 100 else -np.inf
    pairs = []
    likeness = []
    for row in np.flatnonzero(neighbours.cosines[:, 0] >= least_cosine):
        others = neighbours.rows[row]
        image = vectors[row].astype(float)
        limit = np.square(image - typical).sum() / _CLOSER + rounding
        copies = _copies_among(image, vectors[others].astype(float), limit, nuisance, threshold)
        for place, correlation in copies.items():
            pairs.append((row, others[place]))
            likeness.append(correlation)
    return Search(np.array(pairs, int).reshape(-1, 2), np.array(likeness), neighbours.compared)


def _copies_among(
    image: np.ndarray, others: np.ndarray, limit: float, nuisance: np.ndarray, threshold: float
) -> dict[int, float]:
    """Return the likeness of each of an image's neighbours that is its copy, by its place in `others`.

    Within the squared distance `limit`, a neighbour is a copy whatever the others are.
    """
    distances = np.square(others - image).sum(axis=1)
    order = np.argsort(distances, kind="stable")
    # A few links hold a crowd of copies together, and keep the list of pairs short.
    certain = order[distances[order] <= limit][:4]
    copies = {place: 1 - distances[place] / 2 for place in certain}

    # A third copy would explain the other two away, so the nearer half are suspects and not regressors.
    # Whichever turns out to be no copy joins the regressors, and the rest are tried again.
    is_suspect = np.zeros(len(others), bool)
    is_suspect[order[: (len(others) + 1) // 2]] = True
    while is_suspect.any() and not is_suspect.all():
        regressors = np.vstack([others[~is_suspect], nuisance])
        correlations = _partial_correlations(image, others[is_suspect], regressors)
        suspects = np.flatnonzero(is_suspect)
        if correlations.min() >= threshold:
            return dict(zip(suspects, correlations, strict=True)) | copies
        is_suspect[suspects[correlations < threshold]] = False
    return copies


def _partial_correlations(image: np.ndarray, suspects: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """Correlate an image with each suspect, on what the regressors leave unexplained of both."""
    compared = np.vstack([image, suspects])
    gram = regressors @ regressors.T + _RIDGE * np.eye(len(regressors))
    residuals = compared - np.linalg.solve(gram, regressors @ compared.T).T @ regressors
    norms = np.sqrt(np.square(residuals).sum(axis=1) + _RIDGE)
    return residuals[1:] @ residuals[0] / (norms[1:] * norms[0])


class Neighbours(NamedTuple):
    """The approximate nearest neighbours of some vectors.

    Attributes:
        rows: (n, count), each vector's neighbours.
        cosines: (n, count), their cosine similarities around the centre.
        compared: How many pairs were compared to find them.
    """

    rows: np.ndarray
    cosines: np.ndarray
    compared: int


def nearest_neighbours(vectors: np.ndarray, centre: np.ndarray, count: int) -> Neighbours:
    """Find `count` neighbours of each vector, by the cosine of its direction from `centre`.

    Up to 4,096 vectors, all pairs are compared. Past that, a vector meets at most 4,096 others,
    whatever the data: a leaf is a fixed share of a tree's order, so no crowd of equal vectors can swell it.
    """
    rows = np.full((len(vectors), count), -1, np.int32)
    cosines = np.full((len(vectors), count), -np.inf, np.float32)
    place_in_leaf = np.full(len(vectors) + 1, -1)  # the last entry answers for row -1, "none yet"
    compared = 0
    for leaf in _leaves(vectors, centre):
        directions = _directions(vectors[leaf], centre)
        among_leaf = directions @ directions.T
        np.fill_diagonal(among_leaf, -np.inf)
        compared += len(leaf) * (len(leaf) - 1) // 2

        # A neighbour from an earlier tree must not be listed twice.
        place_in_leaf[leaf] = np.arange(len(leaf))
        known = place_in_leaf[rows[leaf]]
        place_in_leaf[leaf] = -1
        among_leaf[np.nonzero(known >= 0)[0], known[known >= 0]] = -np.inf

        candidates = np.hstack([rows[leaf], np.broadcast_to(leaf, among_leaf.shape)], dtype=np.int32)
        best = torch.from_numpy(np.hstack([cosines[leaf], among_leaf])).topk(count)
        rows[leaf] = np.take_along_axis(candidates, best.indices.numpy(), 1)
        cosines[leaf] = best.values.numpy()
    return Neighbours(rows, cosines, compared)


def _leaves(vectors: np.ndarray, centre: np.ndarray) -> Iterator[np.ndarray]:
    """Yield groups of rows that lie close together. Each row is in one group of each tree."""
    if len(vectors) <= _TREES * _LEAF:
        yield np.arange(len(vectors))
        return
    random = np.random.RandomState(0)
    # A power of two, so that the groups end where the tree splits at a median.
    leaves = 2 ** math.ceil(math.log2(len(vectors) / _LEAF))
    points = np.empty((len(vectors), _TREE_AXES))
    for _ in range(_TREES):
        axes = random.standard_normal((vectors.shape[1], _TREE_AXES)).astype(np.float32)
        for start in range(0, len(vectors), _CHUNK):
            points[start : start + _CHUNK] = _directions(vectors[start : start + _CHUNK], centre) @ axes
        tree = KDTree(points, leafsize=_LEAF // 2, balanced_tree=True)
        yield from np.array_split(tree.indices, leaves)


def _directions(vectors: np.ndarray, centre: np.ndarray) -> np.ndarray:
    offsets = torch.from_numpy(vectors).float() - torch.from_numpy(centre)
    return torch.nn.functional.normalize(offsets).numpy()
