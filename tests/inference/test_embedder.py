"""`Embedder` and `LeaveSiteOut` as scikit-learn's users handle them."""

import doctest
import shutil
import tempfile

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import table_of, write_cohort

import medkdu
from medkdu import Embedder, InputError, LeaveSiteOut
from medkdu.files import read_json, write_json
from medkdu.inference.features import features

pytestmark = pytest.mark.filterwarnings("ignore:Flagged")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """A cohort that the model has not seen, with whole paths."""
    root = write_cohort(tmp_path_factory.mktemp("estimators") / "new", seed=5)
    table = medkdu.read_table(root / "participants.tsv").set_index("participant_id")
    return table.assign(path=[root / path for path in table["path"]])


def test_pandas_output_keeps_the_index_and_has_the_names_of_the_features_table(finished, new):
    embedder = clone(Embedder(finished).set_output(transform="pandas"))
    expected = features(finished, list(new["path"]), None).table.drop(columns=["path", "flag"])
    assert embedder.get_feature_names_out().tolist() == list(expected)
    for scans in (new["path"], new[["path"]]):
        pd.testing.assert_frame_equal(embedder.fit_transform(scans), expected.set_axis(new.index))
    pd.testing.assert_frame_equal(embedder.transform(np.array(new["path"], dtype=str)), expected)


def test_features_join_other_columns_in_a_pipeline(finished, new):
    both = ColumnTransformer([("scan", Embedder(finished), ["path"]), ("table", "passthrough", ["volume"])])
    pipeline = make_pipeline(both, StandardScaler()).set_output(transform="pandas")
    joined = pipeline.fit_transform(new)
    assert (joined.columns[0], joined.columns[-1]) == ("scan__feature_0", "table__volume")
    assert joined.index.equals(new.index)
    assert pipeline.get_feature_names_out().tolist() == list(joined)


def test_images_in_memory_cross_validate_as_their_paths_do(finished, new):
    pipeline = make_pipeline(Embedder(finished), RidgeCV(np.logspace(-8, 0))).set_output(transform="pandas")
    scores = [
        cross_val_score(pipeline, scans, new["age"], groups=new["site"], cv=LeaveSiteOut(), error_score="raise")
        for scans in (new["path"], [nib.load(path) for path in new["path"]])
    ]
    assert np.isfinite(scores).all()
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (nib.Nifti1Image, "scan.nii.gz"),
        (nib.Nifti2Image, "scan.nii"),
        (nib.Nifti1Pair, "scan.img"),
        (nib.MGHImage, "scan.mgz"),
        (nib.Spm2AnalyzeImage, "scan.img"),
    ],
)
def test_an_image_in_memory_has_the_features_of_its_file(finished, new, tmp_path, kind, name):
    voxels = nib.load(new["path"].iloc[0]).get_fdata(dtype=np.float32)
    turn = nib.eulerangles.euler2mat(0.1, 0.05, 0) @ np.diag([-2.1, 2, 1.9])
    image = kind(voxels, nib.affines.from_matvec(turn, [3, -7, 1]))
    embedder = Embedder(finished)
    in_memory = embedder.transform([image])
    assert image.get_filename() is None

    image.to_filename(tmp_path / name)
    np.testing.assert_array_equal(in_memory, embedder.transform([tmp_path / name]))
    np.testing.assert_array_equal(in_memory, embedder.transform([nib.load(tmp_path / name)]))


def test_a_headers_integer_type_neither_rounds_the_voxels_nor_loses_its_scaling(finished, new, tmp_path):
    exact = nib.load(new["path"].iloc[0])
    stored = nib.Nifti1Image(exact.get_fdata(), exact.affine, dtype=np.uint8)
    embedder = Embedder(finished)
    np.testing.assert_array_equal(embedder.transform([stored]), embedder.transform([exact]))
    assert stored.get_data_dtype() == np.uint8

    stored.to_filename(tmp_path / "scaled.nii")
    scaled = nib.load(tmp_path / "scaled.nii")
    np.testing.assert_array_equal(embedder.transform([scaled]), embedder.transform([tmp_path / "scaled.nii"]))
    assert not scaled.in_memory


def test_bad_images_are_named_by_their_place_and_leave_no_file(finished, new, tmp_path, monkeypatch):
    good = nib.load(new["path"].iloc[0])
    good.to_filename(tmp_path / "gone.nii")
    gone = nib.load(tmp_path / "gone.nii")
    (tmp_path / "gone.nii").unlink()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    images = [
        good,
        nib.Nifti1Image(np.ones((8, 8, 8)), np.eye(4)),
        nib.Nifti1Image(np.ones((8, 8, 8, 5)), np.eye(4)),
        nib.Nifti1Image(np.ones((8, 8, 8), np.complex64), np.eye(4)),
        gone,
    ]
    causes = r"(?s)X\[1\]: every voxel is 1.*X\[2\]: 8×8×8×5.*X\[3\]: the voxels are complex.*X\[4\]: its voxels cannot"
    with pytest.raises(InputError, match=causes):
        Embedder(finished).transform(images)
    assert not list(tmp_path.rglob("*.nii"))


def test_an_orientation_that_was_stated_for_arrays_is_not_assumed_of_other_files(finished, new, tmp_path):
    model = shutil.copytree(finished / "model", tmp_path / "model")
    about = read_json(model / "model.json")
    about["data"]["orientation"] = "LAS"
    silent = [nib.Nifti1Image(nib.load(new["path"].iloc[0]).get_fdata(), None)]
    silent[0].header.set_zooms((2, 2, 2))
    write_json(model / "model.json", about)
    with pytest.raises(InputError, match="no orientation"):
        Embedder(model).transform(silent)
    write_json(model / "model.json", about | {"orients_headers": True})
    assert len(Embedder(model).transform(silent)) == 1


def test_a_readers_note_is_a_warning_at_the_callers_line(finished, new):
    voxels = nib.load(new["path"].iloc[0]).get_fdata()
    with pytest.raises(InputError, match="no orientation"):
        Embedder(finished).transform([nib.Nifti1Image(voxels, None)])
    voxels[0, 0, 0] = np.nan
    with pytest.warns(UserWarning, match=r"NaN voxels.*\(X\[0\]\)") as caught:
        Embedder(finished).transform([nib.Nifti1Image(voxels, np.diag([2.0, 2, 2, 1]))])
    assert caught.pop(UserWarning).filename == __file__


@pytest.mark.parametrize(
    ("scans", "message"),
    [
        ("scan.nii", "X is one str"),
        (nib.Nifti1Image(np.ones((2, 2, 2)), np.eye(4)), "X is one Nifti1Image"),
        ([], "X is empty"),
        ([["a.nii", "b.nii"]], r"a\.nii \+ b\.nii has 2 entries"),
        (pd.Series(["a.nii", np.nan]), r"X\[1\] holds a float"),
        (np.zeros((2, 8, 8)), r"X\[0\] has the shape \(8, 8\)"),
    ],
)
def test_what_is_no_list_of_scans_is_refused(finished, scans, message):
    with pytest.raises(InputError, match=message):
        Embedder(finished).transform(scans)


def test_the_docstrings_examples_run(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = write_cohort(tmp_path / "new", seed=5)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/first").symlink_to(finished)
    names = {"medkdu": medkdu}
    for estimator in (LeaveSiteOut, Embedder):
        for example in doctest.DocTestParser().get_examples(estimator.__doc__):
            exec(example.source, names)
    assert names["features"].index.tolist() == table_of(root)["participant_id"].tolist()
    assert len(names["scores"]) == 3
