"""The model card's lines must give medkdu's features without medkdu."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from medkdu.inference.loading_code import loading_code
from medkdu.networks.encoders import ENCODERS, random_network
from medkdu.networks.foreign import unwrapped
from medkdu.recipe.schema import Config

VIT = {"patch_size": 16, "hidden_size": 24, "mlp_dim": 32, "num_layers": 1, "num_heads": 2}
BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
SWIN = {"embed_dim": 6, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2}


def small_cnn(spatial_dims, in_channels, width):
    return nn.Sequential(nn.Conv2d(in_channels, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("modality", "encoder", "options"),
    [
        *(("mri", name, {}) for name in ENCODERS),
        ("xray", "densenet121", {"final_norm": False}),
        ("xray", "sfcn", {"channels": [4, 6]}),
        ("xray", "medicalnet", {"depth": 10}),
        ("xray", "timm/vit_tiny_patch16_224", {"depth": 1}),
        ("mri", "monai/ViT", VIT),
        ("mri", "monai/ViT", VIT | {"classification": True}),
        ("mri", "monai/SwinTransformer", {"embed_dim": 6, "window_size": 2}),
        ("mri", "monai/resnet10", {"widen_factor": 0.25}),
        ("xray", "monai/DenseNet", {"block_config": [1, 1]}),
        ("xray", "transformers/vit", BERT),
        ("xray", "transformers/swin", SWIN),
        ("xray", "transformers/clip_vision_model", BERT),
        ("xray", f"{__name__}:small_cnn", {"width": 3}),
    ],
)
def test_the_loading_code_gives_the_features(tmp_path, monkeypatch, modality, encoder, options):
    if encoder.startswith("transformers/"):
        pytest.importorskip("transformers")
    several_channels = {"channels": ["T1w", "FLAIR"]} if modality == "mri" else {"mean": [0.1, 0.2, 0.3]}
    image = {"shape": 32, **several_channels}
    config = Config(modality=modality, image=image, model={"encoder": encoder, "options": options})
    network = random_network(config).eval()
    monkeypatch.chdir(tmp_path)
    save_file(unwrapped(network).state_dict(), "encoder.safetensors")
    code = loading_code(config)
    names = {}
    exec(code, names)
    images = torch.randn(2, *config.input_shape)
    assert "medkdu" not in code
    torch.testing.assert_close(names.get("features", names["encoder"])(images), network(images), atol=1e-4, rtol=1e-4)
