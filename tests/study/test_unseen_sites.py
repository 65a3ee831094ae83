"""The ways to do better at an unseen site."""

import re
import shutil

import nibabel as nib
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from support import (
    build_tiny,
    command,
    editing,
    run_tiny,
    same_tensors,
    save,
    score,
    stored_fit,
    with_figures,
    write_cohort,
)
from torch.nn.functional import adaptive_avg_pool3d

from medkdu import InputError
from medkdu.files import read_json
from medkdu.images.mri.intensity import equalise, flatten
from medkdu.images.mri.regional_volumes import Atlas, regional_features
from medkdu.images.mri.resampling import resampled
from medkdu.images.mri.template import template
from medkdu.images.mri.transforms import Blur, Crop, Shading
from medkdu.networks.encoders import build_network, feature_maps
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.training_keys import Model

KEYS = {"prior__kind": "pca", "train__epochs": 1, "eval__harmonise": "combat", "eval__adapt": True}
KEYS |= {"eval__targets": "age", "eval__skip": "demographics"}
KEYS |= {"model__layers": "1,2", "model__grid": 3, "model__mirror": True, "eval__standardise": False}
KEYS |= {"model__head_layer": 2, "model__head_grid": "1,2,2", "model__head_hidden": 0, "model__head_dropout": 0.2}


@pytest.mark.parametrize("encoder", ["convnet", "densenet121"])
def test_a_read_out_is_the_maps_pooled_to_a_grid(encoder):
    images, settings = torch.randn(2, 1, 32, 36, 32), Model(encoder=encoder, layers=(1, 3), grid=(3, 5, 2))
    network = build_network(settings, images.shape[1:]).eval()
    maps = [feature_maps(network.encoder, images)[at] for at in (0, 2)]
    expected = [adaptive_avg_pool3d(x, list(map(min, x.shape[2:], (3, 5, 2)))).movedim(1, -1).flatten(1) for x in maps]
    torch.testing.assert_close(network(images), torch.cat(expected, dim=1))
    network.mirror = True
    torch.testing.assert_close(network(images), network(images.flip(2)))


def test_shading_and_contrast_are_taken_out():
    brain = np.pad(np.random.default_rng(0).uniform(0.5, 1, (24, 24, 24)), 4).astype(np.float32)
    shaded, inside = 700 * brain * np.linspace(0.6, 1.4, 32, dtype=np.float32), brain > 0
    assert np.corrcoef(shaded[inside], brain[inside])[0, 1] < 0.8
    assert np.corrcoef(flatten(shaded, np.full(3, 2))[inside], brain[inside])[0, 1] > 0.98
    np.testing.assert_allclose(equalise(9 * brain**1.5), equalise(brain), atol=0.002)


def test_the_new_transforms_at_known_draws():
    images, middle = torch.rand(2, 1, 9, 9, 9), np.full((2, 28), 0.5)
    for transform in (Shading(), Blur(), Crop(scale=1)):
        torch.testing.assert_close(transform(images.clone(), middle), images, atol=1e-5, rtol=0)
    ramp = np.tile(np.r_[np.repeat([0, 0.5, 1], 9), 0], (2, 1))
    means = Shading(log_gain=0.5)(torch.ones(2, 1, 9, 9, 9).index_fill(4, torch.tensor(0), 0), ramp)[0, 0, :, 4, 4]
    np.testing.assert_allclose(means.diff()[1:] / means.diff()[:-1], np.exp(1 / 8), rtol=1e-3)
    blurred = Blur(amount=0.5)(
        torch.zeros(2, 1, 9, 9, 9).index_fill(2, torch.tensor(4), 1), np.tile([1, 0.5, 0.5, 0], (2, 1))
    )
    assert blurred[0, 0, 3:6, 0, 0].tolist() == [0.25, 0.5, 0.25]
    corner = Crop(scale=1 / 27)(images.clone(), np.zeros((2, 5)))
    torch.testing.assert_close(corner[:, :, 1::3, 1::3, 1::3], images[:, :, :3, :3, :3])


def test_paired_batches_hold_like_scans_of_other_sites(clean_root, tmp_path):
    study = build_tiny(clean_root, prior__kind="columns", prior__columns="volume", train__pair_sites=True)
    fit = study.fits[-1]
    rows = study.pretraining.batches(fit, stored_fit(study, tmp_path, -1, "prior")).rows
    volume = study.data.cohort.values("volume", "").to_numpy()
    pairs = np.array([rows(epoch)[0][:2] for epoch in range(30)])
    assert (study.data.cohort.sites[pairs[:, 0]] != study.data.cohort.sites[pairs[:, 1]]).all()
    assert np.abs(np.diff(volume[pairs])).mean() < 0.5 * np.abs(volume[:, None] - volume).mean()
    assert {len(set(batch)) for batch in rows(0)} == {12}


def test_columns_beside_a_prior_take_their_share_and_are_audited(clean_root, tmp_path):
    study = build_tiny(clean_root, prior__kind="pca", prior__with_columns="volume", prior__column_share=0.3)
    variances = stored_fit(study, tmp_path, 0, "prior").training_prior().values.var(0)
    assert (variances[:4].sum(), *variances[4:]) == pytest.approx((0.7, 0.3))
    with pytest.raises(InputError, match='gives away the target "age"'):
        build_tiny(clean_root, prior__with_columns="age")


