"""The CPU cores that this process computes on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits


def available() -> int:
    """Return the cores that the job may use. Under a scheduler they are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def shared_by(processes: int) -> Iterator[None]:
    """Take this share of the node's cores, where torchrun has left each process one thread.

    It does so unless OMP_NUM_THREADS is set, and any value other than 1 is therefore the user's own, and is kept.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        yield
        return
    before = torch.get_num_threads()
    threads = max(1, available() // processes)
    with threadpool_limits(threads):
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)
