"""The gradient of one global batch: at once or in chunks, in one process or in many."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from medkdu.devices import to_device
from medkdu.networks.layout import foreign_networks
from medkdu.training import distributed
from medkdu.training.hardware import Hardware
from medkdu.training.objectives import Objective


def backpropagate(
    objective: Objective,
    views: Tensor,
    guidance: Tensor | None,
    micro_batch: int | None,
    hardware: Hardware,
    scaler: torch.GradScaler,
    count: int | None = None,
) -> dict[str, Tensor]:
    """Add the gradient of the whole batch's loss to the parameters, and return the losses.

    `views` are this process's shard of the `count` samples, and `guidance` has a row for every one of them.
    """
    count = count or len(views)
    chunks = views.tensor_split(number_of_chunks(count, micro_batch))
    passes = _Passes(objective, hardware, scaler)
    if objective.separable:
        losses = passes.chunk_by_chunk(chunks, guidance, count)
    else:
        losses = passes.whole_batch(chunks, guidance, count)
    passes.statistics.commit()
    distributed.all_reduce_mean([parameter.grad for parameter in objective.parameters() if parameter.grad is not None])
    return losses


def number_of_chunks(count: int, micro_batch: int | None) -> int:
    """Return how many chunks each process splits its shard into.

    Every process makes as many, since SyncBatchNorm waits for them all. No chunk is left with one sample.
    """
    if not micro_batch:
        return 1
    largest_shard = math.ceil(count / distributed.world_size())
    smallest_shard = count // distributed.world_size()
    return max(1, min(math.ceil(largest_shard / micro_batch), smallest_shard // 2))


class _Passes:
    """The forward and backward passes of one step."""

    def __init__(self, objective: Objective, hardware: Hardware, scaler: torch.GradScaler) -> None:
        self.objective = objective
        self.hardware = hardware
        self.scaler = scaler
        self.statistics = _RunningStatistics(objective)

    def chunk_by_chunk(self, chunks: Sequence[Tensor], guidance: Tensor | None, count: int) -> dict[str, Tensor]:
        """Back-propagate each chunk by itself, which a loss allows that is a mean over samples."""
        chunks_guidance: Sequence[Tensor | None] = [None] * len(chunks)
        if guidance is not None:
            chunks_guidance = guidance[distributed.local_shard(count)].tensor_split(len(chunks))
        parts = []
        for chunk, chunk_guidance in zip(chunks, chunks_guidance, strict=True):
            rows = self.statistics.track(self._encode, chunk)
            parts.append(
                self._backward_loss(rows, chunk_guidance, weight=len(chunk) * distributed.world_size() / count)
            )
        losses = {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}
        distributed.all_reduce_mean(list(losses.values()))
        return losses

    def whole_batch(self, chunks: Sequence[Tensor], guidance: Tensor | None, count: int) -> dict[str, Tensor]:
        """Find the loss's gradient for every row, then carry each chunk's back through the encoder.

        With several chunks that takes a second pass, since the first keeps no graph: gradient caching.
        """
        keeps_graph = len(chunks) == 1
        encoded = []
        random_states = []
        with torch.set_grad_enabled(keeps_graph):
            for chunk in chunks:
                if not keeps_graph:
                    random_states.append(_RandomState(self.hardware.device))
                encoded.append(self.statistics.track(self._encode, chunk))
        rows = distributed.all_gather(torch.cat(encoded).detach(), count).requires_grad_()
        losses = self._backward_loss(rows, guidance)
        assert rows.grad is not None
        # Every process has the head's whole gradient and its own part of the encoder's, and the two are averaged alike.
        own_gradient = rows.grad[distributed.local_shard(count)] * distributed.world_size()
        if keeps_graph:
            encoded[0].backward(own_gradient)
            return losses
        for chunk, gradient, state in zip(chunks, own_gradient.tensor_split(len(chunks)), random_states, strict=True):
            state.restore()
            self._encode(chunk).backward(gradient)
        return losses

    def _encode(self, chunk: Tensor) -> Tensor:
        with self.hardware.autocast():
            return self.objective.encode(to_device(chunk, self.hardware.device)).float()

    def _backward_loss(self, rows: Tensor, guidance: Tensor | None, weight: float = 1.0) -> dict[str, Tensor]:
        losses = self.objective.losses(rows, guidance)
        self.scaler.scale(losses["loss"] * weight).backward()
        return {name: value.detach() * weight for name, value in losses.items()}


class _RandomState:
    """The generators' state before a chunk. Its second pass must drop the same units, or the gradient is wrong."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_host = torch.get_rng_state()
        self.on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self.on_host)
        if self.on_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.on_device, self.device)


class _RunningStatistics:
    """Makes batch norm's running statistics move once a step, toward the mean over its chunks.

    Left alone, they would move with every chunk, and again whenever a pass is repeated.
    """

    def __init__(self, objective: Objective) -> None:
        norms = _moving_norms(objective)
        self.buffers = [norm.get_buffer(name).data for norm in norms for name in ("running_mean", "running_var")]
        self.counters = [norm.get_buffer("num_batches_tracked").data for norm in norms]
        self.chunks = 0
        if self.buffers:  # each of these lists takes one launch on a GPU
            self.before = torch._foreach_mul(self.buffers, 1)
            self.mean = torch._foreach_mul(self.buffers, 1)
            self.steps = torch._foreach_add(self.counters, 1)

    def track(self, encode: Callable[[Tensor], Tensor], chunk: Tensor) -> Tensor:
        """Encode a chunk from the statistics that the step began with, and add where they move to the mean."""
        self.chunks += 1
        if not self.buffers:
            return encode(chunk)
        torch._foreach_copy_(self.buffers, self.before)
        rows = encode(chunk)
        torch._foreach_lerp_(self.mean, self.buffers, 1 / self.chunks)
        return rows

    def commit(self) -> None:
        if self.buffers:
            torch._foreach_copy_(self.buffers, self.mean)
            torch._foreach_copy_(self.counters, self.steps)


def _moving_norms(objective: Objective) -> list[nn.Module]:
    """Return the batch norms of `encode` that keep statistics. A head's, in 1D, see the whole batch, and only once."""
    in_foreign_networks = {layer for network in foreign_networks(objective) for layer in network.modules()}
    norms: list[nn.Module] = []
    for layer in objective.modules():
        is_spatial = isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm)
        is_in_an_encoder = is_spatial or (isinstance(layer, nn.BatchNorm1d) and layer in in_foreign_networks)
        if is_in_an_encoder and layer.training and layer.track_running_stats:
            norms.append(layer)
    return norms
