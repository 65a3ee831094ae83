"""Models of T1w with FLAIR take their scans from tables, lists of files, 4D files and rows of X."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from support import editing, run_bare, save, table_of, write_cohort

from medkdu import Embedder, InputError
from medkdu.data.feature_matrix import Features
from medkdu.files import read_json
from medkdu.inference.explain import explain
from medkdu.inference.features import features
from medkdu.inference.predict import predict
from medkdu.model.saved import load_model

pytestmark = pytest.mark.filterwarnings("ignore:.*Flagged")


def scan(root, number, channel):
    return root / f"scans/p{number:03d}_{channel}.nii.gz"


def studys_features(run):
    return Features.load(run / "fits/all-sites/embedding.safetensors").values


def feature_values(output):
    return output.table.filter(like="feature_").to_numpy()


@pytest.fixture(scope="module")
def two_files(tmp_path_factory):
    """A cohort with a file for each channel, and its run. The table lists the channels in the other order."""
    home = tmp_path_factory.mktemp("channels")
    root = write_cohort(home / "data")
    flair = write_cohort(home / "flair", seed=1)
    with editing(root) as table:
        for number, path in enumerate(table.pop("path")):
            (root / path).rename(scan(root, number, "T1w"))
            (flair / path).rename(scan(root, number, "FLAIR"))
        for channel in ("FLAIR", "T1w"):
            table[f"path_{channel}"] = [scan(root, number, channel).relative_to(root) for number in table.index]
    run_bare(root, home / "run", image__channels="T1w,FLAIR")
    return root, home / "run"


def test_a_training_scan_gets_what_the_study_computed(two_files):
    root, run = two_files
    expected = studys_features(run)
    np.testing.assert_allclose(feature_values(features(run, [root / "participants.tsv"], None)), expected, atol=1e-5)

    table = predict(run, [root / "participants.tsv"], None).table
    np.testing.assert_allclose(table["age"], load_model(run).predictor.predict("age", {"encoder": expected}), atol=0.01)
    assert table["path"][0] == "scans/p000_T1w.nii.gz + scans/p000_FLAIR.nii.gz"
    assert table["flag"].str.contains("a training scan").all()


def test_files_are_paired_by_name_in_any_order(two_files):
    root, run = two_files
    files = [scan(root, 4, "FLAIR"), scan(root, 1, "T1w"), scan(root, 1, "FLAIR"), scan(root, 4, "T1w")]
    np.testing.assert_allclose(feature_values(features(run, files, None)), studys_features(run)[[4, 1]], atol=1e-5)


def test_a_table_of_ids_finds_both_channels_and_names_a_row_that_lacks_one(two_files, tmp_path):
    root = shutil.copytree(two_files[0], tmp_path / "data")
    with editing(root) as table:
        del table["path_T1w"], table["path_FLAIR"]
    scan(root, 35, "FLAIR").unlink()
    output = features(two_files[1], [root / "participants.tsv"], None, skip_bad=True, keep=["id"])
    assert output.table["id"].tolist() == table["participant_id"].tolist()
    np.testing.assert_allclose(feature_values(output)[:35], studys_features(two_files[1])[:35], atol=1e-5)
    assert "FLAIR" in output.table["flag"][35]


def test_one_file_where_two_are_needed_is_refused(two_files, tmp_path):
    root, run = two_files
    with pytest.raises(InputError, match=r"p000_T1w\.nii\.gz: the channel FLAIR has no file"):
        predict(run, [scan(root, 0, "T1w")], None)
    with pytest.raises(InputError, match="the channel FLAIR has no file"):
        explain(run, [scan(root, 0, "T1w")], tmp_path / "maps", None, ["gradcam"])
    with pytest.raises(
        InputError, match=r"T1w\.nii\.gz has 1 file\(s\), and the model takes one for each of the channels"
    ):
        Embedder(run).transform([scan(root, 0, "T1w")])
    pd.DataFrame({"path": [scan(root, 0, "T1w")]}).to_csv(tmp_path / "one.csv", index=False)
    with pytest.raises(InputError, match=r"one\.csv: it lists one file a scan.*path_T1w, path_FLAIR"):
        features(run, [tmp_path / "one.csv"], None)


def test_a_row_with_an_empty_or_missing_channel_can_be_skipped(two_files, tmp_path):
    root = shutil.copytree(two_files[0], tmp_path / "data")
    with editing(root) as table:
        table.loc[0, "path_FLAIR"] = ""
        table.loc[1, "path_FLAIR"] = "gone.nii"
    flags = predict(two_files[1], [root / "participants.tsv"], None, skip_bad=True).table["flag"]
    assert "row 2: path_FLAIR is empty" in flags[0]
    assert "gone.nii: no such file" in flags[1]
    assert flags.str.startswith("not scored").sum() == 2


def test_the_embedder_takes_rows_by_position_and_columns_by_name(two_files):
    root, run = two_files
    embedder = Embedder(run)
    rows = [[scan(root, number, "T1w"), scan(root, number, "FLAIR")] for number in range(3)]
    named = f"{root}/" + table_of(root)[["path_FLAIR", "path_T1w"]][:3]
    in_memory = [(nib.load(t1), flair) for t1, flair in rows]
    for scans in (rows, np.array(rows), pd.DataFrame(rows), named, in_memory):
        np.testing.assert_allclose(embedder.transform(scans), studys_features(run)[:3], atol=1e-5)

    for swapped in (named.to_numpy(), [[nib.load(path) for path in rows[0][::-1]]]):
        with pytest.raises(InputError, match=r"FLAIR\.nii\.gz stands in the place of the channel T1w"):
            embedder.transform(swapped)
    with pytest.raises(InputError, match="no column for the channel T1w"):
        embedder.transform(named.rename(columns={"path_T1w": "other"}))


def test_a_map_lies_on_the_first_channels_voxels(two_files, tmp_path):
    root, run = two_files
    turned = nib.load(scan(root, 0, "T1w")).as_reoriented([[1, -1], [0, 1], [2, 1]])
    nib.save(turned, tmp_path / "new_T1w.nii")
    shutil.copy(scan(root, 0, "FLAIR"), tmp_path / "new_FLAIR.nii.gz")
    explain(run, sorted(tmp_path.iterdir()), tmp_path / "maps", "age", ["occlusion", "gradcam"])
    records = read_json(tmp_path / "maps/maps.json")["maps"]
    assert [record["map"] for record in records] == [f"001_new_T1w_age_{m}.nii.gz" for m in ("occlusion", "gradcam")]
    for record in records:
        written = nib.load(tmp_path / "maps" / record["map"])
        assert written.shape == (8, 8, 8)
        np.testing.assert_allclose(written.affine, turned.affine)
        assert record["peak"] > 0


def test_a_model_of_4d_files_takes_those_and_refuses_a_3d_one(two_files, tmp_path):
    root = shutil.copytree(two_files[0], tmp_path / "data")
    with editing(root) as table:
        table["path"] = table["participant_id"] + ".nii"
        for flair, t1, path in zip(table.pop("path_FLAIR"), table.pop("path_T1w"), table["path"], strict=True):
            volumes = [nib.load(root / name).get_fdata(dtype=np.float32) for name in (flair, t1)]
            save(root / path, np.stack(volumes, axis=-1))
    run = tmp_path / "run"
    run_bare(root, run, data__volumes="FLAIR,T1w", image__channels="T1w,FLAIR")

    expected = studys_features(run)
    output = features(run, [root / "participants.tsv", root / "p002.nii"], None)
    np.testing.assert_allclose(feature_values(output), expected[[*range(36), 2]], atol=1e-5)
    np.testing.assert_allclose(Embedder(run).transform([nib.load(root / "p002.nii")]), expected[[2]], atol=1e-5)
    assert "1 map(s)" in explain(run, [root / "p002.nii"], tmp_path / "maps", "age", ["occlusion"])
    with pytest.raises(InputError, match=r"p000_T1w\.nii\.gz: .*FLAIR, T1w"):
        predict(run, [scan(root, 0, "T1w")], None)
