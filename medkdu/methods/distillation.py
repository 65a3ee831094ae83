"""Plain distillation: a linear layer on the encoder's features learns to predict the prior from each view."""

from torch import Tensor, nn

from medkdu.devices import to_device
from medkdu.methods.base import Method, Parts
from medkdu.training.objectives import Objective, each_view


class Distillation(Objective):
    """Its loss is the mean squared error, in units of the prior's variance. Predicting the mean gives 1."""

    separable = True
    centre: Tensor
    spread: Tensor

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        assert parts.prior is not None, "the method needs one"
        prior = parts.prior.double()
        self.encoder = parts.encoder
        self.head = nn.Linear(parts.width, prior.shape[1])
        self.register_buffer("centre", prior.mean(0).float())
        self.register_buffer("spread", prior.var(0).mean().sqrt().float())

    def encode(self, views: Tensor) -> Tensor:
        return each_view(self.encoder, views)

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        assert guidance is not None, "the method needs a prior"
        wanted = (to_device(guidance.float(), rows.device) - self.centre) / self.spread
        return {"loss": (self.head(rows) - wanted[:, None]).square().mean()}


class _DistillationMethod(Method):
    uses_kernel = False


DISTILL = _DistillationMethod("distill", "the distilled encoder", Distillation, needs_prior=True, least_views=1)
