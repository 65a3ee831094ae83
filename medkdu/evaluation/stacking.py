"""Weighs models against each other by what they predicted for training scans that they were not fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from medkdu.evaluation import log_odds
from medkdu.evaluation.groups import centre_within
from medkdu.evaluation.metrics import Merit
from medkdu.evaluation.probes import Probe, Trial, calibrate

# The weights are drawn toward each other as strongly as so many scans would draw them apart.
_SCANS_FOR_EQUAL_WEIGHTS = 5
# With so many scans, weights that gain one standard error over the first member alone count by half.
_SCANS_TO_TRUST_WEIGHTS = 100
_LARGEST_LOG_ODDS = 20


@dataclass(frozen=True)
class Stack:
    """A weighted sum of the members' values or logits. For two classes, `threshold` is a probability."""

    weights: np.ndarray
    bias: np.ndarray
    threshold: float = 0.5

    def decide(self, members: Sequence[np.ndarray]) -> np.ndarray:
        """Take each member's values or log odds, and return the stack's."""
        return log_odds.from_outputs(_weighted_outputs(self.weights, members) + self.bias)


def fit_stack(
    members: Sequence[np.ndarray],
    truth: np.ndarray,
    parts: np.ndarray,
    sites: np.ndarray,
    metric: str,
    are_independent: bool = False,
) -> Stack:
    """Fit a stack on the training rows that have a label.

    Args:
        members: For each, values (n,) or log odds (n, classes), from models that were fitted without those rows.
        parts: Each row's inner fold, or -1 where it has no such prediction.
        are_independent: The members see different things. So their weights for a value may add up to more than 1,
            and the first is not favoured.
    """
    tried = parts >= 0
    is_continuous = members[0].ndim == 1
    if is_continuous:
        # A member's offset at a held-out site is part of its error.
        merit = Merit(truth, sites, metric)
        mean = truth.mean()
        wanted = truth[tried] - mean
        predicted = [wanted + merit.limited_errors(tried, each[tried]) for each in members]
        weights = _weights(predicted, wanted, favours_first=not are_independent)
        # Each member has been shrunk as far as it should be, so their sum is shrunk no further. A weight above 1 fits
        # the inner folds' predictions better, and would magnify a new site's offset.
        weights = weights.clip(max=1) if are_independent and weights.sum() > 1 else weights / weights.sum()
        # Each member is right on average for its training scans, and so is this sum.
        return Stack(weights, np.array([(1 - weights.sum()) * mean]))

    classes = members[0].shape[1]
    # An AUC compares scans only within one site and fold.
    cells = [parts[tried], sites[tried]]
    bounded = [each[tried].clip(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS) for each in members]
    one_hot = np.eye(classes)[truth[tried].astype(int)]
    centred = [centre_within(each, *cells) for each in bounded]
    weights = _weights(centred, centre_within(one_hot, *cells), favours_first=not are_independent)
    weights = weights / weights.sum()

    logits = _weighted_outputs(weights, members)
    unchanged = Probe(np.zeros(classes), np.ones(classes), np.eye(classes), np.zeros(classes), 0.0)
    trials = [Trial(unchanged, parts == part, logits[parts == part]) for part in np.unique(parts[tried])]
    calibrated = calibrate(unchanged, trials, truth, sites, metric)
    return Stack(calibrated.weight[0, 0] * weights, calibrated.bias, calibrated.threshold)


def _weighted_outputs(weights: np.ndarray, members: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a row without a prediction is NaN
        return np.tensordot(weights, [log_odds.to_outputs(each) for each in members], 1)


def _weights(members: Sequence[np.ndarray], truth: np.ndarray, favours_first: bool) -> np.ndarray:
    """Return the non-negative least-squares weights of centred members."""
    count = len(members)
    equal = np.full(count, 1 / count)
    if not len(truth):
        return equal
    design = np.column_stack([each.ravel() for each in members])
    variance = np.square(design).sum() / (len(truth) * count)
    if variance < 1e-20:
        return equal
    toward_equal = np.sqrt(_SCANS_FOR_EQUAL_WEIGHTS * variance) * (np.eye(count) - equal)
    weights = nnls(np.vstack([design, toward_equal]), np.append(truth, np.zeros(count)))[0]
    if weights.sum() <= 1e-9:
        return equal
    return _toward_the_first(weights, members, truth) if favours_first else weights


def _toward_the_first(weights: np.ndarray, members: Sequence[np.ndarray], truth: np.ndarray) -> np.ndarray:
    """Give the first member more of the weight, the fewer the scans are and the less they show the others to add.

    A few dozen scans cannot tell a fair member from a good one, and their weights lose more than they gain.
    """
    alone = np.eye(len(weights))[0] * weights.sum()
    errors = [np.square(np.tensordot(each, members, 1) - truth).reshape(len(truth), -1) for each in (alone, weights)]
    gains = (errors[0] - errors[1]).sum(1)
    standard_errors = max(0, gains.mean()) * np.sqrt(len(gains)) / (gains.std() or np.inf)
    pull = 1 / (1 + (standard_errors * len(gains) / _SCANS_TO_TRUST_WEIGHTS) ** 2)
    # A large gain is believed however few the scans are.
    pull *= min(1, errors[1].sum() / (errors[0].sum() or 1)) ** 3
    return pull * alone + (1 - pull) * weights
