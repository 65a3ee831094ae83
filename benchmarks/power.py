"""How often is a true effect found, and one that is not there? All data are simulated.

    python benchmarks/power.py [--studies N] [--seed N]

Each study has four sites of equal size, which are held out in turn. 40% of its people are patients.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtri

from medkdu.evaluation.intervals import difference_interval, interval
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import CHANCE, Target
from medkdu.evaluation.permutation import permutation_test
from medkdu.evaluation.scores import Scored

SIZES = (100, 300, 1000)
# A metric, the true score, and that of the model which it is held against. None holds it against chance.
EFFECTS = (
    ("auc", 0.6, None),
    ("auc", 0.7, None),
    ("r", 0.2, None),
    ("r", 0.3, None),
    ("auc", 0.75, 0.7),
    ("auc", 0.8, 0.7),
)
_FEATURES = 30


def draw_target(metric: str, count: int, random: np.random.Generator) -> Target:
    if metric == "auc":
        return Target("y", (random.random(count) < 0.4).astype(float), ("0", "1"))
    return Target("y", random.normal(size=count))


def as_predictions(target: Target, values: np.ndarray) -> np.ndarray:
    return np.outer(values, [-1, 1]) if target.classes else values


def with_score(target: Target, score: float, noise: np.ndarray) -> np.ndarray:
    signal = np.sqrt(2) * ndtri(score) if target.classes else score / np.sqrt(1 - score**2)
    return as_predictions(target, signal * target.values + noise)


def against_chance(target: Target, predicted: np.ndarray, units: Units) -> Iterator[tuple[str, bool]]:
    metric = target.metrics[0]
    yield "interval", interval(Scored.of(metric, target, [predicted], units).mean)[0] > CHANCE[metric]
    test = permutation_test(target, predicted, units)
    yield "permutation", test["p"] <= 0.05
    yield "unwidened", test["p_unwidened"] <= 0.05


def findings(units: Units, random: np.random.Generator) -> Iterator[tuple[str, str, bool]]:
    """Yield an effect, a test, and whether that test found it in one study."""
    count = len(units.sites)
    for metric in ("auc", "r"):
        # Ridge regression on noise, fitted fold by fold.
        target, features = draw_target(metric, count, random), random.normal(size=(count, _FEATURES))
        values = np.zeros(count)
        for held in (units.folds == fold for fold in range(4)):
            x, y = features[~held], target.values[~held]
            values[held] = features[held] @ np.linalg.solve(x.T @ x + len(x) * np.eye(_FEATURES), x.T @ (y - y.mean()))
        for test, found in against_chance(target, as_predictions(target, values), units):
            yield f"{metric}, random labels", test, found

    for metric, score, other in EFFECTS:
        target = draw_target(metric, count, random)
        # Two models share half of their noise.
        noises = (random.normal(size=count) + random.normal(size=(2, count))) / np.sqrt(2)
        predicted = with_score(target, score, noises[0])
        if other is None:
            for test, found in against_chance(target, predicted, units):
                yield f"{metric} {score}", test, found
        else:
            both = (predicted, with_score(target, other, noises[1]))
            first, second = (Scored.of(metric, target, [each], units).mean for each in both)
            yield f"{metric} {score} against {other}", "interval", difference_interval(first, second)[0] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200, help="Studies of each size.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random, rows = np.random.default_rng(options.seed), []
    for size in SIZES:
        sites = np.arange(size) % 4
        units = Units(sites.astype(str), np.arange(size), sites)
        rows += [(size, *finding) for _ in range(options.studies) for finding in findings(units, random)]
    table = pd.DataFrame(rows, columns=["subjects", "effect", "test", "found"])
    print("Studies that found the effect, in %:")
    print((100 * table.pivot_table("found", ["effect", "test"], "subjects", sort=False)).round(1).to_string())


if __name__ == "__main__":
    main()
