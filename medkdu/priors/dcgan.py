"""The penultimate layer of a DCGAN's discriminator (Radford et al., 2016), trained by the shared loop."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, softplus

from medkdu.data.cohort import Cohort
from medkdu.data.scans import Scans
from medkdu.devices import to_device
from medkdu.priors.base import LearnedPrior, Transform, require_pictures, training_settings
from medkdu.recipe.schema import Config
from medkdu.seeds import seeded
from medkdu.training import loop
from medkdu.training.batches import Batches
from medkdu.training.embedding import embed
from medkdu.training.objectives import Objective

_NOISE = 100


class DCGAN(Objective):
    """A generator and a discriminator (`body`, then `critic`), which step at once, each down its own loss.

    Images are resized to 32 or 64 pixels, and scaled so that those of `sample` span -1..1.
    """

    separable = True
    low: Tensor
    span: Tensor

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        low = sample.amin((0, 2, 3), keepdim=True)
        high = sample.amax((0, 2, 3), keepdim=True)
        self.register_buffer("low", low)
        self.register_buffer("span", (high - low).clamp_min(1e-6))
        self.side = 32 if max(sample.shape[2:]) <= 32 else 64
        widths = [sample.shape[1], 64, 128, 256]
        if self.side == 64:
            widths.append(512)

        self.body = nn.Sequential()
        self.generator = nn.Sequential(nn.ConvTranspose2d(_NOISE, widths[-1], 4))
        for level, (narrow, wide) in enumerate(pairwise(widths)):
            norm = nn.BatchNorm2d(wide) if level else nn.Identity()
            self.body.extend([nn.Conv2d(narrow, wide, 4, 2, 1), norm, nn.LeakyReLU(0.2)])
        for wide, narrow in pairwise(reversed(widths)):
            self.generator.extend([nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)])
        self.critic = nn.Conv2d(widths[-1], 1, 4)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.normal_(layer.weight, std=0.02)

    def forward(self, images: Tensor) -> Tensor:
        """Return the discriminator's last feature map, which is the prior."""
        return self.body(self.scaled(images)).flatten(1)

    def scaled(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (self.side, self.side):
            images = interpolate(images, (self.side, self.side), mode="bilinear", antialias=True)
        return 2 * (images - self.low) / self.span - 1

    def discriminate(self, images: Tensor) -> Tensor:
        return self.critic(self.body(images)).flatten().float()

    def encode(self, views: Tensor) -> Tensor:
        noise = to_device(torch.randn(len(views), _NOISE, 1, 1), views.device)
        fake = self.generator(noise).tanh()
        real = self.scaled(views[:, 0])
        discriminator_loss = softplus(self.discriminate(fake.detach())) + softplus(-self.discriminate(real))
        # With the discriminator's weights as constants, the generator's loss cannot reach them.
        logits = _with_constant_weights(self.critic, _with_constant_weights(self.body, fake))
        generator_loss = softplus(-logits.flatten().float())
        return torch.stack([discriminator_loss, generator_loss], dim=1)

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        discriminator, generator = rows.mean(0)
        return {"loss": discriminator + generator, "discriminator": discriminator, "generator": generator}


def _with_constant_weights(module: nn.Module, inputs: Tensor) -> Tensor:
    weights = {name: parameter.detach() for name, parameter in module.named_parameters()}
    return torch.func.functional_call(module, weights, inputs)


class DCGANPrior(LearnedPrior):
    trained = True
    is_a_network = True
    # The sum of the two losses means nothing.
    curves = ("discriminator", "generator")

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        require_pictures(config)

    def learn(self, train: Scans, folder: Path) -> Transform:
        gan, _ = self.as_network(train, folder)
        return lambda scans: embed(
            gan, scans, self.config.train, f"Encoding {len(scans)} scans with the DCGAN", is_a_prior=True
        )

    def as_network(self, train: Scans, folder: Path) -> tuple[nn.Module, dict[str, Any]]:
        settings = training_settings(self.config, lr=2e-4, momentum=0.5)
        batches = Batches(train, settings.batch_size, self.config.seed)
        with seeded(self.config.seed, "dcgan"):
            gan = DCGAN(train.plain(batches.rows(0)[0]))
        loop.train(gan, batches, settings, folder)
        return gan, {}

    @staticmethod
    def empty_network(config: Config, settings: dict[str, Any]) -> nn.Module:
        return DCGAN(torch.zeros(1, *config.input_shape))
