"""One table of scores and paired differences, across methods and seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from medkdu.comparison.runs import Run
from medkdu.evaluation.paired import holm, permutation_test
from medkdu.evaluation.scores import Units, draw_scores, interval, over_sites
from medkdu.evaluation.targets import Target

_BASELINES = ("random", "prior", "raw", "regions", "demographics")


@dataclass(frozen=True)
class Entry:
    """A prediction for each seed."""

    name: str
    marks: Sequence[str]
    predictions: Sequence[np.ndarray]


def compare_all(arms: Mapping[str, Sequence[Run]], targets: Sequence[str], resamples: int) -> list[dict[str, Any]]:
    first, rows = next(iter(arms.values()))[0], list[dict[str, Any]]()
    for target in map(first.target, targets):
        who = first.who(target.name)
        units = Units(
            who["site"].to_numpy(str), who["subject"].to_numpy(str), who["fold"].to_numpy(str).astype(int), resamples, 0
        )
        rows += compare_entries(target, list(_entries(arms, target)), units)
    tested = [row for row in rows if row["p"] is not None]
    for row, adjusted in zip(tested, holm([row["p"] for row in tested]), strict=True):
        row["p_holm"] = adjusted
    return rows


def _entries(arms: Mapping[str, Sequence[Run]], target: Target) -> Iterator[Entry]:
    """Each arm's method with its variants and its ensemble, and then the first arm's baselines."""

    def entry(name: str, runs: Sequence[Run], model: str) -> Entry:
        return Entry(name, runs[0].models(target.name)[model], [run.predictions(target, model) for run in runs])

    for name, runs in arms.items():
        method = runs[0].results["method"]
        yield (plain := entry(name, runs, method))
        for ending in ("-finetuned", "-adapted"):
            if method + ending in runs[0].models(target.name):
                yield entry(f"{name}, {ending[1:]}", runs, method + ending)
        if len(runs) > 1 and (target.kind != "multiclass" or "auc" in target.metrics):  # or no probabilities are stored
            yield Entry(f"{name}, ensemble of {len(runs)}", plain.marks, [np.mean(plain.predictions, axis=0)])
    runs = next(iter(arms.values()))
    yield from (entry(model, runs, model) for model in _BASELINES if model in runs[0].models(target.name))


def compare_entries(target: Target, entries: Sequence[Entry], units: Units) -> Iterator[dict[str, Any]]:
    """Each entry's mean over its seeds, and that minus the first entry's, on one set of resamples."""
    each = {f"{at}/{seed}": x for at, entry in enumerate(entries) for seed, x in enumerate(entry.predictions)}
    draws = draw_scores(target, each, units)
    for metric in target.metrics:
        seeds = [
            np.array([over_sites(draws[metric, f"{at}/{seed}"]) for seed in range(len(x.predictions))])
            for at, x in enumerate(entries)
        ]
        for at, (entry, own) in enumerate(zip(entries, seeds, strict=True)):
            difference = own.mean(0) - seeds[0].mean(0)
            yield {
                "target": target.name,
                "metric": metric,
                "model": entry.name,
                "marks": list(entry.marks),
                "seeds": len(own),
                "value": float(own[:, 0].mean()),
                "ci95": interval(own.mean(0)),
                "seed_sd": float(own[:, 0].std(ddof=1)) if len(own) > 1 else None,
                "difference": float(difference[0]) if at else None,
                "difference_ci95": interval(difference) if at else None,
                "p": permutation_test(target, metric, entry.predictions, entries[0].predictions, units) if at else None,
                "p_holm": None,
            }
