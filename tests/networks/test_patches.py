"""The tuned path against the plain MONAI networks in fp32."""

import copy

import pytest
import torch

from medkdu.networks import patches
from medkdu.networks.encoders import build_encoder, build_network
from medkdu.networks.layout import stages
from medkdu.recipe.training_keys import Model, Train
from medkdu.seeds import seeded
from medkdu.training.hardware import choose_hardware

ACCELERATED = torch.cuda.is_available() or torch.backends.mps.is_available()
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not ACCELERATED, reason="no GPU")]


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "fp32", 0.01),
        ("cpu", "bf16", 0.3),
        pytest.param("auto", "fp32", 0.05, marks=ON_A_GPU),
        pytest.param("auto", "auto", 0.3, marks=ON_A_GPU),
    ],
)
@pytest.mark.parametrize(
    ("name", "sides"),
    [("densenet121", (32, 37, 44)), ("densenet121", (64, 32, 32)), ("densenet121", (45, 64)), ("resnet18", (33, 48))],
)
def test_every_layers_gradient_follows_plain_fp32(name, sides, device, precision, tolerance):
    """In eval mode, since batch norm over a few samples amplifies rounding until it would hide a fault."""
    with seeded(0):
        plain, images = build_encoder(Model(encoder=name), (1, *sides)).eval(), torch.randn(2, 1, *sides)
    fast, hardware = copy.deepcopy(plain), choose_hardware(Train(device=device, precision=precision))
    hardware.place(fast)
    with hardware.autocast():
        features = fast(images.to(hardware.device))
    for found in (plain(images), features.float()):
        found.square().mean().backward()
    for (layer, expected), found in zip(plain.named_parameters(), fast.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).norm() <= tolerance * expected.grad.norm(), layer
    plain.load_state_dict(fast.state_dict())


@pytest.mark.parametrize("sides", [(32, 32, 37), (45, 64)])
def test_a_dense_block_in_training_is_monais(sides, monkeypatch):
    monkeypatch.setattr("medkdu.networks.patches._VALUES_AT_ONCE", 5000)
    with seeded(0):
        encoder = build_encoder(Model(), (1, *sides))
        plain = encoder.features.denseblock1
        images, direction = (torch.randn(3, width, *(side // 4 for side in sides)) for width in (64, 256))
        for parameter in plain.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    fast, rough = copy.deepcopy(encoder), copy.deepcopy(encoder)
    choose_hardware(Train(device="cpu", precision="fp32")).place(fast)
    (hardware := choose_hardware(Train(device="cpu", precision="bf16"))).place(rough)
    fast, rough = fast.features.denseblock1, rough.features.denseblock1
    assert "forward" in vars(fast)

    def gradients(block, x):
        (block(x.requires_grad_()) * direction).sum().backward()
        return [x.grad, *(parameter.grad for parameter in block.parameters())]

    expected = gradients(plain, images.clone())
    with hardware.autocast():
        in_bf16 = gradients(rough, images.bfloat16())
    for true, exact, near in zip(expected, gradients(fast, images.clone()), in_bf16, strict=True):
        assert (exact - true).norm() <= 0.01 * true.norm()
        assert (near - true).norm() <= 0.3 * true.norm()
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sides", [(8, 9, 12), (10, 11)])
def test_a_folded_stem_is_the_plain_convolution(sides):
    layer = (torch.nn.Conv3d if len(sides) == 3 else torch.nn.Conv2d)(1, 4, 7, 2, 3)
    images = torch.randn(2, 1, *sides)
    torch.testing.assert_close(patches._folded_stem(layer, images), layer(images))


def test_a_patch_that_is_left_out_is_taken_off_again():
    encoder, cpu = build_encoder(Model(), (1, 32, 32, 32)), torch.device("cpu")
    assert patches.speed_up(encoder, cpu, "fp32") == ["channels-last", "Winograd", "pooling first", "dense block"]
    assert patches.speed_up(encoder, cpu, "fp32", without=patches.PATCHES) == []
    assert not any("forward" in vars(layer) for layer in encoder.modules())
    assert all(parameter.is_contiguous() for parameter in encoder.parameters())


def test_every_convolution_of_a_3d_densenet_gets_channels_last_maps_on_cuda():
    encoder = build_encoder(Model(), (1, 64, 64, 64))
    layouts = []
    for layer in encoder.modules():
        if isinstance(layer, torch.nn.Conv3d) and layer.in_channels > 1:
            layer.register_forward_pre_hook(
                lambda _, inputs: layouts.append(inputs[0].is_contiguous(memory_format=torch.channels_last_3d))
            )
            # So cuDNN does with such weights. The CPU has a way for small inputs that does not.
            layer.register_forward_hook(lambda _, inputs, maps: maps.contiguous(memory_format=torch.channels_last_3d))
    # The patches are those of CUDA, and they run on the CPU.
    assert patches.speed_up(encoder, torch.device("cuda"), "bf16") == ["channels-last", "folded stem", "pooling first"]
    with torch.no_grad():
        encoder(torch.randn(1, 1, 64, 64, 64))
    assert layouts == [True] * 119


@pytest.mark.parametrize(("name", "sides"), [("densenet121", (45, 64)), ("resnet18", (17, 20, 24))])
def test_a_stem_too_large_for_cuda_is_run_in_parts_with_the_whole_batchs_statistics(name, sides, monkeypatch):
    with seeded(0):
        plain, images = build_encoder(Model(encoder=name), (1, *sides)).double(), torch.randn(4, 1, *sides).double()
    in_parts = copy.deepcopy(plain)
    patches.speed_up(in_parts, torch.device("cuda"), "bf16")
    limit = stages(plain)[0](images).numel() // 2
    monkeypatch.setattr(patches, "_TOO_MANY_VALUES_FOR_CUDA", limit)
    sizes = []
    stages(in_parts)[1].register_forward_hook(lambda layer, inputs, maps: sizes.append(maps.numel()))

    for network in (plain, in_parts):
        network(images).square().mean().backward()
    assert 0 < max(sizes) < limit
    for expected, found in zip(plain.parameters(), in_parts.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad)
    torch.testing.assert_close(stages(in_parts)[1].running_var, stages(plain)[1].running_var)


@torch.no_grad()
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Model(encoder="convnet"), (3, 20, 24)),
        (Model(encoder="convnet", layers=2, grid=2), (1, 20, 24, 17)),
        (Model(encoder="resnet50"), (1, 33, 40)),
        (Model(encoder="medicalnet"), (1, 12, 12, 12)),
        (Model(), (1, 45, 64)),
    ],
)
def test_folded_batch_norm_gives_the_same_features_and_is_undone(model, shape):
    with seeded(0):
        network, images = build_network(model, shape), torch.randn(6, *shape)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.BatchNorm3d):
                for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                    tensor += 0.2 * torch.rand_like(tensor)
    expected = network.eval()(images)
    hardware = choose_hardware(Train(device="cpu", precision="fp32"))
    hardware.place(network)

    def forwards():
        return [vars(layer).get("forward") for layer in network.modules()]

    before = forwards()
    with hardware.inference(network):
        assert forwards() != before
        assert (network(images) - expected).norm() < 1e-5 * expected.norm()
    assert forwards() == before
