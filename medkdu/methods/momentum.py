"""Methods whose targets come from a moving average of the network: BYOL, MoCo and IFM.

Projections have shape (n, views, d) and are not yet normalised. Each loss is at its authors' scale for two views.
"""

import copy
import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from medkdu.devices import to_device
from medkdu.errors import InputError
from medkdu.methods.base import LossOptions, Method, Parts
from medkdu.methods.contrastive import BOTH_DIRECTIONS, view_pairs
from medkdu.recipe.schema import Config
from medkdu.training.objectives import Objective, each_view


class Momentum(Objective):
    """An encoder and a head, each with a slow copy that follows it as a moving average.

    `encode` gives the features of the encoder and then of its copy: (n, 2, views, width).
    """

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


class _BYOL(Momentum):
    """Predicts one view's slow projection from another view's projection, with no negatives.

    Grill et al., "Bootstrap Your Own Latent: A New Approach to Self-Supervised Learning", 2020.
    """

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, parts.head())
        self.predictor = parts.head(parts.config.model.head_out)

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        online, target = self.project(rows)
        predicted = each_view(self.predictor, online)
        return {"loss": self.compare(predicted, target)}

    def compare(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Return the squared distance from one view's prediction to another's target, and back."""
        distances = [(a - b).square().sum(1) for a, b in view_pairs(predicted, target)]
        return BOTH_DIRECTIONS * torch.stack(distances).mean()


BYOL = Method("byol", "the BYOL encoder", _BYOL, follows_progress=True, revision=2)


class _MoCoV3(_BYOL):
    """Has BYOL's networks, and takes the batch's other targets as negatives.

    Chen, Xie and He, "An Empirical Study of Training Self-Supervised Vision Transformers", 2021.
    """

    def compare(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Return InfoNCE in both directions, each scaled by 2τ."""
        temperature = self.settings.temperature
        labels = torch.arange(len(predicted), device=predicted.device)
        losses = [cross_entropy(a @ b.T / temperature, labels) for a, b in view_pairs(predicted, target)]
        return BOTH_DIRECTIONS * 2 * temperature * torch.stack(losses).mean()


MOCO_V3 = Method("mocov3", "the MoCo v3 encoder", _MoCoV3, follows_progress=True)


class _MoCoV2(Momentum):
    """Tells a query's key from a queue of earlier keys.

    Batch statistics that a query shares with its key, and not with the queue, would give the key away. So the head has
    no batch norm, and keys are encoded in shuffled groups, as the original's GPUs do.

    Chen et al., "Improved Baselines with Momentum Contrastive Learning", 2020.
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
        """Return InfoNCE. The original has one direction, and this is the mean of both."""
        return _info_nce(self.similarities(query, key), self.settings.temperature)

    def similarities(self, query: Tensor, key: Tensor) -> Tensor:
        """Return a row for each query and each of its keys: the cosine with that key, then with all of the queue."""
        rows = []
        for a, b in view_pairs(query, key):
            positive = (a * b).sum(1, keepdim=True)
            rows.append(torch.cat([positive, a @ self.queue.T], dim=1))
        return torch.cat(rows)

    def momentum(self, progress: float) -> float:
        return self.settings.momentum

    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.queue = torch.cat([self._newest, self.queue])[: len(self.queue)]


def _info_nce(similarities: Tensor, temperature: float) -> Tensor:
    """Return the mean cross-entropy of rows whose first column is the positive, and whose others are negatives."""
    log_probabilities = (similarities / temperature).log_softmax(1)
    return -log_probabilities[:, 0].mean()


def _count_groups(samples: int) -> int:
    """Return two to eight groups of about 16 samples, as long as each has the two that batch norm needs."""
    if samples < 4:
        return 1
    return min(8, max(2, samples // 16))


def _require_hidden_layer(config: Config) -> None:
    if not config.model.head_hidden:
        raise InputError(f"method={config.method} has a hidden layer in its head. Raise model.head_hidden.")


MOCO_V2 = Method("mocov2", "the MoCo v2 encoder", _MoCoV2, check=_require_hidden_layer)


class _IFM(_MoCoV2):
    """Implicit feature modification: MoCo v2, also scored against keys that are moved to mislead it.

    Robinson et al., "Can Contrastive Learning Avoid Shortcut Solutions?", 2021.
    """

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.epsilon = parts.options["epsilon"]
        self.alpha = parts.options["alpha"]

    def compare(self, query: Tensor, key: Tensor) -> Tensor:
        """Return (L + α · L_ε) / (1 + α). L is InfoNCE, and L_ε its highest value when every key may move by ε."""
        temperature = self.settings.temperature
        similarities = self.similarities(query, key)
        # The worst move is along the query, so it takes ε from the positive's cosine and adds ε to each negative's.
        positive = similarities[:, :1]
        negatives = similarities[:, 1:]
        perturbed = torch.cat([positive - self.epsilon, negatives + self.epsilon], dim=1)
        total = _info_nce(similarities, temperature) + self.alpha * _info_nce(perturbed, temperature)
        return total / (1 + self.alpha)


class _IFMOptions(LossOptions):
    epsilon: float = Field(default=0.1, ge=0, le=2, strict=True)  # no key can move further than the sphere's diameter
    alpha: float = Field(default=1.0, ge=0, strict=True)


def _check_ifm(config: Config) -> None:
    _require_hidden_layer(config)
    _IFMOptions.check(config)


IFM = Method("ifm", "the IFM encoder", _IFM, options=_IFMOptions().model_dump(), check=_check_ifm)
