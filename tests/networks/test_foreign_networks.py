"""Networks of timm, MONAI, transformers and the user as `model.encoder`."""

import copy

import pytest
import torch
import torchvision
from torch import nn

from medkdu import InputError
from medkdu.networks.encoders import (
    build_encoder,
    build_network,
    check_network,
    check_shape,
    feature_maps,
    pretraining_encoder,
)
from medkdu.networks.layout import blocks, layout_of
from medkdu.networks.saliency import grad_cam, supports_grad_cam
from medkdu.plugins import name_of
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import Model, Train
from medkdu.seeds import seeded
from medkdu.training.hardware import choose_hardware, use_sync_batch_norm

SMALL_VIT = {"patch_size": 8, "hidden_size": 24, "mlp_dim": 32, "num_layers": 2, "num_heads": 2}
SMALL_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
PICTURE = (1, 32, 32)
VOLUME = (2, 32, 32, 32)


class Returning(nn.Module):
    """A convolution whose maps are passed through `finish`."""

    def __init__(self, finish):
        super().__init__()
        self.convolution = nn.Conv2d(1, 5, 3, 2)
        self.finish = finish

    def forward(self, images):
        return self.finish(self.convolution(images))


def small_cnn(spatial_dims, in_channels, width=4):
    convolution = {2: nn.Conv2d, 3: nn.Conv3d}[spatial_dims]
    return nn.Sequential(convolution(in_channels, width, 7, 2, 3), nn.ReLU())


def own(network):
    return Model(encoder=name_of(network))


def picture_recipe(**model):
    return Config(modality="xray", image={"shape": 32}, model=model)


@pytest.mark.parametrize(
    ("name", "options", "shape", "width"),
    [
        ("timm/resnet10t", {}, PICTURE, 512),
        ("timm/vit_tiny_patch16_224", {"depth": 1, "drop_path_rate": 0.1}, (3, 32, 48), 192),
        ("timm/swin_tiny_patch4_window7_224", {"depths": [1, 1], "num_heads": [2, 2], "embed_dim": 8}, PICTURE, 16),
        ("monai/ViT", SMALL_VIT, VOLUME, 24),
        ("monai/vit", SMALL_VIT | {"classification": True}, PICTURE, 24),
        ("monai/resnet10", {"widen_factor": 0.125}, VOLUME, 64),
        ("monai/DenseNet", {"block_config": [1, 1], "init_features": 8, "growth_rate": 4}, VOLUME, 10),
        ("monai/SEResNet50", {"layers": [1, 1, 1, 1]}, PICTURE, 2048),
        ("monai/EfficientNetBN", {"model_name": "efficientnet-b0"}, (1, 64, 64), 1280),
        ("monai/SwinTransformer", {"embed_dim": 6, "window_size": 2}, VOLUME, 96),
        ("transformers/vit", SMALL_BERT, PICTURE, 16),
        ("transformers/resnet", {"hidden_sizes": [8, 16], "depths": [1, 1]}, PICTURE, 16),
        (f"{__name__}:small_cnn", {"width": 7}, VOLUME, 7),
        ("sfcn", {}, VOLUME, 64),
        ("sfcn", {"channels": "4,8,6"}, PICTURE, 6),
        ("medicalnet", {"depth": 10}, PICTURE, 512),
    ],
)
def test_a_network_gives_features_of_its_measured_width(name, options, shape, width):
    if name.startswith("transformers/"):
        pytest.importorskip("transformers")
    model = Model(encoder=name, options=options)
    encoder, head_width = pretraining_encoder(build_network(model, shape), model, shape)
    features = encoder(torch.randn(2, *shape))
    assert features.shape == (2, width) == (2, head_width)
    assert features.requires_grad
    assert encoder.training


def tokens(maps):
    return maps.flatten(2).transpose(1, 2)


