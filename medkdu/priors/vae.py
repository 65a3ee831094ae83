"""The latent mean of a β-VAE, trained by the shared loop without augmentation."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medkdu.data.scans import Scans
from medkdu.networks.autoencoder import VAE
from medkdu.networks.encoders import empty_network
from medkdu.priors.base import LearnedPrior, Transform, training_settings
from medkdu.recipe.schema import Config
from medkdu.seeds import generator, seeded
from medkdu.training import loop
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import read_log
from medkdu.training.embedding import embed
from medkdu.training.objectives import Objective

_TEMPLATE_SCANS = 500


class VAEObjective(Objective):
    """The negative β-ELBO of a scan: half its summed squared error, plus β times the KL divergence."""

    separable = True

    def __init__(self, vae: VAE, beta: float) -> None:
        super().__init__()
        self.vae = vae
        self.beta = beta

    def encode(self, views: Tensor) -> Tensor:
        images = views[:, 0]
        mean, log_variance = self.vae.encode(images)
        decoded = self.vae.decoder(self.vae.sample(mean, log_variance)).float()
        error = (decoded - self.vae.deviation(images)).square().flatten(1).sum(1)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1)
        return torch.stack([error, divergence], dim=1) / 2

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        error, divergence = rows.mean(0)
        return {"loss": error + self.beta * divergence, "reconstruction": error, "kl": divergence}


class VAEPrior(LearnedPrior):
    trained = True
    is_a_network = True

    def failure(self, folder: Path) -> str | None:
        return describe_collapse(folder)

    def learn(self, train: Scans, folder: Path) -> Transform:
        vae = train_vae(self.config, train, folder)
        return lambda scans: embed(
            vae, scans, self.config.train, f"Encoding {len(scans)} scans with the VAE", is_a_prior=True
        )

    def as_network(self, train: Scans, folder: Path) -> tuple[nn.Module, dict[str, Any]]:
        return train_vae(self.config, train, folder), self.config.prior.model_dump(include={"dim", "network"})

    @staticmethod
    def empty_network(config: Config, settings: dict[str, Any]) -> nn.Module:
        return empty_network(config, settings)


def describe_collapse(folder: Path) -> str | None:
    """Return a sentence if the VAE whose log is in `folder` has learned to ignore its code."""
    history = read_log(folder)
    if not history or history[-1]["kl"] >= 1:
        return None
    return (
        f"the VAE has collapsed. Its code holds {history[-1]['kl']:.2f} nats about a scan, so the prior may be "
        "noise. Lower prior.beta, or raise prior.epochs."
    )


def train_vae(config: Config, train: Scans, folder: Path) -> VAE:
    """Return a VAE that is trained on `train`, from the checkpoint in `folder` if there is one."""
    settings = training_settings(config, lr=1e-3, schedule="cosine", optimizer=config.prior.optimizer)
    rows = torch.randperm(len(train), generator=generator(config.seed, "template"))[:_TEMPLATE_SCANS]
    template = sum((train[row] for row in rows.tolist()), torch.zeros(())) / len(rows)
    spread = torch.stack([(train[row] - template).square().mean() for row in rows.tolist()]).mean().sqrt()
    with seeded(config.seed, "vae"):
        vae = VAE(template, spread, config.prior.dim, config.prior.network)
    batches = Batches(train, settings.batch_size, config.seed)
    loop.train(VAEObjective(vae, config.prior.beta), batches, settings, folder)
    return vae
