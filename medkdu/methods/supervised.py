"""Training on the labels themselves."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from medkdu.methods.parts import Parts
from medkdu.training.objectives import Objective


class Supervised(Objective):
    """A head for each target. Labels are class numbers or values, NaN where unknown. Errors count in `spreads`."""

    separable = True

    def __init__(self, encoder: nn.Module, heads: Sequence[nn.Module], spreads: Sequence[float] = ()) -> None:
        super().__init__()
        self.encoder, self.heads, self.spreads = encoder, nn.ModuleList(heads), spreads or [1.0] * len(heads)

    def encode(self, views: Tensor) -> Tensor:
        return self.encoder(views[:, 0])

    def losses(self, rows: Tensor, prior: Tensor | None) -> dict[str, Tensor]:
        assert prior is not None
        losses = []
        for head, labels, spread in zip(self.heads, prior.float().to(rows.device).T, self.spreads, strict=True):
            outputs, truth = head(rows), labels.nan_to_num()
            if outputs.shape[1] == 1:
                each = ((outputs[:, 0] - truth) / spread).square() / 2
            else:
                each = cross_entropy(outputs, truth.long(), reduction="none")
            losses.append(each.masked_fill(labels.isnan(), 0).mean())
        return {"loss": torch.stack(losses).mean()}


class FineTuned(Supervised):
    """Batch norm keeps its pretrained statistics, which a few labelled scans would estimate badly."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def from_scratch(parts: Parts) -> Supervised:
    return Supervised(parts.encoder, [nn.Linear(parts.width, count or 1) for count in parts.classes])
