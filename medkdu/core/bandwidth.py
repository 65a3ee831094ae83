"""Chooses σ by tr(α)/n, the share of a batch's degrees of freedom that the kernel keeps.

Near 1 the kernel is the identity and the prior is off. Near 1/n all centroids merge.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from medkdu.core.kernels import default_ridge, kernel_matrix


def kept_share(batches: Sequence[Tensor], kernel: str, sigma: float, ridge: float | None) -> float:
    """The mean of tr(α)/n over batches of a prior, each (n, p)."""
    shares = []
    for prior in batches:
        spectrum = torch.linalg.eigvalsh(kernel_matrix(prior.double(), kernel, sigma)).clamp_min(0)
        shares.append(float((spectrum / (spectrum + (ridge or default_ridge(len(prior))))).mean()))
    return sum(shares) / len(shares)


def solve_sigma(batches: Sequence[Tensor], kernel: str, share: float, ridge: float | None) -> float:
    """The σ that keeps `share`, by bisection, since the share falls as σ grows.

    A prior with k distinct rows keeps k/n at most. Where `share` is out of reach, the answer keeps
    99% of what can be kept.
    """
    spread = float(torch.cat(list(batches)).double().std(0).sum()) or 1.0
    low, high = math.log(spread * 1e-6), math.log(spread * 1e4)
    share = min(share, 0.99 * kept_share(batches, kernel, math.exp(low), ridge))
    while high - low > 1e-4:
        middle = (low + high) / 2
        if kept_share(batches, kernel, math.exp(middle), ridge) > share:
            low = middle
        else:
            high = middle
    return math.exp(low)
