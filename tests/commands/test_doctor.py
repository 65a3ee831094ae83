"""`medkdu doctor`, on this CPU and on a pretend GPU with faults planted in it."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from pretend_gpu import pretending
from support import command

import medkdu
from medkdu.commands import bench, doctor
from medkdu.networks import patches
from medkdu.training import memory


@pytest.fixture(autouse=True)
def _small_work(monkeypatch):
    monkeypatch.setattr(doctor, "SHAPES", {"2D": (3, 32, 32), "3D": (1, 32, 32, 32)})
    monkeypatch.setattr(doctor, "Model", partial(doctor.Model, options={"width": 8}))
    monkeypatch.setattr(doctor, "check_patches", lambda device: doctor.Finding("skipped", "It has its own test."))
    monkeypatch.setattr(bench, "matmul_rate", lambda hardware: 100.0)
    monkeypatch.setattr(doctor, "_TIMED_ON_A_CPU", {"cifar10-cpu": 4})
    monkeypatch.setattr(doctor, "_TIMED_ON_A_GPU", {})


def statuses(report):
    return {name: check["status"] for name, check in report["checks"].items()}


def test_a_sound_machine_passes_and_the_file_is_never_written_over(tmp_path):
    out = tmp_path / "doctor.json"
    assert command("doctor", "--out", out) == 0
    written = out.read_text()
    report = json.loads(written)
    assert report["passed"]
    assert report["checks"]["Speed of cifar10-cpu"]["figures"]["views_per_second"] > 0
    assert any(name.startswith("Gradient on") and status == "passed" for name, status in statuses(report).items())
    assert str(tmp_path) not in written

    assert command("doctor", "--out", out) != 0
    assert out.read_text() == written


def test_a_gpu_is_checked_in_each_precision(tmp_path):
    with pretending():
        found = statuses(medkdu.doctor(tmp_path / "doctor.json"))
    assert [found[f"Gradient on cuda in {precision}"] for precision in ("fp32", "fp16", "bf16")] == ["passed"] * 3
    assert (found["Driver"], found["Gradient on two GPUs"]) == ("passed", "skipped")


@pytest.mark.parametrize("wrong", [torch.zeros_like, lambda gradient: gradient * torch.nan])
def test_a_wrong_gradient_on_the_device_fails(tmp_path, monkeypatch, wrong):
    backpropagate = doctor.backpropagate

    def faulty(objective, *rest):
        first = next(objective.parameters())
        if first.is_cuda:
            first.register_hook(wrong)
        return backpropagate(objective, *rest)

    monkeypatch.setattr(doctor, "backpropagate", faulty)
    with pretending(capability=(7, 0)):
        assert command("doctor", "--out", tmp_path / "doctor.json") == 1
    report = json.loads((tmp_path / "doctor.json").read_text())
    assert not report["passed"]
    assert statuses(report)["Gradient on cuda in fp32"] == statuses(report)["Gradient on cuda in fp16"] == "failed"


def test_a_faster_layer_that_is_wrong_fails(monkeypatch):
    monkeypatch.undo()
    assert doctor.check_patches("cpu").status == "passed"
    monkeypatch.setattr(patches._Halve, "apply", lambda maps: maps[(..., *[slice(1, None, 2)] * (maps.ndim - 2))])
    assert doctor.check_patches("cpu").status == "failed"


@pytest.mark.slow
def test_two_processes_that_keep_their_own_batch_statistics_fail(monkeypatch):
    """As those on a CPU do."""
    monkeypatch.undo()  # the two processes build the network at its own size
    finding = doctor.check_two_processes("cpu")
    assert finding.status == "failed"
    assert "It differs from plain fp32" in finding.message


def test_a_gpu_beside_a_build_for_cpus_is_found(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 550.54, 15360 MiB'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    finding = doctor.check_driver()
    assert (finding.status, finding.figures) == ("failed", {"nvidia_smi": ["Tesla T4, 550.54, 15360 MiB"]})
    assert "a build for CPUs" in finding.message


def test_a_check_that_raises_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "check_driver", lambda: 1 / 0)
    monkeypatch.setattr(memory, "shared_memory_bytes", lambda: 64 * 2**20)
    monkeypatch.setattr(doctor, "_TIMED_ON_A_CPU", {})
    found = statuses(medkdu.doctor(tmp_path / "doctor.json"))
    assert (found["Driver"], found["Shared memory"]) == ("failed", "warning")


def test_the_papers_steps_are_timed_without_the_large_libraries():
    script = """
import sys
sys.modules.update(dict.fromkeys(["SimpleITK", "deepbet", "nilearn", "onnx", "onnxruntime", "onnxscript"]))
from medkdu.commands import bench, doctor
bench.matmul_rate = lambda hardware: 100.0
for name in ("bipolar", "chexpert"):
    small = {"image.shape": 32, "image.resize": None, "train.batch_size": 2, "model.encoder": "convnet"}
    print(bench.bench(doctor.load_recipe(name, small), steps=1, warmup=0)["input"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[1, 32, 32, 32]\n[1, 32, 32]\n", done.stderr
