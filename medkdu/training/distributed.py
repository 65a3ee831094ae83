"""The processes of one run under torchrun, and their shares of its CPU cores.

Without torchrun there is one process, which is the main one, and nothing is sent.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from medkdu.console import quiet
from medkdu.errors import TrainingError

# The others wait while the main process prepares a cohort or fits a prior, which can take hours.
_TIMEOUT = timedelta(hours=48)
_SECONDS_FOR_A_NEW_FILE = 180
_IS_SINGLE = ContextVar("is_single", default=False)


def world_size() -> int:
    """Return the number of processes. Within `single_process` it is 1."""
    is_in_a_group = dist.is_available() and dist.is_initialized()
    return dist.get_world_size() if is_in_a_group and not _IS_SINGLE.get() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if world_size() > 1 else 0


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if world_size() > 1 else 1


def is_main_process() -> bool:
    """Say whether this is the process of rank 0, which alone writes files."""
    return rank() == 0


@contextmanager
def process_group() -> Iterator[None]:
    """Form the process group that torchrun describes, unless there is one or none is described."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "RANK" not in os.environ or world_size() > 1:
        yield
        return
    on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=_TIMEOUT)
    try:
        with quiet(not is_main_process()), _sharing_cores(local_world_size()):
            yield
    except BaseException:
        # NCCL's orderly end would wait for the other processes, which are waiting for this one.
        if on_gpus:
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


@contextmanager
def single_process() -> Iterator[None]:
    """Let this process work as if it were the only one. The others wait, so it gets the node's cores."""
    token = _IS_SINGLE.set(True)
    try:
        with _sharing_cores(1):
            yield
    finally:
        _IS_SINGLE.reset(token)


def all_reduce_max(value: int) -> int:
    """Return the largest of the processes' values."""
    return _all_reduce(value, "MAX")


def all_reduce_min(value: int) -> int:
    """Return the smallest of the processes' values."""
    return _all_reduce(value, "MIN")


def _all_reduce(value: int, operation: str) -> int:
    """Reduce a number on the host, so that no process waits for its GPU."""
    if world_size() == 1:
        return value
    shared = torch.tensor(value)
    dist.all_reduce(shared, getattr(dist.ReduceOp, operation))
    return int(shared)


def broadcast(flag: bool) -> bool:
    """Return the main process's `flag` in every process, so that all take the same branch."""
    return bool(all_reduce_max(int(flag and is_main_process())))


def barrier() -> None:
    """Wait until every process has come this far."""
    all_reduce_max(0)


def wait_for_files(are_there: Callable[[], bool]) -> None:
    """Wait until this process sees what the main one has written. NFS can hide a new file for a minute."""
    deadline = time.monotonic() + _SECONDS_FOR_A_NEW_FILE
    while not is_main_process() and not are_there():
        if time.monotonic() > deadline:
            raise TrainingError(f"Process {rank()} cannot see the run's files. Give an --out that all nodes share.")
        time.sleep(1)


@contextmanager
def main_process_first() -> Iterator[None]:
    """Run a block in the main process, then in each other node's first, then in the rest. A cache is filled once."""
    turn = 0
    if not is_main_process():
        turn = 1 if local_rank() == 0 else 2
    for _ in range(turn):
        barrier()
    with _sharing_cores(1 if turn < 2 else local_world_size()):
        yield
    for _ in range(2 - turn):
        barrier()


def _shards(count: int) -> list[slice]:
    """Return each process's rows of `count`, in order and as even as can be."""
    each, left_over = divmod(count, world_size())
    sizes = [each + 1] * left_over + [each] * (world_size() - left_over)
    return [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def local_shard(count: int) -> slice:
    """Return this process's rows of `count`."""
    return _shards(count)[rank()]


def all_gather(rows: Tensor, count: int) -> Tensor:
    """Return all `count` rows, from each process's shard of them. No gradient passes."""
    if world_size() == 1:
        return rows
    return _all_gather_uneven(rows, [shard.stop - shard.start for shard in _shards(count)])


def all_gather_batches(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate every process's float32 matrices on the host, in the order of their ranks. Some may have none."""
    if world_size() == 1:
        return torch.cat(list(parts))
    width = all_reduce_max(parts[0].shape[1] if parts else 0)
    rows = torch.cat([torch.empty(0, width), *parts])
    lengths = all_gather(torch.tensor([len(rows)]), world_size()).tolist()
    return _all_gather_uneven(rows, lengths)


def _all_gather_uneven(rows: Tensor, lengths: list[int]) -> Tensor:
    padded = rows.new_zeros(max(lengths), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded)
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])


def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Average tensors across processes, in place and in one message."""
    if world_size() == 1:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.div_(world_size()).split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view(tensor.shape))


def broadcast_buffers(module: nn.Module) -> None:
    """Give every process the main one's buffers. Without SyncBatchNorm, each has running statistics of its own."""
    if world_size() == 1:
        return
    for buffer in module.buffers():
        contiguous = buffer.contiguous()
        dist.broadcast(contiguous, 0)
        buffer.copy_(contiguous)


def available_cores() -> int:
    """Return the cores that the job may use. Under a scheduler they are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _sharing_cores(processes: int) -> Iterator[None]:
    """Compute on one of so many equal shares of the node's cores, where torchrun has left each process one thread.

    torchrun sets OMP_NUM_THREADS to 1 unless it is set. So any other value is the user's own, and is kept.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        yield
        return
    before = torch.get_num_threads()
    threads = max(1, available_cores() // processes)
    with threadpool_limits(threads):
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)
