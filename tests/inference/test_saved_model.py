"""predict, explain, export and scikit-learn, from a model folder alone."""

import re
import shutil

import layouts
import nibabel as nib
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.base import clone
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from support import build_tiny, command, editing, run_bare, save, table_of, write_cohort

import medkdu
from medkdu import Embedder, InputError, LeaveSiteOut, read_image
from medkdu.data.feature_matrix import Features
from medkdu.inference.loading_code import loading_code
from medkdu.inference.map_files import OverlayWriter, backdrop
from medkdu.model.saved import load_model
from medkdu.networks.architectures import conv_stack
from medkdu.networks.encoders import random_network
from medkdu.networks.saliency import grad_cam, occlusion
from medkdu.recipe.schema import Config


@pytest.fixture
def model(finished, tmp_path):
    return shutil.copytree(finished / "model", tmp_path / "elsewhere")


def predicted(model, *files, out):
    assert command("predict", model, *files, "--out", out) == 0
    return pd.read_csv(out, keep_default_na=False)


def test_predictions_follow_the_training_features_in_any_format(model, finished, clean_root, tmp_path, capsys):
    found = predicted(model, clean_root / "participants.tsv", out=tmp_path / "all.csv")
    assert list(found) == ["path", "diagnosis", "age", "age_low", "age_high", "flag"]
    assert found["path"].tolist() == table_of(clean_root)["path"].tolist()
    features = Features.load(finished / "fits/all-sites/embedding.safetensors")
    probes = {target: own["encoder"] for target, own in load_model(model).predictor.probes.items()}
    np.testing.assert_allclose(found["age"], probes["age"].predict(features.values), atol=0.01)
    np.testing.assert_allclose(found["diagnosis"], probes["diagnosis"].predict(features.values)[:, 1], atol=1e-3)
    assert found["flag"].str.contains("a training scan").all()
    assert re.search(r"(?s)site was left out.*probability of patient: AUC 0\.\d+", capsys.readouterr().out)

    scan = nib.load(clean_root / "scans/p003.nii.gz")
    nib.save(scan.as_reoriented([[1, -1], [0, 1], [2, 1]]), tmp_path / "turned.nii")
    layouts.write_series(tmp_path / "series", scan.get_fdata(), scan.affine, slope=0.001)
    twins = predicted(model, tmp_path / "turned.nii", tmp_path / "series", out=tmp_path / "twins.csv")
    np.testing.assert_allclose(twins["age"], found["age"][3], atol=0.2)
    assert command("predict", model, tmp_path / "series", "--out", tmp_path / "twins.csv") == 2


def test_only_scans_unlike_the_training_scans_are_flagged(tmp_path):
    run_bare(write_cohort(tmp_path / "data", anatomy=1), model := tmp_path / "run")
    new = write_cohort(tmp_path / "new", {"far": (5, 5)}, prefix="q", seed=3, anatomy=1)
    save(new / "scans/q000.nii.gz", nib.load(new / "scans/q000.nii.gz").get_fdata()[:, ::-1])
    save(new / "scans/q001.nii.gz", np.random.default_rng(0).random((8, 8, 8)))
    with editing(new) as table:
        del table["path"]
    flags = predicted(model, new / "participants.tsv", "--skip-bad", out=tmp_path / "p.csv")["flag"]
    assert flags[:2].str.startswith("not scored").all()
    assert (
        medkdu.features(model, new / "participants.tsv")["flag"][:2].str.startswith("unlike the training scans").all()
    )
    assert (flags[2:] == "").sum() >= 7


def test_a_bad_file_stops_everything_unless_it_is_skipped(model, clean_root, tmp_path, capsys):
    files = [tmp_path / "gone.nii", clean_root / "scans/p000.nii.gz", model / "model.json"]
    assert command("predict", model, *files, "--out", tmp_path / "p.csv") == 2
    assert re.search(r"(?s)gone\.nii.*model\.json.*--skip-bad", capsys.readouterr().err)
    found = predicted(model, *files, "--skip-bad", out=tmp_path / "p.csv")
    assert (found["age"] == "").tolist() == found["flag"].str.startswith("not scored").tolist() == [True, False, True]
    (model / "probes.safetensors").write_bytes((model / "reference.safetensors").read_bytes())
    assert [command("predict", x, files[1], "--out", tmp_path / "q.csv") for x in (model, clean_root)] == [2, 2]


