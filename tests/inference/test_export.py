"""Whole studies with foreign networks and given weights, and what `export` makes of them."""

import re
import shutil

import layouts
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import load_file
from support import QUICK, TINY, command, dotted, editing, run_bare, run_tiny, small, write_cohort
from torch import nn

import medkdu
from medkdu import InputError
from medkdu.model.encoder import Encoder
from medkdu.networks.weights import recipe_defaults

VIT = {"patch_size": 4, "hidden_size": 12, "mlp_dim": 16, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.1}


class Tied(nn.Module):
    """Two of its layers share their weights. With `branching`, its path depends on the data, which ONNX cannot do."""

    def __init__(self, spatial_dims, in_channels, branching=False):
        super().__init__()
        self.first = nn.Conv3d(in_channels, 6, 3, 2)
        self.second = self.third = nn.Conv3d(6, 6, 1)
        self.branching = branching

    def forward(self, images):
        if self.branching and images.abs().max() > 1e6:
            images = images / 1e6
        return self.third(self.second(self.first(images).relu()).relu())


def check_export(run, out, trust_code=False):
    """The card's code and ONNX give the model's own features. Returns the card."""
    medkdu.export(run, out, trust_code=trust_code)
    card = (out / "README.md").read_text()
    model = Encoder.load(run, trust_code)
    images = torch.randn(3, *model.config.input_shape)
    expected = model.network(images).detach()
    in_onnx = onnxruntime.InferenceSession(out / "model.onnx").run(["features"], {"image": images.numpy()})[0]
    np.testing.assert_allclose(in_onnx, expected, atol=1e-4, rtol=1e-3)
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(out)
        exec(re.search(r"```python\n(.*?)```", card, re.S)[1], names)
    if "features" in names:
        torch.testing.assert_close(names["features"](images), expected, atol=1e-4, rtol=1e-3)
    return card


def test_a_vit_is_pretrained_fine_tuned_mapped_and_exported(clean_root, tmp_path):
    keys = {"model__encoder": "monai/ViT", "model__options": VIT, "model__freeze": "patch_embedding"}
    keys |= {"train__micro_batch": 4, "train__checkpointing": True, "eval__finetune_epochs": 1, "eval__maps": 2}
    keys |= {"eval__save": None, "eval__skip": "prior,raw,demographics"}
    results = run_tiny(clean_root, tmp_path / "run", **QUICK, **keys)
    assert {"kdu", "kdu-finetuned", "random"} <= {score["model"] for score in results["scores"]}
    assert "monai/ViT" in check_export(tmp_path / "run", tmp_path / "export")

    scan = clean_root / "scans/p000.nii.gz"
    maps = medkdu.explain(tmp_path / "run", scan, tmp_path / "maps", target="age")
    assert [path.name for path in maps.glob("*.gz") if "occlusion" in path.name]
    assert command("explain", tmp_path / "run", scan, "--method", "gradcam", "--out", tmp_path / "cam") == 2


@pytest.mark.parametrize("change", [{"method": "genesis"}, {"model__grid": 2}, {"model__freeze": "absent"}])
def test_what_a_foreign_network_cannot_do_is_refused_before_any_training(clean_root, tmp_path, change):
    with pytest.raises(InputError, match=r"inner feature maps|no layer of this encoder"):
        run_tiny(clean_root, tmp_path / "run", model__encoder="monai/ViT", model__options=VIT, **change)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.fixture(scope="module")
def radiographs(tmp_path_factory):
    layouts.write_radiographs(root := tmp_path_factory.mktemp("radiographs") / "data")
    return root


def test_given_weights_are_scored_frozen_and_the_model_outlives_them(radiographs, tmp_path):
    network = timm.create_model("test_resnet").eval()
    timm.models.save_for_hf(network, tmp_path / "hub_model", safe_serialization=True)
    keys = small("xray", radiographs, model__weights=str(tmp_path / "hub_model"), model__encoder="timm/test_resnet")
    results = run_tiny(out=tmp_path / "run", **keys, train__epochs=0, eval__skip="random,raw,demographics")
    assert "initial" in {score["model"] for score in results["scores"]}
    shutil.rmtree(tmp_path / "hub_model")

    model = Encoder.load(tmp_path / "run")
    picture = next(radiographs.rglob("*.png"))
    features = medkdu.features(tmp_path / "run", picture).select_dtypes("number").to_numpy()
    network.reset_classifier(0)
    np.testing.assert_allclose(features, network(model.inputs([model.prepare(picture)])).detach(), atol=1e-4)

    card = check_export(tmp_path / "run", tmp_path / "export")
    for fact in ("not pretrained here", r"hub\_model", "leak audit cannot cover", "(batch, 3, 16, 16)"):
        assert fact in card
    assert str(tmp_path) not in card + (tmp_path / "export/model.json").read_text()


