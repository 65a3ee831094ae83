"""A convolutional VAE for volumes of any shape."""

import math

import torch
from torch import Tensor, nn

from medkdu.models.encoders import conv_stack


class VAE(nn.Module):
    """Models how a scan differs from `template`, the mean training scan, in units of `spread`.

    Aligned brains are mostly alike. On the scans themselves, the decoder learns what they share, and
    what is left is too small beside the KL term to be encoded at all. The last feature map is flattened,
    not pooled, so the latent code keeps where things differ.
    """

    template: Tensor
    spread: Tensor

    def __init__(self, template: Tensor, spread: Tensor, dim: int) -> None:
        super().__init__()
        self.register_buffer("template", template)
        self.register_buffer("spread", spread)
        shapes = [tuple(template.shape[1:])]
        while len(shapes) < 3 or max(shapes[-1]) > 6:
            shapes.append(tuple(math.ceil(side / 2) for side in shapes[-1]))
        channels = [min(16 * 2**level, 128) for level in range(len(shapes) - 1)]
        code = (channels[-1], *shapes[-1])

        self.encoder = nn.Sequential(conv_stack(channels, [2] * len(channels)), nn.Flatten())
        self.posterior = nn.Linear(math.prod(code), 2 * dim)
        self.decoder = nn.Sequential(nn.Linear(dim, math.prod(code)), nn.Unflatten(1, code))
        for wide, narrow, shape in reversed(list(zip(channels, [1, *channels], shapes, strict=False))):
            x, y, z = (1 - side % 2 for side in shape)
            up = nn.ConvTranspose3d(wide, narrow, 3, stride=2, padding=1, output_padding=(x, y, z))
            self.decoder.extend(nn.Sequential(nn.BatchNorm3d(wide), nn.ReLU(), up))
        # Start near the template, with little noise in the code: loud noise teaches the decoder to ignore it.
        with torch.no_grad():
            up.weight.mul_(0.1)
            up.get_parameter("bias").zero_()
            self.posterior.bias[dim:] = -6

    def deviation(self, images: Tensor) -> Tensor:
        return (images - self.template) / self.spread

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log variance, each (n, dim)."""
        mean, log_variance = self.posterior(self.encoder(self.deviation(images))).float().chunk(2, dim=1)
        return mean, log_variance.clamp(-20, 10)

    def sample(self, mean: Tensor, log_variance: Tensor) -> Tensor:
        # Drawn on the CPU, so that every device sees the same noise.
        return mean + (log_variance / 2).exp() * torch.randn(mean.shape).to(mean.device)

    def forward(self, images: Tensor) -> Tensor:
        """The latent mean, which is the prior."""
        return self.encode(images)[0]
