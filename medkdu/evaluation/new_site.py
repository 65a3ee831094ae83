"""Fits a model's outputs to one new site from a few labelled people there, and gives a value its interval.

Every array has one row for each person. docs/models.md says what each correction promises.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from medkdu.evaluation.metrics import Target
from medkdu.evaluation.probes import fit_platt

COVERAGE = 0.9
FEWEST_PEOPLE = 5
# A logistic regression needs so many of each class. With more than two classes it is the only way, and takes fewer.
_FEWEST_OF_EACH_OF_TWO = 10
FEWEST_OF_EACH_OF_MANY = 2
_FEWEST_FOR_A_SLOPE = 30
# Where the local values span little, as among students, a fitted slope would give everyone the local mean.
_LEAST_CORRELATION_FOR_A_SLOPE = 0.7
_AUC_LIMITS = (0.51, 0.995)

LOCAL_PEOPLE = (0, 10, 20, 50)
_FEWEST_OTHERS = 20


class Correction(NamedTuple):
    """Takes a model's outputs, a column of values or a logit for each class, to slope × outputs + offsets."""

    slope: float
    offsets: np.ndarray

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        return self.slope * outputs + self.offsets


class Line(NamedTuple):
    """A straight line through some people's values. `errors` are theirs, each from the line without that person."""

    slope: float
    intercept: float
    errors: np.ndarray


def has_a_slope(predicted: np.ndarray, truth: np.ndarray) -> bool:
    """Return whether these people are enough, and differ enough, to fit a slope on."""
    if len(truth) < _FEWEST_FOR_A_SLOPE or not (np.ptp(truth) and np.ptp(predicted)):
        return False
    return bool(np.corrcoef(predicted, truth)[0, 1] >= _LEAST_CORRELATION_FOR_A_SLOPE)


def fit_line(x: np.ndarray, y: np.ndarray, slope: float | None = None) -> Line:
    """Fit y on x by least squares. With a `slope`, only the intercept is fitted."""
    centred = x - x.mean()
    leverage = np.full(len(x), 1 / len(x))
    if slope is None:
        slope = float(centred @ y / (centred @ centred))
        leverage += centred**2 / (centred @ centred)
    intercept = float(y.mean() - slope * x.mean())
    return Line(slope, intercept, (slope * x + intercept - y) / (1 - leverage))


def correct_value(predicted: np.ndarray, truth: np.ndarray) -> Line:
    """Return the line from a prediction to the local truth."""
    return fit_line(predicted, truth, None if has_a_slope(predicted, truth) else 1.0)


def local_margin(errors: np.ndarray) -> float | None:
    """Return half the width of the conformal interval, or None if there are too few errors for its coverage."""
    rank = math.ceil(COVERAGE * (len(errors) + 1))
    return float(np.sort(np.abs(errors))[rank - 1]) if rank <= len(errors) else None


def margin_over_sites(errors: np.ndarray, sites: np.ndarray) -> float | None:
    """Return the same from held-out errors. Each site counts equally, since the next may be like any of them."""
    level = math.ceil(COVERAGE * (len(errors) + 1)) / max(1, len(errors))
    if level > 1 or not len(errors):
        return None
    _, site_of_error, sizes = np.unique(sites, return_inverse=True, return_counts=True)
    return float(np.quantile(np.abs(errors), level, weights=1 / sizes[site_of_error], method="inverted_cdf"))


def correct_two_classes(logits: np.ndarray, truth: np.ndarray, prevalence: float, auc: float) -> Correction:
    """Return what makes `logits` (n, 2) those of a site where the second class has this prevalence.

    With few of a class or none, each class's scores are taken to be normal with one spread. The local people then give
    their level and spread, and the `auc` of the model's own study how far the classes lie apart.
    """
    scores = logits[:, 1] - logits[:, 0]
    if needs_an_auc(truth):
        separation = np.sqrt(2) * ndtri(np.clip(auc, *_AUC_LIMITS))
        within_classes = scores - pd.Series(scores).groupby(truth).transform("mean").to_numpy()
        spread = within_classes.std(ddof=len(set(truth))) * np.sqrt(1 + 1 / len(scores)) or 1.0
        slope = separation / spread
        midpoint = np.mean(scores - (truth - 0.5) * separation * spread)
        evidence_at_zero = -slope * midpoint
    else:
        slope, offsets = correct_classes(logits, truth)
        evidence_at_zero = offsets[1] - offsets[0] - logit(truth.mean())
    return Correction(float(slope), np.array([0, evidence_at_zero + logit(prevalence)]))


