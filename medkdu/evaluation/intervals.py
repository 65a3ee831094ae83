"""Averages scores over sites, targets, seeds and draws, and gives them 95% intervals and p-values.

Those hold in small samples, and are None where there are too few subjects to tell. docs/method.md explains the
method, and benchmarks/coverage.py measures how often it covers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv, gammaincinv, ndtr, ndtri, stdtrit

from medkdu.evaluation.jackknife import ClassScores, Scores, SiteScores, Units, between_sites

Interval = list[float]

# With fewer degrees of freedom than this, there are too few subjects to tell.
LEAST_FREEDOM = 5
FEWEST_SITES = 5
# Where one or two large sites carry the mean, the others say little about hospitals.
_FEWEST_SITES_IN_EFFECT = 3
_TAIL = 0.025
_SMALLEST_P = 1e-12
# The observed variance is averaged with that of this many subjects whose errors have long tails.
_LONG_TAILED_SUBJECTS = 40
# The variance of such an absolute error, over its squared mean. For normal errors it is 0.57, and for Laplace's 1.
_LONG_TAILED_ERROR = 1.25
_MAE_INFLATION = 1.5
# A few hospitals can agree by chance. Their scores are taken to differ at least as those of so many subjects would.
_SUBJECTS_LIKE_A_SITE = {"auc": 15, "accuracy": 15, "r": 15, "mae": 6}
_RANGES = {"auc": (0, 1), "accuracy": (0, 1), "r": (-1, 1), "mae": (0, np.inf), None: (-np.inf, np.inf)}


@dataclass(frozen=True)
class Estimate:
    """One score, with all that its interval needs.

    Attributes:
        deviations: Each subject's part in the score's error. Their squares add up to its variance, and their products
            with another score's to the covariance of the two.
        weights: Each subject's share of the score.
        assumed: The variance if one subject's score had a variance of 1, or for an MAE their site's squared scale.
        bias: How far the score is expected to lie from its value in a large sample.
        cross_validated: The scored subjects also trained the models of each other's folds.
        by_draw: The score for each draw of labelled subjects, if it is a mean over such draws.
        pooled: For a mean of several sites' r, the r of all their cells together.
        site_size: The weighted harmonic mean of the sites' numbers of subjects, where there is a `pooled`.
    """

    metric: str
    value: float
    deviations: np.ndarray
    weights: np.ndarray
    assumed: float
    bias: float
    cross_validated: bool
    by_draw: tuple[float, ...] = ()
    pooled: "Estimate | None" = None
    site_size: float = np.inf

    @cached_property
    def freedom(self) -> float:
        """Satterthwaite's degrees of freedom: about the number of subjects that the score rests on.

        Those of a rare class and those with many scans weigh more, and so there are in effect fewer.
        """
        squares = self.weights**2
        return float(squares.sum() ** 2 / (squares**2).sum()) - 1


class SiteParts(NamedTuple):
    """Each site's part in a mean over sites. A mean of such means has the mean of their parts.

    Attributes:
        shares: Its weight. They add up to 1.
        deviations: Its part in the error, if the sites are a sample of hospitals.
        unweighted: Its part in the plain mean, in which every site counts equally.
    """

    shares: np.ndarray
    deviations: np.ndarray
    unweighted: np.ndarray


def site_parts(scores: Scores) -> SiteParts:
    if isinstance(scores, ClassScores):
        return mean_parts([site_parts(each) for each in scores.by_class if each.sizes.any()])
    shares = scores.sizes / scores.sizes.sum()
    unweighted = np.nan_to_num(scores.values) / np.count_nonzero(shares)
    return SiteParts(shares, shares * between_sites(scores.values, shares), unweighted)


def mean_parts(parts: Sequence[SiteParts]) -> SiteParts:
    return SiteParts(*np.mean(parts, axis=0))


def over_sites(metric: str, scores: Scores, units: Units, sites: Sequence[int]) -> Estimate:
    """Average the sites with these numbers that have a score. Each counts by how much it can tell."""
    if isinstance(scores, ClassScores):
        return _over_classes(scores, units, sites)
    sizes = scores.sizes * (np.bincount(sites, minlength=len(scores.values)) > 0)
    shares = sizes / sizes.sum()
    estimate = _mean_of_sites(metric, scores, units, shares)
    if scores.pooled is None or np.count_nonzero(shares) == 1:
        return estimate
    pooled = _mean_of_sites(metric, scores.pooled, units.as_one_site, np.ones(1))
    return replace(
        estimate,
        pooled=replace(pooled, cross_validated=estimate.cross_validated),
        site_size=float(1 / (shares @ scores.assumed)),
    )


def _over_classes(scores: ClassScores, units: Units, sites: Sequence[int]) -> Estimate:
    """Average each class over the sites that hold it, and then the classes, so that a rare one counts in full."""
    held = [each for each in scores.by_class if not np.isnan(each.values[sites]).all()]
    mean = over_seeds([over_sites("auc", each, units, sites) for each in held])
    # The classes' AUCs go together: those of two classes are one figure.
    return replace(mean, assumed=mean.assumed / max(len(held) - 1, 1))


def _mean_of_sites(metric: str, scores: SiteScores, units: Units, shares: np.ndarray) -> Estimate:
    chosen = shares > 0
    share_of_member = shares[units.site_of_member]
    subjects = units.subject_of_scan[units.first_scan_of_member]
    folds = units.folds[units.first_scan_of_member][scores.weights * share_of_member > 0]
    return Estimate(
        metric=metric,
        value=float(np.average(scores.values[chosen], weights=shares[chosen])),
        deviations=np.bincount(subjects, scores.deviations * share_of_member),
        weights=np.bincount(subjects, scores.weights * share_of_member),
        assumed=float(shares**2 @ scores.assumed),
        bias=float(shares @ scores.biases),
        cross_validated=bool(np.ptp(folds) > 0),
    )


def over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Average scores of one target on the same subjects."""
    if len(estimates) == 1:
        return estimates[0]
    pooled = None
    if any(each.pooled for each in estimates):
        pooled = over_seeds([each.pooled or each for each in estimates])
    return Estimate(
        metric=estimates[0].metric,
        value=float(np.mean([each.value for each in estimates])),
        deviations=np.mean([each.deviations for each in estimates], axis=0),
        weights=np.mean([each.weights for each in estimates], axis=0),
        assumed=float(np.mean([each.assumed for each in estimates])),
        bias=float(np.mean([each.bias for each in estimates])),
        cross_validated=any(each.cross_validated for each in estimates),
        by_draw=tuple(np.mean([each.by_draw for each in estimates], axis=0).tolist()),
        pooled=pooled,
        site_size=min(each.site_size for each in estimates),
    )