@pytest.mark.parametrize(
    "finish",
    [
        lambda maps: maps,
        lambda maps: maps.mean((2, 3)),
        tokens,
        lambda maps: (tokens(maps), [maps * 0]),
        lambda maps: [maps * 0, maps],
        lambda maps: {"out": maps},
        lambda maps: {"other": maps * 0, "last_hidden_state": tokens(maps)},
    ],
)
def test_maps_tokens_and_containers_are_averaged(finish):
    network = Returning(finish)
    images = torch.randn(3, *PICTURE)
    expected = network.convolution(images).mean((2, 3))
    torch.testing.assert_close(build_encoder(own(network), PICTURE)(images), expected)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (Returning(lambda maps: {"a": maps, "b": maps}), "returns a dict"),
        (Returning(lambda maps: maps.mean((1, 2, 3))), r"returns the shape \[2\]"),
        (Returning(lambda maps: maps.flatten(2).permute(2, 0, 1)), "along the first axis"),
        (nn.Conv3d(4, 4, 3), r"fails on images of shape \[2, 1, 32, 32\]"),
        (nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4, track_running_stats=False)), "mixes the images"),
        (nn.Flatten(), "no weights that the loss could change"),
        (lambda spatial_dims, in_channels: "resnet", "returned a str"),
        (lambda: nn.Flatten(), "must take spatial_dims, in_channels"),
    ],
)
def test_an_unusable_network_is_refused_before_training(network, cause):
    with pytest.raises(InputError, match=cause):
        check_network(picture_recipe(encoder=name_of(network)))


def test_a_given_module_is_copied_and_its_weights_are_the_start():
    network = small_cnn(2, 1).double()
    for part in (network, lambda spatial_dims, in_channels: network):
        encoder = build_encoder(own(part), PICTURE)
        torch.testing.assert_close(encoder.network[0].weight, network[0].weight.float())
        nn.init.zeros_(encoder.network[0].weight)
        assert network[0].weight.any()
    with pytest.raises(InputError, match=r"would ignore model\.options"):
        build_encoder(Model(encoder=name_of(network), options={"width": 3}), PICTURE)


def test_lazy_layers_follow_the_seed():
    model = own(lambda spatial_dims, in_channels: nn.Sequential(nn.Flatten(), nn.LazyLinear(3)))
    with seeded(1):
        first = build_encoder(model, PICTURE)
    with seeded(1):
        torch.testing.assert_close(build_encoder(model, PICTURE).state_dict(), first.state_dict())


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("timm/resnet18", {"pretrained": True}, "Weights come from model.weights"),
        ("timm/resnet18", {"checkpoint_path": "a.pth"}, "does not take"),
        ("timm/resnet18", {"pretrained_cfg_overlay": {"file": "a.pth"}}, "does not take"),
        ("timm/resnet18", {"features_only": True}, "does not take"),
        ("timm/resnet18", {"device": "meta"}, "does not take"),
        ("timm/resnet18", {"num_classes": 3}, "does not take"),
        ("timm/resnet18", {"act_layer": nn.GELU}, "holds a Python object"),
        ("timm/resnet18", {"global_pool": ""}, "its own pooling"),
        ("timm/resnet18.a1_in1k", {}, "Set model.weights=timm/resnet18.a1_in1k"),
        ("timm/resnet81", {}, "Did you mean"),
        ("monai/resnet18", {"pretrained": "a.pth"}, "does not take"),
        ("monai/DenseNet121", {"pretrained": True}, "does not take"),
        ("monai/EfficientNetBN", {"model_name": "efficientnet-b0", "pretrained": True}, "does not take"),
        ("monai/get_pretrained_resnet_medicalnet", {}, "Choose from"),
        ("monai/ResNetFeatures", {"model_name": "resnet10"}, "Choose from"),
        ("monai/ViT", {"hidden_size": 7}, "cannot be built"),
        ("transformers/vit", {"attn_implementation": "somebody/kernel"}, "does not take"),
        ("transformers/vit", {"auto_map": {"AutoModel": "a.B"}}, "does not take"),
        ("transformers/timm_wrapper", {}, "Choose from"),
        ("resnet18", {"depth": 34}, "It has none"),
        ("medicalnet", {"depth": 19}, "model.options.depth is 19"),
        ("resnet", {}, "Did you mean"),
    ],
)
def test_names_and_options_cannot_fetch_or_load_anything(name, options, cause, monkeypatch):
    if name == "transformers/vit":
        pytest.importorskip("transformers")
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a connection was tried"))
    monkeypatch.setattr("torch.load", lambda *_, **__: pytest.fail("a pickle was opened"))
    with pytest.raises(InputError, match=cause):
        build_encoder(Model(encoder=name, options=options), (3, 32, 32))


