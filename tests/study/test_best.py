"""By default, the saved model is the one that the training scans show to be best."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from support import build_tiny, editing, run_tiny, score, with_figures

import medkdu
from medkdu.data.feature_matrix import Features
from medkdu.evaluation import cross_validation
from medkdu.evaluation.cross_validation import best_model
from medkdu.evaluation.feature_source import FeatureSource
from medkdu.evaluation.metrics import auc
from medkdu.evaluation.model_ids import RANDOM, RAW
from medkdu.evaluation.splits import ALL_LABELS
from medkdu.files import read_json
from medkdu.study.study import model_choices

DEFAULT = {"prior__kind": "pca", "train__epochs": 1, "eval__save": None, "eval__targets": "diagnosis"}


def test_the_linear_model_is_saved_where_it_beats_the_encoder_and_features_are_still_the_encoders(clean_root, tmp_path):
    results = run_tiny(clean_root, tmp_path / "run", **DEFAULT, eval__with_covariates=True)
    assert score(results, "raw", "diagnosis", "auc")["value"] > score(results, "kdu", "diagnosis", "auc")["value"] + 0.1
    assert results["headline"] == read_json(tmp_path / "run/model/model.json")["model"] == "raw"
    models = set(pd.read_csv(tmp_path / "run/predictions.csv")["model"])
    assert models == {"kdu", "random", "prior", "raw", "demographics", "kdu-covariates", "raw-covariates"}
    assert "a linear model on voxels with the covariates is" in (tmp_path / "run/report.html").read_text()

    embedding = Features.load(tmp_path / "run/fits/all-sites/embedding.safetensors")
    with pytest.warns(UserWarning, match="not held out"):
        features = medkdu.Embedder(tmp_path / "run").transform([clean_root / "scans/p000.nii.gz"])
    np.testing.assert_allclose(features, embedding.rows(np.array(["p000"])), atol=1e-4)


@with_figures()
def test_where_the_folds_choose_differently_the_headline_is_their_choices(clean_root, tmp_path, monkeypatch):
    winners = {0: RAW, 1: RANDOM, -1: RAW}
    monkeypatch.setattr(cross_validation, "best_model", lambda choices, targets, outcomes, split: winners[split.fold])
    results = run_tiny(clean_root, tmp_path, **DEFAULT, eval__folds=2, eval__skip="prior", eval__with_covariates=True)
    about = read_json(tmp_path / "model/model.json")
    assert (results["headline"], about["model"]) == ("best", "raw")
    assert about["estimated_by"] == [score(results, "best", "diagnosis", "auc")]
    table = pd.read_csv(tmp_path / "predictions.csv").pivot(index=["fold", "id"], columns="model", values="prediction")
    assert table["best"].tolist() == [*table["raw"][0], *table["random"][1]]
    assert score(results, "best-covariates", "diagnosis", "auc")["value"] > 0.5


@dataclass(frozen=True, kw_only=True)
class Given(FeatureSource):
    values: np.ndarray

    def features(self, split):
        return self.values


def test_on_random_labels_the_chosen_model_scores_at_chance_and_the_luckiest_does_not(clean_root):
    study = build_tiny(clean_root, **DEFAULT)
    choices, (target,), split = model_choices(study), study.data.targets, study.data.split(0)
    random = np.random.default_rng(0)
    chosen, luckiest = [], []
    for _ in range(40):
        outcomes = []
        for model in choices.contenders:
            noise = random.normal(size=(len(study.data.cohort), 3))
            source = Given(model=model, targets=[target], values=noise)
            outcomes += source.fit(split, {ALL_LABELS: split}, is_judged=False)
        areas = {each.model: auc(target.values[split.held_out], each.predicted) for each in outcomes}
        chosen.append(areas[best_model(choices, [target], outcomes, split)])
        luckiest.append(max(areas.values()))
    assert np.mean(chosen) == pytest.approx(0.5, abs=0.07)
    assert np.mean(luckiest) > 0.6


def test_an_encoder_that_learns_the_labels_is_judged_without_them(clean_root):
    study = build_tiny(clean_root, **DEFAULT | {"method": "supervised", "prior__kind": "none"})
    assert study.pretraining.inner_fits
    assert model_choices(study).judged == set(model_choices(study).contenders)


@pytest.mark.parametrize("keys", [{"eval__save": "encoder"}, {"eval__finetune_epochs": 1}])
def test_a_recipe_that_asks_for_the_encoder_gets_it(clean_root, keys):
    choices = model_choices(build_tiny(clean_root, **DEFAULT | keys))
    assert (choices.saved.base, choices.contenders) == ("kdu", [])


def test_under_a_fixed_split_the_saved_model_is_the_scored_one_and_is_not_fitted_twice(root, tmp_path, capsys):
    with editing(root) as table:
        table["split"] = np.where(table["site"] == "gamma", "test", "train")
    run_tiny(root, tmp_path / "run", **DEFAULT | {"eval__save": "stack"}, eval__protocol="split")
    assert "the model to save" not in capsys.readouterr().err

    scored = pd.read_csv(tmp_path / "run/predictions.csv").query("model == 'stack'")
    scans = [root / f"scans/{name}.nii.gz" for name in scored["id"]]
    predicted = medkdu.predict(tmp_path / "run", scans)
    np.testing.assert_allclose(predicted["diagnosis"], scored["prediction"], atol=1e-3)
