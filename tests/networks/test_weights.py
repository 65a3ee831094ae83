"""Files in the formats of other projects, generated here from their networks or from a description of them."""

import argparse
import copy
import os
import re
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
import torchvision
from monai.networks import nets
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import avg_pool3d, batch_norm, conv3d, max_pool3d, relu

from medkdu import InputError
from medkdu.networks.encoders import build_encoder
from medkdu.networks.state_dicts import StateDict, load_tensors, name_like
from medkdu.networks.weights import load_pretrained, recipe_defaults
from medkdu.recipe.loading import load_recipes
from medkdu.study.initial_weights import load_initial_weights
from medkdu.study.results import describe_start

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it asks its makers' server for the newest version


def started(path, modality="mri", **keys):
    """The encoder of a recipe that gives `path` as its weights, and an input."""
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    recipe = {"modality": modality, "image.shape": 32, "model.weights": str(path), **keys}
    config = load_recipes(recipe, None, recipe_defaults)
    encoder = build_encoder(config.model, config.input_shape)
    load_pretrained(encoder, config)
    return encoder.eval(), torch.randn(2, *config.input_shape)


def load_into(encoder, path):
    config = load_recipes({"model.weights": str(path), "model.encoder": encoder})
    load_pretrained(build_encoder(config.model, config.input_shape), config)


def trained(network):
    """Batch norm's tensors are made unlike those of a new network, so that leaving them out would show."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data += 0.1 * torch.rand_like(tensor)
    return network.eval()


def prefixed(prefix, state):
    return OrderedDict((prefix + name, tensor) for name, tensor in state.items())


def saved(content, folder, name="weights.pth", **options):
    torch.save(content, folder / name, **options)
    return folder / name


def assert_same(features, expected):
    assert (features - expected).norm() <= 1e-5 * expected.norm()


@pytest.fixture(scope="module")
def resnet():
    return trained(torchvision.models.resnet18())


def pooled(network, images):
    layers = [layer for name, layer in network.named_children() if name not in ("fc", "classifier")]
    return relu(nn.Sequential(*layers)(images)).mean((2, 3))


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50", "densenet121"])
def test_a_torchvision_file_names_its_network_and_imagenets_colours(name, tmp_path):
    network = trained(getattr(torchvision.models, name)())
    path = saved(network.state_dict(), tmp_path)
    assert recipe_defaults(str(path))["image.mean"] == [0.485, 0.456, 0.406]
    encoder, images = started(path, "xray")
    assert_same(encoder(images), pooled(network, images))


def test_torchvisions_oldest_files_load(tmp_path):
    """They are not zipped, count no batches, and name DenseNet's layers with a further dot."""
    network = trained(torchvision.models.densenet121())
    state = {
        re.sub(r"(denselayer\d+\.(?:norm|conv))", r"\1.", name): nn.Parameter(tensor)
        for name, tensor in network.state_dict().items()
        if "num_batches" not in name
    }
    encoder, images = started(saved(state, tmp_path, _use_new_zipfile_serialization=False), "natural")
    assert_same(encoder(images), pooled(network, images))


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_half_precision_is_widened(resnet, suffix, tmp_path):
    state = {name: x.half() if x.is_floating_point() else x for name, x in resnet.state_dict().items()}
    path = tmp_path / f"half.{suffix}"
    save_file(state, path) if suffix == "safetensors" else torch.save({"model": state, "epoch": 3}, path)
    encoder, _ = started(path, "natural")
    assert torch.equal(encoder.conv1.weight, state["conv1.weight"].float())


