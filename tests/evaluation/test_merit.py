"""Penalties and weights are chosen by the error that a report shows, and flat predictions are a failure."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from medkdu.evaluation.failures import nearly_constant
from medkdu.evaluation.metrics import Merit, Target
from medkdu.evaluation.probes import fit_probe
from medkdu.evaluation.stacking import fit_stack


@pytest.fixture(scope="module")
def students():
    """Ages, sites and features of a cohort in which most sites hold only students, and every site one age."""
    random = np.random.default_rng(0)
    means = [21, 22, 21, 23, 22, 21, 10, 45, 55, 68]
    sites = np.repeat(np.arange(len(means)), 40).astype(str)
    ages = np.repeat(means, 40) + random.normal(0, 1.5, 400)
    features = np.outer(ages, random.normal(0, 0.03, 30)) + random.normal(size=(400, 30))
    return ages, sites, features


def test_a_probe_of_age_is_as_good_as_scikit_learns_where_most_sites_hold_students(students):
    ages, sites, features = students
    ours, theirs = np.zeros((2, len(ages)))
    for site in np.unique(sites):
        train = sites != site
        probe = fit_probe(features[train], ages[train], 0, sites[train], np.flatnonzero(train), metric="r")
        ours[~train] = probe.decide(features[~train])
        plain = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 7, 21))).fit(features[train], ages[train])
        theirs[~train] = plain.predict(features[~train])
    assert np.abs(ours - ages).mean() < 1.03 * np.abs(theirs - ages).mean()
    assert ours.max() > 60


def test_one_failed_scan_does_not_flatten_a_probe():
    random = np.random.default_rng(0)
    features = random.normal(size=(300, 5))
    truth = features[:, 0] + random.normal(0, 0.3, 300)
    failed = features.copy()
    failed[0, 1] = 1e4
    probe = fit_probe(failed, truth, 0, np.tile(["a", "b", "c"], 100), np.arange(300).astype(str), metric="r")
    assert np.abs(probe.decide(features) - truth).mean() < 0.3


def test_one_site_on_another_scale_flattens_neither_a_probe_nor_the_stack():
    random = np.random.default_rng(0)
    features = random.normal(size=(300, 5))
    truth = features[:, 0] + random.normal(0, 0.3, 300)
    sites = np.tile(["a", "b", "c", "d"], 75)
    is_sound = sites != "d"
    features[~is_sound, 1:] += 300
    probe = fit_probe(features, truth, 0, sites, np.arange(300).astype(str), metric="r")
    assert np.abs(probe.decide(features) - truth)[is_sound].mean() < 0.3

    members = [truth + random.normal(0, 0.3, 300) + offset * ~is_sound for offset in (20, 30)]
    stack = fit_stack(members, truth, np.arange(300) % 4, sites, "r")
    assert np.abs(stack.decide(members) - truth)[is_sound].mean() < 0.3


def test_the_stack_does_not_go_flat_there_either(students):
    ages, sites, _ = students
    random = np.random.default_rng(1)
    members = [ages + random.normal(0, 7, len(ages)) for _ in range(2)]
    stack = fit_stack(members, ages, sites.astype(int) % 3, sites, "r")
    assert np.abs(stack.decide(members) - ages).mean() < np.abs(members[0] - ages).mean()


def test_a_large_site_with_one_patient_does_not_decide_a_choice():
    truth = np.r_[np.zeros(199), 1, np.zeros(20), np.ones(20)]
    sites = np.repeat(["large", "small"], [200, 40])
    merit = Merit(truth, sites, "auc")
    right_at_the_large_site = np.outer(np.where(sites == "large", truth, -truth), [-1, 1])
    skills = [merit(truth >= 0, sign * right_at_the_large_site)[0] for sign in (1, -1)]
    assert skills[1] / skills[0] == pytest.approx((20 * 20 / 40) / (199 / 200))


def test_nearly_constant_predictions_are_a_failure_whatever_each_folds_level(students):
    ages, sites, _ = students
    folds = sites.astype(int) % 3
    age = Target("age", ages)
    assert "nearly constant" in nearly_constant(age, 10 * folds + 0.05 * ages, folds)
    assert nearly_constant(age, 0.3 * ages, folds) is None

    is_old = Target("old", (ages > 22).astype(float), ("no", "yes"))
    evidence = np.outer((ages - ages.mean()) / ages.std(), [-1, 1])
    assert "nearly constant" in nearly_constant(is_old, 0.05 * evidence + np.outer(folds, [-1, 1]), folds)
    assert nearly_constant(is_old, 0.4 * evidence, folds) is None
