"""The gradient of one batch, at once or in chunks."""

import math

import torch
from torch import Tensor

from medkdu.training.hardware import Hardware
from medkdu.training.objectives import Objective


def backpropagate(
    objective: Objective,
    views: Tensor,
    prior: Tensor | None,
    micro_batch: int | None,
    hardware: Hardware,
    scaler: torch.GradScaler,
) -> dict[str, Tensor]:
    """Add the gradient of the whole batch's loss to the parameters, and return the losses."""
    chunks = views.tensor_split(math.ceil(len(views) / (micro_batch or len(views))))

    def encode(chunk: Tensor) -> Tensor:
        with hardware.autocast():
            return objective.encode(chunk.to(hardware.device, non_blocking=True)).float()

    def descend(rows: Tensor, prior: Tensor | None, weight: float = 1.0) -> dict[str, Tensor]:
        losses = objective.losses(rows, prior)
        scaler.scale(losses["loss"] * weight).backward()
        return {name: value.detach() * weight for name, value in losses.items()}

    if len(chunks) == 1 or objective.separable:
        priors = [None] * len(chunks) if prior is None else prior.tensor_split(len(chunks))
        parts = [descend(encode(x), own, len(x) / len(views)) for x, own in zip(chunks, priors, strict=True)]
        return {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}

    # Gradient caching: find the loss's gradient for every row, then encode each chunk again with a
    # graph. The first pass must leave no trace in the running statistics.
    statistics = [buffer.clone() for buffer in objective.buffers()]
    with torch.no_grad():
        rows = torch.cat([encode(chunk) for chunk in chunks])
        for buffer, saved in zip(objective.buffers(), statistics, strict=True):
            buffer.copy_(saved)
    losses = descend(rows.requires_grad_(), prior)
    assert rows.grad is not None
    for chunk, gradient in zip(chunks, rows.grad.tensor_split(len(chunks)), strict=True):
        encode(chunk).backward(gradient)
    return losses
