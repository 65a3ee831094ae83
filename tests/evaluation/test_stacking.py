"""The stack's weights."""

import numpy as np
import pytest

from medkdu.evaluation.metrics import Target
from medkdu.evaluation.splits import Split
from medkdu.evaluation.stacking import fit_stack


@pytest.mark.parametrize(("offset", "weights"), [(0, [0.8, 0.2, 0]), (30, [0, 1, 0])])
def test_the_stack_weighs_by_the_whole_error_with_a_sites_offset(offset, weights):
    random = np.random.default_rng(0)
    truth = random.normal(50, 20, 6000)
    sites = np.repeat(["a", "b"], 3000)
    members = [truth + random.normal(0, 1, 6000) + offset * (sites == "a"), truth + random.normal(0, 2, 6000)]
    stack = fit_stack([*members, random.normal(50, 20, 6000)], truth, np.arange(6000) % 3, sites, "r")
    np.testing.assert_allclose(stack.weights, weights, atol=0.08)


def test_the_stack_does_not_magnify_what_its_members_agree_on():
    truth = np.random.default_rng(0).normal(50, 20, 300)
    shrunken = [25 + truth / 2, 30 + 0.4 * truth]
    stack = fit_stack(shrunken, truth, np.arange(300) % 3, np.full(300, "a"), "r")
    assert stack.decide([np.array([90.0]), np.array([90.0])]) == pytest.approx(90)


def test_independent_evidence_adds_up_to_the_true_log_odds():
    random = np.random.default_rng(0)
    truth = random.integers(0, 2, 8000)
    evidence = [random.normal(truth - 0.5, 1) for _ in range(2)]
    members = [np.outer(each, [-1, 1]) for each in evidence]
    stack = fit_stack(members, truth.astype(float), np.arange(8000) % 3, np.full(8000, "a"), "auc")
    np.testing.assert_allclose(stack.decide(members)[:, 1], sum(evidence), atol=0.35)


def test_with_no_inner_prediction_the_members_count_equally():
    members = [np.full((6, 2), np.nan)] * 2
    stack = fit_stack(members, np.arange(6.0) % 2, np.full(6, -1), np.full(6, "a"), "auc")
    assert stack.weights.tolist() == [0.5, 0.5]


def mean_weights(scans, noise):
    """Over many draws of three members that see one class through so much noise each."""
    weights = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        truth = np.arange(scans) % 2
        shared = random.normal(truth, 0.7)
        members = [np.outer(shared + random.normal(0, each, scans), [-1, 1]) for each in noise]
        stack = fit_stack(members, truth.astype(float), np.arange(scans) % 3, np.full(scans, "a"), "auc")
        weights.append(stack.weights / stack.weights.sum())
    return np.mean(weights, axis=0)


def test_few_labels_leave_the_weight_with_the_first_member_and_many_share_it():
    assert mean_weights(40, [0.4, 0.5, 0.5])[0] > 0.65
    assert mean_weights(2000, [0.4, 0.5, 0.5])[0] < 0.5


def test_few_labels_still_show_that_the_first_member_is_useless():
    assert mean_weights(60, [5, 0.1, 0.1])[0] < 0.35


def test_twenty_labels_are_enough_to_drop_a_far_worse_first_member():
    errors = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        truth = random.normal(50, 15, 1020)
        members = [truth + random.normal(0, noise, 1020) for noise in (14, 4)]
        stack = fit_stack([each[:20] for each in members], truth[:20], np.arange(20) % 3, np.full(20, "a"), "r")
        errors.append([np.abs(each - truth)[20:].mean() for each in (stack.decide(members), members[1])])
    of_the_stack, of_the_best = np.mean(errors, axis=0)
    assert of_the_stack < 1.25 * of_the_best


@pytest.mark.parametrize(
    ("labels_of_b", "are_sites"), [([0, 1] * 30, True), ([0, 1] * 10, False), ([0] * 60, False), ([np.nan] * 60, False)]
)
def test_two_training_sites_are_weighed_against_each_other_if_each_can_be_fitted_on(labels_of_b, are_sites):
    sites = np.repeat(["a", "b", "new"], [200, len(labels_of_b), 30])
    target = Target("ill", np.array([0, 1] * 100 + labels_of_b + [0, 1] * 15, float), ("no", "yes"))
    split = Split(0, sites != "new", sites == "new", sites, np.arange(len(sites)).astype(str), targets=[target])
    inner = split.for_weighing()
    assert all(set(sites[each.train]).isdisjoint(sites[each.held_out]) for each in inner) == are_sites
    assert np.array_equal(sum(each.held_out.astype(int) for each in inner), split.train)
