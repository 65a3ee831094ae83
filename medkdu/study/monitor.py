"""Measures an encoder on a fixed part of its training scans while it trains, and stops one that collapses."""

import math
from dataclasses import dataclass

import numpy as np
from torch import nn

from medkdu.evaluation.feature_measures import effective_rank
from medkdu.evaluation.metrics import measure
from medkdu.recipe.training_keys import Model
from medkdu.study.fits import Sample
from medkdu.training import distributed
from medkdu.training.checkpoints import EFFECTIVE_RANK, NEIGHBOURS
from medkdu.training.embedding import features_of
from medkdu.training.hardware import Hardware
from medkdu.training.loop import CollapsedError

# The share of a training's work that its measurements may take.
_SHARE_OF_THE_WORK = 1 / 60
_USUAL_INTERVAL = 5
_FEWEST_SCANS = 100
_MOST_SCANS = 1000
_NEIGHBOURS = 10
# Features have collapsed where they lie on one line, or differ by no more than this share of their size.
_LEAST_RANK = 1.1
_LEAST_SPREAD = 1e-5


def affordable_scans(views_an_epoch: int, model: Model) -> float:
    """Return how many scans may be measured for each epoch of training."""
    # In forward passes. A backward pass costs two, or about one where the first layers are frozen.
    cost_of_a_view = 2 if model.freeze else 3
    cost_of_a_scan = 2 if model.mirror else 1
    return _SHARE_OF_THE_WORK * views_an_epoch * cost_of_a_view / cost_of_a_scan


def scans_to_measure(scans_an_epoch: float, epochs: int) -> int:
    """Return how many scans can be measured every few epochs, within bounds that keep the figures useful."""
    return int(np.clip(min(epochs, _USUAL_INTERVAL) * scans_an_epoch, _FEWEST_SCANS, _MOST_SCANS))


@dataclass(frozen=True)
class FeatureMonitor:
    """Gives the effective rank and the nearest neighbours' scores, after the last epoch and every few before it.

    Attributes:
        prior: The sample's rows of the prior. Without targets, the neighbours are held against those.
        scans_an_epoch: What `affordable_scans` gives.
    """

    sample: Sample
    prior: np.ndarray | None
    epochs: int
    scans_an_epoch: float

    def __call__(self, network: nn.Module, epoch: int, hardware: Hardware) -> dict[str, float]:
        scans = self.sample.scans
        interval = math.ceil(len(scans) / self.scans_an_epoch)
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
