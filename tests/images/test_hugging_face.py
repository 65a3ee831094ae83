"""Hugging Face's image folders and Parquet files."""

import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import labels_of, pictures, put
from PIL import Image
from support import build_tiny, small, tiny

from medkdu import InputError
from medkdu.cohort.labelled import load_cohort
from medkdu.commands.init.guess_folder import guess_folder
from medkdu.images.hugging_face import find_files, picture_at, read_tables
from medkdu.recipe.data_keys import Data

CLASSES = ["ship", "cat", "tench, Tinca tinca"]


def cohort_of(root, modality="natural", **keys):
    return load_cohort("data", tiny(**small(modality, root, **keys)))


def counts(cohort, column="label"):
    return cohort.cells.groupby([cohort.samples["split"], column]).size().to_dict()


def write_metadata(path, rows):
    frame = pd.DataFrame(rows)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)


def write_shard(path, labels, names=CLASSES, images=None, files=None, rows_a_group=5):
    """Write a file as `datasets` does, and return its pictures."""
    images = pictures(labels, 16, len(labels)) if images is None else images
    stored = []
    for image, name in zip(images, files or [None] * len(images), strict=True):
        Image.fromarray(image).save(content := io.BytesIO(), "PNG")
        stored.append({"bytes": content.getvalue(), "path": name})
    label = {"names": names, "_type": "ClassLabel"}
    if isinstance(labels[0], list):
        label = {"feature": label, "_type": "List"}
    about = {"huggingface": json.dumps({"info": {"features": {"img": {"_type": "Image"}, "label": label}}})}
    column = pa.array(stored, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": column, "label": labels}, metadata=about), path, row_group_size=rows_a_group)
    return images


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
@pytest.mark.parametrize(
    ("folders", "at_the_top"),
    [(("train", "test"), False), (("data/training", "data/eval"), False), (("train", "my_test_1"), True)],
)
def test_metadata_gives_each_picture_its_label_and_its_folder_the_split(tmp_path, name, folders, at_the_top):
    rows = []
    for folder, count in zip(folders, (6, 3), strict=True):
        own = [{"file_name": f"{at}.png", "label": CLASSES[at % 3]} for at in range(count)]
        for row, image in zip(own, pictures(labels_of(count), 8), strict=True):
            put(tmp_path / folder / row["file_name"], image)
        rows += [row | {"file_name": f"{folder}/{row['file_name']}"} for row in own]
        write_metadata(*((tmp_path / name, rows) if at_the_top else (tmp_path / folder / name, own)))
    cohort = cohort_of(tmp_path)
    assert counts(cohort) == {(split, x): count for split, count in (("train", 2), ("test", 1)) for x in CLASSES}
    found = dict(zip(cohort.samples["path"], cohort.cells["label"], strict=True))
    assert found == {tmp_path / row["file_name"]: row["label"] for row in rows}
    guess = guess_folder(tmp_path, None)
    assert (guess.modality, guess.table, [target.column for target in guess.targets]) == ("natural", None, ["label"])


def test_captions_do_not_hide_class_folders_and_a_named_table_comes_first(tmp_path):
    names = [f"{'ab'[at % 2]}/{at}.png" for at in range(6)]
    for name, image in zip(names, pictures(labels_of(6), 8), strict=True):
        put(tmp_path / "train" / name, image)
    write_metadata(tmp_path / "train/metadata.jsonl", [{"file_name": name, "text": name} for name in names])
    assert counts(cohort_of(tmp_path)) == {("train", "a"): 3, ("train", "b"): 3}
    assert guess_folder(tmp_path, None).layout == "folders"
    write_metadata(tmp_path / "labels.csv", [{"path": f"train/{name}", "label": "c"} for name in names[:2]])
    assert counts(cohort_of(tmp_path)) == {("", "c"): 2}


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (("train_test/train", "train_test/test", "val"), ["train", "test", "validation"]),
        (("train", "test", "test_external"), ["train", "test", "test_external"]),
        (("train", "not_for_training"), ["train", "not_for_training"]),
        (("train", "holdout"), ["train", "other"]),
    ],
)
def test_no_other_part_is_taken_for_the_training_or_the_test_split(tmp_path, folders, expected):
    write_metadata(tmp_path / "metadata.csv", [{"file_name": f"{name}/a.png", "label": "cat"} for name in folders])
    (table,) = read_tables(tmp_path, [tmp_path / "metadata.csv"])
    assert table.cells["split"].tolist() == expected


