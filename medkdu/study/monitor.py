"""Measures an encoder on a fixed part of its training scans while it trains, and stops one that collapses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from medkdu.data.scans import Scans
from medkdu.evaluation.feature_measures import effective_rank
from medkdu.evaluation.metrics import Target, measure
from medkdu.training import distributed
from medkdu.training.checkpoints import EFFECTIVE_RANK, NEIGHBOURS
from medkdu.training.embedding import features_of
from medkdu.training.hardware import Hardware
from medkdu.training.loop import CollapsedError

# One scan is measured for so many views that are trained on. Measuring one costs a third of a view, or with a mirrored
# read-out and frozen layers a whole one.
_VIEWS_FOR_A_MEASURED_SCAN = 60
_USUAL_INTERVAL = 5
_FEWEST_SCANS = 100
_MOST_SCANS = 1000
_NEIGHBOURS = 10
# Features have collapsed where they lie on one line, or differ by no more than this share of their size.
_LEAST_RANK = 1.1
_LEAST_SPREAD = 1e-5


@dataclass(frozen=True)
class Sample:
    """One scan of each of some people, with their labels."""

    scans: Scans
    targets: list[Target]

    @classmethod
    def of(cls, scans: Scans, targets: Sequence[Target], among: np.ndarray, most: int) -> "Sample":
        """Take at most so many of the scans in the mask `among`. Their ids alone decide which."""
        order = scans.keys.argsort()
        order = order[among[order]]
        _, first_of_each_person = np.unique(scans.cohort.subjects[order], return_index=True)
        rows = order[np.sort(first_of_each_person)][:most]
        return cls(scans.take(rows), [replace(each, values=each.values[rows], guessed=None) for each in targets])


def scans_to_measure(views_an_epoch: int, epochs: int) -> int:
    """Return how many scans can be measured every few epochs, within bounds that keep the figures useful."""
    views_between = min(epochs, _USUAL_INTERVAL) * views_an_epoch
    return int(np.clip(views_between // _VIEWS_FOR_A_MEASURED_SCAN, _FEWEST_SCANS, _MOST_SCANS))


@dataclass(frozen=True)
class FeatureMonitor:
    """Gives the effective rank and the nearest neighbours' scores, after the last epoch and every few before it.

    Attributes:
        prior: The sample's rows of the prior. Without targets, the neighbours are held against those.
    """

    sample: Sample
    prior: np.ndarray | None
    epochs: int
    views_an_epoch: int

    def __call__(self, network: nn.Module, epoch: int, hardware: Hardware) -> dict[str, float]:
        scans = self.sample.scans
        interval = math.ceil(len(scans) * _VIEWS_FOR_A_MEASURED_SCAN / self.views_an_epoch)
        if len(scans) <= _NEIGHBOURS or (self.epochs - epoch) % interval:
            return {}
        features = features_of(network.to(hardware.device).eval(), scans, hardware).astype(float)
        if not np.isfinite(features).all():  # half precision can overflow before batch norm has its statistics
            return {}
        rank = effective_rank(features)
        spread = np.linalg.norm(features - features.mean(0)) / (np.linalg.norm(features) or 1)
        is_a_line = rank < _LEAST_RANK and features.shape[1] > 1
        if distributed.broadcast(bool(spread < _LEAST_SPREAD or is_a_line)):
            raise CollapsedError(
                f"the encoder has collapsed. Its features of {len(scans)} training scans differ by {spread:.2g} of "
                f"their size, and have an effective rank of {rank:.1f}"
            )
        return {EFFECTIVE_RANK: rank} | self._neighbour_scores(features)

    def _neighbour_scores(self, features: np.ndarray) -> dict[str, float]:
        scores = {}
        for target in self.sample.targets:
            if target.known.sum() <= _NEIGHBOURS:
                continue
            truth = target.values[target.known]
            labels = np.eye(len(target.classes))[truth.astype(int)] if target.classes else truth
            votes = labels[_neighbours(features[target.known], "cosine")].mean(1)
            scores[f"{NEIGHBOURS}_{target.metrics[0]}_{target.name}"] = measure(target.metrics[0], truth, votes)
        if self.prior is not None:
            by_features, by_prior = _neighbours(features, "cosine"), _neighbours(self.prior, "euclidean")
            is_shared = (by_features[:, :, None] == by_prior[:, None]).any(2)
            scores[f"{NEIGHBOURS}_overlap_prior"] = float(is_shared.mean())
        return {name: score for name, score in scores.items() if math.isfinite(score)}


def _neighbours(rows: np.ndarray, metric: str) -> np.ndarray:
    """Return for each row the numbers of the nearest others."""
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=_NEIGHBOURS, metric=metric).fit(rows - rows.mean(0))
    return search.kneighbors(return_distance=False)
