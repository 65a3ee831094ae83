"""Holds the forecast of `medkdu check` against the study itself, each in a process of its own.

python benchmarks/forecast.py DIR RECIPE [KEY=VALUE ...]
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from medkdu.commands.bench import peak_memory
from medkdu.console import quiet
from medkdu.recipe.loading import load_recipe, parse_overrides
from medkdu.recipe.schema import Config
from medkdu.study import run, stages
from medkdu.study import run as whole
from medkdu.study.build import build_study
from medkdu.study.trials import bytes_in

# The functions that make up each stage.
STAGES = {
    "Prior": [(stages, "fit_prior")],
    "Pretraining": [(stages, "pretrain")],
    "Embedding": [(stages, "embed"), (stages, "embed_views")],
    "Probes": [(run, "cross_validate"), (run, "gather_results"), (run, "write_predictions"), (run, "write_model")],
    "Report": [(run, "write_report")],
}


def forecast(config: Config) -> tuple[pd.DataFrame, float]:
    plan = build_study(config)
    started = time.perf_counter()
    return whole.forecast(plan), time.perf_counter() - started


def measure(config: Config, out: Path) -> tuple[dict[str, float], float]:
    """Return each stage's seconds, and the peak of memory in bytes."""
    seconds: dict[str, float] = defaultdict(float)

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            seconds[stage] += time.perf_counter() - started
            return result

        return wrapper

    for stage, functions in STAGES.items():
        for module, name in functions:
            setattr(module, name, timed(stage, getattr(module, name)))
    whole._WORTH_A_FORECAST = float("inf")
    with quiet(True):
        run.run_study(config, out, "evaluate")
    return dict(seconds), peak_memory(torch.device("cpu")) * 2**30


def in_a_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def main(out: Path, recipe: str, keys: list[str]) -> None:
    config = load_recipe(recipe, parse_overrides(keys))
    table, took = in_a_fresh_process(forecast, config)
    seconds, memory = in_a_fresh_process(measure, config, out)
    rows = {f"{stage}, s": (table["seconds"].get(stage, 0), value) for stage, value in seconds.items()}
    rows["The study, s"] = table.loc["The study", "seconds"], sum(seconds.values())
    rows["Memory, MiB"] = table.loc["The study", "memory"] / 2**20, memory / 2**20
    rows["Disk, MiB"] = table.loc["The study", "disk"] / 2**20, bytes_in(out) / 2**20
    comparison = pd.DataFrame(rows, index=["forecast", "measured"]).T
    comparison["ratio"] = comparison["forecast"] / comparison["measured"]
    print(f"{recipe}: the forecast took {took:.0f} s", comparison.round(2), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
