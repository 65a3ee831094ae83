"""The losses of BYOL, MoCo and IFM against oracles, and their moving average."""

import os
from itertools import permutations, product

import pytest
import torch
from oracles import KEYS, QUEUE, SAMPLES, assert_same, mean_over_pairs_of_views, objective_of, score
from support import tiny
from tiny_training import untrained

from medkdu import InputError
from medkdu.methods.momentum import IFM, MOCO_V2

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it asks its makers' server for the newest version


def against_the_keys(method, **options):
    objective = objective_of(method, loss__options=options)
    objective.queue = QUEUE
    return lambda z: objective.compare(z, KEYS[:, : z.shape[1]])


def test_byol_and_moco_v2_are_lightlys():
    from lightly.loss import NegativeCosineSimilarity, NTXentLoss

    cosine = NegativeCosineSimilarity()

    def byol(predicted, target):
        return 2 + 2 * cosine(predicted, target)

    def moco(query, key):
        loss = NTXentLoss(0.2, (16, 5))
        loss.memory_bank.bank = QUEUE.clone()
        return loss(query, key)

    assert_same(against_the_keys("byol"), lambda z: byol(z[:, 0], KEYS[:, 1]) + byol(z[:, 1], KEYS[:, 0]))
    assert_same(against_the_keys("mocov2"), lambda z: (moco(z[:, 0], KEYS[:, 1]) + moco(z[:, 1], KEYS[:, 0])) / 2)


@pytest.mark.parametrize("views", [2, 3])
def test_byol_adds_both_directions(views):
    def one_way(predicted, target):
        return sum((a / a.norm() - b / b.norm()).square().sum() for a, b in zip(predicted, target, strict=True)) / 7

    def oracle(z):
        return mean_over_pairs_of_views(lambda a, b: one_way(z[:, a], KEYS[:, b]) + one_way(z[:, b], KEYS[:, a]), z)

    assert_same(against_the_keys("byol"), oracle, views)


@pytest.mark.parametrize("views", [2, 3])
def test_moco_v2_takes_its_negatives_from_the_queue(views):
    def one_way(q, k):
        totals = [score(q[i], k[i]) + sum(score(q[i], old) for old in QUEUE) for i in SAMPLES]
        return -sum(torch.log(score(q[i], k[i]) / totals[i]) for i in SAMPLES) / 7

    def oracle(z):
        return mean_over_pairs_of_views(lambda a, b: one_way(z[:, a], KEYS[:, b]) + one_way(z[:, b], KEYS[:, a]), z) / 2

    assert_same(against_the_keys("mocov2"), oracle, views)


@pytest.mark.parametrize("views", [2, 3])
def test_moco_v3_is_its_papers_algorithm(views):
    def one_way(q, k):
        return 2 * 0.2 * sum(-torch.log(score(q[i], k[i]) / sum(score(q[i], x) for x in k)) for i in SAMPLES) / 7

    def oracle(z):
        return mean_over_pairs_of_views(lambda a, b: one_way(z[:, a], KEYS[:, b]) + one_way(z[:, b], KEYS[:, a]), z)

    assert_same(against_the_keys("mocov3"), oracle, views)


def test_the_slow_network_follows_and_the_queue_takes_the_newest_keys():
    config = tiny(method="mocov2", loss__momentum=0.9, loss__queue=10)
    objective = MOCO_V2.build(MOCO_V2.parts(config, untrained(config)))
    before, queue = objective.slow_encoder[0].conv.weight.clone(), objective.queue.clone()
    rows = objective.encode(torch.randn(4, 2, 1, 8, 8, 8))
    objective.losses(rows, None)["loss"].backward()
    keys = torch.nn.functional.normalize(objective.slow_head(rows[:, 1, 1]))
    objective.encoder[0].conv.weight.data += 1
    objective.after_step(0.5)
    torch.testing.assert_close(objective.slow_encoder[0].conv.weight, before + 0.1)
    torch.testing.assert_close(objective.queue, torch.cat([keys, queue[:6]]))
    assert all(p.grad is None for p in objective.slow_encoder.parameters())


def looped_ifm(z, epsilon=0.1, alpha=1):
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
def test_ifm_is_the_authors_loss(views, options):
    assert_same(against_the_keys("ifm", **options), lambda z: looped_ifm(z, **options), views)


@pytest.mark.parametrize("name", ["epsilon", "alpha"])
def test_without_the_perturbation_ifm_is_moco_v2(name):
    assert_same(against_the_keys("ifm", **{name: 0}), against_the_keys("mocov2"))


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
def test_bad_settings_of_ifm_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        IFM.check_recipe(tiny(method="ifm", **settings))
