import copy
import gc

import pytest
import torch
from support import same_tensors
from tiny_training import set_up
from torch import nn
from torch.profiler import ProfilerActivity, profile
from toy_objectives import CHECKPOINT, contrastive, gradient, settings

from medkdu.losses.uniformity import KernelDecoupledUniformity
from medkdu.methods.contrastive import Contrastive
from medkdu.networks.encoders import build_encoder
from medkdu.networks.layout import Layout, child_names, declare, layout_of
from medkdu.recipe.training_keys import Model
from medkdu.seeds import seeded
from medkdu.training import activations
from medkdu.training.activations import bytes_per_sample, recompute_activations, recomputing_pays
from medkdu.training.hardware import choose_hardware
from medkdu.training.loop import train

HARDWARE = choose_hardware(settings())


def with_encoder(name, shape):
    encoder = build_encoder(Model(encoder=name), shape)
    return Contrastive(encoder, nn.Linear(layout_of(encoder).width, 8), KernelDecoupledUniformity())


def deep(depth=6, foreign=False):
    """Equal blocks. Recomputing six saves over half of the memory, and recomputing one saves none."""
    with seeded(0):
        blocks = [
            nn.Sequential(nn.Conv3d(channels, 4, 3, padding=1), nn.BatchNorm3d(4), nn.Tanh(), nn.Tanh(), nn.Tanh())
            for channels in [1] + [4] * (depth - 1)
        ]
        encoder = nn.Sequential(nn.Sequential(*blocks), nn.Flatten())
        declare(encoder, Layout(blocks=child_names(encoder, "0"), foreign=foreign))
        return Contrastive(encoder, nn.Linear(4 * 8**3, 8), KernelDecoupledUniformity(sigma=1.0))


def recomputed(objective):
    objective = copy.deepcopy(objective)
    recompute_activations(objective)
    return objective


def allocated_at_the_peak(objective, views):
    """Return what torch's allocator held at most, by the profiler's record."""
    objective = copy.deepcopy(objective)
    gc.collect()  # or what is left of an earlier pass is freed during this one
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        objective.encode(views.clone()).sum().backward()
    events = [event for event in record.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("depth", [1, 6])
def test_a_sample_takes_what_the_allocator_shows(depth, checkpointing):
    objective = recomputed(deep(depth)) if checkpointing else deep(depth)
    views = torch.randn(8, 2, 1, 16, 16, 16)
    growth = (allocated_at_the_peak(objective, views) - allocated_at_the_peak(objective, views[:4])) / 4
    assert bytes_per_sample(objective, views, HARDWARE) == pytest.approx(growth, rel=0.35)


def test_weights_and_their_gradients_are_no_part_of_a_sample():
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 4096), nn.Linear(4096, 64))
    objective = Contrastive(encoder, nn.Identity(), KernelDecoupledUniformity())
    views = torch.randn(2, 2, 1, 8, 8)
    hidden_bytes = 2 * 4096 * 4
    for precision in ("fp32", "bf16"):
        assert bytes_per_sample(objective, views, choose_hardware(settings(precision=precision))) < 3 * hidden_bytes
    assert hidden_bytes <= bytes_per_sample(objective.requires_grad_(False), views, HARDWARE) < 2 * hidden_bytes


def test_chunks_move_the_running_mean_as_one_batch_does():
    views = torch.randn(12, 2, 1, 8, 8, 8)
    whole, chunked = (gradient(contrastive(), views, micro_batch=size)[0].encoder[1] for size in (None, 3))
    torch.testing.assert_close(chunked.running_mean, whole.running_mean)


@pytest.mark.parametrize("name", ["convnet", "resnet18", "densenet121"])
def test_recomputed_activations_change_neither_gradient_nor_statistics(name):
    with seeded(0):
        objective = with_encoder(name, (1, 64, 64))
        views = torch.randn(4, 2, 1, 64, 64)
    plain, expected = gradient(objective, views)
    again, found = gradient(recomputed(objective), views)
    torch.testing.assert_close((found, again.state_dict()), (expected, plain.state_dict()))


@pytest.mark.parametrize("name", ["resnet18", "densenet121"])  # the small CNN's peak lies within its first block
def test_recomputed_activations_take_less_memory(name):
    objective = with_encoder(name, (1, 64, 64))
    views = torch.zeros(2, 2, 1, 64, 64)
    assert bytes_per_sample(objective, views, HARDWARE) > 1.4 * bytes_per_sample(recomputed(objective), views, HARDWARE)


@pytest.mark.parametrize(
    ("fitting", "samples", "pays"),
    [
        (64, 64, False),  # it fits as it is
        (48, 64, True),  # it then fits whole
        (4, 1024, True),  # its chunks are small
        (48, 1024, False),  # its chunks are large enough
    ],
)
def test_recomputing_pays_for_a_whole_batch_or_larger_chunks(fitting, samples, pays, monkeypatch):
    views = torch.randn(2, 2, 1, 8, 8, 8)
    each = bytes_per_sample(deep(), views, HARDWARE)
    monkeypatch.setattr(activations, "activation_budget", lambda _: (fitting + 0.5) * each)
    assert recomputing_pays(deep(), views, samples, HARDWARE) is pays
    assert not recomputing_pays(deep(foreign=True), views, samples, HARDWARE)
    assert not recomputing_pays(contrastive(), views, 10**6, HARDWARE)  # which has no blocks to save on


def test_a_smaller_machine_trains_the_same_encoder(clean_root, tmp_path, monkeypatch):
    batches = set_up(clean_root).batches(12)
    train(deep(), batches, settings(epochs=1), tmp_path / "large")
    each = bytes_per_sample(deep(), batches.two_samples(), HARDWARE)
    monkeypatch.setattr(activations, "activation_budget", lambda _: 8 * each)
    train(deep(), batches, settings(epochs=1, micro_batch="auto"), tmp_path / "small")
    assert same_tensors(tmp_path / "small" / CHECKPOINT, tmp_path / "large" / CHECKPOINT)


def test_a_resumed_training_keeps_recomputing_for_its_chunks(clean_root, tmp_path, monkeypatch):
    batches = set_up(clean_root).batches(12)
    each = bytes_per_sample(deep(), batches.two_samples(), HARDWARE)
    monkeypatch.setattr(activations, "_ENOUGH_FOR_BATCH_NORM", 4)
    for epochs, fitting in [(1, 3.9), (2, 4.1)]:  # a new training would not recompute with the second
        monkeypatch.setattr(activations, "activation_budget", lambda _, fitting=fitting: fitting * each)
        monkeypatch.setattr(activations, "free_memory", lambda fitting=fitting: 2 * fitting * each)
        history = train(deep(), batches, settings(epochs=epochs, micro_batch="auto"), tmp_path)
    first, last = history
    assert first["checkpointing"] == last["checkpointing"] == 1
    assert 6 < first["micro_batch"] == last["micro_batch"] < 12
