"""How groups differ in the gap between predicted and true age."""

import numpy as np
import pandas as pd
import pytest

from medkdu.evaluation.brain_age import group_difference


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
