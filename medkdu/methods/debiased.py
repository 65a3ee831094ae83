"""SimCLR, less the negatives that are expected to share the anchor's class.

Chuang et al., "Debiased Contrastive Learning", 2020.
"""

import math
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from medkdu.methods.base import LossOptions, Method, Parts
from medkdu.methods.contrastive import Contrastive, from_loss, unit_length


class _Options(LossOptions):
    tau_plus: float = Field(default=0.1, ge=0, lt=1, strict=True)  # τ⁺, the chance that two samples are of one class


def debiased_loss(z: Tensor, temperature: float, tau_plus: float) -> Tensor:
    """Return the mean loss of the projections (n, views, d), with every view as an anchor.

    An anchor's positives are the other views of its sample, and its N negatives are all views of the other samples.
    With s = exp(cos / temperature) between the anchor and each of them:

        G    = (Σ s(negative) - τ⁺ · N · mean s(positive)) / (1 - τ⁺), and at least N · exp(-1 / temperature)
        loss = -log(s(positive) / (s(positive) + G))
    """
    n, views = z.shape[:2]
    anchors = unit_length(z).flatten(0, 1)
    logits = anchors @ anchors.T / temperature

    sample = torch.arange(n, device=z.device).repeat_interleave(views)
    is_negative = sample[:, None] != sample
    is_itself = torch.eye(len(anchors), dtype=torch.bool, device=z.device)
    is_positive = ~(is_negative | is_itself)
    negatives = views * (n - 1)

    # Scores count in units of each anchor's highest, or they would overflow at a low temperature.
    others = logits.masked_fill(is_itself, -math.inf)
    highest = others.detach().amax(1, keepdim=True)
    scores = (others - highest).exp()
    negative_sum = (scores * is_negative).sum(1, keepdim=True)
    positive_mean = (scores * is_positive).sum(1, keepdim=True) / (views - 1)
    debiased_sum = (negative_sum - tau_plus * negatives * positive_mean) / (1 - tau_plus)

    log_g = debiased_sum.clamp_min(torch.finfo(scores.dtype).tiny).log() + highest
    log_g = log_g.clamp_min(math.log(negatives) - 1 / temperature)
    losses = logits.logaddexp(log_g) - logits
    return (losses * is_positive).sum(1).mean() / (views - 1)


def _build(parts: Parts) -> Contrastive:
    return from_loss(partial(debiased_loss, temperature=parts.config.loss.temperature), parts)


DEBIASED = Method(
    "debiased", "the debiased contrastive encoder", _build, options=_Options().model_dump(), check=_Options.check
)
