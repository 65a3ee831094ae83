"""The stack's weights, non-linear probes, covariates' effects and the brain-age comparison, on arrays."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC, SVR

from medkdu.evaluation import log_odds
from medkdu.evaluation.brain_age import group_difference
from medkdu.evaluation.nonlinear import SVM, estimator_learner
from medkdu.evaluation.probes import fit_probe
from medkdu.evaluation.residuals import CovariateEffect
from medkdu.evaluation.stacking import fit_stack


def one_site(count):
    return np.full(count, "a"), np.arange(count).astype(str)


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
    stack = fit_stack(shrunken, truth, np.arange(300) % 3, one_site(300)[0], "r")
    assert stack.decide([np.array([90.0]), np.array([90.0])]) == pytest.approx(90)


def test_independent_evidence_adds_up_to_the_true_log_odds():
    random = np.random.default_rng(0)
    truth = random.integers(0, 2, 8000)
    evidence = [random.normal(truth - 0.5, 1) for _ in range(2)]
    members = [np.outer(each, [-1, 1]) for each in evidence]
    stack = fit_stack(members, truth.astype(float), np.arange(8000) % 3, one_site(8000)[0], "auc")
    np.testing.assert_allclose(stack.decide(members)[:, 1], sum(evidence), atol=0.35)


def test_with_no_inner_prediction_the_members_count_equally():
    members = [np.full((6, 2), np.nan)] * 2
    stack = fit_stack(members, np.arange(6.0) % 2, np.full(6, -1), one_site(6)[0], "auc")
    assert stack.weights.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("classes", [0, 2])
def test_the_svm_is_scikit_learns(classes):
    random = np.random.default_rng(0)
    features = random.normal(size=(80, 3)) * [1, 10, 100]
    truth = (features[:, 0] ** 2 > 0.5).astype(float) if classes else features[:, 0] ** 2
    probe = next(SVM.path(features[:60], truth[:60], classes, True, [0.1]))
    scaled = (features - features[:60].mean(0)) / features[:60].std(0)
    if classes:
        expected = SVC(C=10).fit(scaled[:60], truth[:60]).decision_function(scaled[60:])
        np.testing.assert_allclose(probe.decide(features[60:])[:, 1], expected, atol=5e-3)
    else:
        mean, spread = truth[:60].mean(), truth[:60].std()
        expected = SVR(C=10).fit(scaled[:60], (truth[:60] - mean) / spread).predict(scaled[60:]) * spread + mean
        np.testing.assert_allclose(probe.decide(features[60:]), expected, atol=5e-3)


@pytest.mark.parametrize("learner", [SVM, estimator_learner(RandomForestClassifier(30))])
def test_a_non_linear_probe_finds_a_ring_and_gives_an_absent_class_no_probability(learner):
    features = np.random.default_rng(0).normal(size=(400, 2))
    truth = 2.0 * (np.linalg.norm(features, axis=1) > 1.2)
    linear, other = (
        fit_probe(features[:200], truth[:200], 3, *one_site(200), learner=each) for each in (None, learner)
    )
    assert roc_auc_score(truth[200:], linear.decide(features[200:])[:, 2]) < 0.7
    assert roc_auc_score(truth[200:], other.decide(features[200:])[:, 2]) > 0.95
    assert other.predict(features[200:])[:, 1].max() == 0


def test_outputs_and_log_odds_undo_each_other():
    decided = log_odds.decided(np.random.default_rng(0).normal(0, 30, (20, 3)))
    np.testing.assert_allclose(log_odds.decided(log_odds.as_outputs(decided)), decided, atol=1e-8)


def test_a_sites_offset_is_not_put_down_to_its_peoples_age():
    sites = np.repeat(["young", "old"], 50)
    covariates = np.column_stack([np.linspace(20, 80, 100), np.random.default_rng(0).normal(1.5e6, 1e5, 100)])
    features = covariates @ [[0.1], [1e-6]] + 50 * (sites == "old")[:, None]
    np.testing.assert_allclose(CovariateEffect.fit(covariates, features, sites).slopes, [[0.1], [1e-6]], rtol=1e-6)


@pytest.mark.parametrize("patients", [3, 25])
def test_the_interval_of_a_brain_age_difference_covers_although_groups_differ_in_age_site_and_spread(patients):
    random = np.random.default_rng(0)
    in_group = np.tile(np.r_[np.zeros(20), np.ones(patients)], 3)
    cell = np.repeat([0, 1, 2], 20 + patients)
    covered = []
    for _ in range(200):
        age = random.normal(40 + 10 * in_group, 10)
        gap = 2 * in_group - 0.3 * age + 5 * cell + random.normal(0, 3 + 4 * in_group)
        scans = pd.DataFrame({"subject": range(len(age)), "cell": cell, "in_group": in_group, "age": age, "gap": gap})
        low, high = group_difference(pd.concat([scans, scans])).ci95  # a repeated scan is no further person
        covered.append(low <= 2 <= high)
    assert np.mean(covered) >= 0.92
    assert group_difference(scans.assign(cell=in_group)).value is None
