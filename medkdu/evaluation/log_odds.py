"""Predictions of classes are kept as each class's log odds against the rest.

Probabilities round to exactly 0 or 1 where a model is very sure, and scans would then tie that the model tells apart.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_expit, log_softmax, logit, logsumexp

# It stands for a probability of exactly 0 or 1, as of a class that a model has never seen.
CERTAIN = 1e8


def from_logits(logits: np.ndarray) -> np.ndarray:
    """Convert a softmax's inputs (n, classes)."""
    if logits.shape[1] == 2:
        margins = logits[:, 1].astype(float) - logits[:, 0]
        return np.column_stack([-margins, margins]).clip(-CERTAIN, CERTAIN)
    rows, likeliest = np.arange(len(logits)), logits.argmax(1)
    logs = log_softmax(logits.astype(float), axis=1)
    others = logs.copy()
    others[rows, likeliest] = -np.inf
    # log(1 - p) is exact for every class but the likeliest, whose p may have rounded to 1.
    rest = np.log1p(-np.exp(others))
    rest[rows, likeliest] = logsumexp(others, axis=1)
    return (logs - rest).clip(-CERTAIN, CERTAIN)


def from_outputs(outputs: np.ndarray) -> np.ndarray:
    """Turn a model's one column of values into (n,), or its logits into log odds."""
    return outputs[:, 0] if outputs.shape[1] == 1 else from_logits(outputs)


def to_outputs(predicted: np.ndarray) -> np.ndarray:
    """Undo `from_outputs`, up to a constant in each row of logits."""
    return predicted[:, None] if predicted.ndim == 1 else log_expit(predicted)


def from_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return logit(probabilities).clip(-CERTAIN, CERTAIN)


def of_mean_probability(members: Sequence[np.ndarray]) -> np.ndarray:
    """Return the log odds of an ensemble that averages its members' probabilities."""
    stacked = np.array(members)
    return logsumexp(log_expit(stacked), axis=0) - logsumexp(log_expit(-stacked), axis=0)
