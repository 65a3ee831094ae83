"""Run by torchrun: two processes, each with a pretend GPU. Saves what each of them computed."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import pretend_sync_batch_norm
import torch
from objectives import OBJECTIVES, plan_pictures, stepper, two_steps
from pretend_gpu import pretending
from support import run_tiny

from medkdu.commands.doctor import gradients
from medkdu.recipe.sections.training import Train
from medkdu.training import distributed


def trained(plan, name):
    step = stepper(plan, name)
    losses, _ = two_steps(step)
    weights = torch.cat([weight.detach().flatten().cpu() for weight in step.objective.parameters()])
    is_synced = any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in step.objective.modules())
    return {"losses": losses, "weights": weights, "is_synced": is_synced}


def main(pictures, volumes, out):
    found = {"threads": [torch.get_num_threads()]}
    with distributed.alone():
        found["threads"].append(torch.get_num_threads())
    with pretending("cuda", int(os.environ["LOCAL_RANK"])):
        with distributed.in_turn():
            plan = plan_pictures(pictures)
        found |= {name: trained(plan, name) for name in OBJECTIVES}
        found["doctor"] = gradients.gradient(gradients.SHAPES["2D"], Train(precision="fp32"))
        run_tiny(volumes, out / "run", train__device="auto", train__workers=0, train__epochs=1, eval__folds=2)
    torch.save(found, out / f"{distributed.rank()}.pt")


if __name__ == "__main__":
    kernels = pretend_sync_batch_norm.register()
    with distributed.joined():
        main(*map(Path, sys.argv[1:]))
