"""How pictures are found in the folders that archives come in, and what `init` takes those folders for."""

import os
import sys

import numpy as np
import pandas as pd
import pydicom
import pytest
from layouts import labels_of, pictures, put, write_series
from support import small, tiny

from medkdu import InputError
from medkdu.cohort.labelled import load_cohort
from medkdu.commands.init.guess_folder import guess_folder
from medkdu.data.file_search import FileFinder

PIXELS = pictures([0], 8)[0]


def cohort_of(root, modality="natural", **keys):
    return load_cohort("data", tiny(**small(modality, root, **keys)))


def test_tiny_imagenet_as_it_is_downloaded(tmp_path):
    home, classes = tmp_path / "tiny-imagenet-200", ["n01443537", "n01629819", "n01641577"]
    expected = {}
    for at, label in enumerate(labels_of(6)):
        name, other = classes[label], classes[2 - label]
        expected[f"train/{name}/images/{name}_{at}.JPEG"] = name
        expected[f"val/images/val_{at}.JPEG"] = other
        for path in (*expected, f"test/images/test_{at}.JPEG"):
            put(home / path, PIXELS)
        (home / f"train/{name}/{name}_boxes.txt").write_text(f"{name}_{at}.JPEG\t0\t0\t7\t7\n")
        with (home / "val/val_annotations.txt").open("a") as file:
            file.write(f"val_{at}.JPEG\t{other}\t0\t0\t7\t7\n")
    guess = guess_folder(tmp_path, None)
    assert (guess.root, guess.modality, guess.layout) == (home, "natural", "folders")
    cohort = cohort_of(home)
    assert dict(zip(cohort.ids, cohort.cells["label"], strict=True)) == expected
    assert cohort.samples["split"].value_counts().to_dict() == {"train": 6, "val": 6}
    assert len(cohort_of(home, data__classes=classes[:2])) == 8
    (home / "val/images/val_0.JPEG").unlink()
    assert "1 validation image(s) have a label and no file" in cohort_of(home).warnings[0]


@pytest.mark.parametrize(
    ("folders", "splits"),
    [("train dev eval", {"train", "validation", "test"}), ("train val eval", {"train", "val"})],
)
def test_dev_and_eval_are_splits_where_the_usual_ones_are_absent(tmp_path, folders, splits):
    for folder in folders.split():
        put(tmp_path / folder / "cat/a.png", PIXELS)
    assert set(cohort_of(tmp_path).samples["split"]) == splits


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse the name")
def test_a_name_need_not_be_utf8(tmp_path):
    for label in "ab":
        put(tmp_path / label / os.fsdecode(b"caf\xe9.png"), PIXELS)
    assert len(cohort_of(tmp_path)) == 2


def test_a_table_may_keep_the_extension_from_before_its_pictures_were_converted(tmp_path):
    stems = [f"train/patient{at // 2:05d}/study1/view{at % 2}" for at in range(8)]
    for stem in stems:
        put(tmp_path / f"PNG/{stem}.png", PIXELS[..., 0])
    pd.DataFrame({"path": [f"{stem}.jpg" for stem in stems], "Edema": [0, 1] * 4}).to_csv(tmp_path / "labels.csv")
    for root in (tmp_path, tmp_path / "PNG"):
        cohort = cohort_of(root, "xray", data__table=tmp_path / "labels.csv")
        assert cohort.samples["path"].tolist() == [tmp_path / f"PNG/{stem}.png" for stem in stems]
        assert cohort.samples["participant"].nunique() == 4
        assert "The .png files of the same names are used" in cohort.warnings[0]


def test_a_mask_never_stands_in_for_a_missing_picture(tmp_path):
    for name in ("images/a.jpg", "masks/a.png", "masks/b.png", "masks/c.png"):
        put(tmp_path / name, PIXELS)
    assert FileFinder(tmp_path).candidates(["a.jpg", "b.jpg", "c.jpg"]) == [[tmp_path / "images/a.jpg"], [], []]


@pytest.mark.parametrize("suffix", [".dcm", ".png"])
def test_a_column_of_ids_that_name_films_is_their_path(tmp_path, suffix):
    (tmp_path / "films").mkdir()
    for at in range(6):
        path = tmp_path / f"films/film-{at}{suffix}"
        if suffix == ".png":
            put(path, PIXELS[..., 0])
            continue
        file = pydicom.Dataset()
        file.SOPClassUID, file.Modality = pydicom.uid.ComputedRadiographyImageStorage, "CR"
        file.set_pixel_data(PIXELS[..., 0].copy(), "MONOCHROME2", 8)
        file.save_as(path, enforce_file_format=True)
    boxes = pd.DataFrame({"patient_id": [f"film-{at}" for at in (0, 1, 1, 2, 3, 3, 4, 5)], "x": range(8)})
    boxes.assign(Target=[0, 1, 1, 0, 1, 1, 0, 1]).to_csv(tmp_path / "labels.csv", index=False)
    guess = guess_folder(tmp_path, None)
    assert (guess.modality, guess.columns["path"]) == ("xray", ["patient_id"])
    cohort = cohort_of(tmp_path, "xray", data__columns__path="patient_id")
    assert (len(set(cohort.subjects)), cohort.cells["Target"].tolist()) == (6, list("010101"))

    boxes.assign(patient_id=range(8)).to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(InputError, match="Give the table a path column"):
        guess_folder(tmp_path, None)


def test_a_picture_of_each_series_is_not_taken_for_the_scan(tmp_path):
    names = ["sub-01", "sub-02", "sub-03"]
    for name in names:
        write_series(tmp_path / name, np.random.default_rng(0).random((6, 6, 4)) * 99, np.eye(4))
        put(tmp_path / f"qc/{name}.png", PIXELS)
    pd.DataFrame({"participant_id": names, "age": [20, 30, 40]}).to_csv(tmp_path / "participants.csv", index=False)
    assert guess_folder(tmp_path, None).modality == "mri"


@pytest.mark.parametrize("others", [{}, {"path": "/elsewhere/scan.nii"}])
def test_a_folder_with_one_small_table_is_a_study_of_its_numbers(tmp_path, others):
    columns = {"participant_id": list("abcd"), "diagnosis": list("xyxy"), "hippocampus": [3.1, 3.5, 2.9, 4.0]}
    pd.DataFrame(columns | others).to_csv(tmp_path / "t.csv", index=False)
    guess = guess_folder(tmp_path, None)
    assert (guess.modality, guess.targets[0].column, len(guess.doubts)) == ("table", "diagnosis", len(others))