def test_a_lightning_checkpoint_gives_its_backbone(resnet, tmp_path):
    lightning = pytest.importorskip("pytorch_lightning")

    class Pretraining(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.backbone_momentum = torchvision.models.resnet18()
            self.backbone = resnet
            self.projection_head = nn.Linear(1000, 8)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(Pretraining(argparse.Namespace(folder=tmp_path, sizes={1, 2}, act=nn.GELU())))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    encoder, images = started(tmp_path / "last.ckpt", "natural")
    assert_same(encoder(images), pooled(resnet, images))


def test_two_copies_with_unknown_names_are_not_guessed_between(resnet, tmp_path):
    other = resnet.state_dict() | {"bn1.bias": torch.ones(64)}
    path = saved(prefixed("left.", resnet.state_dict()) | prefixed("right.", other), tmp_path)
    with pytest.raises(InputError, match=r"several times, under left\., right\."):
        started(path, "natural")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("layer2.1.bn1.running_var"), r"1 missing \(layer2.1.bn1.running_var\)"),
        (lambda state: state.update({"layer1.0.se.fc.weight": torch.ones(2)}), r"1 not in the network \(layer1.0.se"),
        (lambda state: state.update({"neck.weight": torch.ones(2)}), r"1 not in the network \(neck.weight"),
        (lambda state: state.update({"bn1.bias": torch.ones(3)}), r"bn1.bias is \[3\] and not \[64\]"),
        (lambda state: state.update({"bn1.bias": torch.full([64], torch.nan)}), "bn1.bias is not finite"),
    ],
)
def test_a_mismatch_of_tensors_loads_nothing(resnet, tmp_path, change, cause):
    state = dict(resnet.state_dict())
    change(state)
    config = load_recipes({"modality": "natural", "model.weights": str(saved(state, tmp_path))})
    encoder = build_encoder(config.model, config.input_shape)
    before = encoder.conv1.weight.clone()
    with pytest.raises(InputError, match=cause):
        load_pretrained(encoder, config)
    assert torch.equal(encoder.conv1.weight, before)


def test_a_mismatch_says_what_to_set(resnet, tmp_path):
    path = saved(resnet.state_dict(), tmp_path)
    with pytest.raises(InputError, match=r"needs model\.encoder=resnet18"):
        started(path, "natural", model__encoder="resnet50")
    with pytest.raises(InputError, match=r"conv1.weight is \[64, 3, 7, 7\].*image.mean=\[0.485,0.456,0.406\]"):
        started(path, "xray", image__mean=0.5, image__std=0.3)
    in_monai = {"model__encoder": "monai/resnet18", "model__options__bias_downsample": False}
    with pytest.raises(InputError, match="has a stem of stride 1, and the file's has 2"):
        started(path, "natural", **in_monai)
    encoder, images = started(path, "natural", model__options__conv1_t_stride=2, **in_monai)
    assert_same(encoder(images), pooled(resnet, images))


@pytest.mark.parametrize("bias", [True, False])
def test_a_monai_resnet_needs_its_stride_stated(bias, tmp_path):
    network = trained(nets.resnet18(n_input_channels=1, bias_downsample=bias, widen_factor=0.25, num_classes=2))
    path = saved(network.state_dict(), tmp_path)
    network.fc = None
    with pytest.raises(InputError, match=r"model\.encoder=monai/resnet18.*conv1_t_stride as it was in training"):
        load_into("resnet18", path)
    with pytest.raises(InputError, match="may have another stride"):
        started(path, model__options__widen_factor=0.25)
    with pytest.raises(InputError, match="has other dilations"):
        load_into("medicalnet", path)
    encoder, images = started(path, model__options={"widen_factor": 0.25, "conv1_t_stride": 1})
    assert_same(encoder(images), network(images))


def test_monais_densenet_and_vit_load_without_their_classifiers(tmp_path):
    network = trained(nets.DenseNet121(3, 1, 2))
    encoder, images = started(saved({"state_dict": network.state_dict()}, tmp_path))
    assert_same(encoder(images), network.class_layers[:-1](network.features(images)))

    options = {"patch_size": 16, "hidden_size": 24, "mlp_dim": 32, "num_layers": 1, "num_heads": 2}
    vit = nets.ViT(1, (32, 32, 32), classification=True, **options).eval()
    path = saved(vit.state_dict() | {"blocks.0.cross_attn.to_q.weight": torch.ones(24, 24)}, tmp_path)
    vit.classification_head = nn.Identity()
    with pytest.raises(InputError, match=r"not in the network \(cls_token\)"):
        started(path, model__encoder="monai/ViT", model__options=options)
    encoder, images = started(path, model__encoder="monai/ViT", model__options=options | {"classification": True})
    assert_same(encoder(images), vit(images)[0])


