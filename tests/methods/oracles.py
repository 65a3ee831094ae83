"""Small embeddings, and the means to hold a method's loss against a plain loop over its formula."""

from itertools import combinations

import torch
from support import tiny

from medkdu.methods import METHODS
from medkdu.networks.layout import Layout, declare
from medkdu.seeds import generator

Z, KEYS = torch.randn(2, 7, 4, 5, dtype=torch.float64, generator=generator(0))
PRIOR = torch.randn(7, 3, dtype=torch.float64, generator=generator(1))
QUEUE = torch.nn.functional.normalize(torch.randn(16, 5, dtype=torch.float64, generator=generator(2)), dim=1)
SAMPLES = range(7)


def assert_same(ours, oracle, views=2):
    """In value and in gradient."""
    z = Z[:, :views].clone().requires_grad_()
    found, expected = ours(z), oracle(z)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, z), torch.autograd.grad(expected, z))


def objective_of(method, sigma=1.0, **settings):
    """As a recipe builds it, around a network that does nothing."""
    config = tiny(method=method, **{"loss__temperature": 0.2, **settings})
    network = torch.nn.Identity()
    declare(network, Layout(width=5))
    return METHODS[method].build(METHODS[method].parts(config, network, sigma))


def loss_of(method, sigma=1.0, **settings):
    """On embeddings that have passed the head."""
    objective = objective_of(method, sigma, **settings)
    prior = PRIOR if METHODS[method].needs_prior else None
    return lambda z: objective.loss(z, prior)


def score(a, b, temperature=0.2):
    return torch.exp(torch.cosine_similarity(a, b, dim=0) / temperature)


def mean_over_pairs_of_views(two_view_loss, z):
    """`two_view_loss` takes the numbers of the two."""
    pairs = list(combinations(range(z.shape[1]), 2))
    return sum(two_view_loss(first, second) for first, second in pairs) / len(pairs)
