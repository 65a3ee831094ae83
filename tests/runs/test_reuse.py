"""A run that takes stages from another trains less, and equals one from scratch."""

import shutil
from collections import Counter

import numpy as np
import pytest
from support import (
    TINY,
    build_tiny,
    command,
    editing,
    run_tiny,
    same_tensors,
    snapshot,
    stored_fit,
    with_figures,
    write_cohort,
    zero,
)

import medkdu
from medkdu.data.cache import cache_folder
from medkdu.evaluation import feature_source
from medkdu.files import read_json, write_json
from medkdu.runs.folder import ENCODER, PRIOR_OF_TRAINING_SCANS
from medkdu.training.checkpoints import read_log
from medkdu.training.stepper import Stepper

QUICK = {
    "prior.kind": "pca",
    "eval.folds": 2,
    "eval.targets": "diagnosis",
    "eval.skip": "random,prior,raw,demographics",
}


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
def study(root, tmp_path):
    """Runs the tiny study, or one of its steps. No prior comes from the cache."""

    def run(name, keys, reuse=(), step=medkdu.run):
        shutil.rmtree(tmp_path / "cache/priors", ignore_errors=True)
        step(TINY, tmp_path / name, {"data.root": root, "cache": tmp_path / "cache", **keys}, reuse=reuse)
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
    keys = {"eval.targets": "age,sex", "model.layers": 2, "model.grid": 2}
    keys["eval.skip"] = "raw,demographics"
    with with_figures():
        reused = study("reused", keys, reuse=old)
    assert (steps, snapshot(old)) == ({}, before)
    shutil.rmtree(old)
    assert (reused / "figures/training.svg").exists()
    assert_same_results(reused, study("fresh", keys))
    assert steps["Contrastive"] > 0


def test_more_epochs_continue_and_fewer_or_a_cosine_schedule_do_not(study, steps, capsys):
    short = study("short", QUICK | {"train.epochs": 1}, step=medkdu.pretrain)
    one_epoch = steps.pop("Contrastive")
    longer = study("longer", QUICK | {"train.epochs": 3}, reuse=short)
    assert steps.pop("Contrastive") == 2 * one_epoch
    assert_same_results(longer, study("fresh", QUICK | {"train.epochs": 3}))

    steps.clear()
    study("fewer", QUICK | {"train.epochs": 2}, reuse=longer, step=medkdu.pretrain)
    assert steps.pop("Contrastive") == 2 * one_epoch
    cosine = study("cosine", QUICK | {"train.epochs": 1, "train.schedule": "cosine"}, step=medkdu.pretrain)
    steps.clear()
    capsys.readouterr()
    study("longer cosine", QUICK | {"train.epochs": 2, "train.schedule": "cosine"}, reuse=cosine, step=medkdu.pretrain)
    assert steps.pop("Contrastive") == 2 * one_epoch
    assert "only under a constant or step schedule" in capsys.readouterr().err


def test_a_changed_prior_value_retrains_only_the_fits_that_hold_it(study, root, capsys):
    keys = {"prior.kind": "columns", "prior.columns": "volume", "train.epochs": 1}
    old = study("old", keys, step=medkdu.pretrain)
    with editing(root) as table:
        table.loc[0, "volume"] = "1700"
    new = study("new", keys, reuse=old, step=medkdu.pretrain)
    assert "no training to reuse for fold-1, fold-2, all-sites" in capsys.readouterr().err
    encoders = [f"fits/{fit}/encoder.safetensors" for fit in ("fold-0", "fold-1", "fold-2", "all-sites")]
    assert [same_tensors(old / path, new / path) for path in encoders] == [True, False, False, False]


@pytest.mark.parametrize("keys", [{"method": "supervised"}, {"eval.finetune_epochs": 1}])
def test_training_on_labels_follows_the_labels(study, root, steps, keys):
    with editing(root) as table:
        table["split"] = ["train", "train", "test"] * 12
    keys = QUICK | keys | {"train.epochs": 1, "eval.protocol": "split", "eval.folds": None}
    old = study("old", keys)
    steps.clear()
    study("same labels", keys | {"eval.covariates": "sex"}, reuse=old)
    assert steps == {}
    with editing(root) as table:
        table.loc[[0, 12, 24], "diagnosis"] = "patient"
    corrected = study("corrected", keys, reuse=old)
    assert set(steps) <= {"Supervised", "FineTuned"}
    assert_same_results(corrected, study("fresh", keys))


@pytest.fixture(scope="module")
def one_fold(clean_root, tmp_path_factory):
    return medkdu.pretrain(TINY, tmp_path_factory.mktemp("one-fold"), QUICK | {"data.root": clean_root}, fold=0)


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
def test_a_change_to_the_training_is_never_taken_for_the_old_one(clean_root, one_fold, tmp_path, change):
    new = medkdu.pretrain(TINY, tmp_path, QUICK | {"data.root": clean_root} | change, fold=0, reuse=one_fold)
    assert not same_tensors(one_fold / "fits/fold-0" / ENCODER, new / "fits/fold-0" / ENCODER)


