"""Each site's score, and how far each subject moves it.

A *cell* is the scans of one site that one fold's model predicted. AUC and r compare predictions with each other, and
do so only inside a cell. Across folds they would compare different models, each of which was trained on the other's
labels, and that biases them downward.

A *member* is one subject's scans at one site. It is what the jackknife leaves out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from medkdu.evaluation.metrics import ranked_classes


@dataclass(frozen=True)
class Units:
    """Each scan's site, subject and fold."""

    sites: np.ndarray
    subjects: np.ndarray
    folds: np.ndarray

    @cached_property
    def site_names(self) -> list[str]:
        return np.unique(self.sites).tolist()

    @cached_property
    def site_of_scan(self) -> np.ndarray:
        return np.unique(self.sites, return_inverse=True)[1]

    @cached_property
    def subject_of_scan(self) -> np.ndarray:
        return np.unique(self.subjects, return_inverse=True)[1]

    @cached_property
    def cell_of_scan(self) -> np.ndarray:
        return _numbered(self.site_of_scan, self.folds)

    @cached_property
    def member_of_scan(self) -> np.ndarray:
        return _numbered(self.cell_of_scan, self.subject_of_scan)

    @cached_property
    def first_scan_of_member(self) -> np.ndarray:
        return np.unique(self.member_of_scan, return_index=True)[1]

    @cached_property
    def site_of_member(self) -> np.ndarray:
        return self.site_of_scan[self.first_scan_of_member]

    @cached_property
    def cell_of_member(self) -> np.ndarray:
        return self.cell_of_scan[self.first_scan_of_member]

    @cached_property
    def as_one_site(self) -> "Units":
        """The same cells and members, all at one site."""
        return Units(np.zeros(len(self.sites), str), self.subjects, self.cell_of_scan)

    def sum_by_member(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Add up `values`, which has one number for each scan in the mask `rows`."""
        return np.bincount(self.member_of_scan[rows], values, len(self.first_scan_of_member))

    def sum_by_site(self, values: np.ndarray) -> np.ndarray:
        """Add up one number for each member."""
        return np.bincount(self.site_of_member, values, len(self.site_names))


@dataclass(frozen=True)
class SiteScores:
    """One model's scores for one target and metric.

    Attributes:
        values: Each site's score, or NaN where it has none.
        sizes: How much each site can tell, which is its weight in a mean over sites: its number of subjects, or for
            an AUC n₁n₀ / (n₁ + n₀) of its two classes' numbers. It is 0 where there is no score.
        deviations: Each member's part in the error of its site's score. Their squares add up to its variance.
        weights: Each member's share of its site's score. It follows from the labels, and not from the predictions.
        assumed: Each site's variance if one subject's score had a variance of 1, or for an MAE its scale's square.
        biases: How far each site's score is expected to lie from its value in a large sample.
        pooled: For r, the score of all cells as if they were one site's.
    """

    values: np.ndarray
    sizes: np.ndarray
    deviations: np.ndarray
    weights: np.ndarray
    assumed: np.ndarray
    biases: np.ndarray
    pooled: "SiteScores | None" = None

    @classmethod
    def of_ratio(
        cls, units: Units, totals: np.ndarray, counts: np.ndarray, sizes: np.ndarray, members_in_each: int = 1
    ) -> Self:
        """Score each site by its members' `totals` over their `counts`.

        What is counted is scans, which have one member in each, or pairs of scans, which have two.
        """
        sites = units.site_of_member
        site_counts = units.sum_by_site(counts)
        values = _divided(units.sum_by_site(totals), site_counts, np.nan)
        weights = members_in_each * _divided(counts, site_counts[sites], 0)
        residuals = weights * np.nan_to_num(_divided(totals, counts, 0) - values[sites])
        deviations = _divided(residuals, np.sqrt((1 - weights).clip(0)), 0)

        # Without a site's only patient the site has no score, so the jackknife holds it against the other sites.
        alone = weights > 1 - 1e-9
        if np.count_nonzero(sizes) > 1:
            from_mean = between_sites(values, sizes / sizes.sum())
            deviations[alone] = (from_mean / np.sqrt(units.sum_by_site(alone).clip(1)))[sites[alone]]
        return cls(values, sizes, deviations, weights, units.sum_by_site(weights**2), np.zeros(len(values)))


@dataclass(frozen=True)
class ClassScores:
    """The AUC of each of several classes against the rest."""

    by_class: list[SiteScores]

    @cached_property
    def values(self) -> np.ndarray:
        """Each site's mean over the classes that it holds, or NaN where it has no score."""
        values = np.array([scores.values for scores in self.by_class])
        return _divided(np.nansum(values, axis=0), np.count_nonzero(~np.isnan(values), axis=0), np.nan)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.mean([scores.sizes for scores in self.by_class], axis=0)


Scores = SiteScores | ClassScores


def score_sites(metric: str, truth: np.ndarray, predicted: np.ndarray, units: Units) -> Scores:
    """Score each site. Scans whose `truth` is NaN are left out."""
    known = ~np.isnan(truth)
    return _SCORERS[metric](truth[known], predicted[known], known, units)


def between_sites(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return how far each site lies from the weighted mean, allowing for its own pull on that mean."""
    values = np.nan_to_num(values)
    return _divided(values - shares @ values, np.sqrt(1 - shares), 0) * (shares > 0)


def _mean_of_scans(values: np.ndarray, known: np.ndarray, units: Units) -> SiteScores:
    totals = units.sum_by_member(values, known)
    counts = units.sum_by_member(np.ones(len(values)), known)
    return SiteScores.of_ratio(units, totals, counts, units.sum_by_site(counts > 0))


def _accuracy(truth: np.ndarray, predicted: np.ndarray, known: np.ndarray, units: Units) -> SiteScores:
    return _mean_of_scans(predicted.argmax(1) == truth, known, units)


def _mae(truth: np.ndarray, predicted: np.ndarray, known: np.ndarray, units: Units) -> SiteScores:
    scores = _mean_of_scans(np.abs(predicted - truth), known, units)
    return replace(scores, assumed=scores.assumed * _error_scale(predicted - truth, scores, known, units) ** 2)


def _error_scale(errors: np.ndarray, mae: SiteScores, known: np.ndarray, units: Units) -> np.ndarray:
    """Return each site's MAE, or less where its errors share an offset, which adds to the MAE and not to its variance.

    With long tails, an error's variance is 1.8 times that of its absolute value. Under an offset the two are equal.
    """
    sites = units.site_of_scan[known]
    scans = np.bincount(sites, minlength=len(mae.values))
    spread = _divided(np.bincount(sites, np.abs(_centred_exactly(errors, sites)), len(scans)), scans, 0)
    # A few subjects' errors can lie close by chance, and equal ones say nothing of the spread.
    caution = _divided(mae.sizes + 2, mae.sizes - 1, 0)
    bound = spread * np.sqrt(1.8 * caution)
    return np.minimum(np.nan_to_num(mae.values), np.where(bound > 0, bound, np.inf))


def _auc(truth: np.ndarray, predicted: np.ndarray, known: np.ndarray, units: Units) -> Scores:
    labels = ranked_classes(truth, predicted)
    classes = [_one_against_the_rest(truth == label, predicted[:, label], known, units) for label in labels]
    return classes[0] if len(classes) == 1 else ClassScores(classes)


def _one_against_the_rest(positive: np.ndarray, scores: np.ndarray, known: np.ndarray, units: Units) -> SiteScores:
    """Return one class's AUC. A person whose class changes between visits is not paired with themselves."""
    ranks = np.unique(scores, return_inverse=True)[1]
    in_cell = _wins_and_pairs(positive, ranks, units.cell_of_scan[known])
    in_member = _wins_and_pairs(positive, ranks, units.member_of_scan[known])
    wins, pairs = in_cell - in_member
    cases = units.sum_by_site(units.sum_by_member(pairs * positive, known) > 0)
    controls = units.sum_by_site(units.sum_by_member(pairs * ~positive, known) > 0)
    sizes = _divided(cases * controls, cases + controls, 0)
    return SiteScores.of_ratio(units, units.sum_by_member(wins, known), units.sum_by_member(pairs, known), sizes, 2)


def _wins_and_pairs(positive: np.ndarray, ranks: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Pair each scan with every scan of the other class in its group. Return the pairs in the right order, and all."""
    starts = groups * len(ranks)
    keys = starts + ranks
    counted = np.zeros((2, len(ranks)))
    for label in (False, True):
        own = positive == label
        others = np.sort(keys[~own])
        first = np.searchsorted(others, starts[own])
        pairs = np.searchsorted(others, starts[own] + len(ranks)) - first
        # A tie counts as half.
        below = (np.searchsorted(others, keys[own], "left") + np.searchsorted(others, keys[own], "right")) / 2 - first
        counted[0, own] = below if label else pairs - below
        counted[1, own] = pairs
    return counted


def _correlation_and_pooled(truth: np.ndarray, predicted: np.ndarray, known: np.ndarray, units: Units) -> SiteScores:
    pooled = _correlation(truth, predicted, known, units.as_one_site)
    return replace(_correlation(truth, predicted, known, units), pooled=pooled)


def _correlation(truth: np.ndarray, predicted: np.ndarray, known: np.ndarray, units: Units) -> SiteScores:
    """Return Pearson's r of each whole site, once each cell's means are taken out."""
    sites, cells = units.site_of_member, units.cell_of_member
    scans = units.sum_by_member(np.ones(len(truth)), known)
    # A cell of one subject compares nobody.
    members_of_cell = np.bincount(cells, scans > 0)[cells]
    used = (scans > 0) & (members_of_cell > 1)
    scans = scans * used
    rows = used[units.member_of_scan[known]]
    x = _centred_exactly(truth, units.cell_of_scan[known]) * rows
    y = _centred_exactly(predicted.astype(float), units.cell_of_scan[known]) * rows
    other_scans = np.bincount(cells, scans)[cells] - scans

    def products(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each site's sum of a × b, and that sum without each member, whose cell is centred anew."""
        own = units.sum_by_member(a * b, known)
        whole = units.sum_by_site(own)
        recentring = _divided(units.sum_by_member(a, known) * units.sum_by_member(b, known), other_scans, 0)
        without = whole[sites] - own - recentring
        return whole, np.where(np.abs(without) > 1e-9 * np.abs(whole[sites]), without, 0)

    xx, xx_without = products(x, x)
    yy, yy_without = products(y, y)
    xy, xy_without = products(x, y)
    values = _divided(xy, np.sqrt(xx * yy), 0).clip(-1, 1)
    left_out = _divided(xy_without, np.sqrt((xx_without * yy_without).clip(0)), 0).clip(-1, 1)

    members = units.sum_by_site(used)
    freedom = members - units.sum_by_site(_divided(used, members_of_cell, 0)).round()
    scored = (freedom >= 2) & (xx > 0)
    used &= scored[sites]
    mean_left_out = _divided(units.sum_by_site(left_out * used), members, 0)
    weights = _divided(scans * used, units.sum_by_site(scans)[sites], 0)
    return SiteScores(
        values=np.where(scored, values, np.nan),
        sizes=members * scored,
        deviations=(mean_left_out[sites] - left_out) * np.sqrt(1 - weights) * used,
        weights=weights,
        assumed=units.sum_by_site(weights**2) * _divided(members, freedom, 0),
        biases=(members - 1) * (mean_left_out - values) * scored,
    )


_SCORERS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray, Units], Scores]] = {
    "auc": _auc,
    "accuracy": _accuracy,
    "mae": _mae,
    "r": _correlation_and_pooled,
}


def _centred_exactly(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Subtract each cell's mean. Unlike in `centre_within`, the result is 0 where only rounding error is left."""
    means = _divided(np.bincount(cells, values), np.bincount(cells), 0)
    centred = values - means[cells]
    return np.where(np.abs(centred) > 1e-12 * np.abs(values), centred, 0)


def _numbered(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of some columns of integers, from 0."""
    keys = np.ravel_multi_index(columns, [column.max(initial=0) + 1 for column in columns])
    return np.unique(keys, return_inverse=True)[1]


def _divided(top: np.ndarray, bottom: np.ndarray, otherwise: float) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(np.shape(top), otherwise, float), where=bottom > 0)
