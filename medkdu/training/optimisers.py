"""Optimisers and learning-rate schedules."""

import math

import torch
from torch import nn

from medkdu.recipe.sections.training import Train


def build_optimiser(module: nn.Module, train: Train, device: torch.device) -> torch.optim.Optimizer:
    """Adam and SGD decay every parameter. AdamW and LARS spare biases and norms, as is their custom."""
    parameters = [p for p in module.parameters() if p.requires_grad]
    fused = device.type != "mps"  # on CUDA this also lets loss scaling skip a step without asking the host
    if train.optimizer == "adam":
        return torch.optim.Adam(
            parameters, train.lr, (train.momentum, 0.999), weight_decay=train.weight_decay, fused=fused
        )
    if train.optimizer == "sgd":
        return _sgd(parameters, train, fused)
    weights = {"params": [p for p in parameters if p.ndim > 1], "weight_decay": train.weight_decay}
    others = {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0}
    if train.optimizer == "adamw":
        return torch.optim.AdamW([weights, others], train.lr, (train.momentum, 0.999), fused=fused)
    from timm.optim import Lars

    return Lars([{**weights, "always_adapt": True}, others], train.lr, train.momentum)


def _sgd(parameters: list[nn.Parameter], train: Train, fused: bool) -> torch.optim.SGD:
    optimiser = torch.optim.SGD(parameters, train.lr, train.momentum, weight_decay=train.weight_decay, fused=fused)
    # The fused step leaves its momentum uninitialised if loss scaling skips the first step, as it usually does.
    if train.momentum:
        for parameter in parameters:
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


def learning_rate(train: Train, step: int, steps_per_epoch: int) -> float:
    """A function of the step alone, so a resumed run needs no scheduler state."""
    total = train.epochs * steps_per_epoch
    warmup = min(train.warmup_epochs * steps_per_epoch, total)
    if step < warmup:
        return train.lr * (step + 1) / warmup
    if train.schedule == "step":
        return train.lr * train.step_factor ** (step // steps_per_epoch // train.step_epochs)
    if train.schedule == "cosine":
        return train.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    return train.lr
