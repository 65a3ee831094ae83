"""A permutation test of whether held-out predictions go with the truth within sites.

Whole people swap their labels, inside one site and fold, with others who have as many scans. That is the multi-level
block permutation of Winkler et al. (NeuroImage 123, 2015). No model is fitted again.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from medkdu.evaluation.groups import centre_within
from medkdu.evaluation.jackknife import Units, score_sites
from medkdu.evaluation.linear_models import row_blocks
from medkdu.evaluation.metrics import Target, ranked_classes
from medkdu.evaluation.scores import Record

PERMUTATIONS = 1999

# Takes scans, and the scans whose labels they are given. Returns what each then adds to the score.
Gain = Callable[[np.ndarray, np.ndarray], np.ndarray]


def permutation_test(target: Target, predicted: np.ndarray, units: Units) -> Record:
    """Return the one-sided p of the target's first metric, which is the share of permutations that score as high.

    In cross-validation, a fold's labels also trained the other folds' models, which doubles the variance of a score at
    chance. So `p` is taken against permuted scores that are spread by √2 there, and `p_unwidened` against them as they
    are.
    """
    known = target.known
    units = Units(units.sites[known], units.subjects[known], units.folds[known])
    truth, metric = target.values[known], target.metrics[0]
    gain = _GAINS[metric](truth, predicted[known], units)

    random = np.random.default_rng(0)
    observed, permuted = 0.0, np.zeros(PERMUTATIONS)
    for people in _exchangeable(units):
        observed += gain(people, people).sum()
        for some in row_blocks(PERMUTATIONS, people.size):
            orders = random.permuted(np.tile(np.arange(len(people)), (some.stop - some.start, 1)), axis=1)
            permuted[some] += gain(people, people[orders]).sum((1, 2))

    def p(scores: np.ndarray) -> float:
        return (1 + int(np.count_nonzero(scores >= observed - 1e-9))) / (1 + PERMUTATIONS)

    spread = np.sqrt(2) if np.ptp(units.folds) else 1
    widened = p(permuted.mean() + spread * (permuted - permuted.mean()))
    return {"metric": metric, "permutations": PERMUTATIONS, "p": max(widened, p(permuted)), "p_unwidened": p(permuted)}


def _exchangeable(units: Units) -> Iterator[np.ndarray]:
    """Yield each set of people who may swap their labels, as their scans' rows: (people, scans of each)."""
    scans = np.bincount(units.member_of_scan)[units.member_of_scan]
    rows = pd.Series(np.argsort(units.member_of_scan, kind="stable"))
    for _, own in rows.groupby([units.cell_of_scan[rows], scans[rows]]):
        yield own.to_numpy().reshape(-1, scans[own.iloc[0]])


def _site_factors(sizes: np.ndarray, divisors: np.ndarray, units: Units) -> np.ndarray:
    """Return, for each scan, its site's weight over that site's divisor."""
    factors = np.divide(sizes, sizes.sum() * divisors, out=np.zeros(len(sizes)), where=sizes * divisors > 0)
    return factors[units.site_of_scan]


def _auc_gain(truth: np.ndarray, predicted: np.ndarray, units: Units) -> Gain:
    """Return what each scan adds to an AUC.

    An AUC rises with the sum of the positive scans' ranks, and permuting leaves the number of pairs as it is.
    """
    gains = np.zeros(predicted.shape)
    for label in ranked_classes(truth, predicted):
        positive = truth == label
        sizes = score_sites("auc", positive.astype(float), np.zeros((len(truth), 2)), units).sizes
        controls = np.bincount(units.cell_of_scan, ~positive)[units.cell_of_scan]
        pairs = np.bincount(units.site_of_scan, positive * controls)
        ranks = pd.Series(predicted[:, label]).groupby(units.cell_of_scan).rank().to_numpy()
        gains[:, label] = centre_within(ranks, units.cell_of_scan) * _site_factors(sizes, pairs, units)
    labels = truth.astype(int)
    return lambda scans, labelled_as: gains[scans, labels[labelled_as]]


def _accuracy_gain(truth: np.ndarray, predicted: np.ndarray, units: Units) -> Gain:
    factors = _site_factors(np.bincount(units.site_of_member), np.bincount(units.site_of_scan), units)
    called = predicted.argmax(1)
    return lambda scans, labelled_as: factors[scans] * (called[scans] == truth[labelled_as])


def _correlation_gain(truth: np.ndarray, predicted: np.ndarray, units: Units) -> Gain:
    """Return what each scan adds to r. Permuting inside cells leaves a site's two variances as they are."""
    x = centre_within(truth, units.cell_of_scan)
    y = centre_within(predicted.astype(float), units.cell_of_scan)
    lengths = np.sqrt(np.bincount(units.site_of_scan, x**2) * np.bincount(units.site_of_scan, y**2))
    gains = y * _site_factors(score_sites("r", truth, predicted, units).sizes, lengths, units)
    return lambda scans, labelled_as: gains[scans] * x[labelled_as]


_GAINS = {"auc": _auc_gain, "accuracy": _accuracy_gain, "r": _correlation_gain}