def needs_an_auc(truth: np.ndarray) -> bool:
    return bool(np.bincount(truth.astype(int), minlength=2).min() < _FEWEST_OF_EACH_OF_TWO)


def correct_classes(logits: np.ndarray, truth: np.ndarray) -> Correction:
    """Return Platt's scaling of `logits` (n, classes), for a site where each class is as common as among these."""
    centre = logits.mean(0)
    shares = np.bincount(truth.astype(int), minlength=logits.shape[1]) / len(truth)
    slope, offsets = fit_platt(logits - centre, truth, np.zeros(len(truth)), np.log(shares))
    return Correction(float(slope), offsets - slope * centre)


def rehearse(
    target: Target, predicted: np.ndarray, sites: np.ndarray, aucs: dict[str, float], draws: int
) -> pd.DataFrame:
    """Calibrate each held-out site on `LOCAL_PEOPLE` of its people, and score its others. A site needs 20 others.

    Args:
        target: A value, or two classes. Each person has a label.
        predicted: The held-out values (n,), or log odds (n, 2).
        aucs: For two classes, each site's AUC. A site is calibrated with the other sites' mean.
        draws: How often the local people are drawn.

    Returns:
        A row for each number of `people`, with the number of `sites` and the means over those of:
        `error`, which is the MAE or the Brier score, and `offset`, the size of the mean error; both again as
        `error_before` and `offset_before`; and for a value the `coverage` of its intervals.
    """
    rows = []
    for site in np.unique(sites):
        here = sites == site
        own = target.scored(here)
        if target.classes and not np.ptp(own.values):
            continue
        auc = np.mean([auc for name, auc in aucs.items() if name != site] or 0.5)
        margin = None if target.classes else margin_over_sites((predicted - target.values)[~here], sites[~here])
        for people in LOCAL_PEOPLE:
            if here.sum() >= people + _FEWEST_OTHERS:
                found = _rehearse_site(own, predicted[here], people, draws if people else 1, float(auc), margin)
                rows += [{"people": people, "site": site} | each for each in found]
    if not rows:
        return pd.DataFrame()
    by_people = pd.DataFrame(rows).groupby(["people", "site"]).mean().groupby("people")
    return by_people.mean().assign(sites=by_people.size()).reset_index()


def _rehearse_site(
    target: Target, predicted: np.ndarray, people: int, draws: int, auc: float, margin: float | None
) -> Iterator[dict[str, float]]:
    truth = target.values
    random = np.random.default_rng(people)
    for _ in range(draws):
        is_local = random.permutation(len(truth)) < people
        before = after = expit(predicted[:, 1]) if target.classes else predicted
        if people and target.classes:
            logits = predicted / 2
            correction = correct_two_classes(logits[is_local], truth[is_local], float(truth.mean()), auc)
            after = expit(np.diff(correction(logits))[:, 0])
        elif people:
            line = correct_value(predicted[is_local], truth[is_local])
            after, margin = line.slope * predicted + line.intercept, local_margin(line.errors)

        found = {}
        for suffix, values in (("", after), ("_before", before)):
            errors = (values - truth)[~is_local]
            found[f"error{suffix}"] = float(np.mean(errors**2 if target.classes else np.abs(errors)))
            found[f"offset{suffix}"] = abs(float(errors.mean()))
        is_covered = np.abs(after - truth)[~is_local] <= (margin or 0)
        yield found | {"coverage": np.nan if margin is None else float(is_covered.mean())}