def test_a_pretraining_serves_a_study_with_that_pretraining_cohort(study, tmp_path, steps):
    healthy = write_cohort(tmp_path / "healthy", {"far": (14, 0)}, prefix="h", seed=1)
    alone = medkdu.pretrain(TINY, tmp_path / "alone", {"data.root": healthy, "eval.targets": None})
    steps.clear()
    keys = {"pretrain_data.root": healthy, "eval.targets": "age", "eval.skip": "raw,demographics"}
    reused = study("reused", keys, reuse=alone)
    assert steps == {}
    assert_same_results(reused, study("fresh", keys))


def test_a_sweep_shares_its_stages(study, steps):
    study("one", QUICK, step=medkdu.pretrain)
    once = steps.pop("Contrastive")
    study("sweep", QUICK | {"sweep.eval.standardise": "true,false", "sweep.train.epochs": "1,2"}, step=medkdu.embed)
    assert steps == {"Contrastive": once}


def test_an_evaluation_goes_on_where_it_was_stopped(clean_root, finished, tmp_path, monkeypatch):
    fitted, fit_on = [], feature_source.fit_on

    def stop_once(*given):
        fitted.append(given)
        if len(fitted) == 15:
            raise KeyboardInterrupt
        return fit_on(*given)

    monkeypatch.setattr(feature_source, "fit_on", stop_once)
    with pytest.raises(KeyboardInterrupt):
        medkdu.run(TINY, tmp_path, {"data.root": clean_root}, reuse=finished)
    run_tiny(clean_root, tmp_path)
    # Folds, models and targets, then the saved model's, and the one that was stopped.
    assert len(fitted) == 3 * 5 * 2 + 2 + 1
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


def test_a_damaged_file_is_named_and_not_copied(clean_root, one_fold, tmp_path, capsys, monkeypatch):
    old = shutil.copytree(one_fold, tmp_path / "old")
    zero(old / "fits/fold-0" / ENCODER)
    monkeypatch.setattr("medkdu.study.run.run_stages", lambda stages, store: None)
    new = medkdu.pretrain(TINY, tmp_path / "new", QUICK | {"data.root": clean_root}, fold=0, reuse=old)
    assert f"{old / 'fits/fold-0' / ENCODER} is damaged" in capsys.readouterr().err
    assert [(new / "fits/fold-0" / name).exists() for name in (PRIOR_OF_TRAINING_SCANS, ENCODER)] == [True, False]


def test_a_run_without_keys_is_refused_with_the_way_forward(clean_root, one_fold, tmp_path):
    old = shutil.copytree(one_fold, tmp_path / "old")
    (old / "stages.json").unlink()
    with pytest.raises(medkdu.InputError, match=r"no stages\.json.*move its results\.json aside"):
        medkdu.run(TINY, tmp_path / "new", {"data.root": clean_root}, reuse=old)
    # Scoring it again would be refused, so that is not advised.
    write_json(old / "run.json", read_json(old / "run.json") | {"revision": 0})
    with pytest.raises(medkdu.InputError, match=r"has since been corrected\. Leave out --reuse, to train anew\.$"):
        medkdu.run(TINY, tmp_path / "new", {"data.root": clean_root}, reuse=old)


@pytest.mark.parametrize("name", [PRIOR_OF_TRAINING_SCANS, "vae/checkpoint.safetensors"])
def test_a_damaged_cached_prior_is_computed_again(clean_root, tmp_path, capsys, name):
    study = build_tiny(clean_root)
    first = stored_fit(study, tmp_path / "first", step="prior").training_prior()
    (file,) = cache_folder(study.config).glob(f"priors/*/{name}")
    zero(file, file.stat().st_size - 256)
    second = stored_fit(study, tmp_path / "second", step="prior").training_prior()
    np.testing.assert_array_equal(second.values, first.values)
    assert "is damaged, so it is computed again" in capsys.readouterr().err


def test_a_cached_prior_takes_the_place_of_an_interrupted_one_whole(clean_root, tmp_path, capsys):
    stored_fit(build_tiny(clean_root, prior__epochs=1), tmp_path / "half", step="prior")
    for values in tmp_path.glob("half/fits/fold-0/prior*"):
        values.unlink()
    study = build_tiny(clean_root)
    stored_fit(study, tmp_path / "whole", step="prior")
    capsys.readouterr()
    resumed = stored_fit(study, tmp_path / "half", step="prior")
    assert capsys.readouterr().err == "Reused from the cache: the prior of fold-0.\n"
    assert len(read_log(resumed.path / "vae")) == 2


def test_a_cached_prior_names_the_data_folder_of_the_run_that_takes_it(clean_root, root, tmp_path, steps):
    stored_fit(build_tiny(clean_root), tmp_path / "first", step="prior")
    steps.clear()
    assert stored_fit(build_tiny(root), tmp_path / "moved", step="prior").training_prior().source == str(root)
    assert steps == {}
