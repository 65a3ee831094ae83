"""Do compare's 95% intervals cover, and do its tests hold their level? python benchmarks/coverage.py [STUDIES]

Each simulated study has three sites of 60, 40 and 20 subjects, a third of them scanned twice. Two methods are
equally good, one of them with two seeds, and a third is worse. For AUC and r, sites shift the predictions and the
methods' scales differ.
"""

import sys

import numpy as np
from scipy.special import expit
from scipy.stats import norm

from medkdu.comparison.table import Entry, compare_entries
from medkdu.evaluation.scores import Units
from medkdu.evaluation.targets import Target

NOISE, SCALES, SEEDS = (1.0, 1.0, 1.5), (1, 0.2, 1), (1, 2, 1)
TRUTH = {
    "auc": [norm.cdf(1 / (x * 2**0.5)) for x in NOISE],
    "r": [1 / (1 + x**2) ** 0.5 for x in NOISE],
    "mae": [x * (2 / np.pi) ** 0.5 for x in NOISE],
}


def one_study(seed: int, resamples: int) -> list[dict]:
    random = np.random.default_rng(seed)
    scans = np.repeat(np.arange(120), 1 + (np.arange(120) % 3 == 0))
    sites = np.repeat([0, 1, 2], [60, 40, 20])[scans]
    ill, age, shared = (np.arange(120) % 5 < 2)[scans] * 1.0, *random.normal(size=(2, 120))[:, scans]
    errors = [
        [x * (0.6 * shared + 0.8 * random.normal(size=120)[scans]) for _ in range(k)]
        for x, k in zip(NOISE, SEEDS, strict=True)
    ]
    units, rows = Units(sites.astype(str), scans, sites, resamples, seed), []
    for metric, target, predict in (
        (
            "auc",
            Target("ill", ill, ("no", "yes")),
            lambda x, scale: expit(np.outer(scale * (ill + x + sites), [-1, 1])),
        ),
        ("r", Target("age", age), lambda x, scale: scale * (age + x + sites)),
        ("mae", Target("age", age), lambda x, scale: age + x),
    ):
        entries = [Entry(str(at), (), [predict(x, SCALES[at]) for x in own]) for at, own in enumerate(errors)]
        rows += [row for row in compare_entries(target, entries, units) if row["metric"] == metric]
    return rows


def rates(studies: int, resamples: int) -> dict[str, dict[str, float]]:
    rows, found = [row for seed in range(studies) for row in one_study(seed, resamples)], {}
    for metric, truth in TRUTH.items():
        first, alike, worse = ([x for x in rows if (x["metric"], x["model"]) == (metric, at)] for at in "012")
        gap = truth[2] - truth[0]
        found[metric] = {
            "score covered": np.mean([x["ci95"][0] <= truth[0] <= x["ci95"][1] for x in first]),
            "difference covered": np.mean([x["difference_ci95"][0] <= gap <= x["difference_ci95"][1] for x in worse]),
            "false findings": np.mean([x["p"] <= 0.05 for x in alike]),
            "power": np.mean([x["p"] <= 0.05 for x in worse]),
        }
    return found


if __name__ == "__main__":
    for metric, own in rates(int(sys.argv[1]) if sys.argv[1:] else 1000, 500).items():
        print(metric, *(f"{name} {value:.3f}" for name, value in own.items()), sep=", ")
