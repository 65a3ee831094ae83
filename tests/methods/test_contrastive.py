"""The losses of SimCLR, y-aware InfoNCE, CCLK and alignment-and-uniformity against oracles."""

import math
import os
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
from oracles import PRIOR, SAMPLES, Z, assert_same, loss_of, mean_over_pairs_of_views, score
from support import tiny

from medkdu import InputError
from medkdu.losses.kernels import kept_share, solve_sigma
from medkdu.methods.contrastive import ALIGN_UNIFORM, Y_AWARE

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it asks its makers' server for the newest version


def test_simclr_is_lightlys():
    from lightly.loss import NTXentLoss

    assert_same(loss_of("simclr"), lambda z: NTXentLoss(0.2)(z[:, 0], z[:, 1]))


@pytest.mark.parametrize("views", [2, 3])
def test_simclr_is_its_papers_mean(views):
    def oracle(z):
        everything, terms = list(product(SAMPLES, range(views))), []
        for anchor in everything:
            total = sum(score(z[anchor], z[other]) for other in everything if other != anchor)
            positives = [other for other in everything if other != anchor and other[0] == anchor[0]]
            terms += [-torch.log(score(z[anchor], z[other]) / total) for other in positives]
        return sum(terms) / len(terms)

    assert_same(loss_of("simclr"), oracle, views)


def rbf(i, j, sigma):
    return math.exp(-(PRIOR[i] - PRIOR[j]).square().sum() / (2 * sigma**2))


@pytest.mark.parametrize("views", [2, 3])
@pytest.mark.parametrize("sigma", [0.01, 0.7, 1.5])
def test_y_aware_normalises_each_column_and_divides_by_the_samples(views, sigma):
    def oracle(z):
        everything, loss = list(product(SAMPLES, range(views))), 0
        totals = {view: sum(score(z[view], z[other]) for other in everything if other != view) for view in everything}
        for anchor, positive in permutations(everything, 2):
            column = sum(rbf(other[0], positive[0], sigma) for other in everything if other != positive)
            probability = score(z[anchor], z[positive]) / totals[anchor]
            loss -= rbf(anchor[0], positive[0], sigma) / column * torch.log(probability)
        return loss / 7 * (2 / views)

    assert_same(loss_of("yaware", sigma), oracle, views)


@pytest.mark.parametrize("views", [2, 3])
@pytest.mark.parametrize("sigma", [0.01, 0.7, 1.5])
def test_the_exponential_loss_repels_alike_samples_less(views, sigma):
    def oracle(z):
        everything, loss = list(product(SAMPLES, range(views))), 0
        for anchor in everything:
            others = [other for other in everything if other != anchor]
            weights = [rbf(anchor[0], other[0], sigma) for other in others]
            scores = [score(z[anchor], z[other]) / score(z[anchor], z[anchor]) for other in others]
            negatives = sum(each ** (1 - weight) for each, weight in zip(scores, weights, strict=True))
            for each, weight in zip(scores, weights, strict=True):
                loss -= weight / sum(weights) * torch.log(each / negatives)
        return 0.2 / 0.07 * loss / len(everything)

    assert_same(loss_of("expw", sigma), oracle, views)


def test_y_awares_sigma_gives_a_sample_its_share_of_its_own_column():
    sigma = solve_sigma([PRIOR], "rbf", 0.4, None, Y_AWARE.kernel_by_rows)
    shares = [1 / sum(rbf(i, j, sigma) for i in SAMPLES) for j in SAMPLES]
    assert np.mean(shares) == pytest.approx(0.4, abs=1e-3)
    assert kept_share([PRIOR], "rbf", sigma, None, by_rows=True) == pytest.approx(0.4, abs=1e-3)


@pytest.mark.parametrize("views", [2, 3])
@pytest.mark.parametrize("temperature", [0.07, 0.5])
@pytest.mark.parametrize("sigma", [0.01, 0.3, 1.5])  # no sample has a positive, some have one, and all have
def test_cclk_is_its_authors_cl_infonce(views, temperature, sigma):
    kernel = np.array([[rbf(i, j, sigma) for j in SAMPLES] for i in SAMPLES])
    weights = np.linalg.inv(kernel + 0.01 * np.eye(7)) @ kernel

    def one_way(x, y):
        loss = 0
        for i in SAMPLES:
            positive, negative = torch.zeros((), dtype=x.dtype), score(x[i], y[i], temperature)
            for j in set(SAMPLES) - {i}:
                both_views = score(x[i], y[j], temperature) + score(x[i], x[j], temperature)
                negative = negative + both_views
                if weights[j, i] >= 1e-6:
                    positive = positive + weights[j, i] * both_views
            positive = positive.clamp_min(1e-7)
            loss -= torch.log(positive / (positive + negative))
        return loss / 7

    def oracle(z):
        return mean_over_pairs_of_views(lambda a, b: one_way(z[:, a], z[:, b]) + one_way(z[:, b], z[:, a]), z) / 2

    assert_same(loss_of("cclk", sigma, loss__ridge=0.01, loss__temperature=temperature), oracle, views)


@pytest.mark.parametrize("sigma", [0.01, 1.5])
def test_cclk_stays_finite_in_float32_at_a_low_temperature(sigma):
    z = Z.float().requires_grad_()
    loss = loss_of("cclk", sigma, loss__temperature=0.005)(z)
    assert loss.isfinite()
    assert torch.autograd.grad(loss, z)[0].isfinite().all()


def looped_align_uniform(z, t=2, alpha=2, align_weight=1, uniform_weight=1):
    """The authors' loss of two views, with their defaults, averaged over the pairs of views."""

    def distance(a, b):
        return (a / a.norm() - b / b.norm()).norm()

    def uniformity(view):
        terms = [torch.exp(-t * distance(z[i, view], z[j, view]) ** 2) for i, j in combinations(SAMPLES, 2)]
        return torch.log(sum(terms) / len(terms))

    def of_two_views(x, y):
        alignment = sum(distance(z[i, x], z[i, y]) ** alpha for i in SAMPLES) / len(SAMPLES)
        return align_weight * alignment + uniform_weight * (uniformity(x) + uniformity(y)) / 2

    return mean_over_pairs_of_views(of_two_views, z)


@pytest.mark.parametrize("views", [2, 3])
def test_align_uniform_is_the_authors_loss(views):
    assert_same(loss_of("alignuniform"), looped_align_uniform, views)


def test_each_option_of_align_uniform_takes_its_place():
    options = {"alpha": 1.5, "align_weight": 3, "uniform_weight": 0.5}
    assert_same(
        loss_of("alignuniform", loss__t=3, loss__options=options), lambda z: looped_align_uniform(z, t=3, **options)
    )


@pytest.mark.parametrize("alpha", [0.5, 1, 2])
def test_views_that_no_transform_changed_have_a_finite_gradient(alpha):
    z = Z[:, [0, 0]].float().requires_grad_()
    loss = loss_of("alignuniform", loss__options__alpha=alpha)(z)
    assert torch.autograd.grad(loss, z)[0].isfinite().all()


@pytest.mark.parametrize("spelling", ["align_uniform", "Align-Uniform"])
def test_the_name_may_be_written_with_a_separator(spelling):
    assert tiny(method=spelling).method == "alignuniform"


@pytest.mark.parametrize("name", ["alpha", "align_weight", "uniform_weight"])
def test_an_option_of_zero_is_refused(name):
    with pytest.raises(InputError, match=f"{name} is 0. It should be greater than 0"):
        ALIGN_UNIFORM.check_recipe(tiny(method="alignuniform", loss__options={name: 0}))