def test_the_users_own_list_of_pictures_is_not_passed_over_for_a_nested_metadata_file(tmp_path):
    put(tmp_path / "images/a.png", pictures([0], 8)[0])
    write_metadata(tmp_path / "images/metadata.csv", [{"file_name": "a.png", "label": "cat"}])
    assert find_files(Data(root=tmp_path))
    write_metadata(tmp_path / "labels.csv", [{"filename": "images/a.png", "label": "ship"}])
    assert not find_files(Data(root=tmp_path))


def test_a_split_without_metadata_is_named(tmp_path):
    for folder in ("train", "test"):
        put(tmp_path / folder / "a.png", pictures([0], 8)[0])
    write_metadata(tmp_path / "train/metadata.csv", [{"file_name": "a.png", "label": "cat"}])
    assert "No metadata file lists the images in test" in cohort_of(tmp_path).warnings[0]


def test_parquet_files_are_scored_on_validation_where_the_test_labels_are_withheld(tmp_path):
    shards = {"train-00000-of-00002": [-1, *labels_of(12)], "train-00001-of-00002": labels_of(9)}
    shards |= {"validation-00000-of-00001": labels_of(6), "test-00000-of-00001": [-1] * 4}
    images = [write_shard(tmp_path / f"data/{name}.parquet", labels) for name, labels in shards.items()]
    data = build_tiny(**small("natural", tmp_path)).data
    (target,) = data.targets
    labels = [None if np.isnan(value) else target.classes[int(value)] for value in target.values]
    assert labels == [None, *CLASSES * 9]
    np.testing.assert_equal(data.scans.stored(range(28)).permute(0, 2, 3, 1).numpy(), np.concatenate(images[:3]))
    assert len(data.tested) == 6
    assert len(list(tmp_path.rglob("*"))) == 5
    guess = guess_folder(tmp_path, None)
    assert (guess.modality, [target.column for target in guess.targets]) == ("natural", ["label"])


@pytest.mark.parametrize("rows_a_group", [70, 1000])
def test_pictures_are_found_in_any_order(tmp_path, rows_a_group):
    images = write_shard(path := tmp_path / "train.parquet", labels_of(400), rows_a_group=rows_a_group)
    for item in [399, 0, 69, 70, 64, 63, 330, 200, 130, 260, 1, 398]:
        np.testing.assert_allclose(picture_at(path, item) * 255, images[item].transpose(2, 0, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["a", "A", "NA"], ["0 a", "1 A", "2 NA"]), (["2", "1", "0"], ["class 2", "class 1", "class 0"])],
)
def test_classes_stay_apart_and_are_no_amounts(tmp_path, names, expected):
    write_shard(tmp_path / "train.parquet", [0, 1, 2], names)
    assert cohort_of(tmp_path).text("label", "").tolist() == expected


def test_radiographs_keep_their_patients_and_their_lists_of_findings(tmp_path):
    films = pictures(labels_of(8), 64)[..., 0]
    files = [f"person{at // 2}_{at}.png" for at in range(8)]
    write_shard(tmp_path / "default/train/0000.parquet", [[], [0], [0, 1], [1]] * 2, ["Edema", "Mass"], films, files)
    cohort = cohort_of(tmp_path, "xray")
    assert (len(set(cohort.subjects)), cohort.warnings) == (4, ())
    assert cohort.cells["label"].tolist() == ["none", "Edema", "Edema|Mass", "Mass"] * 2
    assert guess_folder(tmp_path, None).modality == "xray"


def test_a_download_that_is_partial_damaged_or_of_two_versions_says_so(tmp_path):
    write_shard(path := tmp_path / "full/train-00000-of-00002.parquet", labels_of(3))
    assert "1 of 2 for train" in cohort_of(tmp_path).warnings[0]
    write_shard(tmp_path / "small/train-00000-of-00001.parquet", labels_of(3))
    with pytest.raises(InputError, match="full, small each hold a version"):
        cohort_of(tmp_path)
    for content, message in ((path.read_bytes()[:-9], "download it again"), (b"version https://git-lfs.", "lfs pull")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            cohort_of(tmp_path / "full")
