"""What must not change a score, and what must not reach a fold."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import TINY, editing, run_bare, run_tiny, same_tensors, save, table_of, write_cohort

import medkdu
from medkdu import InputError
from medkdu.data.feature_matrix import Features

PRIORS = {
    "vae": {"eval__standardise_raw": True},
    "pca": {"prior__kind": "pca", "eval__skip": "random,demographics", "eval__targets": "age"},
    "columns": {
        "prior__kind": "columns",
        "prior__columns": "volume,sex",
        "eval__skip": "random,raw,demographics",
        "eval__targets": "age",
    },
}


def test_a_label_that_depends_only_on_the_site_scores_at_chance(tmp_path):
    sites = {"a": (64, 16), "b": (56, 24), "c": (24, 56), "d": (16, 64)}
    root = write_cohort(tmp_path / "data", sites, effect=0)
    table = table_of(root)
    ill = table["diagnosis"] == "patient"
    assert roc_auc_score(ill, ill.groupby(table["site"]).transform("mean")) > 0.75

    results = run_tiny(root, tmp_path / "run", eval__targets="diagnosis", train__batch_size=80, train__epochs=1)
    assert len(results["scores"]) == 5
    for score in results["scores"]:
        # Three standard errors. The intervals' own coverage is tested in test_evaluation.
        assert score["value"] == pytest.approx(0.5, abs=0.11), score["model"]


def test_a_label_that_is_the_site_gets_no_score(tmp_path):
    root = write_cohort(tmp_path / "data", {"a": (6, 0), "b": (6, 0), "c": (0, 6), "d": (0, 6)})
    with pytest.raises(InputError, match="cannot be told from the site"):
        run_tiny(root, tmp_path / "run")


@pytest.mark.parametrize("prior", PRIORS)
def test_a_held_out_sites_scans_and_labels_change_nothing_fitted_for_its_fold(root, tmp_path, prior):
    a, b = tmp_path / "a", tmp_path / "b"
    keys = {**PRIORS[prior], "train__epochs": 1}
    assert run_tiny(root, a, **keys)["folds"]["beta"] == 1
    random = np.random.default_rng(1)
    with editing(root) as table:
        held = table["site"] == "beta"
        for path in table["path"][held]:
            save(root / path, random.gamma(2, 50, (8, 8, 8)).astype(np.float32))
        table.loc[held, "diagnosis"] = ["patient"] * 9 + ["control"] * 3
        table.loc[held, ["age", "volume"]] = random.uniform(1, 99, (12, 2)).round(1)
        table.loc[held, "sex"] = ["X", "F", "n/a"] * 4
    run_tiny(root, b, **keys)

    fitted = ["fits/fold-{}/prior-train", "fits/fold-{}/encoder", "fits/fold-{}/kdu/checkpoint", "probes/fold-{}"]
    for name in fitted + ["fits/fold-{}/vae/checkpoint"] * (prior == "vae"):
        own, other = (f"{name.format(fold)}.safetensors" for fold in (1, 0))
        assert same_tensors(a / own, b / own), own
        assert not same_tensors(a / other, b / other), other
    assert (a / "fits/fold-1/kernel.json").read_text() == (b / "fits/fold-1/kernel.json").read_text()
    assert Features.load(b / "fits/fold-1/embedding.safetensors").seen.subjects == set(table["participant_id"][~held])


def test_held_out_labels_change_none_of_their_own_predictions(root, finished, tmp_path):
    with editing(root) as table:
        held = table["site"] == "gamma"
        table.loc[held, "diagnosis"] = table["diagnosis"][held].to_numpy()[::-1]
    medkdu.run(TINY, tmp_path / "run", {"data.root": root}, reuse=finished)
    before, after = (pd.read_csv(run / "predictions.csv") for run in (finished, tmp_path / "run"))
    own = before["site"] == "gamma"
    assert before["prediction"][own].equals(after["prediction"][own])
    assert not before["truth"][own].equals(after["truth"][own])


def test_shuffling_the_table_changes_no_score(root, finished, tmp_path):
    table_of(root).sample(frac=1, random_state=0).to_csv(root / "participants.tsv", sep="\t", index=False)
    run_tiny(root, tmp_path / "run")
    for name in ("predictions.csv", "results.json"):
        assert (tmp_path / "run" / name).read_text() == (finished / name).read_text()


def test_shuffling_a_prior_file_changes_no_score_but_shuffling_its_values_does(clean_root, tmp_path):
    features = table_of(clean_root)[["participant_id", "volume"]]
    shuffled = features.sample(frac=1, random_state=0)
    scores = []
    for at, table in enumerate([features, shuffled, features.assign(volume=shuffled["volume"].to_numpy())]):
        table.to_csv(tmp_path / "f.csv", index=False)
        options = {"prior__kind": "file", "prior__path": tmp_path / "f.csv", "eval__skip": "random,raw,demographics"}
        scores.append(run_bare(clean_root, tmp_path / f"run{at}", **options)["scores"])
    assert scores[0] == scores[1]
    assert scores[0][0]["model"] == "kdu"
    assert scores[0][0]["value"] != scores[2][0]["value"]
