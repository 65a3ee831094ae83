"""Corrections for a new site, and intervals, on simulated predictions."""

import numpy as np
import pytest
from scipy.special import expit, logit, ndtr
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from medkdu.evaluation import new_site
from medkdu.evaluation.metrics import Target


def ages(count, random, slope=1.0, low=20, high=80):
    truth = random.uniform(low, high, count)
    return slope * truth + 9 + 4 * random.standard_t(5, count), truth


def test_the_errors_are_those_of_leaving_each_person_out():
    predicted, truth = ages(40, np.random.default_rng(0), slope=0.6)
    left_out = cross_val_predict(LinearRegression(), predicted[:, None], truth, cv=LeaveOneOut())
    np.testing.assert_allclose(new_site.correct_value(predicted, truth).errors, left_out - truth)
    gaps = (predicted - truth)[:12]
    expected = [gap - np.delete(gaps, row).mean() for row, gap in enumerate(gaps)]
    np.testing.assert_allclose(new_site.correct_value(predicted[:12], truth[:12]).errors, expected)


def test_a_slope_needs_enough_people_who_differ():
    random = np.random.default_rng(0)
    assert new_site.correct_value(*ages(200, random, slope=0.5)).slope == pytest.approx(1.5, abs=0.2)
    assert new_site.correct_value(*ages(20, random, slope=0.5)).slope == 1
    assert new_site.correct_value(*ages(200, random, low=19, high=24)).slope == 1


@pytest.mark.parametrize("people", [9, 20, 50])
def test_nine_in_ten_new_people_lie_in_their_intervals(people):
    random = np.random.default_rng(0)
    covered = []
    for _ in range(400):
        line = new_site.correct_value(*ages(people, random, slope=0.8))
        predicted, truth = ages(100, random, slope=0.8)
        covered.append(np.abs(line.slope * predicted + line.intercept - truth) <= new_site.local_margin(line.errors))
    assert 0.885 < np.mean(covered) < 0.92


def test_too_few_errors_give_no_interval_and_a_large_site_does_not_decide_it():
    assert new_site.local_margin(np.ones(8)) is None
    assert new_site.margin_over_sites(np.ones(8), np.zeros(8)) is None
    assert new_site.margin_over_sites(np.repeat([1.0, -7], [980, 20]), np.repeat(["large", "small"], [980, 20])) == 7


@pytest.mark.parametrize(("controls", "patients"), [(400, 0), (400, 5), (400, 400)])
def test_probabilities_fit_the_site_whatever_share_of_patients_calibrated_them(controls, patients):
    random = np.random.default_rng(0)

    def logits(truth):  # the scanner has moved and stretched them
        return np.column_stack([np.zeros(len(truth)), 12 + 3 * random.normal(1.5 * truth)])

    local = np.repeat([0.0, 1.0], [controls, patients])
    correction = new_site.correct_two_classes(logits(local), local, 0.1, ndtr(1.5 / np.sqrt(2)))
    new = logits((random.random(5000) < 0.1).astype(float))
    exact = expit(1.5 * (new[:, 1] - 12) / 3 - 1.5**2 / 2 + logit(0.1))
    assert np.abs(expit(np.diff(correction(new))[:, 0]) - exact).mean() < 0.015


def test_a_class_that_the_scanner_favours_is_put_back():
    random = np.random.default_rng(0)
    truth = np.arange(300.0) % 3
    logits = 2 * np.eye(3)[truth.astype(int)] + random.normal(size=(300, 3)) + [40, 0, 0]
    corrected = new_site.correct_classes(logits[:60], truth[:60])(logits[60:])
    assert np.mean(corrected.argmax(1) == truth[60:]) > 0.8


def test_a_rehearsal_scores_other_people_than_it_calibrates_on():
    random = np.random.default_rng(0)
    sites = np.repeat(np.arange(41).astype(str), [40] * 40 + [25])
    truth = random.uniform(20, 80, len(sites))
    without_offsets = truth + random.normal(0, 5, len(sites))
    table = new_site.rehearse(Target("age", truth), without_offsets, sites, {}, 10).set_index("people")
    assert table["sites"].to_dict() == {0: 41, 10: 40, 20: 40}
    assert table["error"][10] > table["error_before"][10]

    shifted = without_offsets + 10 * (-1) ** sites.astype(int)
    row = new_site.rehearse(Target("age", truth), shifted, sites, {}, 10).set_index("people").loc[20]
    assert (row["offset_before"], row["offset"], row["coverage"]) == pytest.approx((10, 1.3, 0.9), rel=0.1)
