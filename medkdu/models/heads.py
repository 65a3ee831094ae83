"""A linear probe as a layer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn


class Head(nn.Module):
    """((x - mean) / scale) @ weight.T + bias: a value, or a logit for each class."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: np.ndarray, scale: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float())
        self.register_buffer("scale", torch.tensor(scale).float())
        self.weight, self.bias = (nn.Parameter(torch.tensor(x).float()) for x in (weight, bias))

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.scale) @ self.weight.T + self.bias


class Scorer(nn.Module):
    """Images -> one column for a value or for the log odds of two classes, and one for each of more classes."""

    def __init__(self, network: nn.Module, heads: Sequence[Head]) -> None:
        super().__init__()
        self.network, self.heads = network, nn.ModuleList(heads)

    def forward(self, images: Tensor) -> Tensor:
        features = self.network(images)
        outputs = [head(features) for head in self.heads]
        return torch.cat(
            [x.diff(dim=1) if x.shape[1] == 2 else x - x.mean(1, True) * (x.shape[1] > 2) for x in outputs], 1
        )
