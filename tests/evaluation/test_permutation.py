"""The permutation test against an exact one, and at chance."""

from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest

from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.permutation import permutation_test
from medkdu.evaluation.scores import Scored


def one_split(sites, subjects):
    return Units(sites.astype(str), subjects, np.zeros(len(sites), int))


@pytest.mark.parametrize(
    "target",
    [
        Target("a value", np.array([0.1, 2, 0.7, 1.2, 9, 5, 6])),
        Target("two classes", np.array([0.0, 1, 0, 1, 1, 0, 1]), ("a", "b")),
        Target("three classes", np.array([0.0, 1, 2, 1, 1, 0, 1]), ("a", "b", "c")),
        Target("accuracy", np.array([0.0, 1, 2, 1, 1, 0, 1]), ("a", "b", "c"), by_accuracy=True),
    ],
    ids=lambda target: target.name,
)
def test_p_is_the_share_of_all_permutations_within_sites_whose_headline_is_as_high(target):
    units = one_split(np.repeat([0, 1], [4, 3]), np.arange(7))
    truth = np.eye(len(target.classes))[target.values.astype(int)] if target.classes else target.values
    predicted = np.random.default_rng(1).normal(truth, 1.5)
    if len(target.classes) == 2:
        predicted[:, 0] = -predicted[:, 1]
    scores = [
        Scored.of(target.metrics[0], replace(target, values=target.values[[*a, *b]]), [predicted], units).mean.value
        for a, b in product(permutations(range(4)), permutations(range(4, 7)))
    ]
    found = permutation_test(target, predicted, units)
    assert found["p"] == found["p_unwidened"] == pytest.approx(np.mean(np.array(scores) >= scores[0] - 1e-9), abs=0.03)
    assert found == permutation_test(target, predicted, units)


def test_knowing_the_site_and_the_person_finds_nothing_on_random_labels():
    random, ps = np.random.default_rng(0), []
    subjects = np.repeat(np.arange(40), [1, 6] * 20)
    sites = subjects // 20
    for _ in range(100):
        labels = (random.random(40) < np.repeat([0.2, 0.8], 20))[subjects].astype(float)
        scores = 3 * sites + random.normal(size=40)[subjects]
        found = permutation_test(Target("y", labels, ("a", "b")), np.outer(scores, [-1, 1]), one_split(sites, subjects))
        ps.append(found["p"])
    assert np.mean(np.array(ps) <= 0.05) <= 0.1
    assert np.mean(ps) == pytest.approx(0.5, abs=0.08)


def test_folds_that_train_each_others_models_find_nothing_on_random_labels():
    random, ps = np.random.default_rng(0), []
    folds = np.arange(40) % 2
    for _ in range(200):
        features, truth = random.normal(size=(40, 30)), random.normal(size=40)
        predicted = (features @ features.T * (folds[:, None] != folds)) @ truth
        found = permutation_test(Target("y", truth), predicted, Units(folds.astype(str), np.arange(40), folds))
        ps.append([found["p"], found["p_unwidened"]])
    widened, unwidened = np.mean(np.array(ps) <= 0.05, axis=0)
    assert widened <= 0.075 < unwidened
