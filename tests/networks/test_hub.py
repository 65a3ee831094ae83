"""Models of timm and transformers: from generated folders, and from the hub where it can be reached."""

import json

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from test_weights import assert_same, trained

from medkdu import InputError
from medkdu.networks.encoders import build_encoder
from medkdu.networks.weights import load_pretrained, recipe_defaults
from medkdu.recipe.loading import load_recipes

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
WITH_MLP = SMALL | {"intermediate_size": 8}
PROCESSOR = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.2, 0.1], "size": {"height": 32, "width": 32}}


def started(weights, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    config = load_recipes({"modality": "xray", "model.weights": str(weights), **keys}, None, recipe_defaults)
    encoder = build_encoder(config.model, config.input_shape)
    load_pretrained(encoder, config)
    return encoder.eval(), torch.randn(2, *config.input_shape)


def timm_folder(folder, name, **arguments):
    network = trained(timm.create_model(name, **arguments))
    timm.models.save_for_hf(network, folder, model_args=arguments or None, safe_serialization=True)
    network.reset_classifier(0)
    return network


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def require_download(name):
    from huggingface_hub import hf_hub_download

    try:
        for file in ("config.json", "model.safetensors"):
            hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")


@pytest.mark.parametrize("keys", [{}, {"model__encoder": "resnet18"}, {"model__encoder": "timm/resnet18"}])
def test_imagenets_resnet18_gives_timms_own_features(keys):
    require_download("timm/resnet18.a1_in1k")
    encoder, images = started("timm/resnet18.a1_in1k", **keys)
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()(images)
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=0)
    assert recipe_defaults("resnet18.a1_in1k") == recipe_defaults("timm/resnet18.a1_in1k")


def test_dinov2_gives_its_class_token():
    transformers = pytest.importorskip("transformers")
    require_download("facebook/dinov2-small")
    encoder, images = started("facebook/dinov2-small", image__shape=56)
    expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()(images).pooler_output
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "arguments", "encoder_name"),
    [
        ("resnet18", {}, "resnet18"),
        ("densenet121", {}, "densenet121"),
        ("resnet18", {"output_stride": 16}, "timm/resnet18"),
        ("vit_tiny_patch16_224", {"depth": 1}, "timm/vit_tiny_patch16_224"),
        ("deit_tiny_distilled_patch16_224", {"depth": 1}, "timm/deit_tiny_distilled_patch16_224"),
        ("convnext_atto", {}, "timm/convnext_atto"),
    ],
)
def test_a_timm_folder_names_its_own_network(name, arguments, encoder_name, tmp_path):
    network = timm_folder(tmp_path, name, **arguments)
    assert recipe_defaults(str(tmp_path))["model.encoder"] == encoder_name
    smaller = {} if "patch16" in name else {"image__shape": 32}
    for weights in (tmp_path, tmp_path / "model.safetensors"):
        encoder, images = started(weights, **smaller)
        assert_same(encoder(images), network(images))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"image__mean": 0.5024, "image__std": 0.2898}, r"takes 3 channel\(s\) with image.mean=\[0.485"),
        ({"image__std": [0.5, 0.5, 0.5]}, r"image.std=\[0.229"),
        ({"model__encoder": "resnet50"}, "do not fit the encoder.*Unset model.encoder"),
        ({"model__stem": "small"}, "of another shape"),
        ({"model__encoder": "timm/resnet18", "model__options__output_stride": 8}, "computes other features"),
        ({"model__encoder": "monai/resnet18", "model__options__bias_downsample": False}, "computes other features"),
    ],
)
def test_another_preprocessing_or_architecture_is_refused(keys, cause, tmp_path):
    timm_folder(tmp_path, "resnet18")
    with pytest.raises(InputError, match=cause):
        started(tmp_path, image__shape=32, **keys)


