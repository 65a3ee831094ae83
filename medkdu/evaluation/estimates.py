"""A score with all that its interval needs, and means of such scores over sites, targets, seeds and draws."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from medkdu.evaluation.jackknife import ClassScores, Scores, SiteScores, Units, between_sites


@dataclass(frozen=True)
class Estimate:
    """One score.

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