def resnet_3d(state, images, strides, dilations):
    """A 3D ResNet's pooled features, computed from its tensors alone."""

    def layer(maps, convolution, norm, stride=1, dilation=1):
        weight = state[f"{convolution}.weight"]
        maps = conv3d(maps, weight, None, stride, dilation * (weight.shape[2] // 2), dilation)
        return batch_norm(
            maps, *(state[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )

    maps = max_pool3d(relu(layer(images, "conv1", "bn1", 2)), 3, 2, 1)
    for name in [key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")]:
        level = int(name[5]) - 1
        stride = strides[level] if name.endswith(".0") else 1
        if f"{name}.conv3.weight" in state:
            branch = relu(layer(maps, f"{name}.conv1", f"{name}.bn1"))
            branch = relu(layer(branch, f"{name}.conv2", f"{name}.bn2", stride, dilations[level]))
            branch = layer(branch, f"{name}.conv3", f"{name}.bn3")
        else:
            branch = relu(layer(maps, f"{name}.conv1", f"{name}.bn1", stride, dilations[level]))
            branch = layer(branch, f"{name}.conv2", f"{name}.bn2", 1, dilations[level])
        if f"{name}.downsample.0.weight" in state:
            maps = layer(maps, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        maps = avg_pool3d(maps, 1, stride) if maps.shape != branch.shape else maps
        branch[:, : maps.shape[1]] += maps
        maps = relu(branch)
    return maps.mean((2, 3, 4))


def tensors_of_3d_resnet(depth, shortcut):
    build = getattr(nets, f"resnet{depth}")
    network = build(n_input_channels=1, shortcut_type=shortcut, bias_downsample=False, feed_forward=False)
    return dict(trained(network).state_dict())


@pytest.mark.parametrize(("depth", "shortcut"), [(10, "B"), (18, "A"), (50, "B")])
def test_medicalnets_files_get_its_dilations_and_shortcuts(depth, shortcut, tmp_path):
    state = tensors_of_3d_resnet(depth, shortcut)
    path = saved({"state_dict": prefixed("module.", state)}, tmp_path, _use_new_zipfile_serialization=False)
    encoder, images = started(path, image__shape=[24, 40, 19])
    assert_same(encoder(images), resnet_3d(state, images, strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4)))

    with pytest.raises(InputError, match=f"other dilations.*model.encoder=medicalnet model.options.depth={depth}"):
        load_into("resnet50" if depth == 50 else "resnet18", path)


def test_a_3d_resnet_of_unknown_origin_is_not_guessed_at(tmp_path):
    state = tensors_of_3d_resnet(10, "B")
    path = saved(state, tmp_path)
    with pytest.raises(InputError, match="does not say whose it is"):
        started(path, model__encoder="resnet18")
    with pytest.raises(InputError, match=r"not in the network \(layer2.0.downsample"):
        started(path, model__encoder="medicalnet", model__options={"depth": 10, "shortcut": "A"})
    encoder, images = started(path, model__encoder="medicalnet", model__options__depth=10)
    assert_same(encoder(images), resnet_3d(state, images, strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4)))


def test_nidls_resnet_and_densenet_load_up_to_their_embedding(tmp_path):
    head = prefixed("projection_head.layers.0.", nn.Linear(512, 8).state_dict())
    embedding = prefixed("embedding.", nn.Linear(512, 512).state_dict())
    state = tensors_of_3d_resnet(18, "B")
    encoder, images = started(saved({"state_dict": prefixed("encoder.", state | embedding) | head}, tmp_path, "a.ckpt"))
    assert_same(encoder(images), resnet_3d(state, images, strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1)))

    features = trained(nets.DenseNet121(3, 1, 1)).features[:-1]  # it has no last batch norm
    state = {f"features.{name.replace('.layers.', '.')}": tensor for name, tensor in features.state_dict().items()}
    encoder, images = started(saved(state | embedding, tmp_path))
    assert_same(encoder(images), relu(features(images)).mean((2, 3, 4)))


def test_the_sfcn_authors_file_loads(tmp_path):
    blocks = OrderedDict()
    for number, (before, after) in enumerate([(1, 4), (4, 8)]):
        layers = nn.Conv3d(before, after, 3, padding=1), nn.BatchNorm3d(after), nn.MaxPool3d(2), nn.ReLU()
        blocks[f"conv_{number}"] = nn.Sequential(*layers)
    blocks["conv_2"] = nn.Sequential(nn.Conv3d(8, 6, 1), nn.BatchNorm3d(6), nn.ReLU())
    extractor = trained(nn.Sequential(blocks))
    state = prefixed("module.feature_extractor.", extractor.state_dict())
    state |= prefixed("module.classifier.conv_3.", nn.Conv3d(6, 40, 1).state_dict())
    encoder, images = started(saved(state, tmp_path, "best.p"))
    assert_same(encoder(images), extractor(images).mean((2, 3, 4)))


@pytest.fixture(scope="module")
def other():
    return trained(torchvision.models.resnet18())


def sequential(network):
    return nn.Sequential(*list(network.children())[:-1])


def states(networks):
    return {prefix + name: x for prefix, network in networks.items() for name, x in network.state_dict().items()}


def assert_gives(path, network):
    encoder, images = started(path, "natural")
    assert_same(encoder(images), pooled(network, images))


def load(network, tensors):
    return load_tensors(network, name_like(network, StateDict(tensors)), "file", "")


def test_lightlys_moco_gives_its_query_encoder(resnet, other, tmp_path):
    lightning = pytest.importorskip("pytorch_lightning")
    loss = pytest.importorskip("lightly.loss")
    heads = pytest.importorskip("lightly.models.modules")
    model = lightning.LightningModule()
    model.backbone_momentum = sequential(other)
    model.backbone = sequential(resnet)
    model.projection_head = heads.MoCoProjectionHead(512, 8, 4)
    model.projection_head_momentum = copy.deepcopy(model.projection_head)
    model.objective = loss.DINOLoss(output_dim=4)
    model.online_finetuner = nn.Linear(512, 3)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(model)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_gives(tmp_path / "last.ckpt", resnet)


@pytest.mark.parametrize("zipped", [True, False])
def test_dinos_teacher_is_taken_and_named(resnet, other, zipped, tmp_path, capsys):
    head = nn.Linear(512, 4)
    content = {
        "student": states({"module.backbone.": other, "module.head.mlp.": head}),
        "teacher": states({"backbone.": resnet, "head.mlp.": head}),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(64, 3, 7, 7)}}},
        "args": argparse.Namespace(arch="resnet18", global_crops_scale=(0.4, 1.0)),
        "dino_loss": {"center": torch.zeros(1, 4)},
    }
    path = saved(content, tmp_path, _use_new_zipfile_serialization=zipped)
    assert_gives(path, resnet)
    start = load_initial_weights(
        load_recipes({"modality": "natural", "model.weights": str(path)}, None, recipe_defaults)
    )
    assert describe_start(start)["name"] == "weights.pth (teacher.backbone)"
    message = " ".join(capsys.readouterr().err.split())
    assert "took the encoder under teacher.backbone, and not its copy under student.module.backbone." in message
    assert "optimizer" not in message


