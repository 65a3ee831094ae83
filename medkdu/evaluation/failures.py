"""Finds failures that a ranking score hides: sites whose predictions are far off, and scans unlike their peers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit, stdtrit

from medkdu.evaluation.groups import centre_within
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target

# A site is far off if its predictions miss by one of these, and by more than chance explains.
_FAR_IN_SDS = 0.5
_FAR_IN_ODDS = 3
# The chance that a sound model is called far off at any site.
_FALSE_ALARMS = 0.005
# A small site's spread of errors is unsure, so the usual spread stands beside it with the weight of so many subjects.
_BORROWED_SUBJECTS = 10
_FEWEST_SUBJECTS = 3
SATURATED = 1e-4
# Predictions are nearly constant if their standard deviation is below this: in units of the true values', or in log
# odds. A sound model's are so only with a correlation under 0.15, or an AUC under 0.55.
_LEAST_SPREAD = 0.15


# A scan is unusual from so many robust standard deviations above the median distance.
_SPREADS = 5


class Failure(NamedTuple):
    """A site whose predictions have gone wrong.

    `kind` is level, range, saturated or constant. `detail` has the figures, as in "are 27 too low on average".
    """

    site: str
    kind: str
    detail: str


class _Site(NamedTuple):
    name: str
    truth: np.ndarray
    predicted: np.ndarray
    subjects: np.ndarray

    @property
    def subject_count(self) -> int:
        return len(np.unique(self.subjects))


def possible_range(values: np.ndarray) -> tuple[float, float]:
    """Return the observed range with half its width on each side. A quantity that is never negative stays so."""
    lowest, highest = float(np.nanmin(values)), float(np.nanmax(values))
    width = highest - lowest
    low = lowest - width / 2
    if lowest >= 0:
        # Where true values come close to 0, a linear model cannot help dipping just below it.
        low = max(low, min(0, lowest - width / 10))
    return low, highest + width / 2


def saturated(log_odds: np.ndarray) -> np.ndarray:
    """Return a mask of the scans whose likeliest class is all but certain."""
    return log_odds.max(1) > -logit(SATURATED)


def find_failures(target: Target, predicted: np.ndarray, units: Units, all_values: np.ndarray) -> list[Failure]:
    """Return the held-out sites whose predictions are far off, impossible or saturated.

    `all_values` are the target's values in the whole cohort, which say what is usual and what is possible.
    """
    sites = []
    for number, name in enumerate(units.site_names):
        rows = target.known & (units.site_of_scan == number)
        if rows.any():
            sites.append(_Site(name, target.values[rows], predicted[rows], units.subject_of_scan[rows]))
    if target.classes:
        failures = [*_wrong_shares(sites, target.classes), *_saturated_sites(sites)]
    else:
        failures = [*_wrong_levels(sites, all_values), *_impossible_values(sites, all_values)]
    return sorted(failures, key=lambda failure: failure.site)


def nearly_constant(target: Target, predicted: np.ndarray, folds: np.ndarray) -> str | None:
    """Return the `detail` of a failure, if each fold's model gives about the same answer for all its scans."""
    predicted, folds = predicted[target.known], folds[target.known]

    def spread(values: np.ndarray) -> float:
        return float(pd.DataFrame(centre_within(values, folds)).std(ddof=0).max())

    truth = target.values[target.known]
    if not spread(truth) or spread(predicted) >= _LEAST_SPREAD * (1 if target.classes else spread(truth)):
        return None
    if target.classes:
        return f"are nearly constant, with probabilities that vary by {spread(expit(predicted)):.1g}"
    return f"are nearly constant: they vary by {spread(predicted):.2g}, and the true values by {spread(truth):.3g}"


