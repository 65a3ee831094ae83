"""Cohorts of radiographs: CheXpert in each of its forms, other tables, and GLoRIA's checkpoint."""

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from layouts import CHEXPERT_LAYOUTS, FINDINGS, put, write_chexpert, write_gloria, write_radiographs
from PIL import Image
from sklearn.metrics import roc_auc_score
from support import build_tiny, dotted, run_tiny, score, small

import medkdu
from medkdu import InputError
from medkdu.priors.pretrained import gloria_preprocess
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study
from medkdu.study.keys import fingerprint


def chexpert(root, **overrides):
    return build_study(
        load_recipe("chexpert", dotted({"data__root": root, "prior__kind": "pca", "image__shape": 16, **overrides}))
    )


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return write_chexpert(tmp_path_factory.mktemp("chexpert"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    write_gloria(path := tmp_path_factory.mktemp("gloria") / "chexpert_resnet50.ckpt")
    return path


@pytest.mark.parametrize("layout", CHEXPERT_LAYOUTS)
def test_each_layout_of_chexpert_is_the_same_study(tmp_path, tree, layout):
    assert fingerprint(chexpert(write_chexpert(tmp_path / "data", layout))) == fingerprint(chexpert(tree))


def test_chexpert_runs_to_a_report(tmp_path, tree, checkpoint):
    cut = {"train.epochs": 1, "train.batch_size": 8, "image.shape": 32}
    results = medkdu.run("chexpert", tmp_path / "run", {"data.root": tree, "prior.path": checkpoint, **cut})
    table = pd.read_csv(tmp_path / "run/predictions.csv").query("model == 'prior'")
    assert set(table["subject"]) == {f"patient{n:05d}" for n in range(25, 37)}
    each = [roc_auc_score(x["truth"], x["prediction"]) for _, x in table.groupby("target")]
    assert len(each) == 5
    assert score(results, "prior", "mean", "auc")["value"] == pytest.approx(np.mean(each))
    assert "GLoRIA was trained on" in (tmp_path / "run/report.html").read_text()
    assert not checkpoint.with_name("unpickled").exists()


@pytest.mark.parametrize(("views", "count"), [("frontal", 36), ("all", 45), ("lateral,PA", 33), ("ap", 12)])
def test_views_are_chosen(tree, views, count):
    assert len(chexpert(tree, data__views=views, eval__targets="Age").data.cohort) == count


@pytest.mark.parametrize(
    ("uncertain", "unmentioned", "expected"),
    [("ignore", "negative", [np.nan, 0]), ("positive", "ignore", [1, np.nan]), ("negative", "ignore", [0, np.nan])],
)
def test_each_label_policy(tree, uncertain, unmentioned, expected):
    policies = {"eval__uncertain": uncertain, "eval__unmentioned": unmentioned}
    plan = chexpert(tree, data__views="frontal", eval__folds=2, **policies)
    assert [target.name for target in plan.data.targets] == FINDINGS
    np.testing.assert_array_equal(plan.data.targets[0].values[:4], [0, *expected, 1])
    assert np.isnan(plan.data.tested_targets[0].values[1])


@pytest.mark.parametrize("policy", ["uncertain", "unmentioned"])
def test_no_policy_is_assumed(tree, policy):
    with pytest.raises(InputError, match=f"set eval.{policy} to"):
        chexpert(tree, **{f"eval__{policy}": None})


def test_a_missing_or_blank_image_is_named(tmp_path):
    path = write_chexpert(tmp_path, "val") / "train/patient00003/study1/view1_frontal.jpg"
    put(path, np.zeros((9, 9), "u1"))
    with pytest.raises(InputError, match=r"patient00003.*is blank"):
        chexpert(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=r"train.csv, row 5: patient00003/study1/view1_frontal.jpg does not exist"):
        chexpert(tmp_path)


def test_a_table_needs_patients_and_keeps_their_studies_together(tmp_path):
    table = pd.read_csv(write_radiographs(tmp_path) / "labels.csv")
    assert len(set(build_tiny(**small("xray", tmp_path)).data.cohort.subjects)) == 24
    table.drop(columns="patient_id").to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(InputError, match="no column names the patient"):
        build_tiny(**small("xray", tmp_path))


def test_a_repeated_finding_does_not_narrow_the_means_interval(tmp_path):
    root = write_radiographs(tmp_path / "data")
    keys = small("xray", root, eval__targets=FINDINGS[1:4], eval__mean=True, eval__folds=2, train__epochs=1)
    results = run_tiny(out=tmp_path / "run", **keys)
    one, mean = (np.ptp(score(results, "demographics", name, "auc")["ci95"]) for name in ("Edema", "mean"))
    assert mean > 0.8 * one > 0


@pytest.mark.parametrize(("kind", "zipped"), [("resnet18", False), ("resnet50", True)])
def test_gloria_is_the_checkpoints_backbone(tree, tmp_path, kind, zipped):
    network = write_gloria(tmp_path / "g.ckpt", kind, zipped)
    prior = chexpert(tree, prior__kind="gloria", prior__path=tmp_path / "g.ckpt").prior.source
    images = torch.rand(1, 3, 224, 224)
    expected = network(torch.nn.functional.interpolate(images, 299, mode="bilinear", align_corners=True))
    torch.testing.assert_close(prior.network.eval()(images), expected)
    assert not (tmp_path / "unpickled").exists()


def test_glorias_input_is_resized_padded_and_cropped():
    pixels = np.random.default_rng(0).random((512, 384), np.float32)
    expected = np.pad(np.asarray(Image.fromarray(pixels).reduce(2)), ((0, 0), (32, 32)))[16:-16, 16:-16]
    np.testing.assert_allclose(gloria_preprocess(pixels[None]), np.stack([2 * expected - 1] * 3), atol=1e-5)


def test_another_file_is_no_gloria_checkpoint(tree, tmp_path):
    torch.save({"state_dict": {"weight": torch.ones(2)}}, tmp_path / "a.ckpt")
    (tmp_path / "b.ckpt").write_text("<html>")
    for name, message in (("a.ckpt", "no ResNet18"), ("b.ckpt", "not a whole"), ("c.ckpt", "not a whole")):
        with pytest.raises(InputError, match=message):
            chexpert(tree, prior__kind="gloria", prior__path=tmp_path / name)


@pytest.mark.parametrize(("header", "message"), [("PatientID", None), ("MRN", None), ("x", "names the patient")])
def test_an_images_id_is_never_taken_for_its_patient(tmp_path, header, message):
    table = pd.read_csv(write_radiographs(tmp_path) / "labels.csv").rename(columns={"patient_id": header})
    table.to_csv(tmp_path / "labels.csv", index_label="id")
    if message:
        with pytest.raises(InputError, match=message):
            build_tiny(**small("xray", tmp_path))
    else:
        assert len(set(build_tiny(**small("xray", tmp_path)).data.cohort.subjects)) == 24


def test_a_policy_fills_what_is_unmentioned_and_leaves_unlabelled_rows_alone(tmp_path):
    table = pd.read_csv(write_radiographs(tmp_path) / "labels.csv", dtype=str)
    table.loc[:2, "Edema"], table.loc[:1, "split"] = "", "unlabelled"
    table.to_csv(tmp_path / "labels.csv", index=False)
    plan = build_tiny(**small("xray", tmp_path, eval__unmentioned="negative"))
    assert (~plan.data.targets[0].known).sum() == 2
    assert plan.data.targets[0].values[plan.data.cohort.samples["order"] == 2].tolist() == [0]


def test_three_means_repeat_the_grey_for_weights_made_in_colour(tmp_path):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    recipe = small("xray", write_radiographs(tmp_path))
    grey = build_tiny(**recipe, image__mean=0, image__std=1)
    colour = build_tiny(**recipe, image__mean=mean, image__std=std)
    assert (colour.config.input_shape, colour.data.scans.shape) == ((3, 16, 16), (1, 16, 16))
    expected = torchvision.transforms.Normalize(mean, std)(grey.data.scans.plain(range(4)).repeat(1, 3, 1, 1))
    torch.testing.assert_close(colour.data.scans.plain(range(4)), expected)
    assert colour.data.scans.coarse(256).shape == grey.data.scans.coarse(256).shape
    assert build_tiny(**recipe, image__std=std).data.scans[0].shape == (3, 16, 16)
