"""Run by torchrun: saves what each process computes, for comparison with one process."""

import sys
from pathlib import Path

import torch
from support import build_tiny
from torch import nn

from medkdu.methods import METHODS
from medkdu.seeds import seeded
from medkdu.training import distributed
from medkdu.training.batches import Batches
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware

CASES = [(method, None) for method in METHODS if method not in ("genesis", "mocov2", "ifm", "cmc", "vae")]
CASES += [("kdu", 2), ("supervised", 2)]


def gradient(root, method, micro_batch):
    """Of a batch of 11, which two processes share unevenly, with an encoder that has no batch norm."""
    plan = build_tiny(root, method=method)
    with seeded(0):
        encoder = nn.Sequential(nn.Conv3d(1, 4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(108, 256))
        parts = METHODS[method].parts(plan.config, encoder, 1.0, (0, 0))
        objective, prior = METHODS[method].build(parts), torch.randn(36, 2)
    hardware = choose_hardware(plan.config.train)
    ((views, rows),) = Batches(plan.data.scans, 11, 0, 2, plan.pretraining.augmentation).load(range(1), hardware)
    scaler = torch.GradScaler("cpu", enabled=False)
    loss = backpropagate(objective, views, prior[rows], micro_batch, hardware, scaler, len(rows))["loss"]
    return loss, torch.cat([p.grad.flatten() for p in objective.parameters() if p.requires_grad])


if __name__ == "__main__":
    with distributed.joined():
        torch.save([gradient(sys.argv[1], *case) for case in CASES], Path(sys.argv[2], f"{distributed.rank()}.pt"))
