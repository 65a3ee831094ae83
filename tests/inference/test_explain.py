"""Maps hold the right values, and come with every warning that their reader needs."""

import copy
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from monai.visualize import GradCAM
from PIL import Image, ImageDraw
from support import command, run_bare

from medkdu import Embedder, InputError
from medkdu.files import read_json, read_tensors, write_tensors
from medkdu.images import pictures
from medkdu.inference.explain import ALL_AGAINST, EMPTY, FAINT, UNDEFINED, explain, map_note
from medkdu.model.encoder import Encoder
from medkdu.model.saved import load_model
from medkdu.networks.encoders import build_encoder
from medkdu.networks.heads import Head, Scorer
from medkdu.networks.patches import speed_up
from medkdu.networks.saliency import grad_cam
from medkdu.recipe.training_keys import Model


def scorer_with(encoder, shape, weight):
    """An untrained encoder, and a probe of one value that centres its features."""
    torch.manual_seed(0)
    network = build_encoder(Model(encoder=encoder), shape).eval()
    mean = network(torch.rand(4, *shape)).mean(0).numpy(force=True)
    weights = np.resize(weight, (1, len(mean)))
    return Scorer([(network, [Head(mean, np.ones_like(mean), weights, np.zeros(1))])]).eval()


def monai_grad_cam(scorer, layer, image):
    """The published map, at the block's own resolution."""
    return GradCAM(copy.deepcopy(scorer), layer).compute_map(image[None].clone().requires_grad_(), 0).detach()


def explained(model, *words, out):
    assert command("explain", model, *words, "--out", out) == 0
    return read_json(out / "maps.json")["maps"]


def comment(path):
    return nib.load(path).header.extensions[0].get_content().decode()


@pytest.fixture(scope="module")
def xray(of_radiographs):
    """A model of radiographs, and one of its training scans."""
    root, run = of_radiographs
    model = load_model(run)
    seen = next(path for path in sorted(root.rglob("*.png")) if model.has_seen([model.prepare(path)]))
    return model.folder, seen


@pytest.fixture
def captions(monkeypatch):
    """The lines of text that are drawn on pictures."""
    lines = []
    draw_text = ImageDraw.ImageDraw.text

    def record(self, position, text, *rest):
        assert position[0] + rest[1].getlength(text) <= self.im.size[0]
        lines.append(text)
        draw_text(self, position, text, *rest)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return lines


@pytest.mark.parametrize("shape", [(1, 112, 112), (1, 100, 100, 100)])
def test_grad_cam_adds_up_to_the_score_where_the_published_map_is_empty(shape):
    scorer = scorer_with("convnet", shape, weight=-100.0)
    template = torch.rand(shape) + 1
    image = template.clone()
    image[:, :40, :40] = 0
    rise = (scorer(image[None]) - scorer(template[None])).item()
    assert rise > 0
    assert not monai_grad_cam(scorer, "networks.0.encode_4", image).any()

    (values,) = grad_cam(scorer, image, [0], template)
    assert values.mean() == pytest.approx(rise, rel=1e-3)
    assert max(np.unravel_index(values.argmax(), values.shape)[:2]) < 48
    assert not grad_cam(scorer, template, [0], template).any()


def test_at_the_last_block_and_without_a_template_it_is_monais():
    image = torch.rand(1, 224, 224)
    scorer = scorer_with("resnet18", image.shape, weight=1.0)
    coarse = monai_grad_cam(scorer, "networks.0.layer4.1", image)
    assert coarse.min() > 0  # so that the ReLU cuts nothing
    expected = 49 * torch.nn.functional.interpolate(coarse, (224, 224), mode="bilinear")[0]
    np.testing.assert_allclose(grad_cam(scorer, image, [0]), expected, rtol=1e-3)


@pytest.mark.parametrize("encoder", ["convnet", "resnet18", "densenet121"])
def test_at_an_earlier_block_a_small_change_adds_up_to_the_score_also_on_fast_layers(encoder):
    scorer = scorer_with(encoder, (1, 64, 64), weight=[1.0, -2.0, 0.5]).double()
    speed_up(scorer, torch.device("cpu"), "fp32")
    template = torch.rand(1, 64, 64).double()
    image = template + 1e-6 * torch.rand(1, 64, 64)
    rise = (scorer(image[None]) - scorer(template[None])).item()
    assert grad_cam(scorer, image, [0], template).mean() == pytest.approx(rise, rel=1e-2, abs=0)
    assert not any(module._forward_hooks for module in scorer.modules())


@pytest.mark.parametrize(
    ("values", "log_odds", "note"),
    [
        ([0, 0], True, EMPTY),
        ([1e-7, -1e-7], False, EMPTY),
        ([np.nan, 1], True, UNDEFINED),
        ([1e-4, -1e-4], True, FAINT),
        ([1e-4, -1e-4], False, ""),
        ([-1, 1e-7], True, ALL_AGAINST),
        ([-1, 0.1], True, ""),
    ],
)
def test_a_maps_note(values, log_odds, note):
    assert map_note(np.array(values), parts=36, score=2.0, log_odds=log_odds) == note


