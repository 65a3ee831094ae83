"""The gap between predicted and true age: its correction for age, and how groups differ in it."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from medkdu.evaluation.confounds import CovariateEffect
from medkdu.evaluation.records import Limits

_FEWEST_IN_A_GROUP = 5


class Difference(NamedTuple):
    """A group's mean gap minus the controls'. The counts are of those at sites that have both."""

    value: float | None
    ci95: Limits
    subjects: int
    controls: int


def line_of_gap(ages: np.ndarray, gaps: np.ndarray, sites: np.ndarray) -> tuple[float, float]:
    """Return the slope and intercept of a line through the gaps of controls that the model had not seen."""
    slope = CovariateEffect.fit(ages[:, None], gaps[:, None], sites).slopes.item()
    return slope, float(gaps.mean() - slope * ages.mean())


def group_difference(scans: pd.DataFrame) -> Difference:
    """Regress the gap on the group and on age, within cells. A person's scans are averaged first.

    Age stays in the model, since a line from other sites leaves some of its effect, and groups often differ in age.

    Args:
        scans: The columns subject, cell (one site in one fold), in_group (or else a control), age and gap.
    """
    people = scans.groupby(["cell", "subject"]).mean()
    people = people[people.groupby("cell")["in_group"].transform("nunique") > 1]
    counts = int((people["in_group"] > 0).sum()), int((people["in_group"] == 0).sum())
    if not len(people):
        return Difference(None, None, *counts)

    within = people - people.groupby("cell").transform("mean")
    design = within[["in_group", "age"]].to_numpy(float)
    gaps = within["gap"].to_numpy(float)
    solver = np.linalg.pinv(design)
    slopes = solver @ gaps
    leverage = (design * solver.T).sum(1) + 1 / people.groupby("cell")["gap"].transform("size").to_numpy()
    if min(counts) < _FEWEST_IN_A_GROUP or leverage.max() > 1 - 1e-6 or np.linalg.matrix_rank(design) < 2:
        return Difference(float(slopes[0]), None, *counts)

    # HC3, since patients' gaps often spread more widely than controls'.
    error = np.linalg.norm(solver[0] * (gaps - design @ slopes) / (1 - leverage))
    margin = stdtrit(min(counts) - 1, 0.975) * error
    return Difference(float(slopes[0]), [float(slopes[0] - margin), float(slopes[0] + margin)], *counts)
