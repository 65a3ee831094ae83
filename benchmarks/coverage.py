"""Do the 95% intervals cover, and how often is a difference found where there is none? All data are simulated.

    python benchmarks/coverage.py [--studies N] [--seed N] [--out CSV]

Every scenario is run in every design under every protocol. The rates are among the intervals that are shown.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from zlib import crc32

import numpy as np
import pandas as pd
from fitted_studies import Fitted, draw_population, draw_sample, estimates_and_truths, fitted_design
from scipy.stats import binom
from simulated_studies import MODEL_NOISE, Scenario, Study, simulate, true_score

from medkdu.commands.compare import Entry, compare_entries
from medkdu.evaluation.intervals import difference_interval, interval
from medkdu.evaluation.scores import Scored, without_a_model

# The subjects at each site.
DESIGNS = {
    "1 × 200": [200],
    "2 × 4": [4] * 2,
    "2 × 12": [12] * 2,
    "2 × 300": [300] * 2,
    "60, 40, 20": [60, 40, 20],
    "200, 200, 2": [200, 200, 2],
    "300, 40, 6": [300, 40, 6],
    "5 × 8": [8] * 5,
    "5 × 150": [150] * 5,
    "BIOBD's sizes": [117, 79, 73, 126, 69, 114, 32, 52],
    "10 × 40": [40] * 10,
    "12 × 15": [15] * 12,
    "20 × 4": [4] * 20,
    "70 × 6": [6] * 70,
    "70 of 4 to 300": np.geomspace(4, 300, 70).astype(int).tolist(),
}
UNLIKE_SITES = (0.6, 0.8, 1.0, 1.3, 3.0)
PROTOCOLS = ("sites", "subjects", "split")
SCENARIOS = {
    "two classes, no signal": Scenario(2, 0),
    "two classes, AUC 0.8": Scenario(2, 1.2),
    "two classes, AUC 0.97": Scenario(2, 2.8),
    "prevalence 2%": Scenario(2, 1.5, prevalence=0.02),
    "prevalence 10%, patients vary more": Scenario(2, 2.5, prevalence=0.1, awkward=True),
    "one patient a site": Scenario(2, 1.2, prevalence=None),
    "class changes between visits": Scenario(2, 1.2, visits=4, changing=True),
    "accuracy 0.95, repeated scans": Scenario(2, 3.4, visits=3, by_accuracy=True),
    "four classes": Scenario(4, 1.5),
    "mean of 5 findings at 5%, no signal": Scenario(2, 0, prevalence=0.05, targets=5),
    "mean of 5 findings at 15%": Scenario(2, 1.5, prevalence=0.15, targets=5),
    "5 draws of labels": Scenario(2, 1.2, draws=5),
    "a value, no signal": Scenario(0, 0),
    "a value, r 0.8": Scenario(0, 1.4),
    "a value, repeated scans": Scenario(0, 1.0, visits=4),
    "a skewed value, long-tailed errors": Scenario(0, 1.4, awkward=True),
    "four classes, one rare and hard": Scenario(4, 2.0, rare_class=True),
    "two classes, unlike sites": Scenario(2, 2.0, site_noise=UNLIKE_SITES),
    "a value, unlike sites": Scenario(0, 1.4, site_noise=UNLIKE_SITES),
    "a value, 2% of scans failed": Scenario(0, 1.4, failing=0.02),
    "a value, a large offset": Scenario(0, 1.4, offset=7),
    "a value, an offset and long-tailed errors": Scenario(0, 1.4, awkward=True, offset=1.5),
}
FITTED = {
    "fitted probes, random labels": Fitted(2, 0),
    "fitted probes, AUC 0.7": Fitted(2, 1.0),
    "fitted probes, AUC 0.9": Fitted(2, 2.1),
    "fitted probes, a random value": Fitted(0, 0),
    "fitted probes, r 0.65": Fitted(0, 1.0),
    "fitted logistic probes, random labels": Fitted(2, 0, logistic=True),
}
FITTED_DESIGNS = (("1 × 200", "subjects"), ("2 × 300", "sites"), ("12 × 15", "sites"), ("300, 40, 6", "sites"))
# The interval as it would be without its allowance for cross-validation. medkdu never shows it.
UNCORRECTED = "uncorrected"
LEAST_COVERAGE = 0.93

# A metric, what is checked, and whether it came out right. None is "too few to tell".
Outcome = tuple[str, str, bool | None]


def covers(interval: list[float] | None, truth: float) -> bool | None:
    return None if interval is None else interval[0] <= truth <= interval[1]


def true_mean(scenario: Scenario, study: Study, scored: Scored, model_noise: float) -> float:
    """Average the sites' true scores, by the weights that their labels give them."""
    by_site = np.array([true_score(scenario, scored.metric, model_noise * noise) for noise in study.site_noise])
    return float(by_site @ scored.parts.shares)


