"""Brings the values of a deep picture to 0..1, so that neither padding nor a burnt-in marker sets the range."""

import numpy as np

_MOST_SAMPLED = 2**16
_FEWEST_LEVELS = 8
# Beside the highest value, markers and their blended edges may take up these shares of a picture.
_MARKED_SHARES = (0.005, 0.02, 0.05, 0.1)
# A gap lies between these distances beyond the usual values, in multiples of their own span.
_GAP = (0.4, 1.5)
_MOST_IN_A_GAP = 0.005


def own_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and highest value, without those that a wide gap parts from all the rest."""
    values = values.ravel().astype(np.float32)
    low, high = float(values.min()), float(values.max())
    between = values[(values > low) & (values < high)]
    sample = between[:: 1 + len(between) // _MOST_SAMPLED]
    if len(np.unique(sample)) < _FEWEST_LEVELS:
        return low, high
    return -_top(-values, -sample), _top(values, sample)


def _top(values: np.ndarray, sample: np.ndarray) -> float:
    """A picture's own bright tail thins out, so more of it lies in the gap than beyond."""
    highest = float(values.max())
    for share in _MARKED_SHARES:
        usual_low, usual_high = np.quantile(sample, [share, 1 - share])
        start, end = usual_high + np.array(_GAP) * (usual_high - usual_low)
        if highest <= end or usual_high == usual_low:
            continue
        beyond = np.count_nonzero(values > end)
        in_the_gap = np.count_nonzero(values > start) - beyond
        if in_the_gap <= min(_MOST_IN_A_GAP * len(values), beyond / 2):
            is_blended = len(np.unique(values[values > start])) > 2
            own = values[values <= start]
            return float(np.quantile(own, 1 - _MARKED_SHARES[0]) if is_blended else own.max())
    return highest


def stretch(values: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
    """For values that have no nominal range. `own` holds those that are not declared as padding."""
    low, high = own_range(values if own is None else own)
    return ((values.astype(np.float32) - np.float32(low)) / np.float32(high - low or 1)).clip(0, 1)


def fill_depth(unit: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
    """A 16-bit file that never rises above 8, 10, 12 or 14 bits holds a picture of that depth."""
    highest = round(own_range(unit if own is None else own)[1] * 65535)
    top = next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if highest < 2**bits)
    return (unit * np.float32(65535 / top)).clip(0, 1)
