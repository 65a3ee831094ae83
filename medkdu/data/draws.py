"""Random numbers that are a function of a sample's id, for a whole batch at once."""

import hashlib
from collections.abc import Iterable

import numpy as np


def id_keys(ids: Iterable[object]) -> np.ndarray:
    digests = b"".join(hashlib.sha256(str(name).encode()).digest()[:8] for name in ids)
    return np.frombuffer(digests, "<u8")


def uniforms(keys: np.ndarray, count: int, *purpose: object) -> np.ndarray:
    """(len(keys), count) numbers in [0, 1): a SplitMix64 stream for each key and purpose."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (keys ^ id_keys(["\0".join(map(str, purpose))]))[:, None] + steps
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return ((state ^ (state >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
