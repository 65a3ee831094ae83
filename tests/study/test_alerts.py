"""A failure is said at the top, wherever the scores are shown."""

import html

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from support import TINY, command, run_tiny, save, score, small, table_of, write_cohort

from medkdu.evaluation.failures import find_failures, possible_range
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target
from medkdu.files import read_json
from medkdu.reports.findings import SWEEP_CAUTION, number

pytestmark = pytest.mark.figures

UNITS = Units(np.repeat(["a", "b"], 50), np.arange(100), np.repeat([0, 1], 50))
AT_B = UNITS.sites == "b"


def failures(target, predicted):
    return [(failure.site, failure.kind) for failure in find_failures(target, predicted, UNITS, target.values)]


@pytest.mark.parametrize(
    ("shift", "expected"), [(0, []), (4, []), (15, [("b", "level")]), (-50, [("b", "level"), ("b", "range")])]
)
def test_a_site_whose_values_are_far_off_is_found(shift, expected):
    random = np.random.default_rng(0)
    age = random.uniform(20, 80, 100)
    assert failures(Target("age", age), random.normal(age, 4) + shift * AT_B) == expected


@pytest.mark.parametrize(
    ("shift", "scale", "expected"), [(0, 1, []), (4, 1, [("b", "level")]), (0, 30, [("b", "saturated")])]
)
def test_a_site_whose_probabilities_are_far_off_is_found(shift, scale, expected):
    labels = np.arange(100) % 2.0
    margins = np.random.default_rng(0).normal(2 * labels - 1, 1.4)
    margins[AT_B] = scale * margins[AT_B] + shift
    assert failures(Target("y", labels, ("no", "yes")), np.outer(margins, [-1, 1])) == expected


