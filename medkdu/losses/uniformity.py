"""Decoupled Uniformity, without and with a kernel."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from medkdu.errors import InputError
from medkdu.losses.kernels import KERNELS, default_ridge, kernel_matrix, squared_distances, to_float64


class DecoupledUniformity(nn.Module):
    """The Decoupled Uniformity loss, which pushes the centroids of a batch's samples apart.

    A sample's centroid μi is the mean of its views' embeddings, each scaled to unit length:

        loss = log mean over i ≠ j of exp(-t |μi - μj|²)

    No term aligns a sample's views. Centroids get far apart only by being long, and a centroid is long only if its
    views agree. This is Definition 3.2 of Dufumier, Barbano, Louiset, Duchesnay and Gori, "Integrating Prior Knowledge
    in Contrastive Learning with Kernel", ICML 2023.

    Args:
        t: The scale of the squared distances between centroids.

    Shapes:
        z: (n, views, d), the embeddings of n ≥ 2 samples. They need not be normalised.
        Output: A scalar, in at least float32.

    Example:
        >>> import torch
        >>> loss = medkdu.DecoupledUniformity()
        >>> z = torch.randn(64, 2, 128, requires_grad=True)  # samples, views, features
        >>> loss(z).backward()
    """

    def __init__(self, t: float = 2.0) -> None:
        super().__init__()
        self.t = _positive("t", t)

    def forward(self, z: Tensor) -> Tensor:
        return _uniformity(_centroids(z), self.t, like=z)

    def extra_repr(self) -> str:
        return f"t={self.t}"


class KernelDecoupledUniformity(nn.Module):
    """The Kernel Decoupled Uniformity loss, which also draws together the samples that a prior finds alike.

    Each row of M is the mean of one sample's embeddings, scaled to unit length. K is the kernel matrix of the prior:

        μ    = (K + ρI)⁻¹ K M
        loss = log mean over i ≠ j of exp(-t |μi - μj|²)

    This is Definition 3.7 and Algorithm 2 of Dufumier, Barbano, Louiset, Duchesnay and Gori, "Integrating Prior
    Knowledge in Contrastive Learning with Kernel", ICML 2023. As in that algorithm, the pairs i = j are left out. The
    kernel and its solve are float64, and the rest is at least float32, also under autocast.

    Args:
        kernel: "rbf" is exp(-|a-b|₂² / 2σ²), "laplacian" is exp(-|a-b|₁ / σ), "cosine" has no σ.
        sigma: The bandwidth σ, in the prior's units.
        t: The scale of the squared distances between centroids.
        ridge: ρ. None is the paper's 0.01·√n.

    Shapes:
        z: (n, views, d), the embeddings of n ≥ 2 samples. They need not be normalised.
        prior: (n, p) or (n,). It gets no gradient. Without it, the loss is `DecoupledUniformity`.
        Output: A scalar, in at least float32.

    Example:
        >>> import torch
        >>> loss = medkdu.KernelDecoupledUniformity(kernel="rbf", sigma=5.0)
        >>> z = torch.randn(64, 2, 128, requires_grad=True)  # samples, views, features
        >>> ages = 20 + 60 * torch.rand(64)
        >>> loss(z, prior=ages).backward()
    """

    def __init__(self, kernel: str = "rbf", sigma: float = 5.0, t: float = 2.0, ridge: float | None = None) -> None:
        super().__init__()
        if kernel not in KERNELS:
            raise InputError(f"Unknown kernel {kernel!r}. Choose one of: {', '.join(KERNELS)}.")
        self.kernel = kernel
        self.sigma = _positive("sigma", sigma)
        self.t = _positive("t", t)
        self.ridge = None if ridge is None else _positive("ridge", ridge)

    def forward(self, z: Tensor, prior: Tensor | None = None) -> Tensor:
        centroids = _centroids(z)
        if prior is not None:
            centroids = self._smooth(centroids, prior)
        return _uniformity(centroids, self.t, like=z)

    def _smooth(self, centroids: Tensor, prior: Tensor) -> Tensor:
        n = len(centroids)
        if prior.ndim not in (1, 2) or len(prior) != n or prior.numel() == 0:
            raise InputError(
                f"The prior has shape {tuple(prior.shape)}, but z holds {n} samples. "
                f"Give one row per sample: ({n}, p) or ({n},)."
            )
        ridge = self.ridge or default_ridge(n)
        system = kernel_matrix(prior, self.kernel, self.sigma, centroids)
        system.diagonal().add_(ridge)
        # (K + ρI)⁻¹ K M = M - ρ (K + ρI)⁻¹ M: one solve, and no inverse.
        factor = torch.linalg.cholesky_ex(system).L  # the plain one would wait for the device
        half = torch.linalg.solve_triangular(factor, centroids, upper=False)
        return centroids - ridge * torch.linalg.solve_triangular(factor.mT, half, upper=True)

    def extra_repr(self) -> str:
        return f"kernel={self.kernel!r}, sigma={self.sigma}, t={self.t}, ridge={self.ridge}"


def _centroids(z: Tensor) -> Tensor:
    """Return the mean (n, d) of each sample's unit-length views, in float64, which autocast leaves alone."""
    if z.ndim != 3 or 0 in z.shape[1:]:
        raise InputError(
            f"z has shape {tuple(z.shape)}, not (samples, views, features). "
            "Join the views with torch.stack(views, dim=1)."
        )
    if len(z) < 2:
        raise InputError(
            f"The loss compares samples, so it needs a batch of at least 2, and got {len(z)}. "
            "Use a larger batch, or drop the last one of the epoch."
        )
    return normalize(to_float64(z, beside=z), dim=2).mean(1)


def _uniformity(centroids: Tensor, t: float, like: Tensor) -> Tensor:
    """Return log mean over i ≠ j of exp(-t |μi - μj|²), on the device of `like`."""
    n = len(centroids)
    dtype = torch.promote_types(like.dtype, torch.float32)
    # Centred centroids are at most 2 long, so float32 can take over in a large batch, where it saves time.
    centred = (centroids - centroids.mean(0)).to(dtype if n >= 512 else torch.float64)
    with torch.autocast(centred.device.type, enabled=False):
        # A log-sum-exp over the pairs i ≠ j, in place, so that the forward pass holds one n × n matrix.
        exponents = squared_distances(centred).mul_(-t)
        exponents.fill_diagonal_(-math.inf)
        highest = exponents.detach().max()
        total = exponents.sub_(highest).exp_().sum()
        pairs = n * (n - 1)
        loss = (total / pairs).log() + highest
    return loss.to(dtype).to(like.device)


def _positive(name: str, value: float) -> float:
    if isinstance(value, str) or not 0 < value < math.inf:
        hint = ' "auto" works in recipes, where the whole prior is known.' if value == "auto" else ""
        raise InputError(f"{name} must be a positive number, not {value!r}.{hint}")
    return float(value)
