import copy
import math
from dataclasses import replace

import pandas as pd
import pytest
import torch
from support import build_tiny, same_tensors
from torch import nn

from medkdu import KernelDecoupledUniformity, TrainingError
from medkdu.data.augmentation import Augmentation
from medkdu.files import read_tensors
from medkdu.methods.contrastive import Contrastive
from medkdu.networks.encoders import build_encoder, projection_head
from medkdu.networks.vae import VAE
from medkdu.priors.vae import VAEObjective
from medkdu.recipe.sections.training import Model, Train
from medkdu.seeds import seeded
from medkdu.training.batches import Batches
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware
from medkdu.training.loop import train
from medkdu.training.optimisers import learning_rate

CHECKPOINT = "checkpoint.safetensors"


@pytest.fixture(scope="module")
def batches(clean_root):
    plan = build_tiny(clean_root)
    return Batches(plan.data.scans, 16, 0, 2, plan.pretraining.augmentation)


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


@pytest.mark.parametrize("make", [contrastive, generative])
@pytest.mark.parametrize(("optimizer", "lr"), [("adam", 1e-2), ("adamw", 1e-2), ("sgd", 2e-3), ("lars", 2e-3)])
def test_a_resumed_run_equals_one_left_alone(tmp_path, batches, make, optimizer, lr):
    config = settings(optimizer=optimizer, lr=lr, weight_decay=1e-4, warmup_epochs=1)
    history = train(make(), batches, config, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(spoil(make(), 5, interrupt), batches, config, tmp_path / "cut")
    assert len(pd.read_csv(tmp_path / "cut/metrics.csv")) == 2
    train(make(), batches, config, tmp_path / "cut")
    assert same_tensors(tmp_path / "whole" / CHECKPOINT, tmp_path / "cut" / CHECKPOINT)
    assert pd.read_csv(tmp_path / "cut/metrics.csv")["loss"].tolist() == pytest.approx([h["loss"] for h in history])


@pytest.mark.parametrize(("optimizer", "lr"), [("adam", 1e-2), ("sgd", 0.1), ("lars", 0.3)])
def test_each_optimiser_lowers_the_loss(tmp_path, batches, optimizer, lr):
    history = train(contrastive(), batches, settings(optimizer=optimizer, lr=lr, epochs=10), tmp_path)
    assert history[-1]["loss"] < history[0]["loss"] - 0.5


def test_each_sample_meets_its_own_prior_row(tmp_path, batches):
    objective, seen = contrastive(), []
    objective.encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0][:, 0, 0, 0, 0]))
    objective.loss.register_forward_pre_hook(lambda _, args: seen.append(args[1]))
    prior = torch.stack([batches.scans[row][0, 0, 0, 0] for row in range(36)])
    train(objective, replace(batches, views=1, augmentation=Augmentation()), settings(epochs=1), tmp_path, prior)
    assert torch.equal(torch.cat(seen[::2]), torch.cat(seen[1::2]))


def test_views_differ_by_view_and_epoch_but_not_by_workers(batches):
    assert not torch.equal(*batches.draw(0, [3])[0])
    assert not torch.equal(batches.draw(0, [3]), batches.draw(1, [3]))
    assert torch.equal(batches.draw(0, [3])[0], batches.draw(0, [9, 3, 4])[1])
    assert batches.rows(0) != batches.rows(1)
    alone, shared = (
        torch.cat([views for views, _ in batches.load(range(4), choose_hardware(settings(workers=workers)))])
        for workers in (0, 2)
    )
    assert alone.shape == (64, 2, 1, 8, 8, 8)
    assert torch.equal(alone, shared)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda loss: loss * math.nan, "the loss is nan at step 6"),
        (lambda loss: (loss - loss.detach()).sqrt(), "at step 6 the gradient of encoder.0.weight is not finite"),
    ],
)
def test_a_non_finite_step_stops_and_keeps_the_checkpoint(tmp_path, batches, change, message):
    with pytest.raises(TrainingError, match=f"epoch 3: {message}.*checkpoint of step 4 is kept"):
        train(spoil(contrastive(), 5, change), batches, settings(), tmp_path)
    tensors, header = read_tensors(tmp_path / CHECKPOINT)
    assert len(header["state"]["history"]) == 2
    assert all(torch.tensor(array).isfinite().all() for array in tensors.values())


def test_a_failed_write_keeps_the_checkpoint_before_it(tmp_path, batches, monkeypatch):
    train(contrastive(), batches, settings(epochs=1), tmp_path)
    before = (tmp_path / CHECKPOINT).read_bytes()
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(contrastive(), batches, settings(epochs=2), tmp_path)
    assert (tmp_path / CHECKPOINT).read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {CHECKPOINT, "metrics.csv"}


