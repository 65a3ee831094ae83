"""What a long training chooses on its machine. The clock is a stand-in, so that no test depends on speed."""

import copy

import pytest
import torch
from tiny_training import SGD, set_up

from medkdu import KernelDecoupledUniformity
from medkdu.methods.contrastive import Contrastive
from medkdu.networks.encoders import build_encoder
from medkdu.recipe.training_keys import Model, Train
from medkdu.training import tuning
from medkdu.training.stepper import Stepper

LONG = 10**6


@pytest.fixture
def start(clean_root, tmp_path):
    """Return a function that begins a training of so many epochs, with a cache of its own."""
    batches = set_up(clean_root, cache=tmp_path).batches(6)
    encoder = build_encoder(Model(encoder="convnet"), batches.scans.shape)
    objective = Contrastive(encoder, torch.nn.Identity(), KernelDecoupledUniformity())

    def start(epochs, **settings):
        stepper = Stepper(
            copy.deepcopy(objective), batches, Train(**SGD, device="cpu", epochs=epochs, **settings), None
        )
        torch.testing.assert_close(stepper.objective.state_dict(), objective.state_dict(), rtol=0, atol=0)
        return stepper

    return start


def is_channels_last(objective):
    return not objective.encoder[1].conv.weight.is_contiguous()


@pytest.fixture
def clock(monkeypatch):
    """Make each pass take the seconds that a function gives for its objective. Return the list of the passes."""
    passes = []
    run_a_pass = tuning._Trials._seconds

    def use(seconds):
        def timed(trials, objective):
            passes.append(run_a_pass(trials, objective))
            return seconds(objective)

        monkeypatch.setattr(tuning._Trials, "_seconds", timed)
        return passes

    return use


@pytest.mark.parametrize(("with_the_patch", "left_out"), [(1.2, ("channels-last",)), (1.01, ()), (0.8, ())])
def test_a_long_training_goes_without_a_patch_that_clearly_loses(start, clock, with_the_patch, left_out):
    passes = clock(lambda objective: with_the_patch if is_channels_last(objective) else 1.0)
    stepper = start(LONG, compile=False)
    assert stepper.hardware.slow_patches == left_out
    assert is_channels_last(stepper.objective) == (not left_out)

    passes.clear()
    assert start(LONG, compile=False).hardware == stepper.hardware
    assert not passes


def test_a_short_training_times_nothing(start, clock):
    passes = clock(lambda objective: 1.0)
    assert not start(3).compile
    assert not passes


def test_a_patch_that_saves_memory_stays_where_the_chunk_needs_it(start, clock, monkeypatch):
    clock(lambda objective: 2.0 if is_channels_last(objective) else 1.0)
    monkeypatch.setattr(tuning, "SAVES_MEMORY", "channels-last")
    monkeypatch.setattr(tuning, "bytes_per_sample", lambda side, views, hardware: 1 if is_channels_last(side) else 2)
    monkeypatch.setattr(tuning, "activation_budget", lambda device: 8)
    monkeypatch.setattr(torch, "compile", lambda function, **options: pytest.fail("it would need that memory too"))
    stepper = start(LONG)
    assert (stepper.hardware.slow_patches, stepper.compile) == ((), False)
    monkeypatch.setattr(tuning, "activation_budget", lambda device: 12)
    assert start(LONG, compile=False).hardware.slow_patches == ("channels-last",)


@pytest.mark.parametrize(("eager", "compiled", "compiles"), [(1, 0.8, True), (1, 1.1, False), (1e-4, 1e-5, False)])
def test_only_a_training_of_hours_is_compiled_and_only_if_that_is_faster(
    start, clock, monkeypatch, eager, compiled, compiles
):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    clock(lambda objective: compiled if "encode" in vars(objective) else eager)
    assert start(LONG).compile == compiles


def test_a_training_goes_on_where_nothing_can_be_compiled(start, clock, monkeypatch, capsys):
    def fail(views):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda function, **options: fail)
    clock(lambda objective: 1.0)
    assert not start(LONG).compile
    assert "no C++ compiler" in capsys.readouterr().err

    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    clock(lambda objective: 0.5 if "encode" in vars(objective) else 1.0)
    assert start(LONG).compile, "the failure is not remembered"
