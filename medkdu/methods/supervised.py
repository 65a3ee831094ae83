"""Training on the labels themselves."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from medkdu.methods.parts import Parts
from medkdu.training.objectives import Objective


class Supervised(Objective):
    """A linear head for each target. Labels are class numbers or standardised values, NaN where unknown."""

    separable = True

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.encoder = parts.encoder
        self.heads = nn.ModuleList(nn.Linear(parts.width, count or 1) for count in parts.classes)

    def encode(self, views: Tensor) -> Tensor:
        return self.encoder(views[:, 0])

    def losses(self, rows: Tensor, prior: Tensor | None) -> dict[str, Tensor]:
        assert prior is not None
        losses = []
        for head, labels in zip(self.heads, prior.float().to(rows.device).T, strict=True):
            outputs, truth = head(rows), labels.nan_to_num()
            if outputs.shape[1] == 1:
                each = (outputs[:, 0] - truth).square() / 2
            else:
                each = cross_entropy(outputs, truth.long(), reduction="none")
            losses.append((each * ~labels.isnan()).mean())
        return {"loss": torch.stack(losses).mean()}