class History:
    def __init__(self):
        self.values = np.arange(3.0)
        self.recent = deque([np.float32(1)])
        self.statistics = {"mean": History.mean}

    def mean(self):
        return self.values.mean()


@pytest.mark.parametrize("setting", ["strides=(1, 2, 2, 2)", "strides=(1, 2, 2, 1)", "dilations=[1, 1, 2, 4]"])
def test_mmselfsups_backbone_is_taken_unless_its_config_has_other_strides(resnet, other, setting, tmp_path):
    config = f"model = dict(backbone=dict(norm_cfg=dict(type='BN'),\n {setting}), neck=dict(strides=[4, 8]))"
    content = {
        "meta": {"cfg": config},
        "state_dict": states({"backbone.": resnet, "neck.fc0.": nn.Linear(512, 4), "target_net.module.0.": other}),
        "message_hub": {"log_scalars": OrderedDict(loss=History()), "resumed_keys": {"loss"}},
    }
    path = saved(content, tmp_path)
    if "1, 2, 2, 2" in setting:
        assert_gives(path, resnet)
    else:
        with pytest.raises(InputError, match=r"resnet18 lacks the (strides|dilations)=.1,.* of the file's config"):
            started(path, "natural", model__encoder="resnet18")


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        ("teacher_backbone.", "student_backbone."),  # lightly's DINO
        ("backbone.", "teacher_backbone."),  # lightly's BYOL
        ("backbone.", "encoder_k.module.0."),
        ("module.encoder_q.", "module.encoder_k."),
        ("module.base_encoder.", "module.momentum_encoder."),
        ("online_encoder.net.", "target_encoder.net."),
        ("target_encoder.", "context_encoder."),
        ("net.", "net_ema.module."),
        ("", "ema."),
    ],
)
def test_the_copy_that_its_method_evaluates_is_taken(taken, left):
    network, right, wrong = (nn.Sequential(OrderedDict(layer=nn.Linear(2, 2))) for _ in range(3))
    for copies in ({taken: right, left: wrong}, {left: wrong, taken: right}):
        assert load(network, states(copies)).copies == (left[:-1],)
        assert torch.equal(network.layer.weight, right.layer.weight)