def over_draws(estimates: Sequence[Estimate]) -> Estimate:
    """Average scores that differ in which training subjects had a label."""
    if len(estimates) == 1:
        return estimates[0]
    return replace(over_seeds(estimates), by_draw=tuple(each.value for each in estimates))


def over_targets(estimates: Sequence[Estimate]) -> Estimate:
    """Average scores of different targets. How far the targets go together shows in the subjects' deviations."""
    mean = over_seeds(estimates)
    return replace(mean, assumed=mean.assumed / len(estimates))


def has_enough_subjects(estimate: Estimate) -> bool:
    """Say whether there are enough subjects for an interval. It depends on the labels, and not on the predictions."""
    return estimate.freedom >= LEAST_FREEDOM - 1e-9


def interval(estimate: Estimate) -> Interval | None:
    """Cover the score that these models would have on all people like these, at these sites."""
    if not has_enough_subjects(estimate):
        return None
    low, high = _limits(estimate, _TAIL)
    return _with_draws(estimate.value, low, high, estimate.by_draw, _TAIL, estimate.metric)


def interval_over_sites(estimate: Estimate, parts: SiteParts, sites: int) -> Interval | None:
    """Cover the weighted mean score at all hospitals like these."""
    within = interval(estimate)
    sites_in_effect = 1 / (parts.shares @ parts.shares)
    if within is None or sites < FEWEST_SITES or sites_in_effect < _FEWEST_SITES_IN_EFFECT:
        return None
    between_sites = 1 / (_SUBJECTS_LIKE_A_SITE[estimate.metric] * sites_in_effect)
    if estimate.metric == "mae":
        between_sites *= estimate.value**2
    sample_of_sites = replace(
        estimate, deviations=parts.deviations, weights=parts.shares, assumed=estimate.assumed + between_sites
    )
    low, high = _limits(sample_of_sites, _TAIL)
    low, high = _with_draws(estimate.value, low, high, estimate.by_draw, _TAIL, estimate.metric)
    return [min(low, within[0]), max(high, within[1])]


