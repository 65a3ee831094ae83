"""The score by which a penalty, a candidate or the saved model is chosen among the training scans.

It follows the scores that a report shows. An AUC is taken within sites. A value is judged by its whole error, since
most of a value such as age may lie between sites, and a constant would win within each.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_expit

from medkdu.evaluation.metrics import measure

# Only a constant escapes the errors of a failed scan, or of a site whose scans are on another scale, so they alone
# would flatten a probe. These limit what they count for, in standard deviations of the target: a scan's error, and
# how far a site's errors may exceed a constant's.
_LARGEST_ERROR = 4
_LARGEST_EXCESS = 0.5


@dataclass(frozen=True)
class Merit:
    """Judges predictions for some of the training scans, whose `truth` and `sites` it holds.

    Its methods take the mask of one inner fold's rows, and for those values (n,) or log odds (n, classes).
    """

    truth: np.ndarray
    sites: np.ndarray
    metric: str

    def __call__(self, held: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
        """Return the skill, and the plain fit that breaks ties. Both add up over folds, and higher is better."""
        truth = self.truth[held]
        if predicted.ndim == 1:
            limited = self.limited_errors(held, predicted) / self._spread
            whole = (predicted - truth) / self._spread
            return -(limited @ limited), -(whole @ whole)

        skill = 0.0
        weights = self._weights[held]
        for rows in _each_site(self.sites[held]):
            skill += np.nan_to_num(measure(self.metric, truth[rows], predicted[rows])) * weights[rows].sum()
        log_likelihoods = log_expit(predicted[np.arange(len(truth)), truth.astype(int)])
        return skill, log_likelihoods.clip(np.log(1e-12)).sum()

    def limited_errors(self, held: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the errors of values, with those of a failed scan or site scaled down."""
        errors = ((predicted - self.truth[held]) / self._spread).clip(-_LARGEST_ERROR, _LARGEST_ERROR)
        of_a_constant = (self.truth[held] - self.truth.mean()) / self._spread
        for rows in _each_site(self.sites[held]):
            # One large error more is allowed, so that a site of a few scans is not limited by chance.
            most = np.square(of_a_constant[rows]).sum() + rows.sum() * _LARGEST_EXCESS**2 + _LARGEST_ERROR**2
            errors[rows] *= np.sqrt(most / max(most, np.square(errors[rows]).sum()))
        return errors * self._spread

    @cached_property
    def _spread(self) -> float:
        return float(self.truth.std()) or 1.0

    @cached_property
    def _weights(self) -> np.ndarray:
        """What each scan counts for. For an AUC, a site then counts by its class counts, as in the headline."""
        weights = np.ones(len(self.truth))
        if self.metric == "auc":
            for rows in _each_site(self.sites):
                shares = np.unique(self.truth[rows], return_counts=True)[1] / rows.sum()
                weights[rows] = 1 - shares @ shares
        return weights / (weights.mean() or 1)


def _each_site(sites: np.ndarray) -> Iterator[np.ndarray]:
    return (sites == site for site in np.unique(sites))
