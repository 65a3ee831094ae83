"""`loss.share=auto`."""

import numpy as np
import pytest
from support import NO_BASELINES, build_tiny, editing, run_tiny, same_tensors, stored_fit, tiny, write_cohort

from medkdu import InputError
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.trials import clear_winner, errors_of_scans
from medkdu.runs.folder import RunFolder
from medkdu.study import kernel_trials
from medkdu.study.stages import costs_of_study, fit_stages

AUTO = {"prior__kind": "pca", "loss__share": "auto"}


def features_with(signal, values, seed):
    noise = np.random.default_rng(seed).normal(size=(len(values), 10))
    return noise + signal * values[:, None]


@pytest.mark.parametrize("classes", [(), ("no", "yes")])
def test_better_features_win_and_equally_good_ones_leave_the_first(classes):
    values = np.arange(200.0) % 2
    sites = np.full(200, "")

    def errors(signal, seed):
        return errors_of_scans(features_with(signal, values, seed), [Target("y", values, classes)], sites, sites)

    assert clear_winner([errors(0.3, 0), errors(0.8, 1), errors(1.5, 2)]) == 2
    assert np.mean([clear_winner([errors(0.5, 2 * seed), errors(0.5, 2 * seed + 1)]) for seed in range(20)]) <= 0.1


def test_features_that_only_know_the_site_gain_nothing():
    sites = np.repeat(list("abcd"), 50)
    values = (np.random.default_rng(0).random(200) < np.repeat([0.1, 0.9, 0.1, 0.9], 50)).astype(float)
    noise = features_with(0, values, 1)
    with_site = np.hstack([noise, 5 * (sites[:, None] == np.unique(sites))])
    errors = [errors_of_scans(each, [Target("y", values, ("no", "yes"))], sites, sites) for each in (noise, with_site)]
    assert clear_winner(errors) == 0


def test_two_sites_of_one_hospital_are_held_out_together():
    sites = np.repeat(["a1", "a2", "b1", "b2", "c1", "c2"], 30)
    hospitals = np.repeat(list("abc"), 60)
    ages = Target("age", np.repeat([20.0, 70.0, 40.0], 60) + np.random.default_rng(0).normal(size=180))
    scanner = features_with(0, ages.values, 1) + 5 * np.repeat(np.eye(3, 10), 60, axis=0)
    assert errors_of_scans(scanner, [ages], sites, hospitals).mean() > 1
    assert errors_of_scans(scanner, [ages], sites, sites).mean() < 0.5


@pytest.mark.parametrize(
    ("winner", "same"), [(0, {"loss__share": 0.25}), (1, {"loss__share": 0.7}), (2, {"method": "du"})]
)
def test_the_training_is_that_of_the_chosen_candidate(clean_root, tmp_path, monkeypatch, winner, same):
    monkeypatch.setattr(kernel_trials, "clear_winner", lambda errors: winner)
    chosen = stored_fit(build_tiny(clean_root, **AUTO), tmp_path / "auto", step="pretrain")
    fixed = stored_fit(build_tiny(clean_root, prior__kind="pca", **same), tmp_path / "fixed", step="pretrain")
    assert same_tensors(chosen.path / "encoder.safetensors", fixed.path / "encoder.safetensors")
    assert [trial["share"] for trial in chosen.kernel()["trials"]] == [0.25, 0.7, None]
    assert not (chosen.path / "trials").exists()


def test_a_held_out_label_decides_nothing_and_a_training_label_is_part_of_the_key(root, tmp_path):
    def trials_and_key(name):
        study = build_tiny(root, **AUTO)
        keys = [stage.outputs[-1].key for stage in fit_stages(study, study.fits[0], RunFolder(tmp_path / name))]
        return stored_fit(study, tmp_path / name, step="pretrain").kernel()["trials"], keys[2]

    def reverse_ages(site):
        with editing(root) as table:
            table.loc[table["site"] == site, "age"] = table.loc[table["site"] == site, "age"].to_numpy()[::-1]

    first = trials_and_key("first")
    reverse_ages("alpha")
    assert trials_and_key("second") == first
    reverse_ages("beta")
    trials, key = trials_and_key("third")
    assert trials != first[0]
    assert key != first[1]


def test_a_study_that_chose_no_kernel_says_so_without_an_alert(clean_root, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_trials, "clear_winner", lambda errors: 2)
    results = run_tiny(clean_root, tmp_path, **AUTO, **NO_BASELINES)
    assert not [alert for alert in results["alerts"] if "training" in alert["kinds"]]
    assert (tmp_path / "report.html").read_text().count("<td>no kernel</td>") == 4
    assert "was chosen in 4 of 4 trainings" in " ".join((tmp_path / "methods.md").read_text().split())


def test_the_forecast_has_the_trials(clean_root):
    assert sum(cost.stage == "Trials" for cost in costs_of_study(build_tiny(clean_root, **AUTO))) == 4


def test_without_labels_that_it_may_use_it_takes_the_usual_share_and_says_why(clean_root, tmp_path):
    other = write_cohort(tmp_path / "other", {"delta": (6, 6)}, prefix="q", seed=1)
    for keys, cause in [({"eval__label_counts": 10}, "would flatter"), ({"pretrain_data__root": other}, "use select")]:
        study = build_tiny(clean_root, **AUTO, **keys)
        assert any("takes 0.25 without trials" in warning and cause in warning for warning in study.warnings)
        kernel = stored_fit(study, tmp_path / cause, step="pretrain").kernel()
        assert "trials" not in kernel
        assert kernel["share"] == pytest.approx(0.25, abs=0.01)


def test_what_has_no_strength_to_choose_is_refused(clean_root):
    with pytest.raises(InputError, match=r"Set loss\.sigma=auto"):
        tiny(loss__share="auto", loss__sigma=10)
    with pytest.raises(InputError, match="may choose no kernel, which method=yaware needs"):
        build_tiny(clean_root, **AUTO, method="yaware")


def test_a_prior_that_holds_the_labels_is_tried_without_the_judges(tmp_path):
    root = write_cohort(tmp_path / "data", dict.fromkeys(["alpha", "beta", "gamma"], (16, 16)))
    keys = {"prior__kind": "columns", "prior__columns": "age", "prior__supervised": True, "train__epochs": 20}
    study = build_tiny(root, **keys, loss__share="auto")
    judges = kernel_trials.judges_of_trials(study.pretraining, study.fits[0])
    _, trial = kernel_trials._shortened(study.pretraining, study.fits[0], judges)
    assert (len(judges.scans), len(trial.train)) == (21, 43)
    assert set(trial.train.cohort.ids).isdisjoint(judges.scans.cohort.ids)
