"""Principal components of the images."""

from pathlib import Path

import numpy as np
import torch

from medkdu.data.scans import Scans, pooled
from medkdu.priors.base import LearnedPrior, Transform
from medkdu.seeds import generator

# Together these keep the fitted matrix near 1 GiB, whatever the cohort.
_MOST_SCANS = 2000
_MOST_VOXELS = 2**17


class PCAPrior(LearnedPrior):
    def learn(self, train: Scans, folder: Path) -> Transform:
        from sklearn.decomposition import PCA

        rows = torch.randperm(len(train), generator=generator(self.config.seed, "pca"))[:_MOST_SCANS]
        matrix = np.stack([_coarse(train, row) for row in sorted(rows.tolist())])
        dim = min(self.config.prior.dim, len(matrix) - 1, matrix.shape[1])
        pca = PCA(dim, svd_solver="randomized", random_state=self.config.seed, copy=False).fit(matrix)

        def transform(scans: Scans) -> np.ndarray:
            return np.stack([pca.components_ @ (_coarse(scans, row) - pca.mean_) for row in range(len(scans))])

        return transform


def _coarse(scans: Scans, row: int) -> np.ndarray:
    return pooled(scans.plain([row]), _MOST_VOXELS)[0]
