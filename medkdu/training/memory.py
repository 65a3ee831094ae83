"""The memory of a training: how many samples fit into a step, recomputing activations, and the host's limits."""

import copy
import ctypes
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from medkdu.console import warn_once
from medkdu.networks.layout import blocks, layout_of, networks_in
from medkdu.training import distributed
from medkdu.training.hardware import Hardware
from medkdu.training.objectives import Objective

# The share of the free memory past which activations would leave the backward pass too little.
MOST_FOR_ACTIVATIONS = 0.8
# On a CPU, larger chunks are no faster.
_MOST_ON_A_CPU = 3.5 * 2**30

# The parameters of glibc's mallopt.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3

_SHARED_MEMORY = Path("/dev/shm")
# A loader process has one batch that waits to be fetched, and one that is still in use.
_BATCHES_PER_WORKER = 2


def choose_micro_batch(objective: Objective, views: Tensor, hardware: Hardware, before: int | None = None) -> int:
    """Return the most samples whose activations take half the free memory, measured on two of `views`.

    Any other size changes batch norm's statistics. So the size of `before` a resume is kept for as long as it fits at
    all, and so is on a GPU the whole of `views`.
    """
    device = hardware.device
    sample_bytes = bytes_per_sample(objective, views, hardware)
    preferred = before or (distributed.all_reduce_max(len(views)) if device.type == "cuda" else 0)
    free = free_gpu_memory(device) if device.type == "cuda" else free_memory() / distributed.local_world_size()
    activations = min(preferred, len(views)) * sample_bytes
    fits_here = 0 < activations <= MOST_FOR_ACTIVATIONS * free
    if distributed.all_reduce_min(int(fits_here)):  # in every process
        return preferred
    return distributed.all_reduce_min(max(2, int(activation_budget(device) / sample_bytes)))


def bytes_per_sample(objective: Objective, views: Tensor, hardware: Hardware) -> float:
    """Return what a sample's activations take until the backward pass, measured on two of `views`."""
    trial = copy.deepcopy(objective)
    kept: dict[int, int] = {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in trial.parameters()}

    def measure(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor), hardware.autocast():
        trial.encode(views[:2].clone())
    return max(1, sum(kept.values()) / 2)


def activation_budget(device: torch.device) -> float:
    """Return the bytes that activations may take: half of what is free, since the backward pass needs the rest."""
    if device.type == "cuda":
        return free_gpu_memory(device) / 2
    return min(free_memory() / 2 / distributed.local_world_size(), _MOST_ON_A_CPU)


def recompute_activations(module: nn.Module) -> None:
    """Keep only each block's input, and run the block again in the backward pass."""
    for network in networks_in(module):
        recomputed = _recomputed_foreign if layout_of(network).foreign else _recomputed
        for block in blocks(network):
            block.forward = partial(recomputed, block.forward)


def _recomputed(forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return forward(images)
    return checkpoint(forward, images, use_reentrant=False, preserve_rng_state=False)


def _recomputed_foreign(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Checkpoint a foreign block. It may draw dropout, work in place, or be given a list that grows afterwards."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    arguments, structure = tree_flatten((args, kwargs))

    def on_copies(*originals: Any) -> Any:
        copies = [value.clone() if isinstance(value, Tensor) else value for value in originals]
        copied_args, copied_kwargs = tree_unflatten(copies, structure)
        return forward(*copied_args, **copied_kwargs)

    return checkpoint(on_copies, *arguments, use_reentrant=False)


def free_gpu_memory(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def free_memory() -> float:
    """Return the bytes of the host's memory that this process could still take."""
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
