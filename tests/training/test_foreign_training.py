"""Training what is foreign, frozen or continued."""

import copy

import pytest
import torch
import torchvision
from support import same_tensors
from tiny_training import SMALL_VIT, set_up
from torch import nn
from toy_objectives import CHECKPOINT, interrupt, settings, spoil

from medkdu import InputError
from medkdu.losses.uniformity import KernelDecoupledUniformity
from medkdu.methods import METHODS
from medkdu.methods.contrastive import Contrastive
from medkdu.methods.supervised import FineTuned
from medkdu.networks.encoders import build_encoder, check_network
from medkdu.networks.freezing import freeze
from medkdu.networks.layout import layout_of
from medkdu.plugins import name_of
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import Model
from medkdu.seeds import seeded
from medkdu.training import activations
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware
from medkdu.training.loop import train
from medkdu.training.stepper import Stepper

VOLUME = (1, 8, 8, 8)


@pytest.fixture(scope="module")
def prepared(clean_root):
    return set_up(clean_root)


@pytest.fixture(scope="module")
def batches(prepared):
    return prepared.batches(12)


def built(encoder, shape=VOLUME, **options):
    with seeded(0):
        return build_encoder(
            Model(encoder=encoder if isinstance(encoder, str) else name_of(encoder), options=options), shape
        )


def with_head(encoder):
    with seeded(0):
        return Contrastive(encoder, nn.Linear(layout_of(encoder).width, 8), KernelDecoupledUniformity())


def state_of(module):
    return copy.deepcopy(module.state_dict())


def changed(module, before):
    return {name for name, tensor in module.state_dict().items() if not torch.equal(tensor, before[name])}


def test_the_second_pass_over_a_chunk_drops_the_same_units():
    objective = with_head(built("monai/ViT", **SMALL_VIT))
    views = torch.randn(6, 2, *VOLUME)
    with seeded(1):
        rows = torch.cat([objective.encode(chunk) for chunk in views.split(2)])
        objective.losses(rows, None)["loss"].backward()
    expected = [parameter.grad for parameter in objective.parameters()]
    torch.testing.assert_close(gradients_of(objective, views, micro_batch=2), expected)


def gradients_of(objective, views, micro_batch=None):
    objective.zero_grad()
    hardware = choose_hardware(settings())
    with seeded(1):
        backpropagate(objective, views, None, micro_batch, hardware, torch.GradScaler("cpu", enabled=False))
    return [parameter.grad for parameter in objective.parameters()]


def starting_in_place(spatial_dims, in_channels):
    block = nn.Sequential(nn.LeakyReLU(inplace=True), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout())
    return nn.Sequential(nn.Conv2d(in_channels, 4, 3), *(copy.deepcopy(block) for _ in range(6)))


@pytest.mark.parametrize(
    ("encoder", "options"),
    [
        ("monai/ViT", SMALL_VIT),
        ("timm/test_efficientnet", {"drop_path_rate": 0.3}),
        ("transformers/vit", {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}),
        (starting_in_place, {}),
        (lambda spatial_dims, in_channels: torchvision.models.DenseNet(4, (12, 12), 8, drop_rate=0.2), {}),
    ],
)
def test_checkpointing_a_foreign_network_saves_memory_and_changes_nothing(encoder, options):
    if encoder == "transformers/vit":
        pytest.importorskip("transformers")
    plain = with_head(built(encoder, (3, 32, 32), **options))
    recomputed = copy.deepcopy(plain)
    activations.recompute_activations(recomputed)
    views = torch.randn(4, 2, 3, 32, 32)
    torch.testing.assert_close(gradients_of(recomputed, views), gradients_of(plain, views))
    torch.testing.assert_close(recomputed.state_dict(), plain.state_dict())
    hardware = choose_hardware(settings())
    before, after = (activations.bytes_per_sample(objective, views, hardware) for objective in (plain, recomputed))
    assert before > 1.3 * after


def test_every_batch_norm_of_a_foreign_network_moves_once_a_step():
    network = nn.Sequential(nn.BatchNorm3d(1, affine=False), nn.Flatten(), nn.Linear(512, 4), nn.BatchNorm1d(4))
    objective = with_head(built(network))
    gradients_of(objective, torch.randn(6, 2, *VOLUME), micro_batch=2)
    assert [int(x) for name, x in objective.state_dict().items() if "num_batches" in name] == [1, 1]


