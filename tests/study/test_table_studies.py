"""Studies on a table's features: covariates, ComBat and brain age, and the model that such a study saves."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import command, score, with_figures

import medkdu
from medkdu import InputError
from medkdu.recipe.loading import load_recipe
from medkdu.runs.folder import RunFolder
from medkdu.study.build import build_study
from medkdu.study.sources import own_source


def cohort(seed=0, effect=0.0, older=0.0, ageing=0.0, prefix="p"):
    """Twelve measures shrink with age. Patients may differ in one, be older, or look older than they are."""
    random = np.random.default_rng(seed)
    ill = np.arange(300) % 2
    age = random.uniform(20, 70, 300) + older * ill
    sites = np.arange(300) // 100
    measures = 5000 - 10 * (age + ageing * ill)[:, None] + random.normal(0, 300, (300, 12))
    measures += random.normal(0, 30, (3, 12))[sites]
    measures[:, 0] -= effect * ill
    about = {
        "participant_id": [f"{prefix}{n:03d}" for n in range(300)],
        "site": [f"site{n + 3 * (prefix != 'p')}" for n in sites],
    }
    about |= {"diagnosis": np.where(ill, "patient", "control"), "age": age, "sex": random.choice(["F", "M"], 300)}
    return pd.DataFrame(about).join(pd.DataFrame(measures).add_prefix("volume_"))


def run(table, out, **keys):
    return medkdu.run("table", out, {"data.table": table, "eval.targets": "diagnosis", **keys})


def added_value(results):
    pair = ("features-covariates", "demographics")
    (found,) = [each for each in results["comparisons"] if (each["model"], each["baseline"]) == pair]
    return found["ci95"]


def test_features_that_only_show_age_add_nothing_and_residualising_takes_their_score_away(tmp_path):
    table = cohort(older=20)
    with with_figures():
        plain = run(table, tmp_path / "a")
    assert score(plain, "features", "diagnosis", "auc")["ci95"][0] > 0.65
    assert added_value(plain)[0] < 0 < added_value(plain)[1]
    residualised = run(table, tmp_path / "b", **{"eval.residualise": "age,sex", "eval.with_covariates": False})
    assert score(residualised, "features", "diagnosis", "auc")["ci95"][0] < 0.5
    assert added_value(run(cohort(older=20, effect=500), tmp_path / "c"))[0] > 0


def test_residualising_on_controls_learns_nothing_from_patients_or_from_the_held_out_site(tmp_path):
    table = cohort()
    changed = table.copy()
    changed.loc[(table["diagnosis"] == "patient") | (table.index < 100), "volume_0"] += 50 * table["age"]
    slopes = []
    for each in (table, changed):
        each.to_csv(tmp_path / "table.csv", index=False)
        keys = {"data.table": tmp_path / "table.csv", "eval.targets": "diagnosis", "eval.residualise": "age"}
        study = build_study(load_recipe("table", keys | {"eval.controls.diagnosis": "control"}))
        slopes.append(own_source(study, RunFolder(tmp_path)).adjusted(study.data.split(0)).removed.slopes)
    np.testing.assert_allclose(*slopes)
    assert slopes[0].mean() == pytest.approx(-10, abs=2)


def test_init_writes_its_recipe_beside_a_lone_table_and_a_run_may_go_there_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort().rename(columns={"participant_id": "sub_id"}).to_csv("t.csv", index=False)
    config = load_recipe(medkdu.init("."))
    RunFolder(tmp_path / "runs/first").check(config)
    assert build_study(config).data.columns.features.shape == (300, 12)


def test_a_separate_table_is_joined_by_id_whatever_its_order(tmp_path):
    table = cohort(effect=300)
    table.loc[3, "volume_2"] = np.nan
    measures = table.filter(regex="participant_id|volume|age")
    joined = run(table.iloc[:, :5], tmp_path / "b", **{"eval.features_table": measures[::-1]})
    features = build_study(load_recipe(tmp_path / "b/config.yaml")).data.columns.features
    np.testing.assert_allclose(features, table.filter(like="volume"))
    assert score(joined, "features", "diagnosis", "auc")["ci95"][0] > 0.6
    with pytest.raises(InputError, match='has no row for "p000"'):
        run(table.iloc[:, :5], tmp_path / "c", **{"eval.features_table": measures[1:]})


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("volume_2", "#DIV/0!", r'"#DIV/0!" in column "volume_2" of \S+measures.csv is not a plain number'),
        ("participant_id", "", 'measures.csv: 2 rows have nothing in "participant_id"'),
    ],
)
def test_a_fault_in_the_separate_table_names_that_file(tmp_path, column, value, message):
    table = cohort()
    measures = table.filter(regex="participant_id|volume").astype(str)
    measures.loc[[3, 4], column] = value
    measures.to_csv(tmp_path / "measures.csv", index=False)
    with pytest.raises(InputError, match=message):
        run(table.iloc[:, :5], tmp_path / "run", **{"eval.features_table": tmp_path / "measures.csv"})


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (lambda table: table.assign(code=table["diagnosis"].map({"control": 1, "patient": 2})), {}, "gives away"),
        (lambda table: table, {"eval.residualise": "diagnosis"}, "gives away"),
        (lambda table: table.assign(dx=table["diagnosis"]), {"eval.covariates": "age,dx"}, "gives away"),
        (
            lambda table: table.assign(dx=table["diagnosis"]),
            {"eval.controls.dx": "control", "eval.residualise": "age", "eval.label_shares": 0.5},
            "uses all labels",
        ),
        (lambda table: table, {"eval.features": "thickness*"}, "matches no column"),
        (lambda table: table.assign(volume_3=["failed", *table["volume_3"][1:]]), {}, '"failed" in column'),
        (lambda table: pd.concat([table, table[:1].assign(participant_id="q", site="x")]), {}, "the same"),
        (lambda table: table, {"eval.brain_age": True, "eval.controls.diagnosis": "CU"}, "no row has CU"),
    ],
)
def test_leaks_and_mistakes_are_refused(tmp_path, change, keys, message):
    with pytest.raises(InputError, match=message):
        run(change(cohort()), tmp_path / "run", **keys)


def test_combat_keeps_covariates_as_neurocombat_does(tmp_path):
    combat = pytest.importorskip("neuroCombat").neuroCombat
    table = cohort().sort_values("age").assign(site=np.repeat(["a", "b", "c"], 100)).sort_index()
    table.to_csv(tmp_path / "table.csv", index=False)
    keys = {"data.table": tmp_path / "table.csv", "eval.targets": "diagnosis", "eval.harmonise": "combat"}
    study = build_study(load_recipe("table", keys | {"eval.harmonise_keep": "age,sex"}))
    ours = own_source(study, RunFolder(tmp_path)).adjusted(study.data.final_split()).values
    theirs = combat(table.filter(like="volume").T, table[["site", "age", "sex"]], "site", ["sex"], ["age"])["data"]
    np.testing.assert_allclose(ours, theirs.T, atol=0.1)


@pytest.mark.parametrize("ageing", [0, 12])
def test_the_brain_age_gap_loses_its_trend_and_older_patients_are_no_finding(tmp_path, ageing):
    keys = {"eval.targets": "age", "eval.brain_age": True, "eval.controls.diagnosis": "control"}
    with with_figures():
        results = run(cohort(older=10, ageing=ageing), tmp_path, **keys)
    found = results["brain_age"]
    assert found["r_before"] < -0.35
    assert abs(found["r_after"]) < 0.15
    (patients,) = found["groups"]
    assert (patients["ci95"][0] > 0) == bool(ageing)
    assert patients["ci95"][1] > 0
    assert results["targets"]["age"]["scans"] == 150
    assert len(pd.read_csv(tmp_path / "brain_age.csv").dropna()) == 300
    assert "brain-age gap of the group patient" in (tmp_path / "report.html").read_text()
    validated = medkdu.validate(tmp_path, cohort(seed=1, prefix="q"), tmp_path / "validation")
    assert validated["targets"]["age"]["scans"] == 150
    with pytest.raises(InputError, match='no column "diagnosis" says who they are'):
        medkdu.validate(tmp_path, cohort(seed=1, prefix="q").drop(columns="diagnosis"), tmp_path / "everyone")


def test_compare_scores_the_ensemble_that_predict_gives(tmp_path):
    table = cohort(effect=300, older=20).assign(split=np.repeat(["train", "train", "test"], 100))
    run(table, tmp_path / "seeds", **{"eval.save": "demographics", "eval.with_covariates": False, "sweep.seed": "0,1"})
    medkdu.compare([tmp_path / "seeds"], tmp_path / "comparison")
    scores = pd.read_csv(tmp_path / "comparison/comparison.csv").set_index("model")["value"]
    predicted = medkdu.predict(tmp_path / "seeds", table[200:])["diagnosis"]
    expected = roc_auc_score(table["diagnosis"][200:], predicted)
    assert scores["features, demographics, ensemble of 2"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "keys",
    [
        {"eval.save": "features-covariates", "eval.probe": "svm", "eval.residualise": "age"},
        {"eval.probe": "sklearn.ensemble:RandomForestClassifier", "eval.probe_options.n_estimators": 10},
    ],
)
def test_the_saved_model_is_the_scored_one_in_predict_validate_explain_and_export(tmp_path, keys):
    table = cohort(effect=400, older=10).assign(split=np.repeat(["train", "train", "test"], 100))
    results = run(table, out := tmp_path / "run", **keys)
    model = results["headline"]
    scored = pd.read_csv(out / "predictions.csv").query("model == @model")["prediction"].to_numpy()
    (tmp_path / "new").mkdir()
    table[200:].to_csv(new := tmp_path / "new/table.csv", index=False)
    is_estimator = "eval.probe_options.n_estimators" in keys
    assert command("predict", out, new, "--out", tmp_path / "a.csv") == (2 if is_estimator else 0)

    np.testing.assert_allclose(medkdu.predict(out, new, trust_code=True)["diagnosis"], scored, atol=1e-6)
    validated = medkdu.validate(out, new, tmp_path / "validation", trust_code=True)
    assert validated["scores"][0]["value"] == pytest.approx(score(results, model, "diagnosis", "auc")["value"])
    table[:100].to_csv(tmp_path / "new/seen.csv", index=False)
    with pytest.raises(InputError, match="was trained on"):
        medkdu.validate(out, tmp_path / "new/seen.csv", tmp_path / "again", trust_code=True)

    parts = pd.read_csv(medkdu.explain(out, new, tmp_path / "maps", trust_code=True) / "contributions.csv")
    assert parts.groupby("column")["contribution"].std().idxmax() == "volume_0"
    exported = medkdu.export(out, tmp_path / "exported", trust_code=True)
    assert (exported / "model.onnx").exists() != is_estimator
    if not is_estimator:
        rows = table[200:].assign(F=lambda rows: rows["sex"] == "F", M=lambda rows: rows["sex"] == "M")
        columns = {
            "columns": list(rows.filter(like="volume")),
            "demographics_0": ["age", "F", "M"],
            "nuisance": ["age"],
        }
        inputs = {name: rows[own].to_numpy(np.float32) for name, own in columns.items()}
        (probabilities,) = onnxruntime.InferenceSession(exported / "model.onnx").run(None, inputs)
        np.testing.assert_allclose(probabilities[:, 1], scored, atol=1e-3)


def test_a_row_that_the_model_cannot_trust_is_flagged_or_left_out(tmp_path):
    run(cohort(), tmp_path / "run", **{"eval.save": "features-covariates"})
    new = cohort(seed=1, prefix="q")[:5].astype(object)
    volumes = list(new.filter(like="volume"))
    new.loc[1, volumes] /= 1000
    new.loc[2, "age"] = None
    new.loc[0, "sex"] = {"F": "female", "M": "male"}[new.loc[0, "sex"]]
    new.loc[3, "sex"] = "other"
    new.loc[4, "volume_1"] = "failed"
    predicted = medkdu.predict(tmp_path / "run", new, skip_bad=True)
    assert predicted["diagnosis"][0] == pytest.approx(medkdu.predict(tmp_path / "run", cohort(seed=1))["diagnosis"][0])
    flags = predicted["flag"]
    assert flags[0] == ""
    for flag, words in zip(flags[1:], ["another unit", "no age", '"other" in column', '"failed"'], strict=True):
        assert words in flag
    with pytest.raises(InputError, match="volume_3"):
        medkdu.predict(tmp_path / "run", new.drop(columns="volume_3"))
