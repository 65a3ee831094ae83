from itertools import permutations, product

import pytest
import torch
from support import build_tiny
from test_methods import KEYS, QUEUE, SAMPLES, assert_same, objective_of

from medkdu import InputError


def loss_of(method, **options):
    objective = objective_of(method, loss__options=options)
    objective.queue = QUEUE
    return lambda z: objective.compare(z, KEYS[:, : z.shape[1]])


def looped(z, epsilon=0.1, alpha=1):
    """The authors' loss with their defaults, from keys that are really moved along each query."""

    def info_nce(query, key, distance):
        positive = torch.exp(query @ (key - distance * query.detach()) / 0.2)
        negatives = [torch.exp(query @ (old + distance * query.detach()) / 0.2) for old in QUEUE]
        return -torch.log(positive / (positive + sum(negatives)))

    terms = []
    for i, (a, b) in product(SAMPLES, permutations(range(z.shape[1]), 2)):
        query, key = z[i, a] / z[i, a].norm(), KEYS[i, b] / KEYS[i, b].norm()
        terms.append((info_nce(query, key, 0) + alpha * info_nce(query, key, epsilon)) / (1 + alpha))
    return sum(terms) / len(terms)


@pytest.mark.parametrize("views", [2, 3])
@pytest.mark.parametrize("options", [{}, {"epsilon": 0.3, "alpha": 2.5}])
def test_it_is_the_authors_loss(views, options):
    assert_same(loss_of("ifm", **options), lambda z: looped(z, **options), views)


@pytest.mark.parametrize("name", ["epsilon", "alpha"])
def test_without_the_perturbation_it_is_moco_v2(name):
    assert_same(loss_of("ifm", **{name: 0}), loss_of("mocov2"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss__options__epsilon": -0.1}, "epsilon is -0.1"),
        ({"loss__options__epsilon": 10}, "epsilon is 10"),
        ({"loss__options__alpha": -1}, "alpha is -1"),
        ({"loss__options__eps": 0.1}, "Its options are: epsilon, alpha"),
        ({"model__head_hidden": 0}, "method=ifm has a hidden layer"),
    ],
)
def test_bad_settings_are_refused(clean_root, settings, message):
    with pytest.raises(InputError, match=message):
        build_tiny(clean_root, method="ifm", **settings)
