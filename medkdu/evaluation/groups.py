"""Groups of scans, such as sites and subjects: folds that keep each group whole, and values centred within each.

Folds depend on the groups' names and sizes, never on labels.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd


def assign_folds(groups: Iterable[str], k: int | None) -> dict[str, int]:
    """Map each group to a fold: the largest first, each to the smallest fold so far. With `None`, each has its own."""
    sizes = Counter(map(str, groups))
    if k is None or k >= len(sizes):
        return {group: fold for fold, group in enumerate(sorted(sizes))}
    loads = [0] * k
    folds = {}
    for group in sorted(sizes, key=lambda group: (-sizes[group], group)):
        folds[group] = loads.index(min(loads))
        loads[folds[group]] += sizes[group]
    return dict(sorted(folds.items()))


def deal_subjects(subjects: Iterable[str], sites: Iterable[str], k: int) -> dict[str, int]:
    """Map each subject to a fold. Each site's subjects are shuffled by a hash of their ids, and dealt in turn."""
    homes = dict(zip(subjects, sites, strict=True))
    order = sorted(homes, key=lambda subject: (homes[subject], hashlib.sha256(subject.encode()).digest()))
    return dict(sorted((subject, at % k) for at, subject in enumerate(order)))


def first_of_each(groups: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return those of the rows in `order` that are the first of their group there, such as one scan of each person."""
    return order[np.sort(np.unique(groups[order], return_index=True)[1])]


def centre_within(values: np.ndarray, *groups: np.ndarray) -> np.ndarray:
    """Subtract from each row of `values` the mean of the rows that share all its `groups`."""
    table = pd.DataFrame(values)
    return (table - table.groupby(list(groups)).transform("mean")).to_numpy().reshape(values.shape)
