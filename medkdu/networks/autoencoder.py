"""Convolutional VAEs for images and volumes of any shape."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medkdu.devices import to_device
from medkdu.networks.architectures import conv_stack, resnet
from medkdu.networks.layout import Layout, declare

Shape = tuple[int, ...]


class VAE(nn.Module):
    """Models how a scan differs from `template`, the mean training scan, in units of `spread`.

    Aligned brains are mostly alike. On the scans themselves, the decoder learns what they share, and
    what is left is too small beside the KL term to be encoded at all.
    """

    template: Tensor
    spread: Tensor

    def __init__(self, template: Tensor, spread: Tensor, dim: int, network: str = "convnet") -> None:
        super().__init__()
        self.register_buffer("template", template)
        self.register_buffer("spread", spread)
        build = _convnet if network == "convnet" else _resnet18
        self.encoder, width, self.decoder = build(len(template), tuple(template.shape[1:]), dim)
        self.posterior = nn.Linear(width, 2 * dim)
        # Start near the template, with little noise in the code: loud noise teaches the decoder to ignore it.
        with torch.no_grad():
            self.decoder[-1].get_parameter("weight").mul_(0.1)
            self.decoder[-1].get_parameter("bias").zero_()
            self.posterior.bias[dim:] = -6

    def deviation(self, images: Tensor) -> Tensor:
        return (images - self.template) / self.spread

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior's mean and log variance, each (n, dim)."""
        mean, log_variance = self.posterior(self.encoder(self.deviation(images))).float().chunk(2, dim=1)
        return mean, log_variance.clamp(-20, 10)

    def sample(self, mean: Tensor, log_variance: Tensor) -> Tensor:
        # Drawn on the CPU, so that every device sees the same noise.
        return mean + (log_variance / 2).exp() * to_device(torch.randn(mean.shape), mean.device)

    def forward(self, images: Tensor) -> Tensor:
        """Return the latent mean, which is the prior."""
        return self.encode(images)[0]


def _halved(shape: Shape) -> Shape:
    return tuple(math.ceil(side / 2) for side in shape)


def _layers(shape: Sequence[int]) -> tuple[type, type, type]:
    if len(shape) == 3:
        return nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d
    return nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d


def _convnet(inputs: int, shape: Shape, dim: int) -> tuple[nn.Module, int, nn.Sequential]:
    """Return the encoder, its width and the decoder. The last map is not pooled, so the code keeps where things are."""
    _, transposed, norm = _layers(shape)
    shapes = [shape]
    while len(shapes) < 3 or max(shapes[-1]) > 6:
        shapes.append(_halved(shapes[-1]))
    first_width = 16 if len(shape) == 3 else 32
    channels = [min(first_width * 2**level, 128) for level in range(len(shapes) - 1)]
    code = (channels[-1], *shapes[-1])
    encoder = nn.Sequential(conv_stack(len(shape), inputs, channels, [2] * len(channels)), nn.Flatten())
    decoder = nn.Sequential(nn.Linear(dim, math.prod(code)), nn.Unflatten(1, code))
    for wide, narrow, sides in reversed(list(zip(channels, [inputs, *channels], shapes, strict=False))):
        up = transposed(wide, narrow, 3, stride=2, padding=1, output_padding=[1 - side % 2 for side in sides])
        decoder.extend(nn.Sequential(norm(wide), nn.ReLU(), up))
    return encoder, math.prod(code), decoder


def _resnet18(inputs: int, shape: Shape, dim: int) -> tuple[nn.Module, int, nn.Sequential]:
    """Return the paper's networks: ResNet18, and its mirror image with nearest-neighbour upsampling."""
    from monai.networks.nets.resnet import ResNetBlock

    axes = len(shape)
    small = max(shape) <= 32
    convolution, _, norm = _layers(shape)
    shapes = [shape if small else _halved(_halved(shape))]
    while len(shapes) < 4:
        shapes.append(_halved(shapes[-1]))
    code = (512, *shapes[-1])
    decoder = nn.Sequential(nn.Linear(dim, math.prod(code)), nn.Unflatten(1, code))
    for wide, sides in zip((512, 256, 128), shapes[-2::-1], strict=True):
        shortcut = nn.Sequential(convolution(wide, wide // 2, 1, bias=False), norm(wide // 2))
        decoder.append(ResNetBlock(wide, wide, axes))
        decoder.append(nn.Upsample(sides))
        decoder.append(ResNetBlock(wide, wide // 2, axes, 1, shortcut))
    decoder.append(ResNetBlock(64, 64, axes))
    decoder.append(ResNetBlock(64, 64, axes))
    decoder.append(nn.Upsample(shape))
    decoder.append(convolution(64, inputs, 3, 1, 1))
    blocks = tuple(name for name, layer in decoder.named_children() if isinstance(layer, ResNetBlock))
    declare(decoder, Layout(blocks=blocks))
    return resnet(axes, inputs, small, depth=18), 512, decoder
