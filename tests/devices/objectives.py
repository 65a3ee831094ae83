"""Builds any objective's training step on a small cohort."""

import torch
from support import build_tiny, small

from medkdu.methods import METHODS
from medkdu.networks.from_recipe import random_network
from medkdu.networks.vae import VAE
from medkdu.priors.dcgan import DCGAN
from medkdu.priors.vae import VAEObjective
from medkdu.recipe.sections.training import Train
from medkdu.seeds import generator, seeded
from medkdu.training.checkpoints import State
from medkdu.training.stepper import Stepper

OBJECTIVES = [*METHODS, "dcgan"]
SGD = {"optimizer": "sgd", "lr": 1e-3, "precision": "fp32", "workers": 0}


def plan_pictures(root):
    augment = ["all-strong", "RandomRotation", "Cutout"]
    return build_tiny(**small("natural", root, augment=augment, train__batch_size=6, loss__queue=12))


def stepper(plan, name, **settings):
    config, scans = plan.config, plan.data.scans
    method = METHODS.get(name, METHODS["vae"])
    batches = method.batches(scans, config, plan.pretraining.augmentation)
    with seeded(0):
        if name == "dcgan":
            objective = DCGAN(scans.plain(range(6)))
        elif name == "vae":
            objective = VAEObjective(VAE(scans[0], torch.tensor(1.0), 4), beta=1.0)
        else:
            objective = method.build(method.parts(config, random_network(config), 2.0, (0, 0)))
    is_guided = method.needs_prior or method.needs_labels
    guidance = torch.randn(len(scans), 2, generator=generator(0)) if is_guided else None
    return Stepper(objective, batches, Train(**SGD | settings), guidance)


def two_steps(step, gpu=None):
    """Return their losses. What `gpu` has counted by then is the second step's."""
    state = State()
    for views, rows in step.load(range(2)):
        step(state, views, rows)
        if gpu and state.step == 1:
            gpu.waits.clear()
            gpu.launches.clear()
    waits = dict(gpu.waits) if gpu else {}
    return [row["loss"] for row in step.monitor.read(step.scaler)], waits