def test_a_sound_model_is_not_called_far_off_at_one_of_seventy_tiny_sites():
    random = np.random.default_rng(0)
    units = Units((np.arange(280) // 4).astype(str), np.arange(280), np.zeros(280, int))
    alarms = 0
    for _ in range(20):
        signal = random.normal(size=280)
        value = Target("age", random.normal(signal))
        labels = Target("y", (random.random(280) < expit(signal)) * 1.0, ("no", "yes"))
        alarms += len(find_failures(value, signal, units, value.values))
        alarms += len(find_failures(labels, np.outer(signal, [-1, 1]), units, labels.values))
    assert alarms <= 1
    shifted = signal + 5 * (units.sites == "7")
    assert ("7", "level") in [failure[:2] for failure in find_failures(value, shifted, units, value.values)]


@pytest.mark.parametrize(("probability", "expected"), [(0.1, []), (0.002, [("b", "level")])])
def test_a_rare_finding_that_is_all_but_never_predicted_is_found(probability, expected):
    margins = logit(np.where(AT_B, probability, 0.1))
    assert (
        failures(Target("y", (np.arange(100) % 10 == 0) * 1.0, ("no", "yes")), np.outer(margins, [-1, 1])) == expected
    )


def test_a_model_that_is_sure_and_right_everywhere_has_not_failed():
    labels = np.arange(100) % 2.0
    assert failures(Target("y", labels, ("no", "yes")), np.outer(30 * labels - 15, [-1, 1])) == []


def test_the_possible_range_keeps_an_age_positive_and_spares_a_scale_that_starts_at_zero():
    ranges = [possible_range(np.array(ends)) for ends in ([20.0, 80], [0.0, 30], [-2.0, 2], [1200.0, 1600])]
    assert ranges == [(0, 110), (-3, 45), (-4, 4), (1000, 1800)]


def test_impossible_ages_lead_the_report_the_console_and_predict(root, tmp_path, capsys):
    for path in table_of(root).query("site == 'gamma'")["path"]:
        voxels = nib.load(root / path).get_fdata()
        voxels[:3, :3, :3] += 100
        save(root / path, voxels)
    words = [f"data.root={root}", "image.normalise=none", "prior.kind=pca", "eval.targets=age"]
    assert command("run", TINY, *words, "--out", tmp_path / "run") == 0
    results, printed = read_json(tmp_path / "run/results.json"), capsys.readouterr().out
    (alert,) = [alert for alert in results["alerts"] if (alert["model"], alert["target"]) == ("kdu", "age")]
    assert results["targets"]["age"]["scans"] == 36  # although the bright corner makes gamma's scans look alike
    assert (alert["kinds"], "gamma" in alert["sites"]) == (["level", "range"], True)
    assert all(word in alert["text"] for word in ('"age"', "At gamma", "outside the possible range"))
    assert alert["text"] in results["warnings"]
    assert alert["text"] in printed
    assert f"Its MAE is {number(score(results, 'kdu', 'age', 'mae')['value'], 'mae')} (95% interval" in printed
    page = html.unescape((tmp_path / "run/report.html").read_text())
    assert page.index(alert["text"]) < page.index('class="finding"')
    assert command("predict", tmp_path / "run", root / "scans/p000.nii.gz", "--out", tmp_path / "new.csv") == 0
    assert alert["text"] in capsys.readouterr().out


def test_a_sweeps_warnings_reach_the_console_its_table_and_compare(clean_root, tmp_path, capsys):
    words = [f"data.root={clean_root}", "prior.kind=pca", "train.epochs=1", "sweep.loss.sigma=1e-6,auto"]
    assert command("run", TINY, *words, "--out", tmp_path / "sweep") == 0
    ran = capsys.readouterr().out
    assert command("compare", tmp_path / "sweep", "--out", tmp_path / "compared") == 0
    page = html.unescape((tmp_path / "compared/comparison.html").read_text())
    off = read_json(tmp_path / "sweep/sweep.json")["runs"][0]["folder"]
    for shown in (ran, capsys.readouterr().out, page):
        assert f"{off}: fold-0: the kernel keeps" in shown
        assert "the prior has almost no effect" in shown
        assert SWEEP_CAUTION in shown
    table = pd.read_csv(tmp_path / "sweep/sweep.csv", keep_default_na=False)
    assert (table["warnings"].str.contains("almost no effect") == (table["loss.sigma"] != "auto")).all()
    assert set(table["note"]) == {SWEEP_CAUTION}


@pytest.mark.parametrize("tested", [0, 1])
def test_two_classes_with_one_in_the_test_split_reach_a_report_that_says_so(tmp_path, tested):
    images = np.random.default_rng(0).integers(0, 256, (36, 16, 16, 3), np.uint8)
    (root := tmp_path / "data").mkdir()
    splits = {"x_train": images[:24], "y_train": np.arange(24) % 2, "x_test": images[24:], "y_test": [tested] * 12}
    np.savez(root / "images.npz", **splits, classes=["cat", "dog"])
    results = run_tiny(out=tmp_path / "run", **small("natural", root))
    absent = ["dog", "cat"][tested]
    page = html.unescape((tmp_path / "run/report.html").read_text())
    assert page.index(f"no held-out scan is of the class(es) {absent}") < page.index('class="finding"')
    assert results["details"]["label"]["operating"][["sensitivity", "specificity"][tested]] is None


def test_a_study_that_is_too_small_says_so_before_training_and_everywhere_after(tmp_path, capsys):
    root = write_cohort(tmp_path / "data", {"a": (7, 1), "b": (7, 1), "c": (7, 1)})
    words = [f"data.root={root}", "prior.kind=pca", "eval.targets=diagnosis", "eval.label_shares=0.5"]
    words.append("eval.label_draws=2")
    assert command("check", TINY, *words) == 0
    assert "too few subjects of a class to tell" in capsys.readouterr().err
    assert command("run", TINY, *words, "sweep.seed=0,1", "--out", tmp_path / "sweep") == 0
    assert pd.read_csv(tmp_path / "sweep/sweep.csv")[["low", "high"]].isna().all(axis=None)
    run = tmp_path / "sweep/seed=0"
    for words in (
        ("compare", tmp_path / "sweep", "--out", tmp_path / "compared"),
        ("predict", run, root / "scans/p000.nii.gz", "--out", tmp_path / "new.csv"),
    ):
        capsys.readouterr()
        assert command(*words) == 0
        assert "too few to tell" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "compared/comparison.csv")[["low", "p", "p_holm"]].isna().all(axis=None)
    page = (run / "report.html").read_text()
    assert "there is no interval and no verdict" in page
    assert not any(words in page for words in ("better than", "worse than", "not clearly"))
