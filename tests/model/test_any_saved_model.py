"""Whichever model is saved, it gives a new scan what the study gave that scan when it was held out."""

import layouts
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support import editing, run_bare, run_tiny, save, score, small, table_of, with_figures, write_cohort

import medkdu
from medkdu.model.saved import load_model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The site gamma is the test split, so the saved model is the one that scored it."""
    root = write_cohort(tmp_path_factory.mktemp("data"))
    with editing(root) as table:
        table["split"] = np.where(table["site"] == "gamma", "test", "train")
    table_of(root)[24:].to_csv(root / "new.csv", index=False)
    save(root / "atlas.nii", 1 + np.indices((8, 8, 8))[0] // 2 + 0.0)
    return root


def study(root, out, **keys):
    split = {"eval__protocol": "split", "data__table": root / "participants.tsv"}
    results = run_tiny(root, out, **{"prior__kind": "pca", "train__epochs": 1} | split | keys)
    scored = pd.read_csv(out / "predictions.csv").groupby("model").get_group(results["headline"])
    return results, scored.pivot_table("prediction", "id", "target")


@pytest.mark.parametrize(
    "keys",
    [
        {"eval__save": "raw", "eval__mirror_raw": True, "eval__residualise": "volume"},
        {"eval__save": "raw", "eval__standardise_raw": True},
        {"eval__save": "random", "eval__probe": "svm"},
        {"eval__save": "demographics"},
        {"eval__save": "stack", "eval__stack": "selected,encoder", "select": {"model.layers": [1, 2]}},
    ],
)
def test_predict_gives_what_was_scored(root, tmp_path, keys):
    _, scored = study(root, tmp_path, **keys, eval__skip="prior")
    np.testing.assert_allclose(medkdu.predict(tmp_path, root / "new.csv")[list(scored)], scored, atol=2e-3)


@pytest.mark.parametrize(
    "keys",
    [
        {"eval__save": "prior"},
        {"eval__save": "prior", "prior__kind": "vae", "prior__whiten": True},
        {"eval__save": "stack", "eval__stack": "encoder,prior", "prior__standardise": True},
        {"eval__save": "encoder@12", "eval__label_counts": 12, "eval__label_draws": 2},
        {"eval__save": "stack@50%", "eval__stack": True, "eval__label_shares": 0.5, "eval__label_draws": 2},
    ],
)
def test_a_prior_and_a_model_of_few_labels_are_saved_like_any_other(root, tmp_path, keys):
    with with_figures():
        results, scored = study(root, tmp_path / "run", **keys, eval__skip="random,demographics")
        medkdu.report(tmp_path / "run", tmp_path / "report")
    assert results["headline"] == keys["eval__save"].replace("encoder", "kdu")
    np.testing.assert_allclose(medkdu.predict(tmp_path / "run", root / "new.csv")[list(scored)], scored, atol=2e-3)
    assert load_model(tmp_path / "run").info.scans["probes"] == (12 if "@" in keys["eval__save"] else 24)
    assert medkdu.validate(tmp_path / "run", root / "new.csv", tmp_path / "validation")["scores"]
    assert "kdu" in medkdu.compare([tmp_path / "run"])


def test_a_prior_without_its_sites_is_saved_only_for_new_sites(root, tmp_path):
    keys = {"eval__save": "prior", "prior__remove": "site", "prior__standardise": True, "eval__skip": "random,raw"}
    with pytest.raises(medkdu.InputError, match="needs more than a prepared scan"):
        study(root, tmp_path / "refused", **keys)
    run_bare(root, tmp_path / "all", **keys, data__table=root / "participants.tsv", eval__folds="site")
    table_of(root)[:24].to_csv(tmp_path / "two.csv", index=False)
    run_bare(root, tmp_path / "two", **keys, data__table=tmp_path / "two.csv")
    scored = pd.read_csv(tmp_path / "all/predictions.csv").query("model == 'prior' and site == 'gamma'")["prediction"]
    np.testing.assert_allclose(medkdu.predict(tmp_path / "two", root / "new.csv")["age"], scored, atol=2e-3)


def test_few_labels_are_drawn_anew_for_the_model_of_a_cross_validation(clean_root, tmp_path):
    keys = {"eval__label_counts": 10, "eval__label_draws": 2, "eval__finetune_epochs": 1}
    run_bare(clean_root, tmp_path, **keys, eval__save="kdu-finetuned@10")
    info = load_model(tmp_path).info
    assert (info.scans["probes"], info.estimated_by[0]["model"]) == (10, "kdu-finetuned@10")


@pytest.mark.parametrize("keys", [{"eval__save": "kdu-knn"}, {"eval__save": "prior", "prior__kind": "dcgan"}])
def test_the_nearest_neighbours_and_a_gan_are_saved_and_exported(tmp_path, keys):
    labels = layouts.labels_of(60)
    for at, pixels in enumerate(layouts.pictures(labels, 32)):
        layouts.put(tmp_path / "data" / ("train" if at < 48 else "val") / f"class{labels[at]}" / f"{at}.png", pixels)
    with with_figures():
        results = run_tiny(out=tmp_path / "run", **small("natural", tmp_path / "data", train__epochs=1, **keys))
    scored = pd.read_csv(tmp_path / "run/predictions.csv").groupby("model").get_group(results["headline"])
    files = sorted(tmp_path.glob("data/val/*/*"))
    assert medkdu.predict(tmp_path / "run", files)["label"].tolist() == scored["prediction"].tolist()

    model = load_model(tmp_path / "run")
    images = model.inputs(map(model.prepare, files))
    inputs = {name: reader(images).numpy(force=True) for name, reader in model.readers.items()}
    session = onnxruntime.InferenceSession(medkdu.export(tmp_path / "run", tmp_path / "exported") / "model.onnx")
    _, probabilities = session.run(None, {"image": images.numpy()})
    np.testing.assert_allclose(probabilities, model.predictor.predict("label", inputs), atol=1e-3)


def test_a_stack_of_everything_predicts_validates_explains_and_exports(root, tmp_path):
    keys = {"eval__regions": True, "eval__atlas": root / "atlas.nii", "eval__features": "volume", "eval__maps": 4}
    keys |= {"eval__save": "stack-covariates", "eval__with_covariates": True}
    with with_figures():
        results, scored = study(root, run := tmp_path / "run", **keys, eval__skip="random,prior")
    assert list(results["stack_weights"]["age"]["0"]) == ["raw", "kdu", "regions", "features"]
    np.testing.assert_allclose(medkdu.predict(run, root / "new.csv")[list(scored)], scored, atol=2e-3)
    with pytest.raises(medkdu.InputError, match="the model takes the column"):
        medkdu.predict(run, root / "scans/p024.nii.gz")
    assert medkdu.features(run, root / "scans/p024.nii.gz").shape == (1, 66)

    validated = medkdu.validate(run, root / "new.csv", tmp_path / "validation")
    for each in validated["scores"]:
        expected = score(results, "stack-covariates", each["target"], each["metric"])["value"]
        assert each["value"] == pytest.approx(expected, abs=2e-3)

    table_of(root)[35:].to_csv(root / "patient.csv", index=False)
    maps = medkdu.explain(run, root / "patient.csv", tmp_path / "maps", target="diagnosis")
    values = medkdu.read_image(next(maps.glob("*occlusion.nii.gz")))[0]
    assert values[5:, 5:, 5:].mean() > 3 * values[:5].abs().mean()
    assert set(pd.read_csv(maps / "contributions.csv")["input"]) == {"regions", "columns", "demographics"}

    model = load_model(run)
    scan = model.prepare(root / "scans/p035.nii.gz")
    row = table_of(root).iloc[35]
    is_male = float(row["sex"] == "M")
    given = {"image": scan.image, "regions": scan.regions, "columns": [row["volume"]]}
    given |= {"demographics_0": [row["age"], 1 - is_male, is_male], "demographics_1": [1 - is_male, is_male]}
    session = onnxruntime.InferenceSession(medkdu.export(run, tmp_path / "exported") / "model.onnx")
    _, diagnosis, age = session.run(None, {name: np.array([each], np.float32) for name, each in given.items()})
    np.testing.assert_allclose([age[0, 0], diagnosis[0, 1]], scored.loc["p035"], atol=2e-3)


def test_a_stack_of_pictures(tmp_path):
    layouts.write_radiographs(tmp_path / "data")
    options = small("xray", tmp_path / "data", eval__save="stack", train__epochs=1, eval__protocol="split")
    options["eval__skip"] = "random,prior,demographics"
    run_tiny(out=tmp_path / "run", **options)
    scored = pd.read_csv(tmp_path / "run/predictions.csv").query("model == 'stack'").set_index("id")["prediction"]
    predicted = medkdu.predict(tmp_path / "run", tmp_path / "data/labels.csv", keep=["id"]).set_index("id")["Edema"]
    np.testing.assert_allclose(predicted[scored.index], scored, atol=2e-3)