def test_a_moving_average_beside_the_state_dict_is_named(resnet, other, tmp_path, capsys):
    path = saved({"model_ema": other.state_dict(), "model": resnet.state_dict()}, tmp_path)
    start = load_initial_weights(
        load_recipes({"modality": "natural", "model.weights": str(path)}, None, recipe_defaults)
    )
    assert torch.equal(start.state["conv1.weight"], resnet.conv1.weight)
    assert "under model, and not its copy under model_ema" in " ".join(capsys.readouterr().err.split())


def test_a_sorted_file_loads_by_its_numbers_without_counts_or_classifier(resnet, tmp_path):
    layers = nn.Sequential(*(nn.Identity() for _ in range(5)), *sequential(resnet))  # so that "10" sorts before "5"
    layers.extend([nn.Flatten(), nn.Linear(512, 2)])
    save_file({name: x for name, x in layers.state_dict().items() if "num_batches" not in name}, tmp_path / "w.bin")
    assert_gives(tmp_path / "w.bin", resnet)


def test_layers_under_other_names_are_found_by_their_order(resnet, tmp_path):
    names = ["stem", "norm", "relu", "pool", "first", "second", "third", "fourth"]
    state = states(dict(zip([f"{x}." for x in names], resnet.children(), strict=False)))
    assert_gives(saved(state, tmp_path), resnet)
    save_file(state, tmp_path / "sorted.safetensors")
    with pytest.raises(InputError, match="it has all the shapes, but neither their names nor their order"):
        started(tmp_path / "sorted.safetensors", "natural", model__encoder="resnet18")


def test_equal_shapes_are_told_apart_only_by_numbers():
    network, source = (nn.Sequential(OrderedDict((f"layer{n}", nn.Linear(2, 2)) for n in range(12))) for _ in range(2))
    load(network, dict(sorted(nn.Sequential(*source).state_dict().items())))
    inputs = torch.randn(3, 2)
    assert torch.equal(network(inputs), source(inputs))
    with pytest.raises(InputError, match="24 missing"):
        load(network, dict(sorted(prefixed("block", nn.Sequential(*source).state_dict()).items())))


def test_a_decoder_of_the_same_shapes_is_never_taken():
    network, encoder, decoder = (nn.Sequential(OrderedDict(layer=nn.Linear(2, 2))) for _ in range(3))
    assert load(network, states({"decoder.": decoder, "trunk.": encoder})).place == "trunk"
    with pytest.raises(InputError, match="is a decoder"):
        load(network, states({"decoder.": decoder}))


