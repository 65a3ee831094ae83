"""Folds of whole sites or subjects. They depend on names and sizes, never on labels."""

import hashlib
from collections import Counter
from collections.abc import Iterable


def assign_folds(groups: Iterable[str], k: int | None) -> dict[str, int]:
    """Group -> fold. Largest first, each to the smallest fold so far. `None` gives each its own."""
    sizes = Counter(map(str, groups))
    if k is None or k >= len(sizes):
        return {group: fold for fold, group in enumerate(sorted(sizes))}
    loads, folds = [0] * k, {}
    for group in sorted(sizes, key=lambda group: (-sizes[group], group)):
        folds[group] = loads.index(min(loads))
        loads[folds[group]] += sizes[group]
    return dict(sorted(folds.items()))


def deal_subjects(subjects: Iterable[str], sites: Iterable[str], k: int) -> dict[str, int]:
    """Subject -> fold. Each site's subjects are shuffled by a hash of their ids, and dealt in turn."""
    homes = dict(zip(subjects, sites, strict=True))
    order = sorted(homes, key=lambda subject: (homes[subject], hashlib.sha256(subject.encode()).digest()))
    return dict(sorted((subject, at % k) for at, subject in enumerate(order)))