def outcomes(scenario: Scenario, study: Study) -> Iterator[Outcome]:
    """Score a study as a run and `compare` would, and hold every interval against the truth."""
    if not all(without_a_model(target.metrics[0], target, study.units).sites for target in study.targets):
        return  # A run refuses it.
    for metric in study.targets[0].metrics:
        method, equal, worse = (
            Scored.of_mean(metric, study.targets, [own[model] for own in study.predictions.values()], study.units)
            for model in ("method", "equal", "worse")
        )
        truth = true_mean(scenario, study, method, MODEL_NOISE["method"])
        gap = truth - true_mean(scenario, study, worse, MODEL_NOISE["worse"])
        site = method.sites[-1]
        at_site = true_score(scenario, metric, study.site_noise[site])
        everywhere = float(np.mean([true_score(scenario, metric, noise) for noise in scenario.site_noise]))
        yield metric, "score", covers(interval(method.mean), truth)
        yield metric, "one site", covers(interval(method.at([site])), at_site)
        yield metric, "over sites", covers(method.interval_over_sites(), everywhere)
        yield metric, "difference", covers(difference_interval(method.mean, worse.mean), gap)
        yield metric, "no false finding", covers(difference_interval(method.mean, equal.mean), 0)

    if scenario.targets == 1 and scenario.draws == 1:
        own = study.predictions["0"]
        entries = [Entry("method", (), [own["method"]]), Entry("equal", (), [own["equal"], own["equal, seed 2"]])]
        for row in compare_entries(study.targets[0], entries, study.units):
            if row["model"] == "equal":
                yield row["metric"], "no false finding, compare", None if row["p"] is None else row["p"] > 0.05


def simulated_outcomes(
    scenario: Scenario, sizes: list[int], protocol: str, studies: int, random: np.random.Generator
) -> Iterator[Outcome]:
    for _ in range(studies):
        yield from outcomes(scenario, simulate(scenario, sizes, protocol, random))


def fitted_outcomes(
    scenario: Fitted, sizes: list[int], protocol: str, studies: int, random: np.random.Generator
) -> Iterator[Outcome]:
    units = fitted_design(sizes, protocol, random)
    population = draw_population(scenario, units, random)
    for _ in range(studies):
        sample = draw_sample(scenario, units, random)
        for (first, second), truths in estimates_and_truths(scenario, sample, population):
            difference = difference_interval(first, second)
            yield first.metric, "score", covers(interval(first), truths[0])
            yield first.metric, "difference", covers(difference, truths[0] - truths[1])
            yield first.metric, "no false finding", covers(difference, 0)
            yield first.metric, UNCORRECTED, covers(interval(replace(first, cross_validated=False)), truths[0])


def measure_cell(scenario: str, design: str, protocol: str, studies: int, seed: int) -> list[dict]:
    """Return a row for each metric and check, with how many intervals were shown and how many were right."""
    random = np.random.default_rng([seed, crc32(f"{scenario}/{design}/{protocol}".encode())])
    if scenario in FITTED:
        checks = fitted_outcomes(FITTED[scenario], DESIGNS[design], protocol, studies, random)
    else:
        checks = simulated_outcomes(SCENARIOS[scenario], DESIGNS[design], protocol, studies, random)
    found = defaultdict(list)
    for metric, check, right in checks:
        found[metric, check].append(right)
    cell = {"scenario": scenario, "design": design, "protocol": protocol, "studies": studies}
    return [
        cell | {"metric": metric, "check": check, "shown": len(own) - own.count(None), "right": own.count(True)}
        for (metric, check), own in found.items()
    ]


def summarise(table: pd.DataFrame) -> str:
    """Give the worst cell by scenario and by design, and every cell that is below the bar beyond doubt."""
    table = table.assign(rate=100 * table["right"] / table["shown"])
    often = table[table["shown"] >= table["studies"] / 2]
    parts = []
    for rows in (["scenario", "metric"], ["design"], ["protocol"]):
        worst = often.pivot_table("rate", rows, "check", "min", sort=False)
        parts += [f"The lowest rate in %, by {' and '.join(rows)}:", worst.round(1).to_string(), ""]
    scores = table[table["check"] == "score"].groupby(["design", "protocol"], sort=False)[["shown", "studies"]].sum()
    shown = (100 * scores["shown"] / scores["studies"]).unstack(sort=False)
    parts += ["Scores that got an interval, in %:", shown.round().to_string(), ""]
    by_design = table.pivot_table(["right", "shown"], "design", "check", "sum", sort=False)
    parts += ["By design, in %:", (100 * by_design["right"] / by_design["shown"]).round(1).to_string(), ""]
    totals = table.groupby("check", sort=False)[["right", "shown"]].sum()
    parts += ["All cells together, in %:", (100 * totals["right"] / totals["shown"]).round(1).to_string(), ""]
    table = table[table["check"] != UNCORRECTED]
    short = table[binom.cdf(table["right"], table["shown"], LEAST_COVERAGE) < 0.01]
    parts.append(f"{len(short)} of {(table['shown'] > 0).sum()} rates are below {LEAST_COVERAGE:.0%} at p < 0.01.")
    return "\n".join(parts + ([short.to_string()] if len(short) else []))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=300, help="Studies in each cell.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--out", type=Path, help="A CSV file for every cell's counts.")
    options = parser.parse_args()
    cells = [cell for cell in product(SCENARIOS, DESIGNS, PROTOCOLS) if len(DESIGNS[cell[1]]) > 1 or cell[2] != "sites"]
    for name, scenario in FITTED.items():
        # Logistic probes take a hundred times as long.
        designs = FITTED_DESIGNS[:1] if scenario.logistic else FITTED_DESIGNS
        cells += [(name, *design) for design in designs]
    with ProcessPoolExecutor(options.processes) as pool:
        jobs = [pool.submit(measure_cell, *cell, options.studies, options.seed) for cell in cells]
        table = pd.DataFrame([row for job in jobs for row in job.result()])
    if options.out:
        table.to_csv(options.out, index=False)
    print(summarise(table))


if __name__ == "__main__":
    main()
