"""A failure is said at the top, wherever the scores are shown."""

import html
import re

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from support import (
    BARE,
    NO_BASELINES,
    TINY,
    as_words,
    command,
    run_tiny,
    save,
    score,
    small,
    table_of,
    with_figures,
    write_cohort,
)

from medkdu.files import read_json
from medkdu.reports.findings import SWEEP_CAUTION


def test_impossible_ages_lead_the_report_the_console_and_predict(root, tmp_path, capsys):
    for path in table_of(root).query("site == 'gamma'")["path"]:
        voxels = nib.load(root / path).get_fdata()
        voxels[:3, :3, :3] += 100
        save(root / path, voxels)
    words = [f"data.root={root}", "image.normalise=none", "prior.kind=pca", "eval.targets=age", *as_words(NO_BASELINES)]
    assert command("run", TINY, *words, "--out", tmp_path / "run") == 0
    results, printed = read_json(tmp_path / "run/results.json"), capsys.readouterr().out
    (alert,) = [alert for alert in results["alerts"] if (alert["model"], alert["target"]) == ("kdu", "age")]
    assert results["targets"]["age"]["scans"] == 36  # although the bright corner makes gamma's scans look alike
    assert (alert["kinds"], "gamma" in alert["sites"]) == (["level", "range"], True)
    assert all(word in alert["text"] for word in ('"age"', "At gamma", "outside the possible range"))
    assert alert["text"] in results["warnings"]
    assert alert["text"] in printed
    assert f"to within {score(results, 'kdu', 'age', 'mae')['value']:.1f} years on average" in printed
    page = html.unescape((tmp_path / "run/report.html").read_text())
    assert page.index("Its predictions of age were off at") < page.index("<h2>Contents")
    assert page.index(alert["text"].removeprefix('The model "kdu"')) < page.index('class="finding"')
    assert command("predict", tmp_path / "run", root / "scans/p000.nii.gz", "--out", tmp_path / "new.csv") == 0
    assert alert["text"] in capsys.readouterr().out


def test_a_sweeps_warnings_reach_the_console_its_table_and_compare(clean_root, tmp_path, capsys):
    words = [f"data.root={clean_root}", *as_words(BARE), "sweep.loss.sigma=1e-6,auto"]
    assert command("run", TINY, *words, "--out", tmp_path / "sweep") == 0
    ran = capsys.readouterr().out
    assert command("compare", tmp_path / "sweep", "--out", tmp_path / "compared") == 0
    page = html.unescape((tmp_path / "compared/comparison.html").read_text())
    off = read_json(tmp_path / "sweep/sweep.json")["runs"][0]["folder"]
    for shown in (ran, capsys.readouterr().out, page):
        assert re.search(f"{off}: .*fold-0: the kernel keeps", shown)
        assert "the prior has almost no effect" in shown
        assert SWEEP_CAUTION in shown
    table = pd.read_csv(tmp_path / "sweep/sweep.csv", keep_default_na=False)
    assert (table["warnings"].str.contains("almost no effect") == (table["loss.sigma"] != "auto")).all()
    assert set(table["note"]) == {SWEEP_CAUTION}


@with_figures()
@pytest.mark.parametrize("tested", [0, 1])
def test_two_classes_with_one_in_the_test_split_reach_a_report_that_says_so(tmp_path, tested):
    images = np.random.default_rng(0).integers(0, 256, (36, 16, 16, 3), np.uint8)
    (root := tmp_path / "data").mkdir()
    splits = {"x_train": images[:24], "y_train": np.arange(24) % 2, "x_test": images[24:], "y_test": [tested] * 12}
    np.savez(root / "images.npz", **splits, classes=["cat", "dog"])
    results = run_tiny(out=tmp_path / "run", **small("natural", root, train__epochs=1), **NO_BASELINES)
    absent = ["dog", "cat"][tested]
    page = html.unescape((tmp_path / "run/report.html").read_text())
    assert page.index(f"no held-out scan is of the class(es) {absent}") < page.index('class="finding"')
    assert results["details"]["label"]["operating"][["sensitivity", "specificity"][tested]] is None


def test_a_study_that_is_too_small_says_so_before_training_and_everywhere_after(tmp_path, capsys):
    root = write_cohort(tmp_path / "data", {"a": (7, 1), "b": (7, 1), "c": (7, 1)})
    words = [f"data.root={root}", "prior.kind=pca", "eval.targets=diagnosis", "eval.label_shares=0.5"]
    words += ["eval.label_draws=2", "train.epochs=1", "eval.folds=2", "eval.skip=random,prior,demographics"]
    assert command("check", TINY, *words) == 0
    assert "too few subjects of a class to tell" in capsys.readouterr().err
    with with_figures():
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
