"""`stack` and `selected`: what they gain, and that no held-out label or scan reaches them."""

import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from support import (
    BARE,
    QUICK,
    build_tiny,
    command,
    editing,
    run_tiny,
    same_tensors,
    save,
    score,
    tiny,
    with_figures,
    write_cohort,
)

import medkdu
from medkdu import InputError
from medkdu.data.feature_matrix import Features
from medkdu.recipe.loading import candidates_of, load_recipe
from medkdu.study import stages

CHOOSING = {
    **QUICK,
    "eval__targets": "diagnosis",
    "eval__save": "stack",
    "select": {"loss.share": [0.3, 0.6], "eval.probe": ["linear", "svm"]},
}


@pytest.fixture(scope="module")
def chosen(clean_root, tmp_path_factory):
    out = tmp_path_factory.mktemp("chosen")
    with with_figures():
        return out, run_tiny(clean_root, out, **CHOOSING)


def test_only_the_choice_is_scored_and_candidates_share_their_trainings(chosen, clean_root):
    out, results = chosen
    models = [each["model"] for each in results["scores"]]
    assert models == ["kdu", "random", "prior", "raw", "selected", "stack", "demographics"]
    assert set(results["choices"]) == {"0", "1", "saved"}
    assert set(results["choices"].values()) <= set(candidates_of(tiny(clean_root, **CHOOSING)))
    assert list(results["stack_weights"]["diagnosis"]["0"]) == ["raw", "selected", "random"]
    assert (results["method"], results["headline"]) == ("kdu", "stack")
    assert "the combined model predicts diagnosis" in (out / "report.html").read_text()
    first, second, third = (out / f"candidates/{number}/fits/fold-0/kdu/metrics.csv" for number in (1, 2, 3))
    assert first.read_bytes() == second.read_bytes() != third.read_bytes()
    assert medkdu.run(out / "config.yaml", out) == results


def test_a_held_out_site_changes_neither_the_choice_nor_the_stack(chosen, clean_root, tmp_path):
    out, before = chosen
    with editing(root := shutil.copytree(clean_root, tmp_path / "data")) as table:
        table.loc[:11, "diagnosis"] = table.loc[11::-1, "diagnosis"].to_numpy()
    save(root / "scans/p000.nii.gz", 100 * np.random.default_rng(0).random((8, 8, 8)))
    after = run_tiny(root, tmp_path / "run", **CHOOSING, eval__skip="prior,demographics")
    assert after["choices"]["0"] == before["choices"]["0"]
    assert after["stack_weights"]["diagnosis"]["0"] == before["stack_weights"]["diagnosis"]["0"]
    of_the_others = "id != 'p000' and model in ['stack', 'selected']"
    first, second = (pd.read_csv(run / "predictions.csv").query(of_the_others) for run in (out, tmp_path / "run"))
    for fold, is_same in ((0, True), (1, False)):
        rows = (first["fold"] == fold).to_numpy()
        assert np.allclose(first["prediction"][rows], second["prediction"][rows], atol=1e-6) == is_same