def test_a_table_is_matched_to_the_kind_of_image_that_was_trained_on(root, tmp_path):
    with editing(root) as table:
        (root / "chosen").mkdir()
        for path in map(root.joinpath, table.pop("path")):
            shutil.copy(path, root / "chosen")
    run_bare(root, tmp_path / "run", data__pattern="chosen/*")
    (root / "chosen/p004.nii.gz").unlink()
    found = predicted(tmp_path / "run", root / "participants.tsv", "--skip-bad", out=tmp_path / "p.csv")
    assert found["path"].str.contains("chosen").tolist() == [True] * 35 + [False]
    assert "not scored: " in found["flag"][35]


def test_maps_of_a_known_model():
    image, template = torch.rand(1, 12, 12) + 1, torch.ones(1, 12, 12)
    weights = torch.randn(1, 144)
    linear = torch.nn.Sequential(torch.nn.Flatten(), layer := torch.nn.Linear(144, 1))
    layer.weight.data = weights
    boxes = torch.nn.functional.avg_pool2d((image - template) * weights.view(12, 12), 2) * 4
    np.testing.assert_allclose(occlusion(linear, image, template, 0)[:, ::2, ::2], boxes, atol=1e-4)

    summed = torch.nn.Sequential(conv_stack(2, 1, [1], [1]), *linear).eval()
    layer.weight.data, summed[0][0].conv.weight.data = torch.ones(1, 144), torch.zeros(1, 1, 3, 3)
    summed[0][0].conv.weight.data[0, 0, 1, 1] = 1
    np.testing.assert_allclose(grad_cam(summed, image, [0]), 144 * image, rtol=1e-3)
    np.testing.assert_allclose(grad_cam(summed, image, [0], template), 144 * (image - template), rtol=1e-3, atol=1e-3)


def test_a_map_lies_in_its_scans_own_space_and_names_steer_no_path(root, tmp_path):
    with editing(root) as table:
        table["=../../age"] = table.pop("age")
    run_bare(root, tmp_path / "run", eval__targets=["=../../age"])
    (tmp_path / "a/real").mkdir(parents=True)
    (tmp_path / "a/m").symlink_to("real")
    scan = nib.load(root / "scans/p003.nii.gz")
    nib.save(turned := scan.as_reoriented([[1, -1], [0, 1], [2, 1]]), tmp_path / "turned.nii")
    assert (
        command("explain", tmp_path / "run", scan.get_filename(), tmp_path / "turned.nii", "--out", tmp_path / "a/m")
        == 0
    )
    listed = pd.read_csv(tmp_path / "a/m/maps.csv")
    assert listed["method"].tolist() == ["occlusion", "gradcam"] * 2
    assert set(listed["target"]) == {"'=../../age"}
    assert {x.name for x in (tmp_path / "a/m").glob("*.gz")} == set(listed["map"])
    first, second = (nib.load(tmp_path / "a/m" / name) for name in listed["map"][::2])
    np.testing.assert_allclose(second.affine, turned.affine)
    np.testing.assert_allclose(nib.as_closest_canonical(second).get_fdata(), first.get_fdata(), atol=1e-3)
    assert np.ptp(first.get_fdata()) > 0.1


