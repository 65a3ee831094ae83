"""The tuned path against the plain MONAI networks in fp32."""

import copy

import pytest
import torch

from medkdu.networks import cpu_patches
from medkdu.networks.encoders import build_encoder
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
    monkeypatch.setattr("medkdu.networks.cpu_patches._VALUES_AT_ONCE", 5000)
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
    torch.testing.assert_close(cpu_patches._folded_stem(layer, images), layer(images))
