"""Trains on tiny cohorts by calling a method or the loop, with no study around it."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from support import small, tiny

from medkdu.data.augmentation import Augmentation
from medkdu.data.cache import prepare
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.images.modalities import modality_named
from medkdu.methods import METHODS
from medkdu.networks.autoencoder import VAE
from medkdu.networks.encoders import build_network
from medkdu.priors import prior_class
from medkdu.priors.dcgan import DCGAN
from medkdu.priors.vae import VAEObjective
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import Train
from medkdu.seeds import generator, seeded
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import TrainState
from medkdu.training.stepper import Stepper

OBJECTIVES = [*METHODS, "dcgan"]
SGD = {"optimizer": "sgd", "lr": 1e-3, "precision": "fp32", "workers": 0}
# A few thousand weights, where the tiny recipe's convnet has 75,000.
SMALL_ENCODER = {"model__encoder": "sfcn", "model__options__channels": "8,8,16"}
SMALL_VIT = {"patch_size": 4, "hidden_size": 12, "mlp_dim": 16, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.2}


class Setup(NamedTuple):
    config: Config
    scans: Scans
    modality: Modality
    augmentation: Augmentation

    def batches(self, batch_size):
        return Batches(self.scans, batch_size, 0, 2, self.augmentation)


def set_up(root, **keys):
    """The tiny recipe with these keys, and its whole cohort."""
    config = tiny(root, **keys)
    modality = modality_named(config.modality)
    scans = prepare(modality.load_cohort("data", config), modality, config)
    return Setup(config, scans, modality, modality.augmentation(config))


def set_up_pictures(root):
    keys = {"augment": ["all-strong", "RandomRotation", "Cutout"], "train__batch_size": 6, "loss__queue": 12}
    return set_up(**small("natural", root, **keys, model__options__width=8))


def untrained(config):
    with seeded(config.seed, "encoder"):
        return build_network(config.model, config.input_shape)


def random_guidance(method, count):
    """Noise in place of a prior, or of two continuous targets."""
    is_guided = method.needs_prior or method.needs_labels
    return torch.randn(count, 2, generator=generator(0)) if is_guided else None


def train_method(setup, folder):
    """Return the network that the recipe's method trains."""
    config, scans = setup.config, setup.scans
    method = METHODS[config.method]
    parts = method.parts(config, untrained(config), 2.0, (0, 0))
    batches = method.batches(scans, config, setup.augmentation)
    return method.train(parts, batches, random_guidance(method, len(scans)), folder)


def assert_resumes(setup, folder, monkeypatch):
    """Stopped within its second epoch and started again, a training gives the network of one left alone."""
    take_step = Stepper.__call__

    def stop_in_the_second_epoch(stepper, state, *batch):
        if state.step == stepper.batches.steps + 1:
            raise KeyboardInterrupt
        take_step(stepper, state, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "__call__", stop_in_the_second_epoch)
        with pytest.raises(KeyboardInterrupt):
            train_method(setup, folder / "stopped")
    assert (folder / "stopped/checkpoint.safetensors").exists()
    resumed, whole = (train_method(setup, folder / name).state_dict() for name in ("stopped", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def prior_values(setup, rows, folder):
    """Fit the recipe's prior on these rows, and return its values for them, before any refinement."""
    scans = setup.scans.take(rows)
    prior = prior_class(setup.config.prior.kind)(setup.config, [scans.cohort])
    return prior.fit(scans, folder, setup.modality)(scans)


def stepper(setup, name, **settings):
    """The training step of a method, or of the DCGAN."""
    config, scans = setup.config, setup.scans
    method = METHODS.get(name, METHODS["vae"])
    batches = method.batches(scans, config, setup.augmentation)
    with seeded(0):
        if name == "dcgan":
            objective = DCGAN(scans.plain(range(6)))
        elif name == "vae":
            objective = VAEObjective(VAE(scans[0], torch.tensor(1.0), 4), beta=1.0)
        else:
            parts = method.parts(config, untrained(config), 2.0, (0, 0))
            objective = method.build(replace(parts, prior=random_guidance(method, len(scans))))
    return Stepper(objective, batches, Train(**SGD | settings), random_guidance(method, len(scans)))


def two_steps(step, gpu=None):
    """Return their losses, and the waits of the second. What `gpu` has counted by then is the second step's."""
    state = TrainState()
    for views, rows in step.load(range(2)):
        step(state, views, rows)
        if gpu and state.step == 1:
            gpu.waits.clear()
            gpu.launches.clear()
    waits = dict(gpu.waits) if gpu else {}
    return [row["loss"] for row in step.monitor.read(step.scaler)], waits
