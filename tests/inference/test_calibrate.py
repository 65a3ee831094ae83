"""`medkdu calibrate`, and the intervals and gaps of `predict`."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support import command, run_tiny, snapshot, table_of, write_cohort

import medkdu
from medkdu import InputError
from medkdu.files import read_tensors
from medkdu.model.saved import load_model

AGE_ALONE = {"eval.targets": "age"}


def people(site, count, seed, shift=0.0, prevalence=0.5):
    """Twelve measurements, which follow the age and the diagnosis. The scanner adds `shift` to each."""
    random = np.random.default_rng(seed)
    age, ill = random.uniform(20, 80, count), random.random(count) < prevalence
    effects = np.outer(age / 20 + 0.5 * ill, np.ones(12)) + np.outer(ill, np.arange(12) < 4)
    values = 30 + effects + random.normal(size=(count, 12)) + shift * (1 + (np.arange(12) < 4))
    columns = {"participant_id": [f"{site}{number}" for number in range(count)], "site": site, "age": age.round(1)}
    table = pd.DataFrame(columns | {"diagnosis": np.where(ill, "patient", "control")})
    return table.join(pd.DataFrame(values).add_prefix("volume_"))


@pytest.fixture(scope="module")
def study():
    return pd.concat([people(site, 80, seed) for seed, site in enumerate(["north", "south", "west"])])


@pytest.fixture(scope="module")
def run(study, tmp_path_factory):
    out = tmp_path_factory.mktemp("tables") / "run"
    medkdu.run("table", out, {"data.table": study, "eval.targets": "age,diagnosis"})
    return out


@pytest.fixture(scope="module")
def east():
    return people("east", 440, 7, shift=1.0, prevalence=0.2)


@pytest.fixture(scope="module")
def local(run, east):
    return medkdu.calibrate(run, east[:40], run.with_name("east"), prevalence=0.2)


def coverage(predicted):
    return predicted["age_true"].astype(float).between(predicted["age_low"], predicted["age_high"]).mean()


def test_an_interval_holds_at_a_like_site_and_after_calibrating_at_an_unlike_one(run, local, east):
    assert 0.85 < coverage(medkdu.predict(run, people("like", 400, 8), keep=["age"])) < 0.96
    before, after = (medkdu.predict(model, east[40:], keep=["age"]) for model in (run, local))
    assert coverage(before) < 0.6
    assert 0.82 < coverage(after) < 0.98
    offsets = [(each["age"] - each["age_true"].astype(float)).mean() for each in (before, after)]
    assert offsets[0] > 10
    assert abs(offsets[1]) < 2


def test_controls_alone_need_a_prevalence_and_then_give_it(run, east, tmp_path):
    controls = east[:60].query("diagnosis == 'control'")
    with pytest.raises(InputError, match=r"--prevalence 0\.1"):
        medkdu.calibrate(run, controls, tmp_path / "model")
    assert not (tmp_path / "model").exists()
    controls.to_csv(tmp_path / "controls.csv", index=False)
    assert command("calibrate", run, tmp_path / "controls.csv", "--prevalence", 0.2, "--out", tmp_path / "model") == 0

    assert medkdu.predict(run, east[60:])["diagnosis"].mean() > 0.5
    assert medkdu.predict(tmp_path / "model", east[60:])["diagnosis"].mean() == pytest.approx(0.2, abs=0.06)
    operating = medkdu.validate(tmp_path / "model", east[60:], tmp_path / "scores")["details"]["diagnosis"]["operating"]
    assert min(operating["sensitivity"]["value"], operating["specificity"]["value"]) > 0.65


def test_what_was_trained_or_calibrated_on_is_refused(run, local, study, east, tmp_path):
    with pytest.raises(InputError, match="copies of images that the model was trained on"):
        medkdu.calibrate(run, study[:30], tmp_path / "leak")
    renamed = east[30:100].assign(participant_id=range(70))
    for model in (local, shutil.copytree(local / "model", tmp_path / "shared")):
        with pytest.raises(InputError, match=r"10 scan.* or its calibration was trained on"):
            medkdu.validate(model, renamed, tmp_path / "leak")
    for site in ("east", "north"):
        with pytest.raises(InputError, match="have the ids of people"):
            medkdu.validate(local, people(site, 30, 9), tmp_path / "leak")
    assert medkdu.predict(local, east[39:41])["flag"].str.contains("a training scan").tolist() == [True, False]
    record = read_tensors(local / "model/seen.safetensors")[0]
    assert not any(len(values) for name, values in record.items() if "people" in name)


def test_a_validation_is_marked_and_another_site_is_flagged(local, east, tmp_path):
    results = medkdu.validate(local, east[40:], tmp_path / "scores")
    assert all(score["marks"] == ["calibrated"] for score in results["scores"])
    assert medkdu.predict(local, people("far", 3, 9))["flag"].str.contains("not from the site").all()


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (4, {}, "only 4 people"),
        (40, {"prevalence": 20}, "between 0 and 1"),
        (40, {"prevalence": {"age": 0.2}}, "no target of two classes"),
        (40, {"prevalence": 0.2, "overrides": AGE_ALONE}, "the table has none"),
    ],
)
def test_bad_input_is_refused(run, east, tmp_path, rows, options, cause):
    with pytest.raises(InputError, match=cause):
        medkdu.calibrate(run, east[:rows], tmp_path / "model", **options)


def test_two_sites_a_second_calibration_and_a_used_folder_are_refused(run, local, east, tmp_path):
    before = snapshot(run)
    with pytest.raises(InputError, match="from 2 sites"):
        medkdu.calibrate(run, pd.concat([east[:20], people("far", 20, 9)]), tmp_path / "model")
    with pytest.raises(InputError, match="calibrated already"):
        medkdu.calibrate(local, east[40:80], tmp_path / "model")
    with pytest.raises(InputError, match="already exists"):
        medkdu.calibrate(run, east[:40], run)
    assert snapshot(run) == before


def test_a_target_that_is_left_out_stays_and_eight_people_keep_the_studys_interval(run, east, tmp_path, capsys):
    model = medkdu.calibrate(run, east[:8], tmp_path / "model", AGE_ALONE)
    said = "".join(capsys.readouterr())
    assert "diagnosis: not calibrated" in said
    assert "from the held-out errors" in said
    before, after = (medkdu.predict(each, east[8:20]) for each in (run, model))
    np.testing.assert_allclose(before["diagnosis"], after["diagnosis"])
    np.testing.assert_allclose(before["age_high"] - before["age"], after["age_high"] - after["age"])


def test_a_model_without_stored_errors_has_no_interval_until_it_is_calibrated(run, east, tmp_path):
    model = shutil.copytree(run / "model", tmp_path / "model")
    info = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps({key: info[key] for key in info if "margins" not in key}))
    assert "age_low" not in medkdu.predict(model, east[:2])
    assert "age_low" in medkdu.predict(medkdu.calibrate(model, east[2:22], tmp_path / "east"), east[:2])


def test_brain_age_gives_the_gap_and_then_its_z_score(study, east, tmp_path):
    keys = {"data.table": study, "eval.brain_age": True, "eval.controls.diagnosis": "control"}
    medkdu.run("table", run := tmp_path / "run", keys | AGE_ALONE)
    assert load_model(run).info.scans["probes"] == (study["diagnosis"] == "control").sum()
    like = people("like", 600, 8, prevalence=0)
    found = medkdu.predict(run, like)
    assert np.corrcoef(found["age"] - like["age"], like["age"])[0, 1] < -0.2
    assert abs(np.corrcoef(found["corrected_gap"], like["age"])[0, 1]) < 0.15
    assert "corrected_gap_z" not in found
    assert "corrected_gap" not in medkdu.predict(run, like.drop(columns="age"))
    gaps = medkdu.predict(run, like[:3].assign(age=["40", "", "999"]))["corrected_gap"]
    assert gaps.isna().tolist() == [False, True, True]

    for count in (30, 120):
        model = medkdu.calibrate(run, east[:count], tmp_path / f"east-{count}")
        z = medkdu.predict(model, east[120:], keep=["diagnosis"]).groupby("diagnosis")["corrected_gap_z"]
        assert (z.mean()["control"], z.std()["control"]) == pytest.approx((0, 1), abs=0.4)
        assert z.mean()["patient"] > 1


def test_the_report_says_how_many_local_scans_it_takes(run):
    table = pd.read_csv(run / "tables/local-scans.csv")
    assert table.groupby("target")["people"].agg(list).tolist() == [[0, 10, 20, 50]] * 2
    assert "How many local scans a new hospital needs" in (run / "report.html").read_text()


def test_a_calibrated_stack_of_images_is_taken_by_every_command(clean_root, tmp_path):
    keys = {"prior__kind": "pca", "train__epochs": 1, "eval__folds": 2, "eval__skip": "prior,demographics"}
    run_tiny(clean_root, tmp_path / "run", eval__save="stack", **keys)
    root = write_cohort(tmp_path / "new", {"east": (18, 18)}, prefix="n", seed=5)
    table = table_of(root).assign(path=lambda table: root / table["path"])
    model = medkdu.calibrate(tmp_path / "run", table[::2], tmp_path / "east")

    predicted = medkdu.predict(model, table, keep=["age"])
    assert (predicted["age"] - predicted["age_true"].astype(float))[::2].mean() == pytest.approx(0, abs=1e-3)
    medkdu.validate(model, table[1::2], tmp_path / "scores")
    scored = pd.read_csv(tmp_path / "scores/predictions.csv").pivot_table("prediction", "id", "target")
    np.testing.assert_allclose(scored, predicted[list(scored)][1::2], atol=1e-3)
    scan = table["path"][1]
    assert list(medkdu.explain(model, scan, tmp_path / "maps", target="age").glob("*.nii.gz"))
    pd.testing.assert_frame_equal(*(medkdu.features(each, scan) for each in (model, tmp_path / "run")))

    exported = medkdu.export(model, tmp_path / "exported")
    image = medkdu.load_encoder(exported).preprocess(scan)[None].numpy()
    _, diagnosis, age = onnxruntime.InferenceSession(exported / "model.onnx").run(None, {"image": image})
    np.testing.assert_allclose([age[0, 0], diagnosis[0, 1]], scored.iloc[0], atol=1e-3)
    assert "calibrated for one site (east)" in (exported / "README.md").read_text()
