"""Methods whose targets come from a moving average of the network."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from medkdu.devices import to_device
from medkdu.errors import InputError
from medkdu.losses import contrastive
from medkdu.methods.parts import Parts
from medkdu.recipe.schema import Config
from medkdu.training.objectives import Objective, each_view


def require_hidden_layer(config: Config) -> None:
    if not config.model.head_hidden:
        raise InputError(f"method={config.method} has a hidden layer in its head. Raise model.head_hidden.")


class Momentum(Objective):
    """A row holds the features of the network and then of its average: (n, 2, views, width)."""

    def __init__(self, parts: Parts, head: nn.Module) -> None:
        super().__init__()
        self.settings = parts.config.loss
        self.encoder = parts.encoder
        self.head = head
        self.slow_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.slow_head = copy.deepcopy(head).requires_grad_(False)

    def encode(self, views: Tensor) -> Tensor:
        with torch.no_grad():
            slow = self.encode_slowly(views)
        return torch.stack([each_view(self.encoder, views), slow], dim=1)

    def encode_slowly(self, views: Tensor) -> Tensor:
        return each_view(self.slow_encoder, views)

    def project(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the projections of the network and those of its average, each (n, views, d)."""
        online = each_view(self.head, rows[:, 0])
        target = each_view(self.slow_head, rows[:, 1].detach())
        return online, target

    def momentum(self, progress: float) -> float:
        """Return the average's momentum, which rises along a cosine from `loss.momentum` to 1."""
        decay = (1 + math.cos(math.pi * progress)) / 2
        return 1 - (1 - self.settings.momentum) * decay

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        step = 1 - self.momentum(progress)
        for slow, fast in ((self.slow_encoder, self.encoder), (self.slow_head, self.head)):
            torch._foreach_lerp_(list(slow.parameters()), list(fast.parameters()), step)


class BYOL(Momentum):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, parts.head())
        self.predictor = parts.head(parts.config.model.head_out)

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        online, target = self.project(rows)
        predicted = each_view(self.predictor, online)
        return {"loss": self.compare(predicted, target)}

    def compare(self, predicted: Tensor, target: Tensor) -> Tensor:
        return contrastive.byol(predicted, target)


class MoCoV3(BYOL):
    def compare(self, predicted: Tensor, target: Tensor) -> Tensor:
        return contrastive.moco_v3(predicted, target, self.settings.temperature)


class MoCoV2(Momentum):
    """Batch statistics that a query shares with its key, and not with the queue, would give the key away.

    So the head has no batch norm, and keys are encoded in shuffled groups, as the original's GPUs do.
    """

    queue: Tensor

    def __init__(self, parts: Parts) -> None:
        model = parts.config.model
        head = nn.Sequential(
            nn.Linear(parts.width, model.head_hidden),
            nn.ReLU(),
            nn.Linear(model.head_hidden, model.head_out),
        )
        super().__init__(parts, head)
        random_keys = torch.randn(self.settings.queue, model.head_out)
        self.register_buffer("queue", normalize(random_keys, dim=1))

    def encode_slowly(self, views: Tensor) -> Tensor:
        order = to_device(torch.randperm(len(views)), views.device)
        groups = order.tensor_split(_count_groups(len(views)))
        shuffled = torch.cat([each_view(self.slow_encoder, views[group]) for group in groups])
        return shuffled[order.argsort()]

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        query, key = self.project(rows)
        self._newest = normalize(key[:, -1], dim=1)
        return {"loss": self.compare(query, key)}

    def compare(self, query: Tensor, key: Tensor) -> Tensor:
        return contrastive.moco_v2(query, key, self.queue, self.settings.temperature)

    def momentum(self, progress: float) -> float:
        return self.settings.momentum

    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.queue = torch.cat([self._newest, self.queue])[: len(self.queue)]


def _count_groups(samples: int) -> int:
    """Two to eight groups of about 16 samples, as long as each has the two that batch norm needs."""
    if samples < 4:
        return 1
    return min(8, max(2, samples // 16))
