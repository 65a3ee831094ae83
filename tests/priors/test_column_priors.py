"""Priors that are columns of the table, and may give a target away."""

import json

import numpy as np
import pytest
from prior_stage import IDS, QUICK, scored_prior
from support import build_tiny, editing, run_tiny, score, write_cohort

from medkdu import InputError


def test_columns_are_coded_and_scaled_by_the_training_sites(root, tmp_path):
    with editing(root) as table:
        table.loc[0, ["volume", "sex"]] = ["n/a", "X"]
    features = scored_prior(root, tmp_path, prior__kind="columns", prior__columns="volume,sex")
    raw = np.column_stack([table["volume"][1:].astype(float), table["sex"][1:] == "F", table["sex"][1:] == "M"])
    np.testing.assert_allclose(features.values[1:], (raw - raw[11:].mean(0)) / raw[11:].std(0))
    np.testing.assert_allclose(features.values[0], 0, atol=1e-12)
    assert sorted(features.seen.subjects) == IDS[12:]


@pytest.mark.parametrize(
    ("column", "target"),
    [("Age", "age"), ("born", "age"), ("subtype", "diagnosis"), ("years", "diagnosis"), ("grade", "diagnosis")],
)
def test_a_prior_that_holds_the_target_is_refused(root, column, target):
    with editing(root) as table:
        table["born"] = (2020 - table["age"].astype(float)).round()
        table["subtype"] = table["diagnosis"] + table["sex"]
        table["years"] = (table["diagnosis"] == "patient") * np.arange(1, 37) ** 2
        table["grade"] = table["sex"].where(table["diagnosis"] == "patient", "n/a")
    with pytest.raises(InputError, match=f'"{column}".* gives away the target "{target}"'):
        build_tiny(root, prior__kind="columns", prior__columns=["volume", column])


def test_supervision_and_shared_sites_are_marked_wherever_the_score_is(clean_root, tmp_path):
    healthy, out = write_cohort(tmp_path / "healthy", {"beta": (14, 0)}, prefix="h", seed=1), tmp_path / "run"
    options = {"prior__kind": "columns", "prior__columns": "age,sex", "prior__supervised": True, **QUICK}
    results = run_tiny(clean_root, out, pretrain_data__root=healthy, eval__allow_shared_sites=True, **options)
    assert score(results, "kdu", "age", "r")["marks"] == ["supervised", "shared_sites"]
    assert score(results, "prior", "diagnosis", "auc")["marks"] == ["shared_sites"]
    assert score(results, "raw", "age", "r")["marks"] == []
    assert not [s for s in results["scores"] if (s["model"], s["target"]) == ("prior", "age")]
    assert "encoder (pretrained with this label) (saw scans of held-out sites)" in (out / "report.html").read_text()
    assert json.loads((out / "model/model.json").read_text())["estimated_by"][-1]["marks"]


def test_columns_coded_differently_in_the_two_cohorts_are_refused(clean_root, tmp_path):
    with editing(healthy := write_cohort(tmp_path / "healthy", {"far": (14, 0)}, prefix="h", seed=1)) as table:
        table["sex"] = table["sex"].map({"F": 1, "M": 0})
    with pytest.raises(InputError, match='"sex" is coded unlike'):
        build_tiny(clean_root, pretrain_data__root=healthy, prior__kind="columns", prior__columns="sex")
