"""The processes of one run under torchrun. Without torchrun, each function does the obvious for one process."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn

from medkdu.console import quiet
from medkdu.training import cores

# The others wait while the first process prepares a cohort or fits a prior, which can take hours.
_PATIENCE = timedelta(hours=48)
_ALONE = ContextVar("alone", default=False)


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _ALONE.get() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if size() > 1 else 0


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if size() > 1 else 1


def leads() -> bool:
    """Only the first process writes."""
    return rank() == 0


@contextmanager
def joined() -> Iterator[None]:
    """Form the process group that torchrun describes, unless there is one or none is described."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "RANK" not in os.environ or size() > 1:
        yield
        return
    on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=_PATIENCE)
    try:
        with quiet(not leads()), cores.shared_by(local_size()):
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """For work that the leader does by itself. The others wait, so it has the node's cores."""
    token = _ALONE.set(True)
    try:
        with cores.shared_by(1):
            yield
    finally:
        _ALONE.reset(token)


def all_reduce_max(value: int) -> int:
    """Return the largest of the processes' values."""
    return _all_reduce(value, "MAX")


def all_reduce_min(value: int) -> int:
    """Return the smallest of the processes' values."""
    return _all_reduce(value, "MIN")


def _all_reduce(value: int, operation: str) -> int:
    """It goes through the host, and so never waits for a GPU."""
    if size() == 1:
        return value
    shared = torch.tensor(value)
    dist.all_reduce(shared, getattr(dist.ReduceOp, operation))
    return int(shared)


def agree(fact: bool) -> bool:
    """The leader's answer, so that all take the same branch."""
    return bool(all_reduce_max(int(fact and leads())))


def barrier() -> None:
    all_reduce_max(0)


@contextmanager
def in_turn() -> Iterator[None]:
    """The leader, then each other node's first process, then the rest, so that a cache is filled once."""
    turn = 0
    if not leads():
        turn = 1 if local_rank() == 0 else 2
    for _ in range(turn):
        barrier()
    with cores.shared_by(1 if turn < 2 else local_size()):
        yield
    for _ in range(2 - turn):
        barrier()


def shares(count: int) -> list[slice]:
    """Each process's rows of `count`, in order and as even as can be."""
    each, left_over = divmod(count, size())
    sizes = [each + 1] * left_over + [each] * (size() - left_over)
    return [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def own(count: int) -> slice:
    return shares(count)[rank()]


def gather(rows: Tensor, count: int) -> Tensor:
    """All `count` rows, from each process's own share of them. No gradient passes."""
    return rows if size() == 1 else _gather(rows, [share.stop - share.start for share in shares(count)])


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Every process's float32 matrices on the host, in the processes' order. Some may have none."""
    if size() == 1:
        return torch.cat(list(parts))
    width = all_reduce_max(parts[0].shape[1] if parts else 0)
    rows = torch.cat([torch.empty(0, width), *parts])
    lengths = gather(torch.tensor([len(rows)]), size()).tolist()
    return _gather(rows, lengths)


def _gather(rows: Tensor, lengths: list[int]) -> Tensor:
    padded = rows.new_zeros(max(lengths), *rows.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded)
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])


def average(tensors: Sequence[Tensor]) -> None:
    """In place, and in one message."""
    if size() == 1:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.div_(size()).split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view(tensor.shape))


def adopt_buffers(module: nn.Module) -> None:
    """Without SyncBatchNorm each process has running statistics of its own. The leader's are the ones stored."""
    if size() == 1:
        return
    for buffer in module.buffers():
        contiguous = buffer.contiguous()
        dist.broadcast(contiguous, 0)
        buffer.copy_(contiguous)
