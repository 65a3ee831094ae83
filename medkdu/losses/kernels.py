"""Kernel matrices of a prior, always in float64."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from medkdu.devices import to_device
from medkdu.errors import InputError


def squared_distances(rows: Tensor) -> Tensor:
    """(n, p) -> (n, n). Centred first: far from zero, the expansion below would cancel to noise."""
    centred = rows - rows.mean(0)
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
    """The paper's nλ, with λ = 0.01 / √n."""
    return 0.01 * n**0.5


def to_float64(values: Tensor, beside: Tensor) -> Tensor:
    """Return `values` in float64 on the device of `beside`, or on the CPU for MPS, which has no float64."""
    if beside.device.type == "mps":
        return values.cpu().double()
    return to_device(values, beside.device).double()


def smoother(kernel: Tensor, ridge: float | None) -> Tensor:
    """α = (K + ρI)⁻¹K."""
    identity = torch.eye(len(kernel), dtype=kernel.dtype, device=kernel.device)
    ridge = ridge or default_ridge(len(kernel))
    return torch.linalg.solve_ex(kernel + ridge * identity, kernel).result


def kernel_matrix(prior: Tensor, kernel: str, sigma: float, beside: Tensor | None = None) -> Tensor:
    """A prior, (n, p) or (n,) -> (n, n), with no gradient. It is checked, then moved `beside` a tensor."""
    rows = prior.detach().reshape(len(prior), -1)
    broken = ~rows.isfinite().all(1)
    if broken.any():
        raise InputError(
            f"The prior is not finite in row(s) {broken.nonzero().flatten().tolist()[:8]}. "
            "Fill in the missing values, or leave those samples out."
        )
    rows = to_float64(rows, rows if beside is None else beside)
    return KERNELS[kernel](rows, sigma)
