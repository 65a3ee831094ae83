"""Holds the forecast of `medkdu check` against the study itself, each in a process of its own.

python benchmarks/forecast.py DIR RECIPE [KEY=VALUE ...]
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from medkdu.commands.bench import peak_memory
from medkdu.commands.check import forecast_table
from medkdu.console import quiet
from medkdu.recipe.loading import load_recipe, parse_overrides
from medkdu.recipe.schema import Config
from medkdu.runs.folder import RunFolder
from medkdu.study import evaluate, run, saving
from medkdu.study.build import build_study
from medkdu.study.stages import Stage, stages_of
from medkdu.study.study import Study
from medkdu.study.timings import bytes_in

# The row of the forecast for a stage, by the kind of its last output. Any other stage fits probes.
ROWS = {"prior": "Prior", "encoder": "Pretraining", "embedding": "Embedding", "views": "Embedding"}


def forecast(config: Config) -> tuple[pd.DataFrame, float]:
    study = build_study(config)
    started = time.perf_counter()
    return forecast_table(study), time.perf_counter() - started


def measure(config: Config, out: Path) -> tuple[dict[str, float], float]:
    """Return the seconds of each row of the forecast, and the peak of memory in bytes."""
    seconds: dict[str, float] = defaultdict(float)

    def timed(row: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            started, counted = time.perf_counter(), sum(seconds.values())
            result = function(*arguments)
            in_other_rows = sum(seconds.values()) - counted
            seconds[row] += time.perf_counter() - started - in_other_rows
            return result

        return wrapper

    def timed_stages(study: Study, folder: RunFolder) -> list[Stage]:
        stages = stages_of(study, folder)
        rows = [ROWS.get(stage.outputs[-1].kind, "Probes") if stage.outputs else "Probes" for stage in stages]
        return [replace(stage, work=timed(row, stage.work)) for row, stage in zip(rows, stages, strict=True)]

    run.stages_of = timed_stages
    run._WORTH_A_FORECAST = float("inf")
    # The last stage has work of three rows.
    evaluate.fine_tune = saving.fine_tune = timed("Fine-tuning", evaluate.fine_tune)
    evaluate.write_maps_and_report = timed("Report", evaluate.write_maps_and_report)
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
