"""Every objective's steps on the pretend GPU."""

from dataclasses import replace

import pytest
import torch
from layouts import write_npz
from pretend_gpu import pretending
from support import same_tensors, small
from tiny_training import OBJECTIVES, SGD, set_up, set_up_pictures, stepper, two_steps
from torch import nn

from medkdu import KernelDecoupledUniformity
from medkdu.methods.contrastive import Contrastive
from medkdu.recipe.training_keys import Train
from medkdu.seeds import seeded
from medkdu.training.loop import train


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return set_up_pictures(write_npz(tmp_path_factory.mktemp("pictures"), 12, 6))


@pytest.fixture(scope="module")
def volumes(clean_root):
    augment = ["Crop", "Contrast", "Shading", "Blur", "Mirror", "Shift", "Cutout"]
    return set_up(clean_root, augment=augment, train__batch_size=6)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_gives_the_cpus_losses_and_never_waits_for_cuda(pictures, name):
    expected, _ = two_steps(stepper(pictures, name, device="cpu"))
    for kind in ("cuda", "mps"):
        with pretending(kind) as gpu:
            losses, waits = two_steps(stepper(pictures, name), gpu)
        assert gpu.launches["convolution_backward.default"]
        # Models Genesis draws its noise on the device.
        assert losses == pytest.approx(expected, rel=0.3 if name == "genesis" else 2e-3)
        assert kind == "mps" or waits == {}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("kdu", {"micro_batch": 2, "checkpointing": True, "optimizer": "adamw", "precision": "fp16"}),
        ("kdu", {"micro_batch": "auto", "optimizer": "lars", "precision": "bf16"}),
        ("genesis", {"micro_batch": 3, "optimizer": "adam"}),
        ("vae", {"precision": "fp16"}),
    ],
)
def test_volumes_chunks_and_half_precision_never_wait_either(volumes, name, settings):
    with pretending() as gpu:
        assert two_steps(stepper(volumes, name, **settings), gpu)[1] == {}


def test_a_wait_that_is_planted_in_an_objective_is_found(pictures):
    with pretending() as gpu:
        step = stepper(pictures, "du")
        step.objective.head.register_forward_hook(lambda _, given, z: z / z.norm().item())
        assert list(two_steps(step, gpu)[1].values()) == [1]


def test_a_cohort_is_kept_on_the_device_only_if_it_fits(pictures, monkeypatch):
    reads, stored = [], type(pictures.scans).stored
    monkeypatch.setattr(type(pictures.scans), "stored", lambda self, rows: reads.append(rows) or stored(self, rows))
    views, counts = [], []
    for gib in (16, 1e-6):
        with pretending(gib=gib):
            batches = stepper(pictures, "du").load(range(5))
            next(batches)
            reads.clear()
            views.append(torch.cat([batch.cpu() for batch, _ in batches]))
            counts.append(len(reads))
    assert counts == [0, 4]
    assert torch.equal(*views)


def test_augmenting_a_batch_takes_few_launches(pictures):
    batches = set_up(**small("natural", pictures.config.data.root, augment="all-strong")).batches(18)
    loaded, key = replace(batches, views=1)[0, list(range(18))]
    with pretending() as gpu:
        batches.augment(loaded.to("cuda"), key)
    assert 0 < gpu.launches.total() < 120


def test_dropout_on_the_device_follows_the_seed_and_survives_a_resume(volumes, tmp_path):
    batches = volumes.batches(12)

    def run(folder, epochs):
        with seeded(0):
            encoder = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(512, 8))
        with pretending():
            objective = Contrastive(encoder, nn.Identity(), KernelDecoupledUniformity())
            train(objective, batches, Train(**SGD, epochs=epochs, micro_batch=6), tmp_path / folder)

    for folder, epochs in (("whole", 2), ("cut", 1), ("cut", 2)):
        run(folder, epochs)
    assert same_tensors(*(tmp_path / folder / "checkpoint.safetensors" for folder in ("whole", "cut")))


def test_cudnn_tunes_itself_and_keeps_fp32_whole(pictures):
    with pretending():
        stepper(pictures, "du")
        assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32) == (True, False)


@pytest.mark.parametrize(("micro_batch", "mode"), [(None, "reduce-overhead"), (2, None)])
def test_cuda_graphs_are_asked_for_unless_the_batch_is_in_chunks(pictures, monkeypatch, micro_batch, mode):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, mode, dynamic: modes.append(mode) or function)
    with pretending():
        two_steps(stepper(pictures, "du", compile="cudagraphs", micro_batch=micro_batch))
    assert modes == [mode]
