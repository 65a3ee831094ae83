"""What goes wrong on a cluster: old cards, old drivers, small containers and killed jobs."""

import multiprocessing
import os
import time
import warnings
from dataclasses import dataclass

import pytest
import torch
from pretend_gpu import pretending
from support import build_tiny, run_tiny
from tiny_training import SMALL_ENCODER, set_up
from torch import nn

from medkdu import files
from medkdu.console import warn_once
from medkdu.data import cache
from medkdu.errors import InputError
from medkdu.methods import method_of
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.training_keys import Train
from medkdu.study.recipe_checks import require_gpu_memory
from medkdu.training import checkpoints, memory
from medkdu.training.batches import Batches
from medkdu.training.hardware import Hardware, choose_hardware
from medkdu.training.stepper import build_optimiser

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _warn_again():
    warn_once.cache_clear()


def test_sgd_survives_a_first_step_that_loss_scaling_skips(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, torch.nan))
    layer = nn.Linear(2, 1)
    start = layer.weight.detach().clone()
    optimiser = build_optimiser(layer, Train(optimizer="sgd", lr=0.1, weight_decay=0), CPU)
    scaler = torch.GradScaler("cpu")
    for value in (torch.inf, 1.0):
        optimiser.zero_grad()
        scaler.scale(layer(torch.full((2,), value)).sum()).backward()
        scaler.step(optimiser)
        scaler.update()
    torch.testing.assert_close(layer.weight.detach(), start - 0.1)


def test_a_driver_that_is_too_old_is_named(monkeypatch, capsys):
    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old (found version 12020). Update it.", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert choose_hardware(Train()).device == CPU
    assert "too old (found version 12020)). Update the driver" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"too old.*train\.device=cpu"):
        choose_hardware(Train(device="cuda"))


def test_a_v100_is_told_which_build_has_its_kernels(monkeypatch):
    def ones(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    with pretending(capability=(7, 0)), monkeypatch.context() as patch:
        patch.setattr(torch, "ones", ones)
        with pytest.raises(InputError, match=r"compute capability 7\.0.*cu126"):
            choose_hardware(Train(device="cuda"))


@pytest.mark.parametrize("recipe", ["chexpert", "imagenet100"])
def test_a_batch_that_a_card_cannot_hold_is_chunked_or_refused(recipe):
    def require(overrides):
        config = load_recipe(recipe, {"train.precision": "fp32", **overrides})
        with pretending(gib=16):
            require_gpu_memory(config, method_of(config), choose_hardware(config.train))

    require({})
    with pytest.raises(InputError, match=r"has 16\.0\. Add train\.micro_batch=auto"):
        require({"train.micro_batch": None})


@dataclass(frozen=True)
class Failing(Batches):
    """Its first batch fails while another worker is stuck on the second."""

    def __getitem__(self, key):
        if key[1] == self.rows(0)[0]:
            raise OSError("the disk is gone")
        time.sleep(60)


def test_no_worker_outlives_a_loaders_error(clean_root):
    before = set(multiprocessing.active_children())
    batches = Failing(set_up(clean_root).scans, 4, 0)
    with pytest.raises(OSError, match="the disk is gone") as kept_alive:  # as a traceback keeps the loader
        list(batches.load(range(4), Hardware(CPU, "fp32", workers=2)))
    assert set(multiprocessing.active_children()) == before, kept_alive


def test_a_small_shared_memory_gets_fewer_workers(monkeypatch, capsys):
    monkeypatch.setattr(memory, "shared_memory_bytes", lambda: 64 * 2**20)
    assert [memory.workers_that_fit(8, mib * 2**20) for mib in (1, 10, 100)] == [8, 3, 0]
    assert "--shm-size" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_costs_only_time(clean_root, tmp_path, monkeypatch, capsys):
    """Permissions do not stop root, so the writes themselves are refused."""
    settings = {"cache": tmp_path / "cache", "prior__kind": "pca", "train__epochs": 1, "eval__folds": 2}
    settings |= {"eval__targets": "age", **SMALL_ENCODER}
    build_tiny(clean_root, **settings)
    scratch_beside = files._scratch_beside

    def refused(path):
        if path.is_relative_to(tmp_path / "cache"):
            raise OSError(30, "Read-only file system")
        return scratch_beside(path)

    monkeypatch.setattr(files, "_scratch_beside", refused)
    assert run_tiny(clean_root, tmp_path / "run", **settings)["scores"]
    assert capsys.readouterr().err.count("the cache cannot be written (Read-only file system)") == 1
    assert not list((tmp_path / "cache").rglob("values.safetensors"))


def test_what_a_killed_run_left_in_the_cache_is_removed(clean_root, tmp_path):
    shard = set_up(clean_root, cache=tmp_path).scans.files[0]
    (tmp_path / "priors").mkdir()
    old, new = (tmp_path / f"priors/.{name}{files.PARTIAL}" for name in ("old", "new"))
    leftovers = [shard.with_name("no-index.npy"), shard.with_name(f".cut.npy.0{files.PARTIAL}"), old]
    for path in (*leftovers, new):
        path.write_bytes(b"half")
    os.utime(old, (0, time.time() - 2 * cache._SECONDS_UNTIL_ABANDONED))
    assert set_up(clean_root, cache=tmp_path).scans.files[0] == shard
    assert [path for path in (*leftovers, new) if path.exists()] == [new]


def test_short_epochs_are_written_by_the_clock_and_the_last_always(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_LEAST_SECONDS_APART", 3600)
    layer = nn.Linear(1, 1)
    stored = checkpoints.Checkpoints(tmp_path, layer, build_optimiser(layer, Train(), CPU), torch.GradScaler("cpu"))
    with stored.writing():
        for step in range(1, 6):
            stored.save(checkpoints.TrainState(step), can_wait=True)
    paths = [tmp_path / "checkpoint.safetensors", tmp_path / "checkpoint.previous.safetensors"]
    steps = [files.read_tensors(path)[1]["state"]["step"] for path in paths]
    assert steps == [5, 1]
