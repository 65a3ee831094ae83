"""A run that takes stages from another trains less, and equals one from scratch."""

import shutil
from collections import Counter

import pytest
from support import TINY, command, editing, run_tiny, same_tensors, snapshot, write_cohort

import medkdu
from medkdu.evaluation import sources
from medkdu.training.stepper import Stepper

QUICK = {"prior.kind": "pca", "eval.folds": 2, "eval.targets": "diagnosis"}


@pytest.fixture
def steps(monkeypatch):
    """Counts the training steps, by objective."""
    counts, take_step = Counter(), Stepper.__call__

    def counting(self, *given):
        counts[type(self.objective).__name__] += 1
        return take_step(self, *given)

    monkeypatch.setattr(Stepper, "__call__", counting)
    return counts


@pytest.fixture
def study(root, tmp_path, monkeypatch):
    """Runs the tiny study. Each run has a cache of its own, so that no prior comes from there."""

    def run(name, keys, reuse=()):
        overrides = {"data.root": root, "cache": tmp_path / "caches" / name, **keys}
        medkdu.run(TINY, tmp_path / name, overrides, reuse=reuse)
        return tmp_path / name

    return run


def assert_same_results(first, second):
    assert (first / "predictions.csv").read_text() == (second / "predictions.csv").read_text()
    assert same_tensors(first / "model/encoder.safetensors", second / "model/encoder.safetensors")


def test_another_target_label_or_read_out_trains_nothing(study, root, finished, steps, tmp_path):
    old = shutil.copytree(finished, tmp_path / "old")
    before = snapshot(old)
    with editing(root) as table:
        table.loc[3, "age"] = "33"
    keys = {"eval.targets": "age,sex", "eval.resamples": 300, "model.layers": 2, "model.grid": 2}
    reused = study("reused", keys, reuse=old)
    assert (steps, snapshot(old)) == ({}, before)
    shutil.rmtree(old)
    assert (reused / "figures/training.svg").exists()
    assert_same_results(reused, study("fresh", keys))
    assert steps["Contrastive"] > 0


def test_more_epochs_continue_and_fewer_or_a_cosine_schedule_do_not(study, steps, capsys):
    short = study("short", QUICK | {"train.epochs": 1})
    one_epoch = steps.pop("Contrastive")
    longer = study("longer", QUICK | {"train.epochs": 3}, reuse=short)
    assert steps.pop("Contrastive") == 2 * one_epoch
    assert_same_results(longer, study("fresh", QUICK | {"train.epochs": 3}))

    steps.clear()
    study("fewer", QUICK | {"train.epochs": 2}, reuse=longer)
    assert steps.pop("Contrastive") == 2 * one_epoch
    cosine = study("cosine", QUICK | {"train.epochs": 1, "train.schedule": "cosine"})
    steps.clear()
    capsys.readouterr()
    study("longer cosine", QUICK | {"train.epochs": 2, "train.schedule": "cosine"}, reuse=cosine)
    assert steps.pop("Contrastive") == 2 * one_epoch
    assert "only under a constant or step schedule" in capsys.readouterr().err


def test_a_changed_prior_value_retrains_only_the_fits_that_hold_it(study, root, capsys):
    keys = {"prior.kind": "columns", "prior.columns": "volume", "eval.targets": "diagnosis"}
    old = study("old", keys)
    with editing(root) as table:
        table.loc[0, "volume"] = "1700"
    new = study("new", keys, reuse=old)
    assert "no training to reuse for fold-1, fold-2, all-sites" in capsys.readouterr().err
    encoders = [f"fits/{fit}/encoder.safetensors" for fit in ("fold-0", "fold-1", "fold-2", "all-sites")]
    assert [same_tensors(old / path, new / path) for path in encoders] == [True, False, False, False]


@pytest.mark.parametrize("keys", [{"method": "supervised"}, {"eval.finetune_epochs": 1}])
def test_training_on_labels_follows_the_labels(study, root, steps, keys):
    keys = QUICK | keys
    old = study("old", keys)
    steps.clear()
    study("same labels", keys | {"eval.covariates": "sex"}, reuse=old)
    assert steps == {}
    with editing(root) as table:
        table.loc[[0, 12, 24], "diagnosis"] = "patient"
    corrected = study("corrected", keys, reuse=old)
    assert set(steps) <= {"Supervised", "FineTuned"}
    assert_same_results(corrected, study("fresh", keys))


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"loss.share": 0.5},
        {"prior.whiten": True},
        {"prior.dim": 3},
        {"prior.remove": "volume"},
        {"augment": [{"Flip": {"axes": 0}}]},
        {"train.lr": 0.01},
        {"model.head_out": 4},
        {"image.normalise": "none"},
        {"method": "yaware"},
    ],
)
def test_a_change_to_the_training_is_never_taken_for_the_old_one(clean_root, tmp_path, change):
    def pretrain(name, keys, **options):
        keys = QUICK | {"data.root": clean_root} | keys
        return medkdu.pretrain(TINY, tmp_path / name, keys, fold=0, **options) / "fits/fold-0/encoder.safetensors"

    old = pretrain("old", {})
    assert not same_tensors(old, pretrain("new", change, reuse=tmp_path / "old"))


def test_a_pretraining_serves_a_study_with_that_pretraining_cohort(study, tmp_path, steps):
    healthy = write_cohort(tmp_path / "healthy", {"far": (14, 0)}, prefix="h", seed=1)
    alone = medkdu.pretrain(TINY, tmp_path / "alone", {"data.root": healthy, "eval.targets": None})
    steps.clear()
    reused = study("reused", {"pretrain_data.root": healthy}, reuse=alone)
    assert steps == {}
    assert_same_results(reused, study("fresh", {"pretrain_data.root": healthy}))


def test_a_sweep_shares_its_stages(study, steps):
    study("one", QUICK)
    once = steps.pop("Contrastive")
    study("sweep", QUICK | {"sweep.eval.standardise": "true,false", "sweep.train.epochs": "1,2"})
    assert steps == {"Contrastive": once}


def test_an_evaluation_goes_on_where_it_was_stopped(clean_root, finished, tmp_path, monkeypatch):
    fitted, fit_on = [], sources.fit_on

    def stop_once(*given):
        fitted.append(given)
        if len(fitted) == 15:
            raise KeyboardInterrupt
        return fit_on(*given)

    monkeypatch.setattr(sources, "fit_on", stop_once)
    with pytest.raises(KeyboardInterrupt):
        run_tiny(clean_root, tmp_path)
    run_tiny(clean_root, tmp_path)
    assert (
        len(fitted) == 3 * 5 * 2 + 2 + 1
    )  # folds, models and targets, the saved model's, and the one that was stopped
    for name in ("predictions.csv", "results.json"):
        assert (tmp_path / name).read_bytes() == (finished / name).read_bytes()
    assert same_tensors(tmp_path / "probes/fold-0.safetensors", finished / "probes/fold-0.safetensors")
    assert not (tmp_path / "evaluating").exists()


def test_the_refusal_of_a_folder_offers_reuse_and_what_is_no_run_is_refused(clean_root, finished, tmp_path, capsys):
    words = ["run", TINY, f"data.root={clean_root}", "eval.targets=age"]
    assert command(*words, "--out", finished) == 2
    assert f"--reuse {finished}" in capsys.readouterr().err
    assert command(*words, "--reuse", finished / "model", "--out", tmp_path / "new") == 2
    assert "set model.weights" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
