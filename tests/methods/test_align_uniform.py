from itertools import combinations

import pytest
import torch
from support import build_tiny, tiny
from test_methods import SAMPLES, Z, assert_same, loss_of, mean_over_pairs_of_views

from medkdu import InputError


def looped(z, t=2, alpha=2, align_weight=1, uniform_weight=1):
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
def test_the_default_is_the_authors_loss(views):
    assert_same(loss_of("alignuniform"), looped, views)


def test_each_option_takes_its_place():
    options = {"alpha": 1.5, "align_weight": 3, "uniform_weight": 0.5}
    assert_same(loss_of("alignuniform", loss__t=3, loss__options=options), lambda z: looped(z, t=3, **options))


@pytest.mark.parametrize("alpha", [0.5, 1, 2])
def test_views_that_no_transform_changed_have_a_finite_gradient(alpha):
    z = Z[:, [0, 0]].float().requires_grad_()
    loss = loss_of("alignuniform", loss__options__alpha=alpha)(z)
    assert torch.autograd.grad(loss, z)[0].isfinite().all()


@pytest.mark.parametrize("spelling", ["align_uniform", "Align-Uniform"])
def test_the_name_may_be_written_with_a_separator(spelling):
    assert tiny(method=spelling).method == "alignuniform"


@pytest.mark.parametrize("name", ["alpha", "align_weight", "uniform_weight"])
def test_an_option_of_zero_is_refused(clean_root, name):
    with pytest.raises(InputError, match=f"{name} is 0. It should be greater than 0"):
        build_tiny(clean_root, method="alignuniform", loss__options={name: 0})