def test_a_deeper_resnet_is_not_cut_short_or_passed_over(resnet, tmp_path):
    deeper = trained(torchvision.models.resnet34())
    path = saved(states({"reference.": resnet, "backbone.": sequential(deeper)}), tmp_path)
    with pytest.raises(InputError, match=r"ResNet34\. That needs model\.encoder=timm/resnet34"):
        started(path, "natural", model__encoder="resnet18")
    assert_gives(path, deeper)


def test_a_damaged_teacher_is_not_replaced_by_its_student(resnet, other, tmp_path):
    state = states({"student.": other, "teacher.": resnet})
    del state["teacher.bn1.bias"]
    with pytest.raises(InputError, match=r"1 missing \(bn1.bias\)"):
        started(saved(state, tmp_path), "natural")


def test_a_sequential_without_max_pooling_needs_the_small_stem(resnet, tmp_path):
    network = copy.deepcopy(resnet)
    del network.maxpool
    with pytest.raises(InputError, match=r"1 layer\(s\) between 1 and 3, where the encoder has act, maxpool"):
        started(saved(sequential(network).state_dict(), tmp_path), "natural")
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    assert_gives(saved(sequential(network).state_dict(), tmp_path), network)


def test_lightlys_own_resnet_is_not_taken_for_torchvisions(tmp_path):
    """It has the same shapes, and as a Sequential it loses the ReLU after its stem."""
    network = pytest.importorskip("lightly.models").ResNetGenerator("resnet-18")
    keys = {"model__encoder": "resnet18", "model__stem": "small"}
    with pytest.raises(InputError, match=r"0 layer\(s\) between 1 and 2, where the encoder has act,"):
        started(saved(sequential(network).state_dict(), tmp_path), "natural", **keys)
    with pytest.raises(InputError, match="other shortcuts than torchvision's"):
        started(saved(network.state_dict(), tmp_path), "natural", **keys)


def test_a_numbered_3d_resnet_is_not_taken_for_medicalnet(tmp_path):
    network = nets.resnet10(n_input_channels=1, bias_downsample=False)
    path = saved({"state_dict": states({"module.": sequential(network)})}, tmp_path)
    assert recipe_defaults(str(path)) == {}
    assert recipe_defaults(str(saved(sequential(network).state_dict(), tmp_path)))["model.encoder"] == "monai/resnet10"


@pytest.mark.parametrize(
    "extra",
    [{"pixel_mean": torch.ones(3)}, {"adapter.weight": torch.ones(3, 1, 1, 1)}, {"0.running_mean": torch.ones(3)}],
)
def test_what_may_act_on_the_images_is_not_left_out(resnet, extra, tmp_path):
    with pytest.raises(InputError, match="may change the images"):
        started(saved(extra | states({"1.": resnet}), tmp_path), "natural")


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_in_a_file_runs(resnet, tmp_path):
    content = {"state_dict": resnet.state_dict(), "callback": Touching(tmp_path / "touched")}
    encoder, _ = started(saved(content, tmp_path), "natural")
    assert torch.equal(encoder.conv1.weight, resnet.conv1.weight)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_files_that_hold_no_whole_state_dict_are_refused(resnet, zipped, tmp_path):
    with pytest.raises(InputError, match=r"torch\.save\(model\.state_dict\(\), path\)"):
        recipe_defaults(str(saved(nn.Linear(2, 2), tmp_path, _use_new_zipfile_serialization=zipped)))
    path = saved(resnet.state_dict(), tmp_path, _use_new_zipfile_serialization=zipped)
    for name in ("cut.pth", "cut.safetensors"):
        (tmp_path / name).write_bytes(path.read_bytes()[:-5000])
        with pytest.raises(InputError, match=f"{name}: not a whole"):
            recipe_defaults(str(tmp_path / name))


@pytest.mark.parametrize("name", ["absent.pth", "runs/absent", "a/b/c", "absent", "~/absent"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("the hub was asked"))
    with pytest.raises(InputError, match="no such file or folder"):
        recipe_defaults(name)
