import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from medkdu import DecoupledUniformity, InputError, KernelDecoupledUniformity
from medkdu.losses.kernels import kept_share, solve_sigma

KERNELS = ["rbf", "laplacian", "cosine"]


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def reference_alpha(prior, kernel, sigma, ridge):
    n = len(prior)
    rows = prior.double().reshape(n, -1)
    k = torch.empty(n, n, dtype=torch.float64)
    for i, a in enumerate(rows):
        for j, b in enumerate(rows):
            if kernel == "rbf":
                k[i, j] = math.exp(-((a - b) ** 2).sum() / (2 * sigma**2))
            elif kernel == "laplacian":
                k[i, j] = math.exp(-(a - b).abs().sum() / sigma)
            else:
                k[i, j] = a @ b / (a.norm() * b.norm())
    return torch.linalg.inv(k + (ridge or 0.01 * math.sqrt(n)) * torch.eye(n, dtype=torch.float64)) @ k


def double_loop(z, prior, kernel="rbf", sigma=5.0, t=2.0, ridge=None):
    z = z.detach().double().requires_grad_()
    mu = torch.stack([sum(view / view.norm() for view in views) / len(views) for views in z])
    if prior is not None:
        mu = reference_alpha(prior, kernel, sigma, ridge) @ mu
    n = len(z)
    terms = [torch.exp(-t * ((mu[i] - mu[j]) ** 2).sum()) for i in range(n) for j in range(n) if i != j]
    loss = torch.log(sum(terms) / len(terms))
    loss.backward()
    return loss.item(), z.grad


def assert_matches(z, prior, autocast=None, **options):
    z = z.clone().requires_grad_()
    with torch.autocast("cpu", dtype=autocast, enabled=autocast is not None):
        loss = KernelDecoupledUniformity(**options)(z, prior)
    loss.backward()
    value, gradient = double_loop(z, prior, **options)
    assert loss.item() == pytest.approx(value, rel=1e-4, abs=1e-9)
    assert (z.grad - gradient).norm() <= 1e-4 * gradient.norm() + 1e-12


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    n=st.integers(2, 12),
    views=st.integers(1, 4),
    p=st.integers(1, 5),
    kernel=st.sampled_from(KERNELS),
    sigma=st.floats(0.1, 30),
    t=st.floats(0.1, 10),
    ridge=st.none() | st.floats(1e-3, 1),
)
def test_value_and_gradient_match_a_double_loop(n, views, p, **options):
    assert_matches(draw(n, views, 8), draw(n, p, seed=1), **options)


PRIORS = {
    "none": None,
    "vector": draw(24, seed=1),
    "duplicate rows": draw(4, 3, seed=1).repeat(6, 1),
    "all equal": torch.ones(24, 2),
    "year of birth": 1970 + 12 * draw(24, seed=1),
    "whole years": torch.arange(1950, 1998, 2),
    "seconds since 1970": 1.7e9 + 10 * draw(24, seed=1).double(),
}


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("prior", PRIORS)
def test_hard_priors_match_also_under_autocast(prior, kernel, autocast):
    assert_matches(draw(24, 2, 16), PRIORS[prior], autocast, kernel=kernel)


def test_half_precision_embeddings_give_a_full_precision_loss():
    z, prior = draw(16, 2, 8).bfloat16(), draw(16, 3, seed=1)
    loss = KernelDecoupledUniformity(sigma=1.0)(z, prior)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(double_loop(z, prior, sigma=1.0)[0], rel=1e-5)


def test_plain_loss_matches_the_double_loop():
    z = draw(9, 3, 5)
    assert DecoupledUniformity(t=3.0)(z).item() == pytest.approx(double_loop(z, None, t=3.0)[0], rel=1e-5)


def test_prior_gets_no_gradient():
    z, prior = draw(6, 2, 4).requires_grad_(), draw(6, 2).requires_grad_()
    KernelDecoupledUniformity()(z, prior).backward()
    assert prior.grad is None
    assert z.grad.abs().sum() > 0


@pytest.mark.parametrize(("n", "d"), [(4, 3), (6, 16)])
def test_free_vectors_reach_the_aligned_simplex(n, d):
    z = draw(n, 2, d).double().requires_grad_()
    optimiser = torch.optim.Adam([z], lr=0.05)
    for _ in range(600):
        optimiser.zero_grad()
        loss = DecoupledUniformity()(z)
        loss.backward()
        optimiser.step()
    unit = torch.nn.functional.normalize(z.detach(), dim=2)
    simplex = (torch.eye(n).double() * n - 1) / (n - 1)
    assert loss.item() == pytest.approx(-2 * 2 * n / (n - 1), abs=1e-4)
    torch.testing.assert_close(unit[:, 0] @ unit[:, 1].T, simplex, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("z", "prior", "message"),
    [
        (draw(1, 2, 4), None, "batch of at least 2"),
        (draw(4, 4), None, "samples, views, features"),
        (draw(3, 2, 4), torch.tensor([1.0, math.nan, 2.0]), r"not finite in row\(s\) \[1\]"),
        (draw(3, 2, 4), torch.tensor([1.0, 2.0, math.inf]), "not finite"),
        (draw(3, 2, 4), draw(6, 2), "one row per sample"),
    ],
)
def test_bad_tensors_are_explained(z, prior, message):
    with pytest.raises(InputError, match=message):
        KernelDecoupledUniformity()(z, prior)


@pytest.mark.parametrize(
    "options", [{"kernel": "gauss"}, {"sigma": 0}, {"sigma": "auto"}, {"t": -1}, {"ridge": math.nan}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        KernelDecoupledUniformity(**options)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("share", [0.1, 0.25, 0.8])
def test_solved_sigma_keeps_the_share_at_any_scale(kernel, share):
    prior = draw(32, 6)
    sigma = solve_sigma([prior], kernel, share, None)
    assert reference_alpha(prior, kernel, sigma, None).trace() / 32 == pytest.approx(share, abs=1e-3)
    assert solve_sigma([prior * 1000 + 5], kernel, share, None) == pytest.approx(1000 * sigma, rel=1e-3)


def test_two_valued_prior_keeps_what_it_can():
    prior = torch.tensor([0.0, 1.0]).repeat(16)[:, None]
    sigma = solve_sigma([prior], "rbf", 0.25, None)
    assert kept_share([prior], "rbf", sigma, None) == pytest.approx(2 / 32, rel=0.02)


def test_loss_imports_nothing_but_torch():
    code = (
        "import sys, medkdu; medkdu.KernelDecoupledUniformity();"
        "print(*{'pandas', 'monai', 'pydantic', 'sklearn', 'torchio', 'safetensors'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("sigma", [0.5, 8, 80])
def test_a_large_batch_in_float32_follows_float64_under_autocast(sigma):
    random = torch.Generator().manual_seed(0)
    z, prior = torch.randn(512, 2, 16, generator=random), torch.randn(512, 8, generator=random)
    single, double = z.clone().requires_grad_(), z.double().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        values = [KernelDecoupledUniformity(sigma=sigma)(x, prior) for x in (single, double)]
    sum(values).backward()
    assert values[0].item() == pytest.approx(values[1].item(), abs=2e-6)
    assert (single.grad - double.grad).norm() < 1e-4 * double.grad.norm()