@pytest.mark.parametrize("change", [{"layers": 2}, {"grid": 2}, {"head_layer": 1}, {"head_grid": 2}, {"stem": "small"}])
def test_what_needs_inner_maps_is_refused(change):
    with pytest.raises(InputError, match=f"model.{next(iter(change))}"):
        check_shape(Model(encoder="timm/resnet18", **change), (32, 32))


def test_grad_cam_and_decoders_need_one_of_medkdus_networks():
    foreign = build_encoder(own(small_cnn), PICTURE)
    assert not supports_grad_cam(foreign)
    assert supports_grad_cam(build_network(Model(encoder="sfcn", grid=2), (1, 64, 64)))
    with pytest.raises(InputError, match="Use occlusion"):
        grad_cam(foreign, torch.rand(PICTURE), [0])
    with pytest.raises(InputError, match="inner feature maps"):
        feature_maps(foreign, torch.rand(1, *PICTURE))


def test_a_foreign_network_can_be_mirrored():
    network = build_network(Model(encoder=name_of(small_cnn), mirror=True), PICTURE)
    images = torch.randn(2, *PICTURE)
    torch.testing.assert_close(network(images), (network.encoder(images) + network.encoder(images.flip(3))) / 2)


def is_patched(module):
    return any("forward" in vars(layer) for layer in module.modules()) or not all(
        parameter.is_contiguous() for parameter in module.parameters()
    )


def test_the_cpu_patches_touch_only_medkdus_own_networks_and_can_be_turned_off():
    hardware = choose_hardware(Train(device="cpu", precision="bf16"))
    ours = build_encoder(Model(), PICTURE)
    unpatched = copy.deepcopy(ours)
    foreign = [build_encoder(Model(encoder="monai/DenseNet121"), PICTURE), torchvision.models.resnet18()]
    hardware.place(nn.ModuleList([ours, *foreign]))
    choose_hardware(Train(device="cpu", precision="bf16", cpu_patches=False)).place(unpatched)
    assert [is_patched(network) for network in (ours, unpatched, *foreign)] == [True, False, False, False]


def test_sharing_statistics_keeps_the_activation_of_timms_batch_norm():
    encoder = build_encoder(Model(encoder="timm/test_efficientnet"), PICTURE).eval()
    images = torch.randn(2, *PICTURE)
    expected = encoder(images)
    use_sync_batch_norm(encoder)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in encoder.modules())
    torch.testing.assert_close(encoder.eval()(images), expected)


def test_each_architecture_declares_its_blocks():
    counts = {name: len(blocks(build_encoder(Model(encoder=name), PICTURE))) for name in ("densenet121", "resnet18")}
    assert counts == {"densenet121": 6 + 12 + 24 + 16 + 3, "resnet18": 8}
    vit = build_encoder(Model(encoder="monai/ViT", options=SMALL_VIT), PICTURE)
    assert layout_of(vit).blocks == ("network.blocks.0", "network.blocks.1")


def test_sfcn_ends_in_its_authors_map():
    with torch.device("meta"):
        last = feature_maps(build_encoder(Model(encoder="sfcn"), (1, 1, 1, 1)), torch.empty(1, 1, 160, 192, 160))[-1]
    assert last.shape == (1, 64, 5, 6, 5)
