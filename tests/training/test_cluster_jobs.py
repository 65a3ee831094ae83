"""A study as a cluster runs it: in jobs that are warned, killed, run side by side or left without disk."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from launching import free_port, torchrun
from support import TINY, command, same_tensors
from tiny_training import set_up, untrained
from toy_objectives import CHECKPOINT

from medkdu.data.feature_matrix import Features
from medkdu.training import embedding
from medkdu.training.checkpoints import load_weights, read_log

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def study(clean_root):
    keys = ["model.encoder=sfcn", "model.options.channels=8,8,16", "prior.kind=pca", "eval.targets=age"]
    return ["run", TINY, f"data.root={clean_root}", *keys]


@pytest.fixture(scope="module")
def undisturbed(study, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    assert command(*study, "--out", out) == 0
    return out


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
    config, scans, *_ = set_up(clean_root)
    encoder = untrained(config)
    load_weights(out / "model/encoder.safetensors", encoder)
    stored = Features.load(out / "fits/all-sites/embedding.safetensors")
    assert stored.ids == scans.cohort.ids.tolist()
    np.testing.assert_allclose(stored.values, embedding.embed(encoder, scans, config.train, ""), atol=1e-5)


def test_a_full_disk_loses_nothing(study, undisturbed, tmp_path, monkeypatch, capsys):
    def fsync(_):
        if (tmp_path / "fits/fold-1/kdu" / CHECKPOINT).exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    words = [*study, "--out", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync)
        assert command(*words) == 1
    assert "No space left on device). Nothing is lost" in capsys.readouterr().err
    assert command(*words) == 0
    assert (tmp_path / "predictions.csv").read_text() == (undisturbed / "predictions.csv").read_text()


def test_folds_run_as_separate_jobs_into_one_study(study, undisturbed, tmp_path, capsys):
    words = [*study, "--out", tmp_path]
    with FileLock(tmp_path / ".lock-fold-0"):
        statuses = [command(*words, *fold) for fold in (["--fold", "2"], ["--fold", "0"], [], ["--fold", "9"])]
    assert statuses == [0, 2, 2, 2]
    assert [path.name for path in (tmp_path / "fits").iterdir()] == ["fold-2"]
    capsys.readouterr()
    assert command(*words) == 0
    assert "Training fold-2" not in capsys.readouterr().err
    assert same_tensors(tmp_path / "model/encoder.safetensors", undisturbed / "model/encoder.safetensors")
    assert (tmp_path / "predictions.csv").read_text() == (undisturbed / "predictions.csv").read_text()


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(clean_root, tmp_path):
    script = [sys.executable, TESTS / "kill_at_random.py", clean_root, tmp_path, "20"]
    done = subprocess.run(
        script, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) >= 20
    for killed in tmp_path.glob("killed-*/run"):
        assert same_tensors(killed / "model/encoder.safetensors", tmp_path / "alone/run/model/encoder.safetensors")
        assert (killed / "predictions.csv").read_text() == (tmp_path / "alone/run/predictions.csv").read_text()
