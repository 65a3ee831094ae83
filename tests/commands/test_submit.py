"""`medkdu submit` and `medkdu status`. Those that queue jobs need Slurm's and munge's programs, and root."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import slurm_cluster
from slurm_cluster import wait_for
from support import BARE, TINY, build_tiny, command, dotted, editing, table_of

import medkdu
from medkdu import InputError
from medkdu.commands.cluster import slurm
from medkdu.commands.cluster.job import tasks_of
from medkdu.commands.cluster.slurm import Partition
from medkdu.runs.folder import RunFolder
from medkdu.study.stages import stages_to_the_end
from medkdu.training.checkpoints import read_log

# One training, and no report.
ONE_FIT = dotted(BARE) | {"eval.report": False, "eval.protocol": "split", "eval.folds": None}
WITH_GPUS = [Partition("small", is_default=True, cpus=4), Partition("big", minutes=20, memory_mb=3000, has_gpus=True)]


def tasks(root, tmp_path, sweep, **keys):
    studies = {name: build_tiny(root, **keys, **own) for name, own in sweep.items()}
    found = tasks_of({name: stages_to_the_end(study, RunFolder(tmp_path / name)) for name, study in studies.items()})
    return {phase: list(map(str, own)) for phase, own in found.items() if own and phase != "prepare"}


def test_each_fit_is_a_task_and_what_runs_share_is_done_once(clean_root, tmp_path):
    alone = tasks(clean_root, tmp_path, {"": {}}, eval__folds=2)
    assert alone == {"trainings": ["fold-0", "fold-1", "all-sites", "random"], "evaluation": [""]}
    sweep = {"a": {}, "b": {"loss__t": 3}, "c": {"eval__probe": "svm"}}
    shared = tasks(clean_root, tmp_path, sweep, eval__folds=2)
    assert shared["priors"] == ["a, fold-0", "a, fold-1", "a, all-sites"]
    assert [task[0] for task in shared["trainings"]] == list("aaaabbb")
    assert shared["evaluation"] == list("abc")


def test_candidates_have_their_trials_before_the_choice(clean_root, tmp_path):
    keys = {"select": {"loss.t": [3, 4, 5]}, "eval__trial_epochs": 1, "eval__finalists": 1, "prior__kind": "pca"}
    found = tasks(clean_root, tmp_path, {"": {}}, eval__folds=2, **keys)
    assert {phase: len(own) for phase, own in found.items()} == {
        "priors": 3,
        "trials": 9,
        "choice": 1,
        "trainings": 7,
        "evaluation": 1,
    }
    assert found["trials"][1] == "candidate 2-trial, fold-0"


@pytest.fixture
def asked(monkeypatch):
    """Stands in for a cluster with GPUs, and collects the arguments of sbatch."""
    calls = []
    monkeypatch.setattr(slurm, "partitions", lambda: WITH_GPUS)
    monkeypatch.setattr(slurm, "queue", list)
    monkeypatch.setattr(slurm, "sbatch", lambda arguments: calls.append(arguments) or str(len(calls)))
    return calls


def test_only_trainings_get_gpus_and_the_recipe_comes_before_the_clusters_file(clean_root, tmp_path, asked):
    (tmp_path / "cluster.yaml").write_text("cache: scratch\ncluster: {account: lab, gpus: 8, options: '--qos long'}")
    keys = dotted(BARE) | {
        "data.root": clean_root,
        "train.device": "cuda",
        "cluster.gpus": "a100:2",
        "cluster.nodes": 3,
    }
    medkdu.submit(TINY, tmp_path / "run", keys, cluster=tmp_path / "cluster.yaml")
    prepare, train, evaluate = map(set, asked)
    assert {"--partition=big", "--gres=gpu:a100:2", "--nodes=3", "--array=0-2", "--time=20", "--mem=3000"} <= train
    for options in (prepare, evaluate):
        assert {"--partition=small", "--nodes=1", "--cpus-per-task=4", "--account=lab", "--qos", "long"} <= options
        assert not any(option.startswith("--gres") for option in options)
    assert "--dependency=afterok:2" in evaluate
    assert str(tmp_path / "scratch") in (tmp_path / "run/.jobs/submission.json").read_text()


def test_a_dry_run_writes_nothing_and_keeps_the_cache_out_of_the_home(clean_root, tmp_path, asked, monkeypatch, capsys):
    monkeypatch.delenv("MEDKDU_CACHE")
    assert (
        command("submit", TINY, f"data.root={clean_root}", "train.device=auto", "--out", tmp_path / "run", "--dry-run")
        == 0
    )
    said = capsys.readouterr().out
    assert "GPU-hours. It is a guess" in said
    assert f"The cache takes 1 MiB in {tmp_path / '.medkdu-cache'}" in said
    assert (asked, list(tmp_path.iterdir())) == ([], [])


def test_a_study_of_a_table_needs_no_training_and_no_gpu(clean_root, tmp_path, asked):
    table = table_of(clean_root)[["participant_id", "site", "age"]]
    table[["a", "b", "c"]] = np.random.default_rng(0).random((len(table), 3))
    (tmp_path / "data").mkdir()
    table.to_csv(tmp_path / "data/table.csv", index=False)
    out = medkdu.submit("table", tmp_path / "run", {"data.table": tmp_path / "data/table.csv", "eval.targets": "age"})
    assert [task["job"] for task in medkdu.status(out)["tasks"]] == ["prepare", "evaluation"]
    assert not any(option.startswith("--gres") for options in asked for option in options)


def test_without_slurm_there_is_a_clear_error(clean_root, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="login node"):
        medkdu.submit(TINY, tmp_path / "run", {"data.root": clean_root})
    with pytest.raises(InputError, match="no run's folder"):
        medkdu.status(tmp_path)


@pytest.mark.parametrize(
    ("limit", "minutes"), [("infinite", np.inf), ("30:00", 30), ("4:05:00", 245), ("2-01:00:00", 2940)]
)
def test_time_limits_are_read(limit, minutes):
    assert slurm._minutes(limit) == minutes


@pytest.fixture(scope="module")
def conf():
    if not slurm_cluster.is_available():
        pytest.skip("there is no Slurm")
    with slurm_cluster.running() as path:
        yield path


@pytest.fixture
def keys(conf, root, monkeypatch):
    """Those of a study with one training, on a cluster that is up."""
    monkeypatch.setenv("SLURM_CONF", str(conf))
    with editing(root) as table:
        table["split"] = np.where(table["site"] == "gamma", "test", "train")
    return ONE_FIT | {"data.root": root}


def ended(out):
    wait_for(lambda: not slurm.queue())
    return medkdu.status(out)


def predictions(run):
    return pd.read_csv(run / "predictions.csv")


def locally(out, keys):
    """As a job does it, without the shortcuts of the tests' own process."""
    words = [f"{key}={'null' if value is None else value}" for key, value in keys.items()]
    subprocess.run([sys.executable, "-m", "medkdu", "run", TINY, *words, "--out", out], check=True)
    return out


