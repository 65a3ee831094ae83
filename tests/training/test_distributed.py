"""Two CPU processes on loopback."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from launching import free_port, torchrun
from support import TINY, build_tiny, command, same_tensors, tiny
from two_processes import CASES, gradient

from medkdu.data.feature_matrix import Features
from medkdu.networks.from_recipe import random_network
from medkdu.training import embedding
from medkdu.training.checkpoints import load_weights, read_log

TESTS = Path(__file__).parents[1]


def test_two_processes_have_the_gradient_of_one(clean_root, tmp_path):
    torchrun(TESTS / "two_processes.py", clean_root, tmp_path)
    for case, first, second in zip(CASES, *(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True):
        loss, expected = gradient(clean_root, case[0], None)
        assert torch.equal(first[1], second[1]), case
        assert first[0].item() == pytest.approx(loss.item(), rel=1e-5), case
        assert (first[1] - expected).norm() < 1e-5 * expected.norm(), case


@pytest.mark.slow
def test_a_slurm_job_saves_on_its_warning_and_the_next_one_finishes(clean_root, tmp_path):
    stand_ins = {
        "srun": f'echo $$ > {tmp_path}/pid; exec "$@"',
        "scancel": f"kill -TERM $(cat {tmp_path}/pid)",
        "scontrol": f'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" > {tmp_path}/asked; fi',
        "torchrun": f'exec {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n", "SLURM_NNODES": "1", "SLURM_GPUS_PER_NODE": "2"}
    job |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": free_port()}
    out = tmp_path / "run"
    words = [
        "run",
        TINY,
        f"data.root={clean_root}",
        "train.epochs=12",
        "eval.folds=2",
        "eval.targets=age",
        "--out",
        out,
    ]
    with subprocess.Popen(
        [TESTS.parent / "examples/slurm.sh", *words], env=os.environ | job, stderr=subprocess.PIPE, text=True
    ) as batch:
        while batch.poll() is None and not (out / "fits/fold-0/kdu/metrics.csv").exists():
            time.sleep(0.01)
        batch.send_signal(signal.SIGUSR1)
        assert "stopped by a signal, and saved at step" in batch.communicate(timeout=120)[1]
    assert (tmp_path / "asked").read_text() == "requeue 7\n"

    assert torchrun("-m", "medkdu", *words).stdout.count("Report, with") == 1
    assert [row["processes"] for row in read_log(out / "fits/fold-0/kdu")] == [2] * 12
    encoder, plan = random_network(tiny()), build_tiny(clean_root)
    load_weights(out / "model/encoder.safetensors", encoder)
    stored = Features.load(out / "fits/all-sites/embedding.safetensors")
    assert stored.ids == plan.data.cohort.ids.tolist()
    np.testing.assert_allclose(
        stored.values, embedding.embed(encoder, plan.data.scans, plan.config.train, ""), atol=1e-5
    )


def test_folds_run_as_separate_jobs_into_one_study(clean_root, finished, tmp_path, capsys):
    words = ["run", TINY, f"data.root={clean_root}", "--out", tmp_path]
    with FileLock(tmp_path / ".lock-fold-0"):
        assert [command(*words, *fold) for fold in (["--fold", "2"], ["--fold", "0"], [], ["--fold", "9"])] == [
            0,
            2,
            2,
            2,
        ]
    assert [path.name for path in (tmp_path / "fits").iterdir()] == ["fold-2"]
    capsys.readouterr()
    assert command(*words) == 0
    assert "Training fold-2" not in capsys.readouterr().err
    assert same_tensors(tmp_path / "model/encoder.safetensors", finished / "model/encoder.safetensors")
    assert (tmp_path / "predictions.csv").read_text() == (finished / "predictions.csv").read_text()