def test_an_empty_map_is_said_to_be_empty_everywhere(xray, tmp_path, capsys, captions):
    model = shutil.copytree(xray[0], tmp_path / "model")
    probes, header = read_tensors(model / "probes.safetensors")
    probes["Edema/weight"] = np.zeros_like(probes["Edema/weight"])
    write_tensors(model / "probes.safetensors", probes, header)

    maps = explained(model, xray[1], out=tmp_path / "maps")
    assert [x["note"] == EMPTY for x in maps] == [True, False] * 2
    assert [x["peak"] == 0 for x in maps] == [True, False] * 2
    assert pd.read_csv(tmp_path / "maps/maps.csv")["note"][::2].tolist() == [EMPTY] * 2
    assert f'Noted "{EMPTY}": 2 map(s) ({maps[0]["map"]}, {maps[2]["map"]})' in capsys.readouterr().out
    assert " ".join(captions).count(EMPTY) == 2

    scan = np.asarray(Image.open(xray[1]).convert("RGB"))
    picture = np.asarray(Image.open(tmp_path / "maps" / maps[2]["map"]))
    np.testing.assert_allclose(picture[: scan.shape[0], : scan.shape[1]], scan, atol=1)
    assert picture[scan.shape[0] :].sum(2).min() < 100  # dark letters


def test_a_picture_carries_the_flags_that_predict_gives(xray, tmp_path, capsys, captions):
    model, seen = xray
    stripes = np.indices((40, 40))[0] // 5 % 2 * 255
    Image.fromarray(stripes.astype(np.uint8)).save(tmp_path / "stripes.png")
    files = [seen, tmp_path / "stripes.png"]
    assert command("predict", model, *files, "--out", tmp_path / "p.csv") == 0
    flags = pd.read_csv(tmp_path / "p.csv")["flag"].tolist()
    assert flags == ["a training scan", "unlike the training scans"]
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Flagged")]

    maps = explained(model, *files, "--target", "age", "--method", "gradcam", out=tmp_path / "maps")
    assert [x["flags"] for x in maps] == [[flag] for flag in flags]
    assert pd.read_csv(tmp_path / "maps/maps.csv")["flag"].tolist() == flags
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("Flagged")] == said
    assert all(f"⚠ {flag}" in captions for flag in flags)

    with pytest.warns(UserWarning, match="Flagged") as caught:
        Embedder(model).transform(files)
    assert [str(x.message).endswith(line) for x, line in zip(caught, said, strict=True)] == [True, True]


def test_a_volume_carries_its_flags_and_its_readers_notes(finished, clean_root, tmp_path, capsys):
    voxels = nib.load(clean_root / "scans/p000.nii.gz").get_fdata(dtype=np.float32)
    voxels[4, 4, 4] = np.nan
    nib.save(nib.Nifti1Image(voxels, np.diag([2.0, 2, 2, 1])), path := tmp_path / "holed.nii")
    assert command("predict", finished, path, "--out", tmp_path / "p.csv") == 0
    (flag,) = pd.read_csv(tmp_path / "p.csv")["flag"]
    assert "NaN" in flag
    capsys.readouterr()

    (record,) = explained(finished, path, "--target", "age", "--method", "gradcam", out=tmp_path / "maps")
    assert "; ".join(record["flags"]) == flag
    printed = capsys.readouterr().out
    written = tmp_path / "maps" / record["map"]
    assert all(x in printed and x in comment(written) for x in record["flags"])
    assert nib.load(written).header["descrip"].item().decode().startswith(flag[:20])
    with pytest.warns(UserWarning, match="Flagged") as caught:
        Embedder(finished).transform([path])
    assert len(caught) == len(record["flags"])


def recorded_calls(monkeypatch, owner, name):
    """Return a list that gets the first argument of each call of a function."""
    calls = []
    function = getattr(owner, name)

    def record(first, *rest, **options):
        calls.append(first)
        return function(first, *rest, **options)

    monkeypatch.setattr(owner, name, record)
    return calls


def test_each_volume_is_read_once_and_so_is_the_model(finished, clean_root, tmp_path, monkeypatch):
    reads = recorded_calls(monkeypatch, nib, "load")
    loads = recorded_calls(monkeypatch, Encoder, "load")
    files = sorted((clean_root / "scans").iterdir())[:2]
    assert len(explained(finished, *files, out=tmp_path / "maps")) == 8
    assert sorted(reads) == files
    assert len(loads) == 1


def test_a_picture_is_read_once(xray, tmp_path, monkeypatch):
    reads = recorded_calls(monkeypatch, pictures, "read_picture")
    assert len(explained(*xray, out=tmp_path / "maps")) == 4
    assert reads == [xray[1]]


def test_a_mirrored_read_out_gets_occlusion_alone(clean_root, tmp_path, capsys):
    model = tmp_path / "run"
    run_bare(clean_root, model, model__mirror=True)
    scan = clean_root / "scans/p000.nii.gz"
    assert {record["method"] for record in explained(model, scan, out=tmp_path / "maps")} == {"occlusion"}
    assert command("explain", model, scan, "--method", "gradcam", "--out", tmp_path / "more") == 2
    assert "cannot follow this model's read-out" in capsys.readouterr().err
    with pytest.raises(InputError, match="Choose from: occlusion, gradcam"):
        explain(model, [scan], tmp_path / "more", None, ["oclusion"])


def test_one_bad_file_leaves_nothing_behind(finished, clean_root, tmp_path):
    files = [clean_root / "scans/p000.nii.gz", tmp_path / "gone.nii"]
    assert command("explain", finished, *files, "--out", tmp_path / "maps") == 2
    assert not list(tmp_path.iterdir())
