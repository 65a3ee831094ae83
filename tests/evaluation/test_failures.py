"""Sites at which a model's predictions are far off, saturated or impossible."""

import numpy as np
import pytest
from scipy.special import expit, logit

from medkdu.evaluation.failures import find_failures, possible_range
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target

UNITS = Units(np.repeat(["a", "b"], 50), np.arange(100), np.repeat([0, 1], 50))
AT_B = UNITS.sites == "b"


def failures(target, predicted):
    return [(failure.site, failure.kind) for failure in find_failures(target, predicted, UNITS, target.values)]


@pytest.mark.parametrize(
    ("shift", "expected"), [(0, []), (4, []), (15, [("b", "level")]), (-50, [("b", "level"), ("b", "range")])]
)
def test_a_site_whose_values_are_far_off_is_found(shift, expected):
    random = np.random.default_rng(0)
    age = random.uniform(20, 80, 100)
    assert failures(Target("age", age), random.normal(age, 4) + shift * AT_B) == expected


@pytest.mark.parametrize(
    ("shift", "scale", "expected"), [(0, 1, []), (4, 1, [("b", "level")]), (0, 30, [("b", "saturated")])]
)
def test_a_site_whose_probabilities_are_far_off_is_found(shift, scale, expected):
    labels = np.arange(100) % 2.0
    margins = np.random.default_rng(0).normal(2 * labels - 1, 1.4)
    margins[AT_B] = scale * margins[AT_B] + shift
    assert failures(Target("y", labels, ("no", "yes")), np.outer(margins, [-1, 1])) == expected


def test_a_sound_model_is_not_called_far_off_at_one_of_seventy_tiny_sites():
    random = np.random.default_rng(0)
    units = Units((np.arange(280) // 4).astype(str), np.arange(280), np.zeros(280, int))
    alarms = 0
    for _ in range(20):
        signal = random.normal(size=280)
        value = Target("age", random.normal(signal))
        labels = Target("y", (random.random(280) < expit(signal)) * 1.0, ("no", "yes"))
        alarms += len(find_failures(value, signal, units, value.values))
        alarms += len(find_failures(labels, np.outer(signal, [-1, 1]), units, labels.values))
    assert alarms <= 1
    shifted = signal + 5 * (units.sites == "7")
    assert ("7", "level") in [failure[:2] for failure in find_failures(value, shifted, units, value.values)]


@pytest.mark.parametrize(("probability", "expected"), [(0.1, []), (0.002, [("b", "level")])])
def test_a_rare_finding_that_is_all_but_never_predicted_is_found(probability, expected):
    margins = logit(np.where(AT_B, probability, 0.1))
    assert (
        failures(Target("y", (np.arange(100) % 10 == 0) * 1.0, ("no", "yes")), np.outer(margins, [-1, 1])) == expected
    )


def test_a_model_that_is_sure_and_right_everywhere_has_not_failed():
    labels = np.arange(100) % 2.0
    assert failures(Target("y", labels, ("no", "yes")), np.outer(30 * labels - 15, [-1, 1])) == []


def test_the_possible_range_keeps_an_age_positive_and_spares_a_scale_that_starts_at_zero():
    ranges = [possible_range(np.array(ends)) for ends in ([20.0, 80], [0.0, 30], [-2.0, 2], [1200.0, 1600])]
    assert ranges == [(0, 110), (-3, 45), (-4, 4), (1000, 1800)]
