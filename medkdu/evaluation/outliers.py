"""How unlike its peers a scan is."""

import numpy as np

_SPREADS = 5


def unlikeness(rows: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """One minus each row's correlation with `typical`: 0 is the same picture, and 1 no relation."""
    rows, typical = rows - rows.mean(1, keepdims=True), typical - typical.mean()
    return 1 - rows @ typical / (np.linalg.norm(rows, axis=1) * np.linalg.norm(typical)).clip(1e-12)


def usual_limit(distances: np.ndarray) -> float:
    """Five robust standard deviations above the median, of the distances' roots, which are nearly symmetric."""
    roots = np.sqrt(distances.clip(0))
    middle = np.median(roots)
    return float(max(middle + _SPREADS * 1.4826 * np.median(np.abs(roots - middle)), 1.25 * middle, 1e-6) ** 2)
