"""Methods that are one encoder, one head and a loss over the batch."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from medkdu.losses import contrastive
from medkdu.losses.kernels import smoother
from medkdu.losses.uniformity import KernelDecoupledUniformity
from medkdu.methods.parts import Parts
from medkdu.training.objectives import Objective, each_view


class Contrastive(Objective):
    def __init__(self, encoder: nn.Module, head: nn.Module, loss: Callable[[Tensor, Tensor | None], Tensor]) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.loss = loss

    def encode(self, views: Tensor) -> Tensor:
        return each_view(self.encoder, views)

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        projections = each_view(self.head, rows)
        return {"loss": self.loss(projections, guidance)}


def from_loss(loss: Callable[..., Tensor], parts: Parts) -> Contrastive:
    """`loss` takes the projections, then the kernel matrix if there is a prior, and then the method's options."""

    def with_options(z: Tensor, prior: Tensor | None) -> Tensor:
        if prior is None:
            return loss(z, **parts.options)
        kernel = parts.kernel(prior, z).to(z.dtype).to(z.device)  # in this order, since MPS has no float64
        return loss(z, kernel, **parts.options)

    return Contrastive(parts.encoder, parts.head(), with_options)


def from_views(loss: Callable[[Tensor], Tensor], parts: Parts) -> Contrastive:
    """`loss` takes the projections alone."""
    return Contrastive(parts.encoder, parts.head(), lambda z, guidance: loss(z))


def uniformity(parts: Parts) -> Contrastive:
    settings = parts.config.loss
    loss = KernelDecoupledUniformity(settings.kernel, parts.sigma, settings.t, settings.ridge)
    return Contrastive(parts.encoder, parts.head(), loss)


def simclr(parts: Parts) -> Contrastive:
    return from_views(partial(contrastive.nt_xent, temperature=parts.config.loss.temperature), parts)


def y_aware(parts: Parts) -> Contrastive:
    return from_loss(partial(contrastive.y_aware, temperature=parts.config.loss.temperature), parts)


def cclk(parts: Parts) -> Contrastive:
    settings = parts.config.loss

    def loss(z: Tensor, prior: Tensor | None) -> Tensor:
        assert prior is not None, "the method needs one"
        weights = smoother(parts.kernel(prior, z), settings.ridge)
        return contrastive.cclk(z, weights, settings.temperature)

    return Contrastive(parts.encoder, parts.head(), loss)
