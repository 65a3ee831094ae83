"""What the loop can train. A new method is a new subclass."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from medkdu.core.losses import KernelDecoupledUniformity
from medkdu.models.vae import VAE


class Objective(nn.Module):
    """Split in two, so that the loop can run the costly half in chunks.

    `encode` maps views (n, views, C, ...) to one row per sample, and `losses` maps all the rows of a
    batch to named scalars. The one called "loss" is minimised, and all are logged.
    """

    # True if `losses` is a mean over samples, so that each chunk can be back-propagated alone.
    separable: ClassVar[bool] = False

    def encode(self, views: Tensor) -> Tensor:
        raise NotImplementedError

    def losses(self, rows: Tensor, prior: Tensor | None) -> dict[str, Tensor]:
        raise NotImplementedError


class UniformityObjective(Objective):
    def __init__(self, encoder: nn.Module, head: nn.Module, loss: KernelDecoupledUniformity) -> None:
        super().__init__()
        self.encoder, self.head, self.loss = encoder, head, loss

    def encode(self, views: Tensor) -> Tensor:
        return self.encoder(views.flatten(0, 1)).unflatten(0, views.shape[:2])

    def losses(self, rows: Tensor, prior: Tensor | None) -> dict[str, Tensor]:
        z = self.head(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])
        return {"loss": self.loss(z, prior)}


class VAEObjective(Objective):
    """The negative β-ELBO of a scan: half its summed squared error, plus β times the KL divergence."""

    separable = True

    def __init__(self, vae: VAE, beta: float) -> None:
        super().__init__()
        self.vae, self.beta = vae, beta

    def encode(self, views: Tensor) -> Tensor:
        images = views[:, 0]
        mean, log_variance = self.vae.encode(images)
        decoded = self.vae.decoder(self.vae.sample(mean, log_variance)).float()
        error = (decoded - self.vae.deviation(images)).square().flatten(1).sum(1)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1)
        return torch.stack([error, divergence], dim=1) / 2

    def losses(self, rows: Tensor, prior: Tensor | None) -> dict[str, Tensor]:
        error, divergence = rows.mean(0)
        return {"loss": error + self.beta * divergence, "reconstruction": error, "kl": divergence}
