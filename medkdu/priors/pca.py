"""Principal components of the images."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from medkdu.data.scans import BlockMeans, Scans, pooled
from medkdu.networks.heads import Head
from medkdu.priors.base import LearnedPrior, Transform
from medkdu.recipe.schema import Config
from medkdu.seeds import generator

# Together these keep the fitted matrix near 1 GiB, whatever the cohort.
_MOST_SCANS = 2000
_MOST_VOXELS = 2**17


class PCAPrior(LearnedPrior):
    is_a_network = True

    def learn(self, train: Scans, folder: Path) -> Transform:
        mean, components = self._components(train)

        def transform(scans: Scans) -> np.ndarray:
            return np.stack([components @ (_coarse(scans, row) - mean) for row in range(len(scans))])

        return transform

    def as_network(self, train: Scans, folder: Path) -> tuple[nn.Module, dict[str, Any]]:
        mean, components = self._components(train)
        network = nn.Sequential(BlockMeans(_MOST_VOXELS), Head.projecting(mean, components))
        return network, {"components": components.shape}

    @staticmethod
    def empty_network(config: Config, settings: dict[str, Any]) -> nn.Module:
        return nn.Sequential(BlockMeans(_MOST_VOXELS), Head.empty(*settings["components"]))

    def _components(self, train: Scans) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean image and the components, one a row."""
        from sklearn.decomposition import PCA

        rows = torch.randperm(len(train), generator=generator(self.config.seed, "pca"))[:_MOST_SCANS]
        matrix = np.stack([_coarse(train, row) for row in sorted(rows.tolist())])
        dim = min(self.config.prior.dim, len(matrix) - 1, matrix.shape[1])
        pca = PCA(dim, svd_solver="randomized", random_state=self.config.seed, copy=False).fit(matrix)
        return pca.mean_, pca.components_


def _coarse(scans: Scans, row: int) -> np.ndarray:
    return pooled(scans.plain([row]), _MOST_VOXELS)[0]
