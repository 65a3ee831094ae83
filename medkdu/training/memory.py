"""The machine's memory: what is free on the host, on a GPU and for the loaders, and how it is reused."""

import ctypes
import gc
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from medkdu.console import warn_once

# The parameters of glibc's mallopt.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3

_SHARED_MEMORY = Path("/dev/shm")
# A loader process has one batch that waits to be fetched, and one that is still in use.
_BATCHES_PER_WORKER = 2


def free_gpu_memory(device: torch.device) -> int:
    """Return the bytes of a GPU's memory that this process could still take."""
    gc.collect()  # a patched network refers to itself, so its copies wait for the collector
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def free_memory() -> float:
    """Return the bytes of the host's memory that this process could still take."""
    gc.collect()  # as for a GPU
    return min(psutil.virtual_memory().available, _job_limit() - psutil.Process().memory_info().rss)


def _job_limit() -> float:
    """Return the memory limit of a container or SLURM job, which the machine's own figures do not show."""
    groups = Path("/proc/self/cgroup")
    lines = groups.read_text().splitlines() if groups.exists() else []
    files = []
    for line in lines:
        group = Path(line.rpartition(":")[2].lstrip("/"))
        for folder in (group, *group.parents):
            files.append(Path("/sys/fs/cgroup", folder, "memory.max"))
            files.append(Path("/sys/fs/cgroup/memory", folder, "memory.limit_in_bytes"))
    texts = [file.read_text().strip() for file in files if file.exists()]
    return min((int(text) for text in texts if text.isdigit()), default=float("inf"))


def shared_memory_bytes() -> float:
    """Return the room in which workers hand their batches over. Only Linux limits it."""
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else float("inf")


def workers_that_fit(wanted: int, batch_bytes: int) -> int:
    """Return how many loader processes shared memory has room for. One that runs out dies, or hangs the training."""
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
def reusing_memory() -> Iterator[None]:
    """Stop glibc from giving each large activation back to the kernel, to be faulted in and zeroed again next step.

    Afterwards the memory is given back, and the thresholds are the highest that glibc reaches by itself.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    # Older versions refuse the second. Anything larger is a whole batch of volumes, which would fragment the heap.
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_MMAP_THRESHOLD, 2**29)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.malloc_trim(0)
