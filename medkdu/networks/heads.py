"""A probe as a layer."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn


class Head(nn.Module):
    """((x - mean) / scale) @ weight.T + bias: a value, or a logit for each class.

    A probe that is not linear has a `lift` before its weight.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: np.ndarray, scale: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float())
        self.register_buffer("scale", torch.tensor(scale).float())
        self.weight = nn.Parameter(torch.tensor(weight).float())
        self.bias = nn.Parameter(torch.tensor(bias).float())
        self.lift: nn.Module = nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.lift((features - self.mean) / self.scale) @ self.weight.T + self.bias


class RbfLift(nn.Module):
    """exp(-|x - v|²) for each support vector v."""

    vectors: Tensor

    def __init__(self, vectors: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.tensor(vectors).float())

    def forward(self, scaled: Tensor) -> Tensor:
        lengths = scaled.square().sum(1, keepdim=True) + self.vectors.square().sum(1)
        return torch.exp(2 * scaled @ self.vectors.T - lengths)


class NumpyLift(nn.Module):
    """A function of arrays. It has no gradient, and cannot be exported."""

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__()
        self.function = function

    def forward(self, scaled: Tensor) -> Tensor:
        return torch.tensor(self.function(scaled.numpy(force=True)), dtype=scaled.dtype, device=scaled.device)


class Scorer(nn.Module):
    """Images -> one column for a value or for the log odds of two classes, and one for each of more classes.

    `parts` are networks, each with a head for every target. Their outputs are added up.
    """

    def __init__(self, parts: Sequence[tuple[nn.Module, Sequence[Head]]]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(network for network, _ in parts)
        self.heads = nn.ModuleList(nn.ModuleList(heads) for _, heads in parts)

    def forward(self, images: Tensor) -> Tensor:
        columns = []
        for network, heads in zip(self.networks, self.heads, strict=True):
            features = network(images)
            columns.append(torch.cat([_scores(head(features)) for head in heads.children()], dim=1))
        return torch.stack(columns).sum(0)


def _scores(outputs: Tensor) -> Tensor:
    """Logits count only against each other, so what they share is taken out."""
    if outputs.shape[1] == 1:
        return outputs
    if outputs.shape[1] == 2:
        return outputs.diff(dim=1)
    return outputs - outputs.mean(1, keepdim=True)