def test_a_radiograph_gets_an_overlay_of_its_own_size(of_radiographs, tmp_path):
    root, run = of_radiographs
    assert (run / "report.html").read_text().count("Where the saved model looks") == 2
    Image.open(next(root.rglob("*.png"))).resize((50, 70)).save(tmp_path / "new.png")
    assert command("explain", run, tmp_path / "new.png", "--target", "edema", "--out", tmp_path / "m") == 0
    overlay = np.asarray(Image.open(tmp_path / "m/001_new_Edema_occlusion.png"))
    assert np.ptp(overlay[:70, :50], axis=2).max() > 100

    dot = np.zeros((16, 16), np.float32)
    dot[3, 12] = 1
    picture = backdrop(read_image(tmp_path / "new.png").numpy())
    OverlayWriter(picture, load_model(run).config).write(dot, [], tmp_path, "dot")
    colour = np.ptp(np.asarray(Image.open(tmp_path / "dot.png")), axis=2)
    assert colour.shape == (70, 50)
    assert np.unravel_index(colour.argmax(), colour.shape) == pytest.approx((3.5 * 70 / 16, 12.5 * 50 / 16), abs=2)

    layouts.write_chexpert(tmp_path / "chexpert")
    listed = pd.read_csv(table := next((tmp_path / "chexpert").rglob("train.csv")))[:3]
    listed.to_csv(table.with_name("mine.csv"), index=False)
    found = predicted(run, table.with_name("mine.csv"), out=tmp_path / "p.csv")
    assert found["path"].tolist() == listed["Path"].tolist()


def test_the_export_matches_without_medkdu(model, clean_root, tmp_path, monkeypatch):
    expected = predicted(model, clean_root / "participants.tsv", out=tmp_path / "p.csv")
    assert [command("export", model, "--out", tmp_path / "export") for _ in range(2)] == [0, 2]
    monkeypatch.chdir(tmp_path / "export")
    images, card = build_tiny(clean_root).data.scans.plain(range(36)), (tmp_path / "export/README.md").read_text()
    features, diagnosis, age = onnxruntime.InferenceSession("model.onnx").run(None, {"image": images.numpy()})
    np.testing.assert_allclose(diagnosis[:, 1], expected["diagnosis"], atol=1e-3)
    np.testing.assert_allclose(age[:, 0], expected["age"], atol=0.02)
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], names := {})
    np.testing.assert_allclose(names["encoder"](images).detach(), features, atol=1e-5)
    assert all(
        x in card for x in ("For research, not for diagnosis", "alpha, beta, gamma", "| age | MAE | kdu |", "## Limits")
    )


@pytest.mark.parametrize(
    ("modality", "encoder", "stem"),
    [
        ("mri", "densenet121", "large"),
        ("mri", "resnet18", "large"),
        ("xray", "resnet18", "large"),
        ("natural", "resnet50", "small"),
    ],
)
def test_plain_monai_or_torchvision_loads_every_encoder(tmp_path, monkeypatch, modality, encoder, stem):
    config = Config(modality=modality, image={"shape": 32}, model={"encoder": encoder, "stem": stem})
    network, images = random_network(config).eval(), torch.randn(1, *config.input_shape)
    monkeypatch.chdir(tmp_path)
    save_file(network.state_dict(), "encoder.safetensors")
    exec(loading_code(config), names := {})
    torch.testing.assert_close(names["encoder"](images), network(images), atol=1e-4, rtol=1e-4)


def test_scikit_learn_takes_the_transformer_and_the_splitter(model, finished, clean_root, tmp_path):
    table = table_of(clean_root)
    with pytest.warns(UserWarning, match="not held out"):
        features = clone(Embedder(model)).fit_transform(pd.DataFrame([clean_root / path for path in table["path"]]))
    np.testing.assert_allclose(
        features, Features.load(finished / "fits/all-sites/embedding.safetensors").values, atol=1e-5
    )

    table = table_of(new := write_cohort(tmp_path / "new", seed=5))
    table.loc[0, "site"] = "ALPHA "
    paths, pipeline = (
        [new / path for path in table["path"]],
        make_pipeline(Embedder(model), RidgeCV(np.logspace(-8, 0))),
    )
    scores = cross_val_score(pipeline, paths, table["age"].astype(float), groups=table["site"], cv=LeaveSiteOut())
    assert len(scores) == 3
    assert np.isfinite(scores).all()
    assert [len(test) for _, test in LeaveSiteOut(2).split(paths, groups=table["site"])] == [24, 12]
    with pytest.raises(InputError, match="every scan's site"):
        LeaveSiteOut().get_n_splits(groups=["a", "b", None])