def _wrong_levels(sites: Sequence[_Site], all_values: np.ndarray) -> Iterator[Failure]:
    sites = [site for site in sites if site.subject_count >= _FEWEST_SUBJECTS]
    if not sites:
        return
    variances = [pd.Series(site.predicted - site.truth).groupby(site.subjects).mean().var() for site in sites]
    usual_variance = np.median(variances)
    for site, variance in zip(sites, variances, strict=True):
        freedom = site.subject_count - 1 + _BORROWED_SUBJECTS
        variance += max(usual_variance - variance, 0) * _BORROWED_SUBJECTS / freedom
        by_chance = -stdtrit(freedom, _FALSE_ALARMS / (2 * len(sites))) * np.sqrt(variance / site.subject_count)
        error = np.mean(site.predicted - site.truth)
        if abs(error) > max(_FAR_IN_SDS * np.nanstd(all_values), by_chance):
            side = "high" if error > 0 else "low"
            yield Failure(site.name, "level", f"are {abs(error):.3g} too {side} on average")


def _impossible_values(sites: Sequence[_Site], all_values: np.ndarray) -> Iterator[Failure]:
    low, high = possible_range(all_values)
    for site in sites:
        predicted = site.predicted
        outside = np.count_nonzero((predicted < low) | (predicted > high))
        if outside:
            yield Failure(
                site.name,
                "range",
                f"run from {predicted.min():.3g} to {predicted.max():.3g}, with {outside} of {len(predicted)} outside "
                f"the possible range (true values run from {np.nanmin(all_values):.3g} to {np.nanmax(all_values):.3g})",
            )


def _wrong_shares(sites: Sequence[_Site], classes: tuple[str, ...]) -> Iterator[Failure]:
    """Hold each class's mean probability against its share, by their odds, so that a rare class counts too."""
    from scipy.stats import binom

    judged = np.array([1]) if len(classes) == 2 else np.arange(len(classes))
    for site in sites:
        expected = expit(site.predicted[:, judged]).mean(0)
        observed = (site.truth[:, None] == judged).mean(0)
        count = site.subject_count
        too_few = binom.cdf(np.ceil(observed * count - 1e-9), count, expected)
        too_many = binom.sf(np.floor(observed * count + 1e-9) - 1, count, expected)
        gaps = np.abs(logit(expected.clip(1e-9, 1 - 1e-9)) - logit(observed.clip(1e-9, 1 - 1e-9)))
        chances = np.where(gaps > np.log(_FAR_IN_ODDS), 2 * np.minimum(too_few, too_many), 1)
        worst = chances.argmin()
        if count >= _FEWEST_SUBJECTS and chances[worst] < _FALSE_ALARMS / (len(sites) * len(judged)):
            yield Failure(
                site.name,
                "level",
                f'give "{classes[judged[worst]]}" a mean probability of {expected[worst]:.2g}, where its share is '
                f"{observed[worst]:.2g}",
            )


def _saturated_sites(sites: Sequence[_Site]) -> Iterator[Failure]:
    """Yield the sites where most predictions are all but certain.

    A model that is sure at every site, and right wherever it is sure, has only had an easy task.
    """
    certain = [saturated(site.predicted) for site in sites]
    sure_everywhere = all(own.mean() > 0.25 for own in certain)
    for site, own in zip(sites, certain, strict=True):
        wrong = own & (site.predicted.argmax(1) != site.truth)
        if own.mean() > 0.5 and (wrong.any() or not sure_everywhere):
            detail = f"are saturated, with {own.sum()} of {len(own)} within {SATURATED:g} of certainty"
            yield Failure(site.name, "saturated", detail)


def unlikeness(rows: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Return one minus each row's correlation with `typical`: 0 is the same picture, and 1 no relation."""
    rows, typical = rows - rows.mean(1, keepdims=True), typical - typical.mean()
    return 1 - rows @ typical / (np.linalg.norm(rows, axis=1) * np.linalg.norm(typical)).clip(1e-12)


def usual_limit(distances: np.ndarray) -> float:
    """Return the distance from which a scan is unusual. It is found from their roots, which are nearly symmetric."""
    roots = np.sqrt(distances.clip(0))
    middle = np.median(roots)
    median_deviation = np.median(np.abs(roots - middle))
    return float(max(middle + _SPREADS * 1.4826 * median_deviation, 1.25 * middle, 1e-6) ** 2)
