"""The tables of `features` and `predict`, and the columns that they carry along."""

import shutil
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from support import build_tiny, editing, run_bare, snapshot, table_of, write_cohort

import medkdu
from medkdu import InputError
from medkdu.data.feature_matrix import Features
from medkdu.files import read_json, write_json
from medkdu.images.mri import volumes
from medkdu.inference.features import features
from medkdu.inference.predict import predict


def as_text(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_features_are_the_studys_and_survive_the_file(finished, clean_root, tmp_path):
    out = tmp_path / "features.csv"
    output = features(finished, [clean_root / "participants.tsv"], out)
    expected = Features.load(finished / "fits/all-sites/embedding.safetensors").values
    names = [f"feature_{index}" for index in range(expected.shape[1])]
    assert list(output.table) == ["path", *names, "flag"]
    assert set(output.table[names].dtypes) == {np.dtype("float32")}
    np.testing.assert_allclose(output.table[names], expected, atol=1e-5)

    written = as_text(out)
    np.testing.assert_array_equal(written[names].astype(np.float32), output.table[names])
    assert written["path"].tolist() == table_of(clean_root)["path"].tolist()
    assert written["flag"].str.contains("a training scan").all()
    assert any(note.startswith('Flagged "a training scan": 36 scan(s)') for note in output.notes)
    assert str(output).endswith(f"\n36 row(s): {out}")
    with pytest.raises(InputError, match="already exists"):
        features(finished, [clean_root / "participants.tsv"], out)


@pytest.mark.parametrize("function", [features, predict])
def test_without_out_nothing_is_written_and_a_bad_scan_is_nan(function, finished, clean_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = snapshot(finished)
    files = ["gone.nii", clean_root / "scans/p000.nii.gz"]
    output = function(finished, files, None, skip_bad=True)
    values = output.table.drop(columns=["path", "flag"])
    assert values.iloc[0].isna().all()
    assert np.isfinite(values.iloc[1]).all()
    assert output.table["flag"][0].startswith("not scored: gone.nii: no such file")
    assert "row(s)" not in str(output)
    assert not list(tmp_path.iterdir())
    assert snapshot(finished) == before

    with pytest.raises(InputError, match="With --skip-bad"):
        function(finished, files, None)
    with pytest.raises(InputError, match="no scan is usable"):
        function(finished, files[:1], None, skip_bad=True)
    with pytest.raises(InputError, match="No scans were given"):
        function(finished, [], None)


@pytest.mark.parametrize("function", [features, predict])
def test_kept_columns_stay_text_also_in_bad_rows(function, finished, root, tmp_path):
    with editing(root) as table:
        table["participant_id"] = [f"{number:04d}" for number in range(36)]
        table["Scan Note"] = ["=1+1", "1.50", "n/a"] * 12
        table.loc[1, "path"] = ""
        table.loc[2, "path"] = "gone.nii"
    files = [root / "participants.tsv"]
    output = function(finished, files, tmp_path / "kept.csv", skip_bad=True, keep=["ID", "site", "scan_note", "id"])
    assert list(output.table)[:4] == ["path", "id", "site", "scan_note"]
    assert output.table["scan_note"][:3].tolist() == ["=1+1", "1.50", "n/a"]

    written = as_text(tmp_path / "kept.csv")
    assert written["id"].tolist() == table["participant_id"].tolist()
    assert written["site"].tolist() == table["site"].tolist()
    assert written["scan_note"][:3].tolist() == ["'=1+1", "1.50", "n/a"]
    assert written["flag"].str.startswith("not scored").tolist() == [False, True, True] + [False] * 33

    function(finished, files, tmp_path / "plain.csv", skip_bad=True)
    pd.testing.assert_frame_equal(written.drop(columns=["id", "site", "scan_note"]), as_text(tmp_path / "plain.csv"))


def test_ids_and_subjects_are_those_of_training(finished, root):
    with editing(root) as table:
        table["study"] = "cohort"
        table["Session ID"] = "V1"
        table.loc[1, ["participant_id", "Session ID"]] = ["p000", "V2"]
    kept = predict(finished, [root / "participants.tsv"], None, keep=["id", "subject", "session"]).table
    samples = build_tiny(root).data.cohort.samples.sort_values("order")
    assert kept["id"][:2].tolist() == ["cohort/p000/V1", "cohort/p000/V2"]
    for role in ("id", "subject", "session"):
        assert kept[role].tolist() == samples[role].tolist()


def test_a_pictures_id_is_its_path_as_in_training(of_radiographs):
    root, run = of_radiographs
    kept = features(run, [root / "labels.csv"], None, keep=["id", "subject"]).table
    scored = as_text(run / "predictions.csv")
    assert set(zip(scored["id"], scored["subject"], strict=True)) == set(zip(kept["id"], kept["subject"], strict=True))


def test_roles_are_found_under_the_models_headers_or_the_usual_ones(root, clean_root, tmp_path):
    with editing(root) as table:
        table.columns = ["MRN", "Hospital", "diagnosis", "age", "sex", "volume", "File"]
    model = tmp_path / "run"
    run_bare(root, model, data__columns={"subject": "MRN", "site": "Hospital", "path": "File"})
    kept = predict(model, [root / "participants.tsv", clean_root / "participants.tsv"], None, keep=["id", "site"]).table
    assert kept["id"].tolist() == table["MRN"].tolist() * 2
    assert kept["site"].tolist() == table["Hospital"].tolist() * 2


def test_without_a_path_column_each_row_keeps_its_own_cells(finished, root):
    shuffled = table_of(root).drop(columns="path").sample(frac=1, random_state=0)
    repeat = shuffled[shuffled["participant_id"] == "p009"].assign(volume="1")
    pd.concat([shuffled, repeat]).to_csv(root / "participants.tsv", sep="\t", index=False)
    (root / "scans/p004.nii.gz").unlink()
    (root / "scans/p005.nii.gz").write_bytes(b"damaged")
    (root / "scans/p006.nii.gz").rename(root / "scans/p006_run-1.nii.gz")
    shutil.copy(root / "scans/p007.nii.gz", root / "scans/p006_run-2.nii.gz")

    keep = ["id", "subject", "volume"]
    kept = predict(finished, [root / "participants.tsv"], None, skip_bad=True, keep=keep).table
    expected = pd.concat([shuffled, repeat])
    assert set(zip(kept["subject"], kept["volume"], strict=True)) == set(
        zip(expected["participant_id"], expected["volume"], strict=True)
    )
    assert sorted(kept["id"][kept["age"].isna()]) == ["p004", "p005", "p009", "p009"]
    assert kept["id"][kept["subject"] == "p006"].tolist() == ["p006/run-1", "p006/run-2"]
    assert all(subject in path for subject, path in kept[["subject", "path"]].to_numpy() if path)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (["Age_low"], 'the output has a column "Age_low" of its own'),
        (["path"], 'the output has a column "path" of its own'),
        (["volum"], r'participants\.tsv: there is no column "volum" \(--keep\)\. Did you mean "volume"'),
        (["session"], r"participants\.tsv: no column gives the session"),
    ],
)
def test_a_column_that_cannot_be_kept_is_refused(finished, clean_root, tmp_path, keep, message):
    with pytest.raises(InputError, match=message):
        predict(finished, [clean_root / "participants.tsv"], tmp_path / "out.csv", keep=keep, skip_bad=True)
    assert not list(tmp_path.iterdir())


