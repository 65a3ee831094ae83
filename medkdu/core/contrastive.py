"""The losses of the methods that medkdu is compared with.

Embeddings have shape (n, views, d) and are not yet normalised. With more than two views, a loss is the
mean over ordered pairs of views. The arithmetic is at least float32: call these outside autocast.
"""

import math
from itertools import permutations

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize


def _unit(z: Tensor) -> Tensor:
    return normalize(z.to(torch.promote_types(z.dtype, torch.float32)), dim=-1)


def _pairs(a: Tensor, b: Tensor) -> list[tuple[Tensor, Tensor]]:
    a, b = _unit(a), _unit(b)
    return [(a[:, i], b[:, j]) for i, j in permutations(range(a.shape[1]), 2)]


def weighted_info_nce(z: Tensor, alike: Tensor | None, temperature: float) -> Tensor:
    """y-aware InfoNCE (Dufumier et al., 2021): every other view is a positive, by its share of `alike` (n, n).

    Without `alike` only a sample's own views are, which is SimCLR's NT-Xent (Chen et al., 2020).
    """
    n, views = z.shape[:2]
    flat = _unit(z).flatten(0, 1)
    own = torch.eye(len(flat), dtype=torch.bool, device=z.device)
    chances = (flat @ flat.T / temperature).masked_fill(own, -math.inf).log_softmax(1).masked_fill(own, 0)
    alike = torch.eye(n) if alike is None else alike.clamp_min(0)
    weights = alike.to(flat.dtype).to(z.device).repeat_interleave(views, 0).repeat_interleave(views, 1)
    return -(normalize(weights.masked_fill(own, 0), p=1, dim=1) * chances).sum(1).mean()


def cclk(z: Tensor, smoother: Tensor, temperature: float) -> Tensor:
    """Weakly supervised CCLK (Tsai et al., 2022), with `smoother` = (K + ρI)⁻¹K.

    A sample's positive score is the smoother's estimate of its score with those like it. Negative
    weights are dropped, since they could put a negative number under the logarithm.
    """
    log_weights = smoother.T.clamp_min(1e-30).log().to(_unit(z).dtype).to(z.device)
    own = torch.eye(len(z), dtype=torch.bool, device=z.device)
    losses = []
    for a, b in _pairs(z, z):
        logits = a @ b.T / temperature
        positive, negative = (logits + log_weights).logsumexp(1), logits.masked_fill(own, -math.inf).logsumexp(1)
        losses.append(positive.logaddexp(negative) - positive)
    return torch.stack(losses).mean()


def byol(predicted: Tensor, target: Tensor) -> Tensor:
    """BYOL (Grill et al., 2020): the squared distance from one view's prediction to another's target."""
    return torch.stack([(a - b).square().sum(1) for a, b in _pairs(predicted, target)]).mean()


def moco_v2(query: Tensor, key: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """MoCo v2 (Chen et al., 2020): the negatives are the unit-length rows of `queue`."""
    logits = torch.cat([torch.cat([(a * b).sum(1, True), a @ queue.T], 1) for a, b in _pairs(query, key)])
    return -(logits / temperature).log_softmax(1)[:, 0].mean()


def moco_v3(query: Tensor, key: Tensor, temperature: float) -> Tensor:
    """MoCo v3 (Chen et al., 2021): the negatives are the batch's other keys, and each direction is scaled by 2τ."""
    own = torch.arange(len(query), device=query.device)
    return (
        4 * temperature * torch.stack([cross_entropy(a @ b.T / temperature, own) for a, b in _pairs(query, key)]).mean()
    )
