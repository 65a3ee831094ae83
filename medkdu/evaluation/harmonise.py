"""Takes each site's offset, and with ComBat its scale, out of features. No target is looked at."""

from dataclasses import dataclass
from typing import Self

import numpy as np

FEWEST_SCANS = 5


@dataclass(frozen=True)
class Harmoniser:
    """`mean` and `spread` are the training scans' overall mean and their pooled spread within sites."""

    kind: str
    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, kind: str, features: np.ndarray, sites: np.ndarray) -> Self:
        squares = sum(features[sites == x].var(0, dtype=float) * (sites == x).sum() for x in np.unique(sites))
        return cls(kind, features.mean(0, dtype=float), np.sqrt(squares / len(features)))

    def __call__(self, features: np.ndarray, sites: np.ndarray, known: np.ndarray | bool = True) -> np.ndarray:
        """Each site is moved by its own `known` scans alone. One that has too few is left as it is."""
        moved = features.copy()
        for rows in (sites == site for site in np.unique(sites)):
            if (rows & known).sum() >= FEWEST_SCANS:
                moved[rows] = self._one_site(features[rows], features[rows & known])
        return moved

    def _one_site(self, features: np.ndarray, known: np.ndarray) -> np.ndarray:
        moved, varies = features - known.mean(0, dtype=float) + self.mean, self.spread > 1e-6 * self.spread.max()
        if self.kind == "combat" and varies.sum() > 1:
            scores, basis = ((x[:, varies] - self.mean[varies]) / self.spread[varies] for x in (features, known))
            offset, variance = _shrunk(basis)
            moved[:, varies] = (scores - offset) / np.sqrt(variance) * self.spread[varies] + self.mean[varies]
        return moved


def _shrunk(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """ComBat's parametric empirical Bayes (Johnson et al., 2007): each feature's estimates lean on all the others'."""
    n, means, variances = len(scores), scores.mean(0), scores.var(0, ddof=1)
    centre, breadth = means.mean(), means.var(ddof=1)
    level = max(variances.mean(), 1e-12)
    shape = 2 + level**2 / max(variances.var(ddof=1), 1e-24)
    offset, variance = means, variances.clip(1e-12)
    for _ in range(200):
        before, offset = offset, (n * breadth * means + variance * centre) / (n * breadth + variance)
        squares = (n - 1) * variances + n * (means - offset) ** 2
        variance = (level * (shape - 1) + squares / 2) / (n / 2 + shape - 1)
        if np.abs(offset - before).max() < 1e-8:
            break
    return offset, variance
