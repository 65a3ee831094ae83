"""The kernel matrix of a prior, always in float64, and the choice of its bandwidth σ.

σ is chosen by tr(α)/n, the share of a batch's degrees of freedom that the kernel keeps. Near 1 the kernel is the
identity and the prior is off. Near 1/n all centroids merge.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from medkdu.devices import to_device
from medkdu.errors import InputError


def squared_distances(rows: Tensor) -> Tensor:
    """Return the squared distances (n, n) between rows (n, p)."""
    centred = rows - rows.mean(0)  # far from zero, the expansion below would cancel to noise
    norms = centred.square().sum(1)
    return torch.addmm(norms, centred, centred.T, alpha=-2).add_(norms[:, None])


def _rbf(prior: Tensor, sigma: float) -> Tensor:
    distances = squared_distances(prior)
    distances.clamp_min_(0).fill_diagonal_(0)  # against rounding
    return distances.div_(-2 * sigma**2).exp_()


def _laplacian(prior: Tensor, sigma: float) -> Tensor:
    return torch.exp(torch.cdist(prior, prior, p=1) / -sigma)


def _cosine(prior: Tensor, sigma: float) -> Tensor:
    unit = normalize(prior, dim=1, eps=1e-300)
    return unit @ unit.T


KERNELS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "rbf": _rbf,
    "laplacian": _laplacian,
    "cosine": _cosine,
}


def default_ridge(n: int) -> float:
    """Return the paper's nλ, with λ = 0.01 / √n."""
    return 0.01 * n**0.5


def to_float64(values: Tensor, beside: Tensor) -> Tensor:
    """Return `values` in float64 on the device of `beside`, or on the CPU for MPS, which has no float64."""
    if beside.device.type == "mps":
        return values.cpu().double()
    return to_device(values, beside.device).double()


def kernel_matrix(prior: Tensor, kernel: str, sigma: float, beside: Tensor | None = None) -> Tensor:
    """Return the kernel (n, n) of a prior (n, p) or (n,), with no gradient, on the device of `beside`."""
    rows = prior.detach().reshape(len(prior), -1)
    broken = ~rows.isfinite().all(1)
    if broken.any():
        raise InputError(
            f"The prior is not finite in row(s) {broken.nonzero().flatten().tolist()[:8]}. "
            "Fill in the missing values, or leave those samples out."
        )
    rows = to_float64(rows, rows if beside is None else beside)
    return KERNELS[kernel](rows, sigma)


def smoother(kernel: Tensor, ridge: float | None) -> Tensor:
    """Return α = (K + ρI)⁻¹K, the weights with which kernel ridge regression smooths a batch."""
    identity = torch.eye(len(kernel), dtype=kernel.dtype, device=kernel.device)
    ridge = ridge or default_ridge(len(kernel))
    return torch.linalg.solve_ex(kernel + ridge * identity, kernel).result


def kept_share(
    batches: Sequence[Tensor], kernel: str, sigma: float, ridge: float | None, by_rows: bool = False
) -> float:
    """Return the mean of tr(α)/n over batches of a prior, each (n, p).

    With `by_rows`, α is the kernel with each row scaled to a sum of 1, for y-aware InfoNCE. That loss scales the
    columns instead. The kernel is symmetric, so both have the same diagonal, and so the same share.
    """
    shares = []
    for prior in batches:
        matrix = kernel_matrix(prior.double(), kernel, sigma)
        alpha = normalize(matrix.clamp_min(0), p=1, dim=1) if by_rows else smoother(matrix, ridge)
        shares.append(float(alpha.diagonal().mean()))
    return sum(shares) / len(shares)


def solve_sigma(
    batches: Sequence[Tensor], kernel: str, share: float, ridge: float | None, by_rows: bool = False
) -> float:
    """Return the σ that keeps `share`, by bisection, since the share falls as σ grows.

    A prior with k distinct rows keeps k/n at most. Where `share` is out of reach, the answer keeps
    99% of what can be kept.
    """
    spread = float(torch.cat(list(batches)).double().std(0).sum()) or 1.0
    # The search is over log σ.
    low = math.log(spread * 1e-6)
    high = math.log(spread * 1e4)
    largest_share = kept_share(batches, kernel, math.exp(low), ridge, by_rows)
    share = min(share, 0.99 * largest_share)
    while high - low > 1e-4:
        middle = (low + high) / 2
        if kept_share(batches, kernel, math.exp(middle), ridge, by_rows) > share:
            low = middle
        else:
            high = middle
    return math.exp(low)


def is_off(share: float, n: int, ridge: float | None, by_rows: bool = False) -> bool:
    """Say whether a kernel keeps nearly as much of a batch of `n` as the identity would, so the prior does nothing."""
    share_of_identity = 1.0 if by_rows else 1 / (1 + (ridge or default_ridge(n)))
    return share > 0.95 * share_of_identity


def is_collapsed(share: float, n: int) -> bool:
    """Say whether a kernel keeps so little of a batch of `n` that all centroids merge."""
    return share * n < 1.5
