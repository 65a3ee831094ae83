"""A study as a cluster runs it: in jobs that are warned, killed, run side by side or left without disk."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from support import TINY, command, run_bare, same_tensors
from toy_objectives import CHECKPOINT

import medkdu
from medkdu.training import activations, distributed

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


def test_a_run_says_when_memory_has_split_its_batch(clean_root, tmp_path, monkeypatch):
    def warnings(name):
        return " ".join(run_bare(clean_root, tmp_path / name, train__micro_batch="auto")["warnings"])

    assert "batch norm" not in warnings("whole")
    monkeypatch.setattr(activations, "activation_budget", lambda device: 1)
    assert "batch norm saw at most 2 samples" in warnings("split")


def test_another_node_waits_for_a_file_that_it_cannot_see_yet(monkeypatch):
    monkeypatch.setattr(distributed, "rank", lambda: 1)
    monkeypatch.setattr(distributed.time, "sleep", lambda seconds: None)
    looks = iter([False, False, True, "never asked"])
    distributed.wait_for_files(looks.__next__)
    assert next(looks) == "never asked"
    monkeypatch.setattr(distributed, "_SECONDS_FOR_A_NEW_FILE", 0)
    with pytest.raises(medkdu.TrainingError, match="all nodes share"):
        distributed.wait_for_files(lambda: False)


def test_a_run_without_a_report_is_finished_and_gets_one_later(clean_root, tmp_path):
    results = run_bare(clean_root, tmp_path / "run", eval__report=False)
    assert not any((tmp_path / "run" / name).exists() for name in ("report.html", "figures"))
    before = (tmp_path / "run/results.json").stat().st_mtime_ns
    assert run_bare(clean_root, tmp_path / "run", eval__report=False) == results
    assert (tmp_path / "run/results.json").stat().st_mtime_ns == before
    assert medkdu.report(tmp_path / "run", tmp_path / "report").is_file()
    run_bare(clean_root, tmp_path / "run")
    assert (tmp_path / "run/report.html").is_file()