def test_regional_volumes_are_in_ml_and_serve_as_prior_and_baseline(clean_root, tmp_path):
    labels = np.full((8, 8, 8), 7, np.int16)
    labels[:3, :3, :3], labels[5:, 5:, 5:] = 20, 30
    atlas = save(tmp_path / "atlas.nii", labels)
    grey = nib.Nifti1Image(np.where(labels == 20, 0.5, 1).astype(np.float32), np.diag([2.0, 2, 2, 1]))
    nib.save(grey.as_reoriented([[1, -1], [0, 1], [2, 1]]), tmp_path / "grey.nii")
    found = Atlas(atlas).volumes(tmp_path / "grey.nii", -1, Data(), Image())
    np.testing.assert_allclose(regional_features(found[None])[0], np.array([458, 13.5, 27]) * 0.008)
    with pytest.raises(InputError, match="under a quarter of its signal"):
        Atlas(save(tmp_path / "far.nii", labels, np.diag([-2.0, -2, 2, 1]))).volumes(
            tmp_path / "grey.nii", -1, Data(), Image()
        )
    keys = {"prior__kind": "atlas", "prior__path": atlas, "eval__regions": True, "eval__atlas": atlas}
    keys |= {"train__epochs": 1, "eval__targets": "diagnosis", "eval__skip": "random,raw,demographics"}
    results = run_tiny(clean_root, tmp_path / "run", **keys)
    assert min(score(results, model, "diagnosis", "auc")["value"] for model in ("regions", "prior")) > 0.95


def test_the_built_in_atlas_places_a_headerless_map_as_its_nifti(tmp_path):
    affine = np.diag([-5.0, 5, 5, 1])
    affine[:3, 3] = [75, -108, -57]
    voxels = resampled(template("gm", 4.0), ((31, 37, 31), affine))
    np.save(tmp_path / "a.npy", voxels)
    data, image, atlas = Data(orientation="LAS", voxel_mm=5), Image(centre=(0, -18, 18)), Atlas(None)
    expected = atlas.volumes(save(tmp_path / "a.nii", voxels, affine), -1, data, image)
    np.testing.assert_allclose(atlas.volumes(tmp_path / "a.npy", -1, data, image), expected)
    assert regional_features(expected[None]).shape == (1, 300)


@pytest.fixture(scope="module")
def adapted(clean_root, tmp_path_factory):
    with with_figures():
        run_tiny(clean_root, out := tmp_path_factory.mktemp("adapted"), **KEYS)
    return out


def test_adapting_is_marked_and_alone_sees_a_new_sites_scans_but_never_its_targets(adapted, clean_root, tmp_path):
    results = read_json(adapted / "results.json")
    assert all(("adapted" in x["marks"]) == x["model"].endswith("-adapted") for x in results["scores"])
    assert [x["marks"] for x in results["site_probes"]] == [[], ["adapted"]] * 2
    assert "Kernel-pretrained encoder, adapted (used the held-out site" in (adapted / "report.html").read_text()
    before = pd.read_csv(adapted / "predictions.csv")
    for change in ("targets", "scan"):
        with editing(root := shutil.copytree(clean_root, tmp_path / change)) as table:
            if change == "targets":
                table.loc[:11, ["age", "diagnosis"]] = table.loc[11::-1, ["age", "diagnosis"]].to_numpy()
            else:
                save(root / "scans/p000.nii.gz", np.random.default_rng(0).random((8, 8, 8)))
        run_tiny(root, out := tmp_path / f"{change}-run", **KEYS)
        moved = (before["prediction"] - pd.read_csv(out / "predictions.csv")["prediction"]).abs() > 1e-4
        models = set(before["model"][moved & (before["site"] == "alpha") & (before["id"] != "p000")])
        assert models == ({"kdu-adapted", "random-adapted", "raw-adapted"} if change == "scan" else set())
        assert same_tensors(out / "fits/fold-0/encoder.safetensors", adapted / "fits/fold-0/encoder.safetensors")


def test_a_new_site_can_be_adapted_to_and_the_read_out_exported(adapted, finished, tmp_path):
    table = write_cohort(tmp_path / "new", {"far": (10, 10)}, seed=4) / "participants.tsv"
    assert [command("predict", x, table, "--adapt", "--out", tmp_path / "a.csv") for x in (finished, adapted)] == [2, 0]
    trained = pd.read_csv(adapted / "predictions.csv").query("target == 'age'")["truth"].mean()
    assert pd.read_csv(tmp_path / "a.csv")["age"].mean() == pytest.approx(trained, abs=2)
    assert command("export", adapted, "--out", tmp_path / "export") == 0
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    assert session.run(None, {"image": np.ones((1, 1, 8, 8, 8), np.float32)})[0].shape == (1, 4 * 27 + 8 * 8)


def test_a_report_gives_site_probes_calibration_and_groups(finished):
    results, page = read_json(finished / "results.json"), (finished / "report.html").read_text()
    own = results["site_probes"][0]
    assert (own["model"], own["chance"]) == ("kdu", pytest.approx(1 / 3))
    assert own["openbhb"] == pytest.approx(score(results, "kdu", "age", "mae")["value"] * own["linear"] ** 0.3)
    table = pd.read_csv(finished / "predictions.csv").query("model == 'kdu' and target == 'age' and truth >= 60")
    (old,) = [x for x in results["details"]["age"]["groups"] if x["group"] == "age 60 and over"]
    assert old["value"] == pytest.approx((table["prediction"] - table["truth"]).abs().mean())
    assert re.search(r"(?s)Sensitivity.*Specificity.*AUC, sex F.*The site in the features", page)
