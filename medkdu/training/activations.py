"""The activations of a training step: their size, how many samples fit at once, and recomputing them."""

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.checkpoint import checkpoint

from medkdu.networks.layout import blocks, foreign_networks, layout_of, networks_in
from medkdu.training import distributed
from medkdu.training.hardware import Hardware
from medkdu.training.memory import free_gpu_memory, free_memory
from medkdu.training.objectives import Objective

# The share of the free memory past which activations would leave the weights' gradients and the optimiser too little.
MOST_FOR_ACTIVATIONS = 0.8
# On a CPU, larger chunks are no faster.
_MOST_ON_A_CPU = 3.5 * 2**30
# Chunks of this size have trained as well as a whole batch.
_ENOUGH_FOR_BATCH_NORM = 32
# Chunks must grow by this factor to be worth a further forward pass.
_GROWTH_WORTH_RECOMPUTING = 1.5


def bytes_per_sample(objective: Objective, views: Tensor, hardware: Hardware) -> float:
    """Return what a sample takes at the peak of a forward and a backward pass, measured on two of `views`.

    For small images it is too much, by the working space that a pass needs whatever its batch.
    """
    trial = copy.deepcopy(objective)
    with _PeakMemory(trial) as memory:
        with hardware.autocast():
            rows = trial.encode(views[:2].clone())
        if rows.requires_grad:  # not so where the whole encoder is frozen
            rows.sum().backward()
    trial.zero_grad()  # since the copy may outlive this call
    return max(1, memory.peak / 2)


class _PeakMemory(TorchDispatchMode):
    """Finds the most bytes that new tensors hold at once, on any device.

    A tensor with the shape of a weight is its gradient or a copy of it. It does not grow with the batch, and is left
    out.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        # Sorted, so that a transposed weight is recognised too.
        self.weight_shapes = [sorted(weight.shape) for weight in module.parameters()]
        self.held = 0
        self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = [tensor.untyped_storage() for tensor in _dense_tensors((args, kwargs))]
        for tensor in _dense_tensors(result):
            storage = tensor.untyped_storage()
            is_view = any(storage is other for other in given)
            if not is_view and sorted(tensor.shape) not in self.weight_shapes:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _dense_tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.layout == torch.strided]


def activation_budget(device: torch.device) -> float:
    """Return the bytes that a chunk may take. Half of what is free leaves room for all that is not measured."""
    if device.type == "cuda":
        return free_gpu_memory(device) / 2
    return min(free_memory() / 2 / distributed.local_world_size(), _MOST_ON_A_CPU)


def choose_micro_batch(sample_bytes: float, samples: int, device: torch.device, before: int | None = None) -> int:
    """Return how many of its `samples` each process should encode at once. Every process calls this.

    Any other size changes batch norm's statistics. So the size of `before` a resume is kept for as long as it fits at
    all, and so are on a GPU all the `samples`.
    """
    preferred = before or (samples if device.type == "cuda" else 0)
    free = free_gpu_memory(device) if device.type == "cuda" else free_memory() / distributed.local_world_size()
    fits_here = 0 < min(preferred, samples) * sample_bytes <= MOST_FOR_ACTIVATIONS * free
    if distributed.all_reduce_min(int(fits_here)):  # in every process
        return preferred
    return distributed.all_reduce_min(max(2, int(activation_budget(device) / sample_bytes)))


def recomputing_pays(objective: Objective, views: Tensor, samples: int, hardware: Hardware) -> bool:
    """Say whether recomputing keeps `samples` whole, or saves them from small chunks. Every process calls this.

    A foreign network is left as it is, since its blocks may do something that must not be done twice.
    """
    if foreign_networks(objective):
        return False
    plain_bytes = _bytes_once_placed(objective, views, hardware, checkpointing=False)
    chunk = choose_micro_batch(plain_bytes, samples, hardware.device)
    if chunk >= samples:
        return False
    recomputed_bytes = _bytes_once_placed(objective, views, hardware, checkpointing=True)
    if choose_micro_batch(recomputed_bytes, samples, hardware.device) >= samples:
        return True
    return chunk < _ENOUGH_FOR_BATCH_NORM and plain_bytes >= _GROWTH_WORTH_RECOMPUTING * recomputed_bytes


def _bytes_once_placed(objective: Objective, views: Tensor, hardware: Hardware, checkpointing: bool) -> int:
    """Return the most that a sample would take in any process, with an objective that is not yet on its device."""
    placed = copy.deepcopy(objective)
    if checkpointing:
        recompute_activations(placed)
    hardware.place(placed)
    return distributed.all_reduce_max(round(bytes_per_sample(placed, views, hardware)))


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
