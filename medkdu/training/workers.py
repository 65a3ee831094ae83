"""Loader processes that fit into shared memory, and that end with the training."""

import multiprocessing
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from medkdu.console import warn_once

_SHARED_MEMORY = Path("/dev/shm")
# One that waits to be fetched, and one that is still in use.
_BATCHES_PER_WORKER = 2


def shared_memory_bytes() -> float:
    """Return the room in which workers hand their batches over. Only Linux limits it."""
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else float("inf")


def workers_that_fit(wanted: int, batch_bytes: int) -> int:
    """A worker that runs out of shared memory dies, or leaves the training waiting for ever."""
    room = shared_memory_bytes()
    fitting = int(min(wanted, room / (_BATCHES_PER_WORKER * batch_bytes)))
    if fitting < wanted:
        needed = wanted * _BATCHES_PER_WORKER * batch_bytes
        warn_once(
            f"{_SHARED_MEMORY} has {room / 2**20:,.0f} MiB free and {wanted} loader processes need "
            f"{needed / 2**20:,.0f}, so {fitting} are used. Give it more room, as Docker's --shm-size does."
        )
    return fitting


@contextmanager
def iterating(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    """End the workers on any way out. They ignore SIGTERM, so Python would wait for them for ever at its exit."""
    others = set(multiprocessing.active_children())
    batches = iter(loader)
    workers = set(multiprocessing.active_children()) - others
    try:
        yield batches
    finally:
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]
        for worker in workers:  # those that are stuck in a transform
            worker.kill()
            worker.join()
