"""Training on the labels themselves: from scratch as a baseline, or to fine-tune a pretrained encoder."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from medkdu.devices import to_device
from medkdu.methods.base import Method, Parts
from medkdu.training.objectives import Objective


class Supervised(Objective):
    """Trains an encoder with one head for each target.

    The guidance has a column for each target: class numbers or values, and NaN where unknown. A continuous target's
    error is divided by its entry in `spreads`.
    """

    separable = True

    def __init__(self, encoder: nn.Module, heads: Sequence[nn.Module], spreads: Sequence[float] = ()) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList(heads)
        self.spreads = spreads or [1.0] * len(heads)

    def encode(self, views: Tensor) -> Tensor:
        return self.encoder(views[:, 0])

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        assert guidance is not None, "the method needs labels"
        columns = to_device(guidance.float(), rows.device).T
        losses = []
        for head, labels, spread in zip(self.heads, columns, self.spreads, strict=True):
            outputs = head(rows)
            truth = labels.nan_to_num()
            if outputs.shape[1] == 1:
                per_sample = ((outputs[:, 0] - truth) / spread).square() / 2
            else:
                per_sample = cross_entropy(outputs, truth.long(), reduction="none")
            losses.append(per_sample.masked_fill(labels.isnan(), 0).mean())
        return {"loss": torch.stack(losses).mean()}


class FineTuned(Supervised):
    """Trains in evaluation mode, since a few labelled scans would estimate batch norm's statistics badly."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def _build(parts: Parts) -> Supervised:
    heads = [nn.Linear(parts.width, count or 1) for count in parts.classes]
    return Supervised(parts.encoder, heads)


SUPERVISED = Method("supervised", "the supervised encoder", _build, needs_labels=True, least_views=1, views=1)
