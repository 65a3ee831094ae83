"""`medkdu compare`, on runs of the tiny recipe."""

import base64
import json
import re
import shutil
import sys
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import TINY, command, editing, run_tiny, score, write_cohort

import medkdu
from medkdu.commands.compare import short_names
from medkdu.files import read_json, write_json
from medkdu.reports.figures import gallery

SAVEFIG = Figure.savefig
QUICK = {"prior__kind": "pca", "train__epochs": 1, "eval__folds": 2}
ONE_TARGET = QUICK | {"eval__targets": "age", "eval__skip": "prior,raw,demographics"}
NAME = "=50% <b>_&"
OWN_METHOD = """
import medkdu

METHOD = medkdu.Method.from_loss("pull", medkdu.DecoupledUniformity())
"""


def run_without_figures(root, out, **keys):
    with patch.object(gallery, "draw_all", lambda content: defaultdict(lambda: gallery.Drawing("", "", b"", b""))):
        return run_tiny(root, out, **keys)


@pytest.fixture(scope="module")
def runs(clean_root, tmp_path_factory):
    home = tmp_path_factory.mktemp("compare")
    with editing(root := shutil.copytree(clean_root, home / "data")) as table:
        table[NAME] = ["-a", "b", "c"] * 12
    keys = {**QUICK, "eval__targets": ["diagnosis", "age", NAME]}
    seeds = run_without_figures(root, home / "kdu", sweep__seed="0,1", **keys)
    return home, seeds["runs"], run_without_figures(root, home / "du", method="du", **keys)