def test_a_vit_keeps_its_size_unless_it_is_told_to_adapt(tmp_path):
    timm_folder(tmp_path, "vit_tiny_patch16_224", depth=1)
    with pytest.raises(InputError, match=r"224.*image\.shape"):
        started(tmp_path, image__shape=64)
    encoder, images = started(tmp_path, image__shape=64, model__options={"img_size": 224, "dynamic_img_size": True})
    assert encoder(images).shape == (2, 192)


def test_a_folder_cannot_load_a_pickle_or_name_code(tmp_path):
    timm_folder(tmp_path, "resnet10t")
    edit(tmp_path / "config.json", model_args={"checkpoint_path": "weights.pth"})
    with pytest.raises(InputError, match=r"does not take model\.options\.checkpoint_path"):
        started(tmp_path)
    edit(tmp_path / "config.json", model_args={})
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"there is no model\.safetensors"):
        started(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", "auto_map": {"AutoModel": "code.Model"}}))
    with pytest.raises(InputError, match="code of its own"):
        started(tmp_path)
    (tmp_path / "config.json").write_text("[1")
    with pytest.raises(InputError, match=r"config\.json: it cannot be read"):
        started(tmp_path)


def class_token(model, images):
    return model.base_model(images).last_hidden_state[:, 0]


def pooler(model, images):
    return getattr(model, "vision_model", model.base_model)(images).pooler_output.flatten(1)


def transformers_folder(folder, name, settings):
    model_class = getattr(pytest.importorskip("transformers"), name)
    model = trained(model_class(model_class.config_class(**settings)))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return model


TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}


@pytest.mark.parametrize(
    ("name", "settings", "features"),
    [
        ("ViTForImageClassification", WITH_MLP | {"hidden_act": "relu"}, class_token),
        ("ViTModel", WITH_MLP, class_token),
        ("DeiTForImageClassificationWithTeacher", WITH_MLP, class_token),
        ("Dinov2Model", SMALL, class_token),
        ("Dinov2WithRegistersModel", SMALL, class_token),
        (
            "SwinForImageClassification",
            {"image_size": 32, "embed_dim": 6, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
            pooler,
        ),
        ("ConvNextForImageClassification", STAGES | {"num_stages": 2}, pooler),
        ("ConvNextV2Model", STAGES | {"num_stages": 2}, pooler),
        ("ResNetForImageClassification", STAGES | {"downsample_in_first_stage": True}, pooler),
        ("CLIPModel", {"vision_config": WITH_MLP, "text_config": TEXT}, pooler),
        ("SiglipModel", {"vision_config": WITH_MLP, "text_config": TEXT}, pooler),
    ],
)
def test_a_transformers_folder_gives_its_own_features(name, settings, features, tmp_path):
    model = transformers_folder(tmp_path, name, settings)
    assert recipe_defaults(str(tmp_path))["image.std"] == PROCESSOR["image_std"]
    encoder, images = started(tmp_path)
    assert_same(encoder(images), features(model, images))


def test_a_transformers_folder_is_never_loaded_in_part(tmp_path):
    transformers_folder(tmp_path, "ViTModel", WITH_MLP)
    with pytest.raises(InputError, match="computes other features"):
        started(tmp_path, model__options__num_attention_heads=4, model__options__layer_norm_eps=0.1)
    tensors = load_file(tmp_path / "model.safetensors")
    lacking = {name: tensor for name, tensor in tensors.items() if name != "layernorm.bias"}
    for changed in (lacking, tensors | {"neck.weight": torch.ones(1)}, tensors | {"layernorm.bias": torch.ones(1)}):
        save_file(changed, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=r"do not fit its config\.json: .*(layernorm|neck)"):
            started(tmp_path)


def test_a_processor_that_does_not_rescale_becomes_a_smaller_std(tmp_path):
    transformers_folder(tmp_path, "ViTModel", WITH_MLP)
    edit(tmp_path / "preprocessor_config.json", do_rescale=False, do_normalize=False)
    defaults = recipe_defaults(str(tmp_path))
    assert defaults["image.mean"] == [0, 0, 0]
    assert defaults["image.std"] == pytest.approx([1 / 255] * 3, rel=1e-5)
