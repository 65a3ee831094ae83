"""Run by torchrun: saves what each of two processes computes, on the CPU and then on a pretend GPU each."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pretend_sync_batch_norm
import torch
from matplotlib.figure import Figure
from pretend_gpu import pretending
from support import run_tiny
from tiny_training import OBJECTIVES, SMALL_ENCODER, random_guidance, set_up, set_up_pictures, stepper, two_steps
from torch import nn

from medkdu.commands import doctor
from medkdu.methods import METHODS
from medkdu.networks.layout import Layout, declare
from medkdu.recipe.training_keys import Train
from medkdu.seeds import seeded
from medkdu.training import distributed
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware

# A method, and its micro-batch.
CASES = [(method, None) for method in METHODS if method not in ("genesis", "mocov2", "ifm", "cmc", "vae")]
CASES += [("kdu", 2), ("supervised", 2)]


def gradient(setup, name, micro_batch):
    """Of a batch of 11, which two processes share unevenly, with an encoder that has no batch norm."""
    method = METHODS[name]
    with seeded(0):
        encoder = nn.Sequential(nn.Conv3d(1, 4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(108, 256))
        declare(encoder, Layout(width=256))
        parts = method.parts(setup.config, encoder, 1.0, (0, 0))
        objective = method.build(replace(parts, prior=random_guidance(method, 11)))
    hardware = choose_hardware(setup.config.train)
    ((views, rows),) = setup.batches(11).load(range(1), hardware)
    guidance = random_guidance(method, len(rows))
    scaler = torch.GradScaler("cpu", enabled=False)
    loss = backpropagate(objective, views, guidance, micro_batch, hardware, scaler, len(rows))["loss"]
    return loss, torch.cat([p.grad.flatten() for p in objective.parameters() if p.requires_grad])


def trained(setup, name):
    step = stepper(setup, name)
    losses, _ = two_steps(step)
    weights = torch.cat([weight.detach().flatten().cpu() for weight in step.objective.parameters()])
    is_synced = any(isinstance(layer, nn.SyncBatchNorm) for layer in step.objective.modules())
    return {"losses": losses, "weights": weights, "is_synced": is_synced}


def main(picture_root, volume_root, out):
    found = {"threads": [torch.get_num_threads()]}
    with distributed.single_process():
        found["threads"].append(torch.get_num_threads())
    with distributed.main_process_first():
        pictures = set_up_pictures(picture_root)
        volumes = set_up(volume_root)
    found["gradients"] = {case: gradient(volumes, *case) for case in CASES}
    with pretending("cuda", int(os.environ["LOCAL_RANK"])):
        found |= {name: trained(pictures, name) for name in OBJECTIVES}
        found["doctor"] = doctor.gradient(doctor.SHAPES["2D"], Train(precision="fp32"))
        keys = {"train__epochs": 1, "eval__folds": 2, "eval__targets": "age", "loss__share": "auto", **SMALL_ENCODER}
        run_tiny(volume_root, out / "run", train__device="auto", train__workers=0, **keys)
    torch.save(found, out / f"{distributed.rank()}.pt")


if __name__ == "__main__":
    Figure.savefig = lambda *args, **kwargs: None  # as in the other tests, to save time
    kernels = pretend_sync_batch_norm.register()
    with distributed.process_group():
        main(*map(Path, sys.argv[1:]))
