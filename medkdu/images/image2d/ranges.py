"""Brings the values of a deep picture to 0..1, so that neither padding nor a burnt-in marker sets the range."""

import numpy as np

_MOST_SAMPLED = 2**16
_FEWEST_LEVELS = 8
_HIGH_QUANTILE = 0.995
# A marker lies this many times the picture's own span beyond it.
_LEAST_DISTANCE = 1.5
# Its edges may be blended into the picture, but this share of it has one value.
_LEAST_FLAT_SHARE = 0.25


def own_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and highest value, without a flat patch that lies far from all the rest."""
    values = values.ravel().astype(np.float32)
    low, high = float(values.min()), float(values.max())
    between = values[(values > low) & (values < high)]
    sample = between[:: 1 + len(between) // _MOST_SAMPLED]
    if len(np.unique(sample)) < _FEWEST_LEVELS:
        return low, high
    usual_low, usual_high = np.quantile(sample, [1 - _HIGH_QUANTILE, _HIGH_QUANTILE])
    reach = _LEAST_DISTANCE * (usual_high - usual_low)
    return -_top(-values, -usual_low, reach), _top(values, usual_high, reach)


def _top(values: np.ndarray, usual: float, reach: float) -> float:
    highest = values.max()
    far = values[values > usual + reach]
    if not len(far) or (far == highest).mean() < _LEAST_FLAT_SHARE:
        return float(highest)
    is_blended = (far < highest).any()
    return float(usual if is_blended else values[values < highest].max())


def stretch(values: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
    """For values that have no nominal range. `own` holds those that are not declared as padding."""
    low, high = own_range(values if own is None else own)
    return ((values.astype(np.float32) - np.float32(low)) / np.float32(high - low or 1)).clip(0, 1)


def fill_depth(unit: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
    """A 16-bit file that never rises above 8, 10, 12 or 14 bits holds a picture of that depth."""
    highest = round(own_range(unit if own is None else own)[1] * 65535)
    top = next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if highest < 2**bits)
    return (unit * np.float32(65535 / top)).clip(0, 1)
