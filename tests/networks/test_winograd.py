"""Winograd's convolution against torch's own, in double precision."""

import copy

import pytest
import torch
from torch import nn

from medkdu.networks import winograd
from medkdu.networks.encoders import build_encoder
from medkdu.recipe.training_keys import Model, Train
from medkdu.seeds import seeded
from medkdu.training.hardware import choose_hardware


def outputs_and_gradients(forward, weight, images):
    outputs = forward(images.requires_grad_())
    direction = torch.arange(outputs.numel()).sin().view(outputs.shape)
    return outputs, *torch.autograd.grad((outputs * direction).sum(), [images, weight])


@pytest.mark.parametrize("shape", [(9, 16, 16), (30, 7, 11), (70, 14, 8), (3, 9, 8, 11), (40, 1, 8, 8)])
def test_outputs_and_gradients_are_a_direct_convolutions(shape, monkeypatch):
    monkeypatch.setattr(winograd, "_VALUES_A_THREAD", 1)
    with seeded(0):
        layer = (nn.Conv2d if len(shape) == 3 else nn.Conv3d)(64, 72, 3, padding=1, bias=False)
        images = torch.randn(shape[0], 64, *shape[1:])
    exact = copy.deepcopy(layer).double()
    expected = outputs_and_gradients(exact, exact.weight, images.double())
    monkeypatch.setattr(type(layer), "forward", None)  # so that falling back on it fails
    found = outputs_and_gradients(lambda x: winograd.convolve(layer, x), layer.weight, images)
    for true, near in zip(expected, found, strict=True):
        assert (near - true).norm() <= 1e-5 * true.norm()


@pytest.mark.parametrize(
    "changes", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"bias": True}, {"groups": 2}, {"kernel_size": 1}]
)
def test_other_convolutions_are_left_to_torch(changes):
    usual = {"kernel_size": 3, "padding": 1, "bias": False}
    assert winograd.suits(nn.Conv2d(64, 64, **usual))
    assert not winograd.suits(nn.Conv2d(64, 64, **usual | changes))


def test_it_serves_training_and_leaves_features_as_they_were():
    with seeded(0):
        plain = build_encoder(Model(encoder="resnet18"), (3, 32, 32))
        images = torch.randn(32, 64, 8, 8).to(memory_format=torch.channels_last)
    fast = copy.deepcopy(plain)
    choose_hardware(Train(device="cpu", precision="fp32")).place(fast)
    layer = fast.layer1[0].conv1
    direct = nn.Conv2d.forward(layer, images)
    assert 0 < (layer(images) - direct).norm() < 1e-5 * direct.norm()
    assert torch.equal(layer.eval()(images), direct)