def test_there_is_no_id_to_keep_in_a_lone_file_or_a_list_of_paths(finished, root):
    with pytest.raises(InputError, match=r"p000\.nii\.gz: this is no table"):
        features(finished, [root / "scans/p000.nii.gz"], None, keep=["id"])
    table_of(root)[["path", "age"]].to_csv(root / "paths.csv", index=False)
    with pytest.raises(InputError, match="no column gives the id"):
        features(finished, [root / "paths.csv"], None, keep=["id"])


def test_an_ensemble_reads_each_scan_once(clean_root, tmp_path, monkeypatch):
    sweep = tmp_path / "sweep"
    run_bare(clean_root, sweep, sweep__seed="0,1")
    files = [clean_root / "scans/p000.nii.gz", "gone.nii", clean_root / "scans/p001.nii.gz"]
    ages = [predict(sweep / f"seed={seed}", files, None, skip_bad=True).table["age"] for seed in (0, 1)]

    reads = []
    load = volumes.nib.load
    monkeypatch.setattr(volumes.nib, "load", lambda path, **options: reads.append(path) or load(path, **options))
    np.testing.assert_allclose(predict(sweep, files, None, skip_bad=True).table["age"], np.mean(ages, axis=0))
    assert sorted(reads) == files[::2]

    with pytest.raises(InputError, match=r"each run of a sweep has features of its own.*seed=0"):
        features(sweep, files, None)

    about = read_json(sweep / "seed=1/model/model.json")
    about["preprocessing"]["normalise"] = "none"
    write_json(sweep / "seed=1/model/model.json", about)
    with pytest.raises(InputError, match="seed=1/model prepares scans differently"):
        predict(sweep, files, None)


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    sites = {"east": (8, 8), "far": (7, 9), "isle": (6, 6)}
    return write_cohort(tmp_path_factory.mktemp("elsewhere"), sites, prefix="e", seed=4)


