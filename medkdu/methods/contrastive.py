"""Methods that are one encoder, one projection head and a loss over the batch: KDU, and its closest baselines.

Projections `z` have shape (n, views, d) and are not yet normalised. Each baseline's loss is at its authors' scale for
two views, and keeps that scale with more. The arithmetic is at least float32, so call the losses outside autocast.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import permutations

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import normalize

from medkdu.devices import to_device
from medkdu.losses.kernels import smoother
from medkdu.losses.uniformity import DecoupledUniformity, KernelDecoupledUniformity
from medkdu.methods.base import LossOptions, Method, Parts
from medkdu.training.objectives import Objective, each_view

# Most authors add the loss from view 1 to view 2 and the loss back. That is twice the mean over ordered pairs.
BOTH_DIRECTIONS = 2

_SUPCON_BASE_TEMPERATURE = 0.07
_CCLK_LEAST_WEIGHT = 1e-6
_CCLK_LEAST_POSITIVE = 1e-7


class Contrastive(Objective):
    """Encodes and projects every view. `loss` takes the projections, and the batch's prior or None."""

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
    """Build the objective of a loss that takes the projections, the kernel if there is a prior, and the options.

    This function's name and module are part of the digest of a method that a user made in a notebook.
    """

    def with_options(z: Tensor, prior: Tensor | None) -> Tensor:
        if prior is None:
            return loss(z, **parts.options)
        kernel = parts.kernel(prior, z).to(z.dtype).to(z.device)  # in this order, since MPS has no float64
        return loss(z, kernel, **parts.options)

    return Contrastive(parts.encoder, parts.head(), with_options)


def unit_length(z: Tensor) -> Tensor:
    """Scale each embedding to length 1, in at least float32."""
    return normalize(z.to(torch.promote_types(z.dtype, torch.float32)), dim=-1)