@pytest.mark.parametrize(
    ("encoder", "cpu_patches", "precision"),
    [
        ("convnet", True, "bf16"),
        ("convnet", False, "fp32"),
        (nn.Sequential(nn.AvgPool3d(4), nn.Conv3d(1, 4, 3, padding=1)), True, "fp32"),
        (nn.Conv3d(1, 4, 3), True, "bf16"),
    ],
)
def test_an_unpatched_convolution_of_depth_two_is_not_trained_in_bf16(batches, encoder, cpu_patches, precision):
    stepper = Stepper(with_head(built(encoder)), batches, settings(precision="bf16", cpu_patches=cpu_patches), None)
    assert stepper.hardware.precision == precision


@pytest.mark.parametrize("method", ["du", "byol", "finetune"])
def test_frozen_layers_keep_their_weights_and_statistics(prepared, batches, method, tmp_path):
    encoder = built("convnet")
    freeze(encoder, "encode_1")
    before = state_of(encoder)
    if method == "finetune":
        objective = FineTuned(copy.deepcopy(encoder), [nn.Linear(256, 1)])
    else:
        objective = METHODS[method].build(METHODS[method].parts(prepared.config, copy.deepcopy(encoder)))
    labels = torch.rand(len(prepared.scans), 1) if method == "finetune" else None
    train(objective, batches, settings(epochs=1, micro_batch=4, weight_decay=0.1), tmp_path, labels)
    for trained in filter(None, (objective.encoder, getattr(objective, "slow_encoder", None))):
        assert {name.partition(".")[0] for name in changed(trained, before)} == {"encode_2", "encode_3", "encode_4"}


def test_a_dense_block_that_is_frozen_in_part_is_monais():
    plain = built("densenet121", (1, 32, 32))
    freeze(plain, "features.denseblock1.denselayer2")
    before = state_of(plain)
    fast = copy.deepcopy(plain)
    choose_hardware(settings()).place(fast.train())
    images = torch.randn(4, 1, 32, 32)
    torch.testing.assert_close(fast.features[:5](images), plain.features[:5](images), atol=1e-4, rtol=1e-4)
    assert {name.split(".")[2] for name in changed(fast, before)} == {f"denselayer{n}" for n in (3, 4, 5, 6)}


@pytest.mark.parametrize("optimizer", ["adamw", "lars"])
def test_a_frozen_foreign_network_resumes(batches, tmp_path, optimizer):
    def objective():
        encoder = built("monai/ViT", **SMALL_VIT)
        freeze(encoder, "blocks.0")
        return with_head(encoder)

    config = settings(epochs=2, optimizer=optimizer, micro_batch=4)
    train(objective(), batches, config, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(spoil(objective(), 4, interrupt), batches, config, tmp_path / "cut")
    train(objective(), batches, config, tmp_path / "cut")
    assert same_tensors(tmp_path / "whole" / CHECKPOINT, tmp_path / "cut" / CHECKPOINT)


class ListedBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = nn.Conv3d(2, 2, 1)
        self.scale = nn.Parameter(torch.ones(()))
        self.first = nn.Sequential(nn.Conv3d(1, 2, 1), nn.BatchNorm3d(2))
        self.offset = nn.Parameter(torch.zeros(()))
        self.idle = nn.Linear(1, 1)

    def forward(self, images):
        return self.scale * self.last(self.first(images + self.offset))


def frozen(encoder, layer):
    freeze(encoder, layer)
    return {name.split(".")[1] for name, parameter in encoder.named_parameters() if not parameter.requires_grad}


def test_a_foreign_network_is_frozen_in_the_order_in_which_it_runs():
    encoder = built(ListedBackwards())
    assert frozen(encoder, "first") == {"first", "offset"}
    assert [layer.training for layer in encoder.train().network.first] == [True, False]
    vit = built("timm/vit_tiny_patch16_224", (1, 32, 32), depth=2)
    assert frozen(vit, "blocks") == {"cls_token", "pos_embed", "patch_embed", "blocks"}
    with pytest.raises(InputError, match="never calls"):
        freeze(encoder, "idle")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"freeze": "layer_2"}, 'Did you mean "layer2".*Choose from: conv1, bn1, layer1, layer1.0'),
        ({"freeze": "layer4"}, "leaves nothing of the encoder to train"),
        ({"freeze": "norm", "encoder": "monai/ViT", "options": SMALL_VIT}, "leaves nothing of the encoder to train"),
        ({"freeze": "layer2", "head_layer": 2}, "no weights that the loss could change"),
    ],
)
def test_a_freeze_that_cannot_work_is_refused(model, cause):
    with pytest.raises(InputError, match=cause):
        check_network(Config(modality="xray", image={"shape": 32}, model={"encoder": "resnet18", **model}))
