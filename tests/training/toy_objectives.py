"""Objectives of a few hundred weights, and the means to spoil their steps."""

import copy

import torch
from torch import nn

from medkdu import KernelDecoupledUniformity
from medkdu.methods.contrastive import Contrastive
from medkdu.networks.autoencoder import VAE
from medkdu.networks.heads import projection_head
from medkdu.priors.vae import VAEObjective
from medkdu.recipe.training_keys import Train
from medkdu.seeds import seeded
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware

CHECKPOINT = "checkpoint.safetensors"


def contrastive(norm=nn.BatchNorm3d):
    with seeded(0):
        encoder = nn.Sequential(nn.Conv3d(1, 4, 3, 2), norm(4), nn.ReLU(), nn.Flatten())
        return Contrastive(encoder, projection_head(108, 16, 8), KernelDecoupledUniformity(sigma=1.0))


def generative(shape=(8, 8, 8)):
    with seeded(0):
        return VAEObjective(VAE(torch.zeros(1, *shape), torch.tensor(1.0), 4), beta=2.0)


def settings(**changes):
    return Train(**{"epochs": 4, "lr": 1e-2, "device": "cpu", "precision": "fp32", "schedule": "cosine", **changes})


def spoil(objective, after, change):
    """From step `after` on, pass the loss through `change`."""
    original, calls = objective.losses, []

    def losses(rows, prior):
        calls.append(None)
        found = original(rows, prior)
        return {**found, "loss": change(found["loss"])} if len(calls) > after else found

    objective.losses = losses
    return objective


def interrupt(_):
    raise KeyboardInterrupt


def gradient(objective, views, prior=None, **changes):
    objective, config = copy.deepcopy(objective), settings(**changes)
    hardware = choose_hardware(config)
    hardware.place(objective)
    backpropagate(objective, views, prior, config.micro_batch, hardware, torch.GradScaler("cpu", enabled=False))
    return objective, torch.cat([p.grad.flatten().cpu() for p in objective.parameters()])
