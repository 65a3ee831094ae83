"""Folds of whole sites. They depend on the sites' names and sizes, never on labels."""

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