def test_the_table_follows_from_the_runs_own_scores(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", SAVEFIG)
    home, seeds, other = runs
    assert command("compare", home / "kdu", home / "du", "--out", tmp_path) == 0
    rows = json.loads((tmp_path / "comparison.json").read_text())["rows"]
    assert [x["model"] for x in rows[:7]] == [
        "kdu",
        "kdu, ensemble of 2",
        "du",
        "random",
        "prior",
        "raw",
        "demographics",
    ]
    for row in (x for x in rows if x["model"] == "du"):
        each = [score(x, "kdu", row["target"], row["metric"])["value"] for x in seeds]
        assert row["value"] == pytest.approx(score(other, "du", row["target"], row["metric"])["value"])
        assert row["difference"] == pytest.approx(row["value"] - np.mean(each))
        own = score(other, "du", row["target"], row["metric"])
        assert (row["site_mean"], row["pooled"]) == (pytest.approx(own["site_mean"]), pytest.approx(own["pooled"]))
        assert 0 < row["p"] <= row["p_holm"] <= 1
    assert len(pd.read_csv(tmp_path / "comparison.csv").query("target.str.startswith('\\'=')")) == 14
    assert r"=50\% $<$b$>$\_\&" in (tmp_path / "comparison.tex").read_text()
    assert "&lt;b&gt;" in (page := (tmp_path / "comparison.html").read_text())
    assert NAME not in page
    assert base64.b64decode(re.search('base64,([^"]+)', page)[1]) == (tmp_path / "comparison.svg").read_bytes()
    assert "Untrained encoder" in (tmp_path / "comparison.svg").read_text()
    assert (tmp_path / "comparison.pdf").read_bytes().startswith(b"%PDF")
    assert command("compare", home / "kdu", "--out", tmp_path) == 2


def test_models_with_fewer_labels_are_compared_over_all_their_draws(clean_root, tmp_path):
    with editing(root := shutil.copytree(clean_root, tmp_path / "data")) as table:
        table.loc[[3, 20], "age"] = None
    keys = {**QUICK, "eval__label_counts": 12, "eval__label_draws": 2, "eval__skip": "random,prior,raw"}
    first, second = (run_without_figures(root, tmp_path / method, method=method, **keys) for method in ("kdu", "du"))
    assert "12 scans" in (tmp_path / "kdu/report.html").read_text()
    assert command("compare", tmp_path / "kdu", tmp_path / "du", "--out", tmp_path / "out") == 0
    rows = json.loads((tmp_path / "out/comparison.json").read_text())["rows"]
    few = [row for row in rows if row["model"] == "du@12"]
    assert {row["target"] for row in few} == {"age", "diagnosis"}
    for row in few:
        own = score(second, "du@12", row["target"], row["metric"])
        reference = score(first, "kdu@12", row["target"], row["metric"])
        assert row["value"] == pytest.approx(own["value"])
        assert row["ci95"] == pytest.approx(own["ci95"])
        assert row["difference"] == pytest.approx(own["value"] - reference["value"])


def test_a_sweep_of_seeds_predicts_as_their_mean(runs, tmp_path):
    found = []
    for at, model in enumerate(("kdu", "kdu/seed=0", "kdu/seed=1")):
        assert command("predict", runs[0] / model, runs[0] / "data/participants.tsv", "--out", tmp_path / str(at)) == 0
        found.append(pd.read_csv(tmp_path / str(at))[["diagnosis", "age"]])
    np.testing.assert_allclose(found[0], (found[1] + found[2]) / 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[x["id"] != "p003"], "only one of them scores p003"),
        (lambda x: x.assign(fold=x["fold"].mask(x["site"] == "beta", "7")), "the fold differs for p012"),
        (
            lambda x: x.assign(truth=x["truth"].mask((x["id"] == "p003") & (x["target"] == "diagnosis"), "1")),
            "the truth differs for p003",
        ),
        (lambda x: x, "would count twice"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(runs, tmp_path, capsys, change, message):
    copy = shutil.copytree(runs[0] / "du", tmp_path / "copy")
    table = change(pd.read_csv(copy / "predictions.csv", dtype=str))
    table.to_csv(copy / "predictions.csv", index=False)
    # The copy is whole in itself, as another run would be.
    (copy / "checksums.json").unlink()
    results = read_json(copy / "results.json")
    for about in results["targets"].values():
        about["scans"] = table["id"].nunique()
    write_json(copy / "results.json", results)
    assert command("compare", runs[0] / "du", copy) == 2
    assert message in capsys.readouterr().err


def test_rounded_probabilities_are_warned_of_in_a_run_that_stored_no_log_odds(runs, tmp_path):
    copy = shutil.copytree(runs[0] / "du", tmp_path / "copy")
    table = pd.read_csv(copy / "predictions.csv", dtype=str)
    table.loc[table.query("model == 'raw' and target == 'diagnosis'").index[0], "prediction"] = "1.0"
    table.to_csv(copy / "predictions.csv", index=False)
    (copy / "checksums.json").unlink()
    results = read_json(copy / "results.json")
    del results["scoring"]
    write_json(copy / "results.json", results | {"warnings": ["Intervals there are too narrow."]})
    printed = medkdu.compare([copy])
    assert 'raw has probabilities of exactly 1 for "diagnosis"' in printed
    assert "neither calibrated them nor checked them" in printed
    assert "too narrow" not in printed


def compared_models(*folders, out):
    assert command("compare", *folders, "--out", out) == 0
    rows = read_json(out / "comparison.json")["rows"]
    return [row["model"] for row in rows if (row["target"], row["metric"]) == ("age", "mae")]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """Two encoders, pretrained on people who are not scored."""
    home = tmp_path_factory.mktemp("encoders")
    root = write_cohort(home / "data", {"far": (12, 12)}, prefix="u", seed=7)
    keys = [f"data.root={root}", "eval.targets=null", "method=du", "train.epochs=1"]
    for seed, name in enumerate(("adults", "children")):
        assert command("pretrain", TINY, *keys, f"seed={seed}", "--out", home / name) == 0
    return home / "adults", home / "children"


def test_frozen_runs_are_named_by_their_weights_and_listed_once(encoders, clean_root, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for encoder, folder in zip(encoders, folders, strict=True):
        run_without_figures(clean_root, folder, **ONE_TARGET | {"model__weights": str(encoder), "train__epochs": 0})
    models = compared_models(*folders, out=tmp_path / "out")
    assert models[:3] == ["initial weights=adults", "initial weights=children", "random"]
    assert compared_models(folders[0], out=tmp_path / "alone")[:2] == ["initial", "random"]


def test_the_initial_baseline_says_whose_it_is_among_other_weights(encoders, clean_root, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for encoder, folder in zip(encoders, folders, strict=True):
        run_without_figures(clean_root, folder, method="du", model__weights=str(encoder), **ONE_TARGET)
    models = compared_models(*folders, out=tmp_path / "out")
    assert models[:3] == ["du weights=adults", "du weights=children", "initial, of du weights=adults"]
    assert compared_models(folders[0], out=tmp_path / "alone")[:2] == ["du", "initial"]


def test_weights_are_named_by_as_little_as_tells_them_apart():
    names = short_names(["/x/best.pt", "/y/best.pt", "/runs/nih/model", "timm/resnet18.a1_in1k"])
    assert list(names.values()) == ["x/best.pt", "y/best.pt", "nih/model", "resnet18.a1_in1k"]


def test_a_method_of_ones_own_goes_by_its_name_and_is_not_imported(clean_root, tmp_path, monkeypatch):
    (tmp_path / "compared_lab.py").write_text(OWN_METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    run_without_figures(clean_root, tmp_path / "own", method="compared_lab:METHOD", **ONE_TARGET)
    del sys.modules["compared_lab"]
    assert compared_models(tmp_path / "own", out=tmp_path / "out")[:2] == ["pull", "random"]
    assert "compared_lab" not in sys.modules


def test_each_table_of_a_run_is_read_once(runs, monkeypatch):
    reads = []
    read_csv = pd.read_csv

    def counted(path, **options):
        reads.append(path)
        return read_csv(path, **options)

    monkeypatch.setattr(pd, "read_csv", counted)
    assert command("compare", runs[0] / "kdu", runs[0] / "du") == 0
    assert [path.name for path in reads].count("probabilities.csv") == 3
    assert len(reads) == len(set(reads))