def view_pairs(a: Tensor, b: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return one view of `a` and another view of `b`, both of unit length, for every ordered pair of views."""
    a = unit_length(a)
    b = unit_length(b)
    return [(a[:, i], b[:, j]) for i, j in permutations(range(a.shape[1]), 2)]


def _build_kdu(parts: Parts) -> Contrastive:
    """Build (Kernel) Decoupled Uniformity (Dufumier et al., 2023). It has a kernel if it is given a prior."""
    settings = parts.config.loss
    loss = KernelDecoupledUniformity(settings.kernel, parts.sigma, settings.t, settings.ridge)
    return Contrastive(parts.encoder, parts.head(), loss)


class _KDUMethod(Method):
    kernel_is_optional = True


KDU = _KDUMethod("kdu", "the kernel-pretrained encoder", _build_kdu, needs_prior=True, least_views=1)
DU = Method("du", "the encoder pretrained without a kernel", _build_kdu, least_views=1)


def _between_views(kernel: Tensor, views: int) -> Tensor:
    """Return the kernel (n, n) between all n · views views, with 0 between a view and itself."""
    return kernel.repeat_interleave(views, 0).repeat_interleave(views, 1).fill_diagonal_(0)


def _weighted_info_nce(z: Tensor, kernel: Tensor, temperature: float) -> Tensor:
    """Return the mean InfoNCE of all views as anchors. Every other view is a positive, weighted by `kernel` (n, n)."""
    flat = unit_length(z).flatten(0, 1)
    itself = torch.eye(len(flat), dtype=torch.bool, device=z.device)
    logits = (flat @ flat.T / temperature).masked_fill(itself, -math.inf)
    log_probabilities = logits.log_softmax(1).masked_fill(itself, 0)

    weights = _between_views(to_device(kernel.to(flat.dtype), z.device), z.shape[1])
    weights = normalize(weights, p=1, dim=0)
    return -(weights * log_probabilities).sum(1).mean()


def simclr_loss(z: Tensor, temperature: float) -> Tensor:
    """Return NT-Xent, whose positives are a sample's own other views. It is the mean, as in the paper.

    Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", 2020.
    """
    return _weighted_info_nce(z, torch.eye(len(z), device=z.device), temperature)


def _build_simclr(parts: Parts) -> Contrastive:
    return from_loss(partial(simclr_loss, temperature=parts.config.loss.temperature), parts)


SIMCLR = Method("simclr", "the SimCLR encoder", _build_simclr)


def y_aware_loss(z: Tensor, kernel: Tensor, temperature: float) -> Tensor:
    """Return y-aware InfoNCE, as its authors' code and nidl compute it.

    Every other view is a positive, weighted by `kernel` (n, n). It is each column of the weights that sums to 1,
    not each row. Negative weights, which only the cosine kernel has, are dropped.

    Dufumier et al., "Contrastive Learning with Continuous Proxy Meta-data for 3D MRI Classification", 2021.
    """
    return BOTH_DIRECTIONS * _weighted_info_nce(z, kernel.clamp_min(0), temperature)


def _build_y_aware(parts: Parts) -> Contrastive:
    return from_loss(partial(y_aware_loss, temperature=parts.config.loss.temperature), parts)


Y_AWARE = Method("yaware", "the y-aware encoder", _build_y_aware, needs_prior=True, kernel_by_rows=True, revision=2)


def exp_weighted_loss(z: Tensor, kernel: Tensor, temperature: float) -> Tensor:
    """Return the exponential y-aware loss, as its authors' code computes it with the method `expw`.

    Every other view k is a positive of the anchor, weighted by `kernel` (n, n). It is also a negative, which is pushed
    away the less, the more alike the kernel finds it. With s = (cos - 1) / τ, and sums over the other views:

        loss = τ / 0.07 · (log Σ_k exp(s_k · (1 - w_k)) - Σ_k w_k s_k / Σ_k w_k)

    The code takes 1 off the cosine, which the paper's formula does not. Here that changes the loss.

    Barbano et al., "Contrastive learning for regression in multi-site brain age prediction", 2023.
    """
    flat = unit_length(z).flatten(0, 1)
    itself = torch.eye(len(flat), dtype=torch.bool, device=z.device)
    logits = (flat @ flat.T - 1) / temperature
    weights = _between_views(kernel.clamp_min(0), z.shape[1])

    alignment = (normalize(weights, p=1, dim=1) * logits).sum(1)
    uniformity = (logits * (1 - weights)).masked_fill(itself, -math.inf).logsumexp(1)
    return temperature / _SUPCON_BASE_TEMPERATURE * (uniformity - alignment).mean()


def _build_exp_weighted(parts: Parts) -> Contrastive:
    return from_loss(partial(exp_weighted_loss, temperature=parts.config.loss.temperature), parts)


EXP_WEIGHTED = Method(
    "expw", "the exponential y-aware encoder", _build_exp_weighted, needs_prior=True, kernel_by_rows=True
)


def cclk_loss(z: Tensor, alpha: Tensor, temperature: float) -> Tensor:
    """Return weakly supervised CCLK, as its authors' code computes it in the mode `cl-infonce`.

    W is `alpha` = (K + ρI)⁻¹K without its diagonal and its weights below 1e-6. With s(a, b) = exp(cos(a, b) / τ),
    an anchor x_i of one view and the samples y_j of another:

        positive = Σ_j W_ji (s(x_i, y_j) + s(x_i, x_j)), and at least 1e-7
        negative = Σ_j s(x_i, y_j) + Σ_{j≠i} s(x_i, x_j)
        loss     = -log(positive / (positive + negative))

    So a sample's own other view is no positive: only the samples that the prior finds alike are.

    Tsai et al., "Conditional Contrastive Learning with Kernel", 2022.
    """
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    weights = alpha.T.to(unit_length(z).dtype).to(z.device)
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


def _build_cclk(parts: Parts) -> Contrastive:
    settings = parts.config.loss

    def loss(z: Tensor, prior: Tensor | None) -> Tensor:
        assert prior is not None, "the method needs one"
        alpha = smoother(parts.kernel(prior, z), settings.ridge)
        return cclk_loss(z, alpha, settings.temperature)

    return Contrastive(parts.encoder, parts.head(), loss)


CCLK = Method("cclk", "the CCLK encoder", _build_cclk, needs_prior=True, revision=2)


def align_uniform_loss(z: Tensor, t: float, alpha: float, align_weight: float, uniform_weight: float) -> Tensor:
    """Return the weighted sum of the alignment of each sample's views, and the uniformity of the samples.

    Alignment is the mean of |x_i - y_i|^alpha over the samples i and the pairs of views x, y.
    Uniformity is log mean over i ≠ j of exp(-t |x_i - x_j|²), averaged over the views x.

    Wang and Isola, "Understanding Contrastive Representation Learning through Alignment and Uniformity on the
    Hypersphere", 2020.
    """
    squared_distances = torch.stack([(x - y).square().sum(1) for x, y in view_pairs(z, z)])
    # Two views are equal when no transform was drawn for either, and a root has no gradient at 0.
    alignment = squared_distances.clamp_min(1e-24).pow(alpha / 2).mean()

    # A single view is its own centroid, so its Decoupled Uniformity is its plain uniformity.
    uniformity_of = DecoupledUniformity(t)
    uniformity = torch.stack([uniformity_of(view) for view in z.split(1, dim=1)]).mean()
    return align_weight * alignment + uniform_weight * uniformity


class _AlignUniformOptions(LossOptions):
    # Neither weight may be 0: one term alone either merges all samples, or never compares views.
    alpha: float = Field(default=2.0, gt=0, strict=True)
    align_weight: float = Field(default=1.0, gt=0, strict=True)
    uniform_weight: float = Field(default=1.0, gt=0, strict=True)


def _build_align_uniform(parts: Parts) -> Contrastive:
    return from_loss(partial(align_uniform_loss, t=parts.config.loss.t), parts)


ALIGN_UNIFORM = Method(
    "alignuniform",
    "the alignment-and-uniformity encoder",
    _build_align_uniform,
    options=_AlignUniformOptions().model_dump(),
    check=_AlignUniformOptions.check,
)
