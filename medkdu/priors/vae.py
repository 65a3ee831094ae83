"""The latent mean of a β-VAE, trained by the shared loop without augmentation."""

from pathlib import Path

import torch

from medkdu.config.schema import Config, Train
from medkdu.core.seeds import generator, seeded
from medkdu.data.cache import Scans
from medkdu.models.vae import VAE
from medkdu.priors.base import Prior, Transform
from medkdu.training import loop
from medkdu.training.batches import Batches
from medkdu.training.hardware import choose_hardware
from medkdu.training.inference import embed
from medkdu.training.objectives import VAEObjective

_TEMPLATE_SCANS = 500


class VAEPrior(Prior):
    def fit(self, train: Scans, folder: Path) -> Transform:
        config, settings = self.config, _settings(self.config)
        rows = torch.randperm(len(train), generator=generator(config.seed, "template"))[:_TEMPLATE_SCANS]
        template = sum((train[row] for row in rows.tolist()), torch.zeros(())) / len(rows)
        spread = torch.stack([(train[row] - template).square().mean() for row in rows.tolist()]).mean().sqrt()
        with seeded(config.seed, "vae"):
            vae = VAE(template, spread, config.prior.dim)
        batches = Batches(train, settings.batch_size, config.seed)
        loop.train(VAEObjective(vae, config.prior.beta), batches, settings, folder)
        return lambda scans: embed(vae, scans, settings, f"Encoding {len(scans)} scans with the VAE")


def _settings(config: Config) -> Train:
    prior, train = config.prior, config.train
    return Train(
        epochs=prior.epochs or train.epochs,
        batch_size=prior.batch_size or train.batch_size,
        lr=prior.lr,
        optimizer="adam",
        schedule="cosine",
        # The gradients of a summed squared error overflow fp16, even unscaled.
        precision="fp32" if choose_hardware(train).precision == "fp16" else train.precision,
        **train.model_dump(include={"micro_batch", "device", "workers"}),
    )
