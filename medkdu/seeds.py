"""Random numbers that follow from what is being drawn, and not from what was drawn before."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def generator(*parts: object) -> torch.Generator:
    """Return a generator whose seed is a hash of `parts`."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8]))


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seed torch's global CPU generator, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator(*parts).get_state())
        yield


@contextmanager
def seeded_on(device: torch.device, *parts: object) -> Iterator[None]:
    """Do as `seeded`, and also seed the generator of `device`, from which dropout draws there."""
    with seeded(*parts):
        if device.type == "cpu":
            yield
            return
        module = torch.get_device_module(device)
        before = module.get_rng_state(device)
        module.manual_seed(generator(*parts).initial_seed())
        try:
            yield
        finally:
            module.set_rng_state(before, device)


def id_keys(ids: Iterable[object]) -> np.ndarray:
    """Return a 64-bit hash of each sample's id, for `uniforms`."""
    digests = b"".join(hashlib.sha256(str(name).encode()).digest()[:8] for name in ids)
    return np.frombuffer(digests, "<u8")


def uniforms(keys: np.ndarray, count: int, *purpose: object) -> np.ndarray:
    """Return (len(keys), count) numbers in [0, 1): a SplitMix64 stream for each key and purpose."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (keys ^ id_keys(["\0".join(map(str, purpose))]))[:, None] + steps
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return ((state ^ (state >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