def difference_interval(first: Estimate, second: Estimate, tail: float = _TAIL) -> Interval | None:
    """Cover `first` minus `second`, which are scored on the same subjects.

    It is Zou and Donner's method of variance estimates recovery (MOVER). The distances from each score to its own
    limits are added as standard errors are, so the skew of a score near its ceiling carries over to the difference.
    """
    if not has_enough_subjects(first):
        return None
    correlation = _correlation(first, second)

    def combined(a: float, b: float) -> float:
        return float(np.sqrt(max(a**2 + b**2 - 2 * correlation * a * b, 0)))

    first_low, first_high = _limits(first, tail)
    second_low, second_high = _limits(second, tail)
    difference = first.value - second.value
    low = difference - combined(first.value - first_low, second_high - second.value)
    high = difference + combined(first_high - first.value, second.value - second_low)
    by_draw = np.subtract(first.by_draw or first.value, second.by_draw or second.value)
    return _with_draws(difference, low, high, np.atleast_1d(by_draw).tolist(), tail)


def p_value(first: Estimate, second: Estimate) -> float | None:
    """Return the two-sided level at which the interval of the difference just reaches 0, so the two always agree."""
    if not has_enough_subjects(first):
        return None

    def clearance(z: float) -> float:
        limits = difference_interval(first, second, float(ndtr(-z)))
        assert limits is not None
        return max(limits[0], -limits[1])

    largest_z = float(-ndtri(_SMALLEST_P / 2))
    if clearance(0) <= 0:
        return 1.0
    if clearance(largest_z) >= 0:
        return _SMALLEST_P
    return float(2 * ndtr(-brentq(clearance, 0, largest_z, xtol=1e-6)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values so that the chance of any false finding among them stays at the level."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[order.argsort()].tolist()


def _correlation(first: Estimate, second: Estimate) -> float:
    """Return the correlation of two scores' errors, shrunk since a few subjects can agree perfectly by chance."""
    lengths = np.linalg.norm(first.deviations) * np.linalg.norm(second.deviations)
    if lengths == 0:
        return 0.0
    observed = float(first.deviations @ second.deviations / lengths)
    return min(observed, observed * first.freedom / (first.freedom + 2))


def _inflation(estimate: Estimate) -> float:
    """Return the factor by which cross-validation can raise a score's variance.

    A subject's luck counts twice there: where they are scored, and in the training of the other folds' models. That
    doubles the variance of a score whose models learned only noise, and fades as they learn the signal.
    """
    if not estimate.cross_validated:
        return 1.0
    if estimate.metric == "mae":
        return _MAE_INFLATION
    skill = estimate.value if estimate.metric == "r" else 2 * estimate.value - 1
    return 2 - max(skill, 0) ** 2


def _limits(estimate: Estimate, tail: float) -> tuple[float, float]:
    """Return the limits that leave `tail` on each side. The variance is at least what is usual for such a score."""
    # Student's t enters as a larger variance, as in Korn and Graubard's interval.
    small_sample = 1.0 if tail >= 0.5 else (stdtrit(estimate.freedom, tail) / ndtri(tail)) ** 2
    factor = float(small_sample * _inflation(estimate))
    observed = float(estimate.deviations @ estimate.deviations)
    low, high = _LIMITS[estimate.metric](estimate, observed, factor, tail)
    if estimate.pooled is not None:
        # Most small sites hold none of the rare scans that decide r, such as failed ones. All sites together do.
        pooled_low, pooled_high = _limits(estimate.pooled, tail)
        smallness = min(_LONG_TAILED_SUBJECTS / estimate.site_size, 1)
        low -= smallness * max(low - pooled_low, 0)
        high += smallness * max(pooled_high - high, 0)
    return min(float(low), estimate.value), max(float(high), estimate.value)


def _accuracy_limits(estimate: Estimate, observed: float, factor: float, tail: float) -> tuple[float, float]:
    """Return Clopper and Pearson's limits."""
    value = estimate.value
    tosses = _coin_tosses(value, observed, 1 / estimate.assumed) / factor
    hits, misses = value * tosses, (1 - value) * tosses
    low = betaincinv(hits, misses + 1, tail) if value > 0 else 0
    high = 1 - betaincinv(misses, hits + 1, tail) if value < 1 else 1
    return low, high


def _auc_limits(estimate: Estimate, observed: float, factor: float, tail: float) -> tuple[float, float]:
    """Return Wilson's limits, which stay open at an AUC of 1."""
    value = estimate.value
    # A subject's share of pairs in the right order varies this much less than a coin does (Hanley and McNeil).
    steadiness = ((1 - value) / (2 - value) + value / (1 + value)) / 2
    tosses = _coin_tosses(value, observed, 1 / (steadiness * estimate.assumed))
    # A high AUC has a long tail where a few patients look healthy.
    long_tailed = (1 / 3 + (value - 0.5) ** 2) * estimate.assumed
    tosses = 1 / (factor * _with_long_tails(estimate, 1 / tosses, long_tailed))
    pull = ndtri(tail) ** 2 / tosses
    centre = (value + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    return max(centre - reach, 0), min(centre + reach, 1)


def _correlation_limits(estimate: Estimate, observed: float, factor: float, tail: float) -> tuple[float, float]:
    """Return Fisher's limits. Small sites bias r however many there are, so the limits reach out by that much."""
    value = float(np.clip(estimate.value, -1 + 1e-9, 1 - 1e-9))
    variance = max(estimate.assumed, observed / (1 - value**2) ** 2)
    # Long tails change the variance of r only as far as there is a correlation.
    variance = _with_long_tails(estimate, variance, estimate.assumed * (1 + 4 * value**2))
    reach = -ndtri(tail) * np.sqrt(variance * factor)
    low = np.tanh(np.arctanh(value) - reach) - max(estimate.bias, 0)
    high = np.tanh(np.arctanh(value) + reach) - min(estimate.bias, 0)
    return max(low, -1), min(high, 1)


def _mae_limits(estimate: Estimate, observed: float, factor: float, tail: float) -> tuple[float, float]:
    """Return the limits for the mean of a gamma distribution."""
    value = estimate.value
    if value == 0:
        return 0, 0
    shape = value**2 / (factor * _with_long_tails(estimate, observed, _LONG_TAILED_ERROR * estimate.assumed))
    return value * shape / gammaincinv(shape, 1 - tail), value * shape / max(gammaincinv(shape, tail), 1e-100)


_LIMITS = {"auc": _auc_limits, "accuracy": _accuracy_limits, "r": _correlation_limits, "mae": _mae_limits}


def _coin_tosses(share: float, observed: float, most: float) -> float:
    """Return the number of tosses whose share of heads has the observed variance."""
    if observed > 0 and 0 < share < 1:
        return min(most, share * (1 - share) / observed)
    return most


def _with_long_tails(estimate: Estimate, observed: float, long_tailed: float) -> float:
    """Raise a variance toward that of errors with long tails, which a small sample often misses."""
    trust = estimate.freedom / (estimate.freedom + _LONG_TAILED_SUBJECTS)
    return max(observed, trust * observed + (1 - trust) * long_tailed)


def _with_draws(
    value: float, low: float, high: float, by_draw: Sequence[float], tail: float, metric: str | None = None
) -> Interval:
    """Widen limits by the uncertainty of a mean over draws of the labelled subjects."""
    if len(by_draw) < 2:
        return [low, high]
    reach = -stdtrit(len(by_draw) - 1, tail) * np.std(by_draw, ddof=1) / np.sqrt(len(by_draw))
    widened = [value - np.hypot(value - low, reach), value + np.hypot(high - value, reach)]
    return np.clip(widened, *_RANGES[metric]).tolist()