def test_on_random_labels_fifty_candidates_stay_at_chance(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(240, 3))).add_prefix("x")
    table = table.assign(participant_id=range(240), site=np.arange(240) % 2, ill=np.arange(240) // 2 % 2)
    table["age"] = random.uniform(20, 80, 240)
    probe = {"eval.probe": "sklearn.tree:ExtraTreeClassifier", "eval.stack": "selected,demographics"}
    options = [{"random_state": number} for number in range(50)]
    keys = {"data.table": table, "eval.targets": "ill", "eval.with_covariates": False, **probe}
    results = medkdu.run("table", tmp_path / "run", keys | {"select": {"eval.probe_options": options}})
    for model in ("selected", "stack"):
        low, high = score(results, model, "ill", "auc")["ci95"]
        assert low < 0.5 < high
        assert abs(score(results, model, "ill", "auc")["value"] - 0.5) < 0.06
    assert len(results["provenance"]["candidates"]) == 50


def test_the_better_candidate_is_chosen_and_each_draw_of_labels_chooses_for_itself(tmp_path):
    values = np.random.default_rng(0).normal(size=(240, 2))
    table = pd.DataFrame(values, columns=["x", "y"]).assign(participant_id=range(240), site=np.arange(240) % 3)
    table["ill"] = (np.linalg.norm(values, axis=1) > 1.2).astype(int)
    keys = {"data.table": table, "eval.targets": "ill", "eval.with_covariates": False, "eval.save": "selected"}
    keys |= {"select.eval.probe": "linear,svm", "eval.label_shares": 0.3, "eval.label_draws": 2}
    results = medkdu.run("table", tmp_path / "run", keys)
    assert set(results["choices"].values()) == {"eval.probe=svm"}
    assert score(results, "features", "ill", "auc")["value"] < 0.7
    assert score(results, "selected@30%", "ill", "auc")["value"] > 0.9
    predicted = medkdu.predict(tmp_path / "run", pd.DataFrame({"x": [0.0, 1.5], "y": [0.0, 1.0]}))["ill"]
    assert predicted[0] < 0.1 < 0.9 < predicted[1]


def test_an_encoder_that_learned_the_labels_by_heart_gets_no_weight_for_it(tmp_path):
    root = write_cohort(tmp_path / "data", dict.fromkeys("abc", (12, 12)), effect=0)
    with editing(root) as table:
        table["split"] = np.where(table["site"] == "c", "test", "train")
        table["volume"] = (table["diagnosis"] == "patient") + np.random.default_rng(0).normal(0, 0.6, 72)
    keys = {"method": "supervised", "prior__kind": "none", "train__epochs": 25, "train__lr": 3e-3, "augment": []}
    keys |= {"eval__targets": "diagnosis", "eval__protocol": "split", "eval__features": "volume"}
    results = run_tiny(
        root, tmp_path / "run", **keys, eval__stack="encoder,features", eval__skip="random,raw,demographics"
    )

    learned = Features.load(tmp_path / "run/fits/train/embedding.safetensors").values[:48]
    is_patient = np.arange(48) // 12 % 2 == 1
    along = learned @ (learned[is_patient].mean(0) - learned[~is_patient].mean(0))
    assert along[is_patient].min() > along[~is_patient].max()
    assert results["stack_weights"]["diagnosis"]["0"]["supervised"] < 0.35


def test_labels_that_were_learned_through_pretrain_data_cannot_judge_the_encoder(root):
    with editing(root) as table:
        table["split"] = np.where(table["site"] == "gamma", "test", "train")
    table[:24].to_csv(root / "train.csv", index=False)
    keys = {"prior__kind": "columns", "prior__columns": "age", "prior__supervised": True, "eval__protocol": "split"}
    keys |= {"pretrain_data__table": root / "train.csv"}
    assert build_tiny(root, **keys).pretraining.separate
    with pytest.raises(InputError, match="through pretrain_data, has learned"):
        build_tiny(root, **keys, eval__stack=True)


def test_only_finalists_are_trained_in_full_also_after_an_interruption(clean_root, tmp_path, monkeypatch):
    keys = BARE | {"train__epochs": 2, "eval__save": "selected"}
    keys |= {"select": {"seed": [1, 2, 3]}, "eval__trial_epochs": 1, "eval__finalists": 1}
    with monkeypatch.context() as patch:
        patch.setattr(stages, "choose_finalists", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            run_tiny(clean_root, tmp_path, **keys)
    results = run_tiny(clean_root, tmp_path, **keys)
    assert len(list(tmp_path.glob("candidates/?/fits/*"))) == 3
    for fold in ("0", "1"):
        (trained,) = tmp_path.glob(f"candidates/?/fits/fold-{fold}/encoder.safetensors")
        assert results["choices"][fold] == f"seed={trained.parts[-4]}"
        assert len(pd.read_csv(trained.parent / "kdu/metrics.csv")) == 2
    (saved,) = tmp_path.glob("candidates/?/fits/all-sites/encoder.safetensors")
    assert same_tensors(saved, tmp_path / "model/encoder.safetensors")


def test_probes_fitted_on_views_differ_and_reuse_the_training(clean_root, finished, tmp_path, capsys):
    words = [finished / "config.yaml", "eval.probe_views=2", "eval.skip=random,prior,demographics"]
    assert command("run", *words, "--reuse", finished, "--out", tmp_path) == 0
    assert "Training" not in capsys.readouterr().err
    views = Features.load(tmp_path / "fits/fold-0/views.safetensors").values
    assert views.shape[:2] == (36, 2)
    assert not np.allclose(views[:, 0], views[:, 1])
    before, after = (
        pd.read_csv(run / "predictions.csv").groupby("model")["prediction"] for run in (finished, tmp_path)
    )
    assert before.get_group("raw").tolist() == after.get_group("raw").tolist()
    assert before.get_group("kdu").tolist() != after.get_group("kdu").tolist()


def test_select_is_written_as_a_sweep_is(tmp_path):
    (tmp_path / "a.yaml").write_text("select:\n  augment: [[Cutout], [Mirror, Blur]]\n  prior: {path: [a.csv, b.csv]}")
    config = load_recipe(tmp_path / "a.yaml", {"prior.kind": "file"})
    recipes = list(candidates_of(config).values())
    assert [(len(each.augment), each.prior.path) for each in recipes[1:3]] == [
        (1, tmp_path / "b.csv"),
        (2, tmp_path / "a.csv"),
    ]
    assert list(load_recipe(tmp_path / "a.yaml", {"augment": "Mirror"}).select) == ["prior.path"]
    assert load_recipe(tmp_path / "a.yaml", {"select": None}).select == {}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"select": {"image.shape": [8, 9]}}, "same scans and folds"),
        ({"select": {"loss.share": [0.2, 3]}}, "The candidate loss.share=3"),
        ({"eval__stack": "false", "eval__save": "stack"}, "Add eval.save=encoder"),
        ({"eval__stack": "raw"}, "two models or more"),
        ({"eval__stack": "raw,region"}, "no model of this study"),
        ({"eval__save": "prior", "prior__with_columns": "volume"}, "needs more than a prepared scan"),
        ({"eval__probe": "sklearn.svm:SVC"}, 'no regressor, which the target "age" needs'),
        ({"eval__probe": "sklearn.svm:SVR", "eval__probe_options": {"C": -1}, "eval__targets": "age"}, "Correct eval"),
        ({"eval__probe": "json:JSONDecoder"}, "no scikit-learn estimator"),
        ({"select": {"seed": [1, 2]}, "eval__trial_epochs": 1, "eval__label_shares": 0.5}, "judges by all labels"),
    ],
)
def test_what_cannot_work_is_refused_before_training(clean_root, keys, message):
    with pytest.raises(InputError, match=message):
        build_tiny(clean_root, **keys)