def test_schedules_match_torchs():
    for name, make in {
        "step": lambda optimiser: torch.optim.lr_scheduler.StepLR(optimiser, 10, 0.9),
        "cosine": lambda optimiser: torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 50),
    }.items():
        optimiser = torch.optim.SGD([torch.zeros(1)], lr=1e-2)
        scheduler = make(optimiser)
        for epoch in range(50):
            rate = learning_rate(settings(schedule=name, epochs=50), 7 * epoch, 7)
            assert rate == pytest.approx(scheduler.get_last_lr()[0])
            optimiser.step()
            scheduler.step()
    warm = settings(warmup_epochs=2, lr=1)
    assert [learning_rate(warm, step, 2) for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]


def test_micro_batches_give_the_whole_batchs_gradient():
    with seeded(1):
        views, prior = torch.randn(11, 2, 1, 8, 8, 8), torch.randn(11, 2)
    objective = contrastive(norm=nn.Identity)
    whole, chunked = gradient(objective, views, prior)[1], gradient(objective, views, prior, micro_batch=3)[1]
    assert (whole - chunked).norm() < 1e-5 * whole.norm()
    assert gradient(contrastive(), views, prior, micro_batch=3)[0].encoder[1].num_batches_tracked == 1

    vae = generative().eval()
    vae.vae.sample = lambda mean, _: mean
    whole, chunked = gradient(vae, views)[1], gradient(vae, views, micro_batch=3)[1]
    assert (whole - chunked).norm() < 1e-5 * whole.norm()


@pytest.mark.parametrize(("shape", "stride", "cells"), [((4, 8, 8), 1, 2 * 4 * 4), ((8, 8, 2), 2, 2 * 2 * 1)])
def test_bf16_follows_fp32_and_keeps_convolutions_of_thin_volumes_out_of_it(shape, stride, cells):
    with seeded(1):
        encoder = nn.Sequential(nn.Conv3d(1, 16, 3, 2, 1), nn.Tanh(), nn.Conv3d(16, 8, 3, stride, 1), nn.Flatten())
        objective = Contrastive(encoder, nn.Linear(8 * cells, 8), KernelDecoupledUniformity())
        views = torch.randn(8, 2, 1, *shape)
    dtypes = []
    for layer in encoder[::2]:
        layer.register_forward_hook(lambda *call: dtypes.append(call[2].dtype))
    plain, mixed = gradient(objective, views)[1], gradient(objective, views, precision="bf16")[1]
    assert dtypes[2:] == [torch.bfloat16 if min(shape) > 2 else torch.float32, torch.float32]
    assert (plain - mixed).norm() < 0.05 * plain.norm()


def test_fp16_trains_through_its_overflows(tmp_path, batches):
    history = train(contrastive(), batches, settings(precision="fp16", epochs=8), tmp_path)
    assert history[-1]["loss"] < history[0]["loss"] - 0.3
    assert read_tensors(tmp_path / CHECKPOINT)[1]["scaler"]["scale"] > 1


@pytest.mark.parametrize("shape", [(8, 8, 8), (13, 17, 10), (31, 29, 3)])
def test_the_vae_objective_is_the_beta_elbo_at_any_shape(shape):
    objective, images = generative(shape).eval(), torch.rand(3, 1, *shape)
    with seeded(5):
        loss = objective.losses(objective.encode(images[:, None]), None)["loss"]
    mean, log_variance = objective.vae.encode(images)
    posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
    with seeded(5):
        decoded = objective.vae.decoder(posterior.rsample())
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum()
    assert decoded.shape == images.shape
    assert loss.item() == pytest.approx(((decoded - images).square().sum() / 2 + 2 * divergence).item() / 3, rel=1e-5)


def test_densenet_weights_load_into_plain_monai():
    from monai.networks.nets import DenseNet121

    encoder, plain = build_encoder(Model(), (1, 32, 32, 32)).eval(), DenseNet121(3, 1, 1024).eval()
    missing, unexpected = plain.load_state_dict(encoder.state_dict(), strict=False)
    assert (missing, unexpected) == (["class_layers.out.weight", "class_layers.out.bias"], [])
    images = torch.rand(2, 1, 32, 32, 32)
    torch.testing.assert_close(plain.class_layers.out(encoder(images)), plain(images))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() and not torch.backends.mps.is_available(), reason="no GPU")
def test_the_accelerator_agrees_with_the_cpu_and_trains(tmp_path, batches):
    views, prior = torch.randn(8, 2, 1, 8, 8, 8), torch.randn(8, 2)
    cpu = gradient(contrastive(), views, prior)[1]
    gpu = gradient(contrastive(), views, prior, device="auto", precision="fp32")[1]
    assert (cpu - gpu).norm() < 1e-2 * cpu.norm()
    history = train(contrastive(), batches, settings(device="auto", precision="auto", epochs=10), tmp_path)
    assert history[-1]["loss"] < history[0]["loss"] - 0.5
