"""Priors from a file of features, or from another run."""

import layouts
import numpy as np
import pandas as pd
import pytest
from prior_stage import IDS, QUICK, scored_prior
from support import TINY, build_tiny, dotted, editing, run_tiny, small, stored_fit, table_of, write_cohort
from tiny_training import set_up

import medkdu
from medkdu import InputError
from medkdu.data.feature_matrix import Features
from medkdu.data.seen import Seen
from medkdu.runs.folder import RunFolder
from medkdu.study.keys import fingerprint
from medkdu.study.stages import stages_of

VALUES = np.random.default_rng(0).normal(size=(36, 3)).round(4)
RANDOM = np.random.default_rng(0)
MIXED = np.column_stack([RANDOM.normal(2.5, 0.15, (36, 8)), RANDOM.normal(1.5e6, 1.5e5, (36, 2))])
# As in a VAE's code, most directions are all but unused.
CODE = RANDOM.normal(size=(36, 10)) * [3, 2, 1, *[0.01] * 7]


def from_file(root, tmp_path, name, **overrides):
    return scored_prior(root, tmp_path, prior__kind="file", prior__path=tmp_path / name, **overrides)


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
        ({"ids": [name.upper() for name in IDS], "features": VALUES}, '"P000" is not "p000"'),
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


def plan_with(root, folder, values, names, **keys):
    ids = table_of(root)["participant_id"]
    if names is None:
        np.savez(path := folder / "prior.npz", ids=ids.to_numpy(str), features=values)
    else:
        pd.DataFrame(values, ids, names).to_csv(path := folder / "prior.csv")
    return build_tiny(root, prior__kind="file", prior__path=path, **keys)


def values_of(plan, folder):
    return stored_fit(plan, folder / "run", fit=-1, step="prior").training_prior().values


@pytest.mark.parametrize("names", [list("abcdefghij"), [f"roi_{number}" for number in range(10)], None])
def test_measurements_are_standardised(clean_root, tmp_path, names):
    plan = plan_with(clean_root, tmp_path, MIXED, names)
    np.testing.assert_allclose(values_of(plan, tmp_path).std(0), 1, rtol=1e-4)
    assert not any("prior" in warning for warning in plan.warnings)


@pytest.mark.parametrize("names", [[f"z{number}" for number in range(10)], None])
def test_an_embedding_is_left_as_it_is(clean_root, tmp_path, names):
    np.testing.assert_allclose(values_of(plan_with(clean_root, tmp_path, CODE, names), tmp_path), CODE, rtol=1e-6)


def test_nothing_that_was_made_of_unstandardised_measurements_is_taken(clean_root, tmp_path):
    def identity(study):
        outputs = [output for stage in stages_of(study, RunFolder(tmp_path)) for output in stage.outputs]
        return {fingerprint(study).data, *(output.key for output in outputs if output.fit != "random")}

    today, earlier = (plan_with(clean_root, tmp_path, MIXED, list("abcdefghij")) for _ in range(2))
    earlier.prior.source.standardise = False
    assert identity(today).isdisjoint(identity(earlier))


def test_real_thicknesses_count_beside_the_volume_of_the_head(real_data, root):
    table = pd.read_csv(real_data / "tables/ixi_thickness.csv")[:36]
    table["participant_id"] = table_of(root)["participant_id"]
    table.to_csv(path := root.parent / "thickness.csv", index=False)
    variances = values_of(build_tiny(root, prior__kind="file", prior__path=path), root.parent).var(0)
    assert variances.max() / variances.sum() < 0.02


def test_the_authors_files_are_taken_only_in_the_right_order(tmp_path):
    pictures = layouts.write_npz(tmp_path / "data", 12, 6)
    values, labels = np.random.default_rng(0).normal(size=(12, 3)), np.array(layouts.labels_of(12))
    options = small("natural", pictures, prior__kind="file", prior__path=tmp_path / "f.npz")
    for arrays, message in (((values, np.sort(labels)), "order differs"), ((values[1:], labels[1:]), "11 rows")):
        np.savez(tmp_path / "f.npz", prior=arrays[0], labels=arrays[1])
        with pytest.raises(InputError, match=message):
            build_tiny(**options)
    np.savez(tmp_path / "f.npz", prior=values, labels=labels)
    results = run_tiny(out=tmp_path / "run", **options, **QUICK)
    np.testing.assert_array_equal(Features.load(tmp_path / "run/fits/train/prior-train.safetensors").values, values)
    assert "prior" not in {x["model"] for x in results["scores"]}


def test_a_label_spread_over_columns_is_refused(tmp_path):
    ids = set_up(**small("natural", layouts.write_npz(tmp_path / "data"))).scans.cohort.ids
    by_class = np.random.default_rng(0).normal(size=(3, 5))[layouts.labels_of(72)]
    np.savez(tmp_path / "f.npz", ids=ids, features=np.column_stack([np.arange(72) % 7, by_class]))
    with pytest.raises(InputError, match='gives away the target "label"'):
        build_tiny(**small("natural", tmp_path / "data", prior__kind="file", prior__path=tmp_path / "f.npz"))


def test_another_run_gives_each_fold_the_encoder_that_did_not_see_it(clean_root, finished, tmp_path):
    options = {"root": clean_root, "prior__kind": "run", "prior__path": finished}
    plan = build_tiny(**options)
    for number, fit in enumerate(plan.fits):
        theirs = Features.load(finished / "fits" / fit.name / "embedding.safetensors")
        np.testing.assert_array_equal(stored_fit(plan, tmp_path, number, "prior").scored_prior().values, theirs.values)
    with pytest.raises(InputError, match="held-out subject"):
        build_tiny(eval__protocol="subjects", **options)


def test_a_supervised_runs_embedding_holds_its_target(clean_root, tmp_path):
    keys = dotted({"method": "supervised", "prior__kind": "none", "eval__targets": "age", **QUICK})
    medkdu.embed(TINY, tmp_path, {"data.root": clean_root, **keys})
    with pytest.raises(InputError, match='model gives away the target "age"'):
        build_tiny(clean_root, prior__kind="run", prior__path=tmp_path)


def test_a_run_remembers_the_columns_and_sites_that_it_saw(clean_root, tmp_path):
    healthy = write_cohort(tmp_path / "healthy", {"beta": (14, 0)}, prefix="h", seed=1)
    options = {
        "prior__kind": "columns",
        "prior__columns": "age",
        "eval__targets": "sex",
        "eval__allow_shared_sites": True,
    }
    plan = build_tiny(clean_root, pretrain_data__root=healthy, **options, **QUICK)
    stored_fit(plan, tmp_path / "run").embedding()
    options = {"prior__kind": "run", "prior__path": tmp_path / "run"}
    with pytest.raises(InputError, match="has seen scans from beta"):
        build_tiny(clean_root, **options)
    with pytest.raises(InputError, match='gives away the target "age"'):
        build_tiny(clean_root, eval__allow_shared_sites=True, **options)
    other = build_tiny(
        write_cohort(tmp_path / "b", seed=2), eval__allow_shared_sites=True, eval__targets="sex", **options
    )
    assert other.shared_sites == ["beta"]
    assert any("by id alone" in warning for warning in other.warnings)
