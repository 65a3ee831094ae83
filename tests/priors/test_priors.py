import json

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from support import build_tiny, editing, run_tiny, score, stored_fit, table_of, write_cohort

from medkdu import InputError
from medkdu.data.feature_matrix import Features
from medkdu.data.seen import Seen

IDS = [f"p{row:03d}" for row in range(36)]
VALUES = np.random.default_rng(0).normal(size=(36, 3)).round(4)


def prior_of(root, tmp_path, **overrides):
    """The whole cohort's prior, fitted without the first site."""
    plan = build_tiny(root, **overrides)
    return stored_fit(plan, tmp_path / "run", 0, "prior").scored_prior()


def from_file(root, tmp_path, name, **overrides):
    return prior_of(root, tmp_path, prior__kind="file", prior__path=tmp_path / name, **overrides)


def test_columns_are_coded_and_scaled_by_the_training_sites(root, tmp_path):
    with editing(root) as table:
        table.loc[0, ["volume", "sex"]] = ["n/a", "X"]
    features = prior_of(root, tmp_path, prior__kind="columns", prior__columns="volume,sex")
    raw = np.column_stack([table["volume"][1:].astype(float), table["sex"][1:] == "F", table["sex"][1:] == "M"])
    np.testing.assert_allclose(features.values[1:], (raw - raw[11:].mean(0)) / raw[11:].std(0))
    np.testing.assert_allclose(features.values[0], 0, atol=1e-12)
    assert sorted(features.seen.subjects) == IDS[12:]


def test_principal_components_match_an_exact_pca(clean_root, tmp_path):
    scans = build_tiny(clean_root).data.scans
    voxels = np.stack([scans[row].flatten() for row in range(36)])
    expected = PCA(2, svd_solver="full").fit(voxels[12:]).transform(voxels)
    found = prior_of(clean_root, tmp_path, prior__kind="pca", prior__dim=2).values
    np.testing.assert_allclose(np.abs(found), np.abs(expected), atol=0.02)


def test_the_vae_learns_what_varies_between_scans(clean_root, tmp_path):
    codes = prior_of(clean_root, tmp_path, prior__epochs=40, prior__lr=3e-3).values[12:]
    log = pd.read_csv(tmp_path / "run/fits/fold-0/vae/metrics.csv")
    assert log["reconstruction"].iloc[-1] < 0.85 * 8**3 / 2
    design, age = np.column_stack([codes, np.ones(24)]), table_of(clean_root)["age"][12:].astype(float)
    assert np.corrcoef(design @ np.linalg.lstsq(design, age)[0], age)[0, 1] > 0.8


def test_a_collapsed_vae_is_a_warning(clean_root, finished, tmp_path):
    results = run_tiny(clean_root, tmp_path, prior__beta=1e4, prior__epochs=100, prior__lr=0.01, eval__folds=2)
    assert any("collapsed" in warning for warning in results["warnings"])
    assert "collapsed" not in (finished / "results.json").read_text()


@pytest.mark.parametrize("name", ["f.csv", "f.npz", "f.safetensors"])
def test_a_file_is_joined_by_id(clean_root, tmp_path, name):
    ids, values = [*IDS[::-1], "extra"], np.vstack([VALUES[::-1], np.zeros(3)])
    pd.DataFrame(values, ids, list("abc")).to_csv(tmp_path / "f.csv", index_label="Participant ID")
    np.savez(tmp_path / "f.npz", ids=ids, features=values)
    Features(ids, values, "elsewhere", Seen(frozenset(["stranger"]))).save(tmp_path / "f.safetensors")
    features = from_file(clean_root, tmp_path, name, prior__standardise=False)
    np.testing.assert_array_equal(features.rows(IDS), VALUES)
    assert ("stranger" in features.seen.subjects) == (name == "f.safetensors")


def test_a_file_is_joined_by_participant_and_session(root, tmp_path):
    with editing(root) as table:
        table["session"] = "1"
        table.loc[1, ["participant_id", "session"]] = ["p000", "2"]
    table[["participant_id", "session", "site", "volume"]][::-1].to_csv(tmp_path / "f.csv", index=False)
    assert (
        from_file(root, tmp_path, "f.csv", prior__standardise=False).values[:, 0].tolist()
        == table["volume"].astype(float).tolist()
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": IDS[1:], "features": VALUES[1:]}, "no row for p000"),
        ({"ids": [f"sub-{name}" for name in IDS], "features": VALUES}, '"sub-p000" is not "p000"'),
        ({"ids": ["p001", *IDS[1:]], "features": VALUES}, "more than one row is for p001"),
        ({"ids": IDS, "features": np.vstack([[np.nan] * 3, VALUES[1:]])}, "not finite for p000"),
        ({"ids": IDS, "features": VALUES[1:]}, "has shape"),
        ({"ids": np.array(IDS, object), "features": VALUES}, "cannot be read"),
        ({"prior": VALUES}, "cannot be read"),
        ({"ids": IDS, "features": np.ones((36, 2))}, "the same for every scan"),
    ],
)
def test_a_bad_file_is_refused(clean_root, tmp_path, arrays, message):
    np.savez(tmp_path / "f.npz", **arrays)
    with pytest.raises(InputError, match=message):
        from_file(clean_root, tmp_path, "f.npz")


def test_features_fitted_on_the_scored_subjects_are_refused(clean_root, finished):
    with pytest.raises(InputError, match="fitted on 12 held-out subject"):
        build_tiny(clean_root, prior__kind="file", prior__path=finished / "fits/fold-0/embedding.safetensors")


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
    options = {"prior__kind": "columns", "prior__columns": "age,sex", "prior__supervised": True}
    results = run_tiny(clean_root, out, pretrain_data__root=healthy, eval__allow_shared_sites=True, **options)
    assert score(results, "kdu", "age", "r")["marks"] == ["supervised", "shared_sites"]
    assert score(results, "prior", "diagnosis", "auc")["marks"] == ["shared_sites"]
    assert score(results, "raw", "age", "r")["marks"] == []
    assert not [s for s in results["scores"] if (s["model"], s["target"]) == ("prior", "age")]
    assert "kdu (pretrained with this label) (saw scans of held-out sites)" in (out / "report.html").read_text()
    assert json.loads((out / "model/model.json").read_text())["estimated_by"][-1]["marks"]


def test_columns_coded_differently_in_the_two_cohorts_are_refused(clean_root, tmp_path):
    with editing(healthy := write_cohort(tmp_path / "healthy", {"far": (14, 0)}, prefix="h", seed=1)) as table:
        table["sex"] = table["sex"].map({"F": 1, "M": 0})
    with pytest.raises(InputError, match='"sex" is coded unlike'):
        build_tiny(clean_root, pretrain_data__root=healthy, prior__kind="columns", prior__columns="sex")


@pytest.mark.parametrize(("sigma", "message"), [(1e-4, "almost no effect"), (1e5, "nearly merge")])
def test_a_sigma_that_defeats_the_kernel_is_a_warning(clean_root, tmp_path, sigma, message):
    results = run_tiny(clean_root, tmp_path, prior__kind="pca", loss__sigma=sigma, eval__folds=2, eval__targets="age")
    assert any(message in warning for warning in results["warnings"])
