"""Randomness that follows from what is being drawn, not from what was drawn before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def generator(*parts: object) -> torch.Generator:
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
    """As `seeded`, and also for the generator of `device`, from which dropout draws there."""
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