@pytest.mark.parametrize("kept", [["age"], ["age", "sex"]])
def test_harmonised_features_are_neurocombats(finished, elsewhere, kept):
    table = medkdu.read_table(elsewhere / "participants.tsv")
    plain = medkdu.features(finished, elsewhere / "participants.tsv").filter(like="feature")
    moved = medkdu.features(finished, elsewhere / "participants.tsv", harmonise=True, harmonise_keep=kept)
    varies = plain.columns[plain.groupby(table["site"].to_numpy()).std().max() > 1e-5 * plain.std().max()]
    print(
        "DBG",
        (plain[varies].groupby(table["site"].to_numpy()).std() == 0).sum(axis=1),
        len(varies),
        (plain.std() > 0).sum(),
    )
    expected = import_module("neuroCombat.neuroCombat").neuroCombat(
        plain[varies].T.astype(float),
        table[["site", *kept]],
        "site",
        categorical_cols=kept[1:],
        continuous_cols=kept[:1],
    )["data"]
    np.testing.assert_allclose((moved[varies] - expected.T) / plain[varies].std(), 0, atol=0.01)


def test_one_site_is_moved_to_the_training_scans_and_a_tiny_one_is_refused(finished, elsewhere):
    files = table_of(elsewhere).assign(path=lambda table: elsewhere / table["path"])[:16]
    trained = Features.load(finished / "fits/all-sites/embedding.safetensors").values.mean(0)
    tables = [medkdu.features(finished, files, harmonise=asked).filter(like="feature") for asked in (False, True)]
    before, after = (np.linalg.norm(table.mean() - trained) for table in tables)
    assert after < 0.7 * before
    with pytest.raises(InputError, match="at least 5 scans of each site"):
        medkdu.features(finished, files[:4], harmonise=True)
    with pytest.raises(InputError, match="needs every scan's site"):
        medkdu.features(finished, files.drop(columns="site"), harmonise=True)


@pytest.mark.parametrize(("kept", "cause"), [([], "Not every site is unseen"), (["age"], "carries its own label")])
def test_a_study_of_harmonised_features_is_audited(finished, elsewhere, tmp_path, kept, cause):
    table = elsewhere / "participants.tsv"
    medkdu.features(finished, table, tmp_path / "features.csv", keep=["id"], harmonise=True, harmonise_keep=kept)
    with pytest.raises(InputError, match=cause):
        build_tiny(elsewhere, eval__features_table=tmp_path / "features.csv")