def test_a_sweep_ends_with_the_predictions_of_a_local_one(keys, tmp_path):
    keys |= {"sweep.loss.t": "2,4", "cluster.setup": 'echo "set up, in $SLURM_JOB_NAME"'}
    out = tmp_path / "it's a $(touch ran) `touch ran` 100%j sweep"
    medkdu.submit(TINY, out, keys)
    queued = {task.array for task in slurm.queue()}
    medkdu.submit(TINY, out, keys)
    assert {task.array for task in slurm.queue()} <= queued
    with pytest.raises(InputError, match=r"another recipe|different run"):
        medkdu.submit(TINY, out, keys | {"seed": 1})

    found = ended(out)
    assert (found["state"], len(found["tasks"])) == ("done", 6), found
    assert all("set up, in medkdu-" in Path(task["log"]).read_text() for task in found["tasks"])
    locally(tmp_path / "local", keys)
    for name in ("loss.t=2", "loss.t=4"):
        pd.testing.assert_frame_equal(predictions(out / name), predictions(tmp_path / "local" / name))
    assert (out / "sweep.csv").read_text() == (tmp_path / "local/sweep.csv").read_text()
    medkdu.submit(TINY, out, keys)
    assert not slurm.queue()


def test_a_training_outlives_its_time_limit_and_pre_emption(keys, tmp_path):
    keys |= {"train.epochs": 200, "train.save_minutes": 0}
    out = medkdu.submit(TINY, tmp_path / "run", keys)
    training = medkdu.status(out)["tasks"][1]

    def times_trained():
        log = Path(training["log"])
        return sum("  epoch" in part for part in log.read_text().split("Training train/kdu")[1:]) if log.exists() else 0

    for count, stop in enumerate((["scancel", "--batch", "--signal=USR1"], ["scontrol", "requeue"]), start=1):
        wait_for(lambda count=count: times_trained() == count)
        subprocess.run([*stop, training["id"]], check=True)
    assert ended(out)["state"] == "done"
    assert Path(training["log"]).read_text().count("stopped by a signal, and saved") == 2
    pd.testing.assert_frame_equal(predictions(out), predictions(locally(tmp_path / "local", keys)))


def test_a_failed_task_cancels_what_waits_and_only_that_is_done_again_on_two_nodes(keys, tmp_path, capsys):
    keys |= {"eval.skip": "prior,raw,demographics"}
    fails = 'if [[ $SLURM_JOB_NAME-$SLURM_ARRAY_TASK_ID = *trainings-0 ]]; then echo "no such module"; false; fi'
    found = ended(out := medkdu.submit(TINY, tmp_path / "run", keys | {"cluster.setup": fails}))
    assert [task["state"] for task in found["tasks"]] == ["done", "failed", "done", "cancelled"]
    assert (found["state"], "no such module" in "".join(capsys.readouterr())) == ("failed", True)

    found = ended(
        medkdu.submit(TINY, out, keys | {"cluster.nodes": 2, "cluster.setup": "export GLOO_SOCKET_IFNAME=lo"})
    )
    assert (found["state"], [task["work"] for task in found["tasks"]]) == ("done", ["", "train", ""]), found
    assert read_log(out / "fits/train/kdu")[0]["processes"] == 2


def test_what_slurm_refuses_leaves_no_job(keys, tmp_path):
    with pytest.raises(InputError, match=r"Slurm refused.*Nothing is queued"):
        medkdu.submit(TINY, tmp_path / "run", keys | {"cluster.partition": "absent"})
    assert ended(tmp_path / "run")["state"] != "done"