def test_pretraining_goes_on_from_a_file_and_leaves_its_frozen_layers(radiographs, tmp_path):
    start = timm.create_model("resnet18", in_chans=1).state_dict()
    torch.save(start, tmp_path / "start.pth")
    keys = {"model__weights": str(tmp_path / "start.pth"), "model__encoder": "resnet18", "model__freeze": "layer2"}
    keys |= {"train__epochs": 1, "eval__finetune_epochs": 1, "eval__save": None, "eval__protocol": "split"}
    keys |= {"eval__targets": "age", "eval__skip": "random,prior,raw,demographics"}
    results = run_tiny(out=tmp_path / "run", **small("xray", radiographs, **keys))
    assert {"kdu", "initial"} <= {score["model"] for score in results["scores"]}
    trained = load_file(tmp_path / "run/model/encoder.safetensors")
    moved = {name.partition(".")[0] for name, tensor in trained.items() if not torch.equal(tensor, start[name])}
    assert moved == {"layer3", "layer4"}


@pytest.fixture(scope="module")
def two_channels(tmp_path_factory):
    """A pretraining on scans of two channels, its export, and the keys that find those scans."""
    home = tmp_path_factory.mktemp("channels")
    root = write_cohort(home / "data")
    write_cohort(root / "flair", seed=1)
    with editing(root) as table:
        table["path_T1w"] = table.pop("path")
        table["path_FLAIR"] = "flair/" + table["path_T1w"]
    keys = {"image__channels": "T1w,FLAIR", "model__encoder": "sfcn", "model__options__channels": "4,8,6"}
    medkdu.pretrain(TINY, home / "encoder", dotted({"data__root": root, "eval__targets": None, **QUICK, **keys}))
    card = check_export(home / "encoder", home / "export")
    return home, card


def test_the_card_of_an_encoder_names_its_channels_and_no_scores(two_channels):
    _, card = two_channels
    assert "(batch, 2, 8, 8, 8)" in card
    assert "in this order: T1w, FLAIR" in card
    assert "has not been scored" in card
    assert "## Scores" not in card


def test_an_exported_file_brings_its_network_and_preprocessing(two_channels, tmp_path):
    home, _ = two_channels
    weights = shutil.copy(home / "export/encoder.safetensors", tmp_path / "alone.safetensors")
    root = write_cohort(tmp_path / "new", {"north": (6, 6), "south": (6, 6)}, prefix="n", seed=2)
    write_cohort(root / "flair", {"north": (12, 12)}, prefix="n", seed=3)
    with editing(root) as table:
        table["path_T1w"] = table.pop("path")
        table["path_FLAIR"] = "flair/" + table["path_T1w"]
    recipe = {"data.root": root, "model.weights": str(weights), "train.epochs": 0, "train.device": "cpu"}
    recipe |= {"eval": {"targets": "age", "skip": "random,raw,demographics", "maps": 0, "folds": 2}}
    medkdu.run(recipe, tmp_path / "run")
    states = [Encoder.load(folder).network.state_dict() for folder in (tmp_path / "run", home / "encoder")]
    torch.testing.assert_close(*states)
    with pytest.raises(InputError, match=r"""Set: 'image.channels=\["T1w","FLAIR"\]' image.normalise=zscore"""):
        medkdu.check(recipe, {"image.channels": "FLAIR,T1w", "image.normalise": "none"})


@pytest.mark.parametrize("branching", [False, True])
def test_a_users_network_is_exported_only_if_it_is_trusted(clean_root, tmp_path, capsys, branching):
    keys = {"model__encoder": f"{__name__}:Tied", "model__options__branching": branching}
    run_bare(clean_root, tmp_path / "run", **keys)
    assert command("export", tmp_path / "run", "--out", tmp_path / "export") == 2
    assert "--trust-code" in capsys.readouterr().err
    if branching:
        assert command("export", tmp_path / "run", "--trust-code", "--out", tmp_path / "export") == 0
        assert "cannot be converted to ONNX" in capsys.readouterr().out
        assert "There is no `model.onnx`" in (tmp_path / "export/README.md").read_text()
        assert not (tmp_path / "export/model.onnx").exists()
    else:
        check_export(tmp_path / "run", tmp_path / "export", trust_code=True)

    # A file never makes a recipe import code.
    recipe = {
        "data.root": clean_root,
        "eval.targets": "age",
        "model.weights": str(tmp_path / "export/encoder.safetensors"),
    }
    with pytest.raises(InputError, match=f"Set: model.encoder={__name__}:Tied"):
        medkdu.check(recipe, {"model.encoder": "convnet"})
    assert "model.encoder" not in recipe_defaults(recipe["model.weights"])
