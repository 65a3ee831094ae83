import math
from dataclasses import replace

import pandas as pd
import pytest
import torch
from support import same_tensors, tiny
from tiny_training import set_up
from torch import nn
from toy_objectives import CHECKPOINT, contrastive, generative, gradient, interrupt, settings, spoil

from medkdu import InputError, KernelDecoupledUniformity, TrainingError
from medkdu.commands import bench
from medkdu.data.augmentation import Augmentation
from medkdu.files import read_tensors
from medkdu.images.modalities import modality_named
from medkdu.methods.contrastive import Contrastive
from medkdu.seeds import seeded
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import read_log
from medkdu.training.hardware import choose_hardware
from medkdu.training.loop import train
from medkdu.training.stepper import learning_rate


@pytest.fixture(scope="module")
def batches(clean_root):
    return set_up(clean_root).batches(16)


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


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() and not torch.backends.mps.is_available(), reason="no GPU")
def test_the_accelerator_agrees_with_the_cpu_and_trains(tmp_path):
    """On noise, since preparing scans needs SimpleITK, which a plain PyTorch container lacks."""
    config = tiny(train__batch_size=36)
    batches = Batches(bench._noise(config, tmp_path), 16, 0, 2, modality_named("mri").augmentation(config))
    views, prior = torch.randn(8, 2, 1, 8, 8, 8), torch.randn(8, 2)
    cpu = gradient(contrastive(), views, prior)[1]
    gpu = gradient(contrastive(), views, prior, device="auto", precision="fp32")[1]
    assert (cpu - gpu).norm() < 1e-2 * cpu.norm()
    history = train(contrastive(), batches, settings(device="auto", precision="auto", epochs=10), tmp_path)
    assert history[-1]["loss"] < history[0]["loss"] - 0.5


@pytest.mark.parametrize("schedule", ["constant", "step"])
def test_a_finished_training_is_continued_as_if_it_had_been_longer(batches, tmp_path, capsys, schedule):
    def run(epochs, folder):
        config = settings(epochs=epochs, schedule=schedule, step_epochs=1, warmup_epochs=1, micro_batch=4)
        train(objective := contrastive(), batches, config, tmp_path / folder)
        return objective.state_dict()

    longer = run(4, "longer")
    run(2, "continued")
    run(4, "continued")
    assert same_tensors(tmp_path / "longer" / CHECKPOINT, tmp_path / "continued" / CHECKPOINT)
    logs = [[(row["loss"], row["lr"]) for row in read_log(tmp_path / name)] for name in ("longer", "continued")]
    assert logs[0] == logs[1]

    capsys.readouterr()
    torch.testing.assert_close(run(4, "continued"), longer, atol=0, rtol=0)
    assert "Training" not in capsys.readouterr().err
    with pytest.raises(InputError, match="past epoch 3"):
        run(3, "continued")
