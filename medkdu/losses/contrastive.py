"""The losses of the methods that medkdu is compared with, each at its authors' scale.

Embeddings have shape (n, views, d) and are not yet normalised. Each loss is defined for two views, and keeps its
scale with more. The arithmetic is at least float32: call these outside autocast.
"""

import math
from itertools import permutations

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from medkdu.devices import to_device

# Most authors add the loss from view 1 to view 2 and the loss back. That is twice the mean over ordered pairs.
_BOTH_DIRECTIONS = 2

_CCLK_LEAST_WEIGHT = 1e-6
_CCLK_LEAST_POSITIVE = 1e-7


def unit_length(z: Tensor) -> Tensor:
    """Scale each embedding to length 1, in at least float32."""
    return normalize(z.to(torch.promote_types(z.dtype, torch.float32)), dim=-1)


def view_pairs(a: Tensor, b: Tensor) -> list[tuple[Tensor, Tensor]]:
    """One view of `a` and another view of `b`, both of unit length, for every ordered pair of views."""
    a = unit_length(a)
    b = unit_length(b)
    return [(a[:, i], b[:, j]) for i, j in permutations(range(a.shape[1]), 2)]


def _weighted_info_nce(z: Tensor, kernel: Tensor, temperature: float) -> Tensor:
    """The mean over all views as anchors. Every other view is a positive, weighted by `kernel` (n, n)."""
    views = z.shape[1]
    flat = unit_length(z).flatten(0, 1)
    itself = torch.eye(len(flat), dtype=torch.bool, device=z.device)
    logits = (flat @ flat.T / temperature).masked_fill(itself, -math.inf)
    log_probabilities = logits.log_softmax(1).masked_fill(itself, 0)

    weights = to_device(kernel.to(flat.dtype), z.device)
    weights = weights.repeat_interleave(views, 0).repeat_interleave(views, 1).masked_fill(itself, 0)
    weights = normalize(weights, p=1, dim=0)
    return -(weights * log_probabilities).sum(1).mean()


def nt_xent(z: Tensor, temperature: float) -> Tensor:
    """SimCLR (Chen et al., 2020): the positives are a sample's own other views. It is the mean, as in that paper."""
    return _weighted_info_nce(z, torch.eye(len(z), device=z.device), temperature)


def y_aware(z: Tensor, kernel: Tensor, temperature: float) -> Tensor:
    """y-aware InfoNCE (Dufumier et al., 2021), as its authors' code and nidl compute it.

    Every other view is a positive, weighted by `kernel` (n, n). It is each column of the weights that sums to 1,
    not each row. Negative weights, which only the cosine kernel has, are dropped.
    """
    return _BOTH_DIRECTIONS * _weighted_info_nce(z, kernel.clamp_min(0), temperature)


def cclk(z: Tensor, smoother: Tensor, temperature: float) -> Tensor:
    """Weakly supervised CCLK (Tsai et al., 2022), as its authors' code computes it in the mode `cl-infonce`.

    W is `smoother` = (K + ρI)⁻¹K without its diagonal and its weights below 1e-6. With s(a, b) = exp(cos(a, b) / τ),
    an anchor x_i of one view and the samples y_j of another:

        positive = Σ_j W_ji (s(x_i, y_j) + s(x_i, x_j)), and at least 1e-7
        negative = Σ_j s(x_i, y_j) + Σ_{j≠i} s(x_i, x_j)
        loss     = -log(positive / (positive + negative))

    So a sample's own other view is no positive: only the samples that the prior finds alike are.
    """
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    weights = smoother.T.to(unit_length(z).dtype).to(z.device)
    dropped = itself | (weights < _CCLK_LEAST_WEIGHT)
    # Not -inf, which would give a sample without any positive a gradient of NaN.
    log_weights = weights.log().masked_fill(dropped, -1e30)

    losses = []
    for x, y in view_pairs(z, z):
        other_view = x @ y.T / temperature
        same_view = (x @ x.T / temperature).masked_fill(itself, -math.inf)
        logits = torch.stack([other_view, same_view], dim=1)
        log_positive = (logits + log_weights[:, None]).logsumexp((1, 2))
        log_positive = log_positive.clamp_min(math.log(_CCLK_LEAST_POSITIVE))
        log_negative = logits.logsumexp((1, 2))
        losses.append(log_positive.logaddexp(log_negative) - log_positive)
    return torch.stack(losses).mean()


def byol(predicted: Tensor, target: Tensor) -> Tensor:
    """BYOL (Grill et al., 2020): the squared distance from one view's prediction to another's target, and back."""
    distances = [(a - b).square().sum(1) for a, b in view_pairs(predicted, target)]
    return _BOTH_DIRECTIONS * torch.stack(distances).mean()


def queue_similarities(query: Tensor, key: Tensor, queue: Tensor) -> Tensor:
    """Return a row for each query and each of its keys: the cosine with that key, then with every row of `queue`."""
    rows = []
    for a, b in view_pairs(query, key):
        positive = (a * b).sum(1, keepdim=True)
        rows.append(torch.cat([positive, a @ queue.T], dim=1))
    return torch.cat(rows)


def info_nce(similarities: Tensor, temperature: float) -> Tensor:
    """Return the mean cross-entropy of rows whose first column is the positive, and whose others are negatives."""
    log_probabilities = (similarities / temperature).log_softmax(1)
    return -log_probabilities[:, 0].mean()


def moco_v2(query: Tensor, key: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """MoCo v2 (Chen et al., 2020): the negatives are the unit-length rows of `queue`.

    The original has one direction, and this is the mean of both.
    """
    return info_nce(queue_similarities(query, key, queue), temperature)


def moco_v3(query: Tensor, key: Tensor, temperature: float) -> Tensor:
    """MoCo v3 (Chen et al., 2021): the negatives are the batch's other keys, and each direction is scaled by 2τ."""
    labels = torch.arange(len(query), device=query.device)
    losses = [cross_entropy(a @ b.T / temperature, labels) for a, b in view_pairs(query, key)]
    return _BOTH_DIRECTIONS * 2 * temperature * torch.stack(losses).mean()
