"""A saved model, scored on a new cohort."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import command, editing, run_bare, score, snapshot, with_figures, write_cohort

import medkdu
from medkdu import InputError
from medkdu.files import read_json


@pytest.fixture(scope="module")
def clean_new(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("new"), {"north": (12, 12), "south": (10, 14)}, prefix="n", seed=5)


@pytest.fixture
def new(clean_new, tmp_path):
    return shutil.copytree(clean_new, tmp_path / "new")


def validate(model, new, **keys):
    out = new.parent / f"validation-{len(list(new.parent.iterdir()))}"
    return medkdu.validate(model, new / "participants.tsv", out, {k.replace("__", "."): x for k, x in keys.items()})


@with_figures()
def test_scores_are_those_of_predict_within_each_site(finished, new, tmp_path, capsys):
    before = snapshot(finished) | snapshot(new)
    assert command("validate", finished, new / "participants.tsv", "--out", tmp_path / "out") == 0
    assert "The saved model predicts diagnosis in this new cohort" in capsys.readouterr().out
    assert snapshot(finished) | snapshot(new) == before

    results, table = read_json(tmp_path / "out/results.json"), pd.read_csv(tmp_path / "out/predictions.csv")
    assert list(table) == list(pd.read_csv(finished / "predictions.csv"))
    assert results.keys() >= read_json(finished / "results.json").keys()
    predicted = medkdu.predict(finished, new / "participants.tsv")
    for target in ("diagnosis", "age"):
        np.testing.assert_allclose(table.query("target == @target")["prediction"], predicted[target], atol=1e-3)
    rows = table.query("target == 'diagnosis'")
    by_site = {site: roc_auc_score(own["truth"], own["prediction"]) for site, own in rows.groupby("site")}
    auc = score(results, "kdu", "diagnosis", "auc")
    assert (auc["by_site"], auc["marks"]) == (pytest.approx(by_site), [])
    assert auc["ci95"][0] < auc["value"] < auc["ci95"][1]
    brier = results["details"]["diagnosis"]["calibration"]["brier"]
    assert brier == pytest.approx(np.square(rows["truth"] - rows["prediction"]).mean())
    assert "validation on a new cohort" in (tmp_path / "out/report.html").read_text()
    assert command("validate", finished, new / "participants.tsv", "--out", tmp_path / "out") == 2


def test_a_dataframe_stands_for_its_table(finished, new, tmp_path, monkeypatch):
    table = pd.read_csv(new / "participants.tsv", sep="\t")
    results = medkdu.validate(finished, table, tmp_path / "out", {"data.root": new})
    assert results["scores"] == validate(finished, new)["scores"]
    monkeypatch.chdir(new)
    from_the_file = medkdu.predict(finished, "participants.tsv", keep=["id"])
    pd.testing.assert_frame_equal(medkdu.predict(finished, table, keep=["id"]).iloc[:, 1:], from_the_file.iloc[:, 1:])


def test_classes_keep_the_models_numbers_under_other_spellings(finished, new):
    expected = score(validate(finished, new), "kdu", "diagnosis", "auc")["value"]
    with editing(new) as table:
        table["diagnosis"] = table["diagnosis"].map({"control": "Z", "patient": "A"})
    with pytest.raises(InputError, match='"A" is in none of the classes'):
        validate(finished, new)
    spellings = [{"column": "Diagnosis", "classes": {"patient": ["A"], "control": ["Z"]}}]
    assert score(validate(finished, new, eval__targets=spellings), "kdu", "diagnosis", "auc")["value"] == expected
    with pytest.raises(InputError, match=r"classes of .* are control, patient"):
        validate(finished, new, eval__targets=[{"column": "diagnosis", "classes": ["A", "Z"]}])


def test_a_target_that_is_absent_or_constant_is_left_out_and_named(finished, new):
    with editing(new) as table:
        table["diagnosis"] = "control"
        del table["site"]
    results = validate(finished, new)
    assert list(results["targets"]) == ["age"]
    assert '"diagnosis" does not vary' in " ".join(results["warnings"])
    with editing(new) as table:
        del table["age"]
    with pytest.raises(InputError, match=r'no target can be scored.*no column "age"'):
        validate(finished, new)


def test_an_image_or_a_person_of_the_training_is_refused_and_a_site_is_marked(finished, clean_root, new):
    with editing(new) as table:
        table["site"] = table["site"].replace("north", "Alpha")
    results = validate(finished, new)
    assert (results["shared_sites"], results["scores"][0]["marks"]) == (["Alpha"], ["shared_sites"])

    shutil.copy(clean_root / "scans/p001.nii.gz", new / "scans/n004.nii.gz")
    with editing(new) as table:
        table.loc[7, "participant_id"] = "p020"
    with pytest.raises(InputError, match=r"(?s)\(n004\) are copies.*\(p020\) have the ids"):
        validate(finished, new)
    assert validate(finished, new, data__skip_bad=True)["provenance"]["scans"] == 46


def test_the_probes_scans_count_as_seen(clean_root, new, tmp_path):
    run_bare(clean_root, tmp_path / "run", pretrain_data__root=new)
    with pytest.raises(InputError, match=r"36 scan\(s\) .* are copies"):
        medkdu.validate(tmp_path / "run", clean_root / "participants.tsv", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failure_at_the_new_hospital_is_said_at_the_top(finished, new, tmp_path, capsys):
    with editing(new) as table:
        table["age"] = table["age"].astype(float) * 12
    assert command("validate", finished, new / "participants.tsv", "--out", tmp_path / "out") == 0
    assert re.search('Warning: The model "kdu" fails for "age".*At north.*too low', capsys.readouterr().out)


def test_the_models_own_keys_and_the_data_folder_are_kept_from_change(finished, new):
    with pytest.raises(InputError, match=r"image\.shape cannot be set here"):
        validate(finished, new, image__shape=16)
    with pytest.raises(InputError, match="into the data folder"):
        medkdu.validate(finished, new / "participants.tsv", new / "out")
