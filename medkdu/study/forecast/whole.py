"""The forecast of a whole study: as a table for `check`, and as the time left while it trains."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import psutil

from medkdu.console import duration, quiet, say
from medkdu.study.advancing import Step
from medkdu.study.folder import RunFolder
from medkdu.study.forecast.evaluation import EvaluationCosts
from medkdu.study.forecast.training import TrainingCosts
from medkdu.study.forecast.trials import Cost
from medkdu.study.plan import Fit, Plan
from medkdu.study.store import ENCODER
from medkdu.training import agenda, distributed
from medkdu.training.hardware import choose_hardware
from medkdu.training.loop import StoppedError

# A study that trains on fewer values than this, over all epochs, would take hardly longer than its forecast.
_WORTH_A_FORECAST = 10**8
_STAGES_UNTIL = {"prior": ("Prior",), "pretrain": ("Prior", "Pretraining")}


def costs_of(plan: Plan, run: RunFolder, fits: Sequence[Fit], evaluates: bool) -> list[Cost]:
    """Return what is still to do in `run` for these fits, in the order in which it will be done."""
    training = TrainingCosts()
    with quiet(True):
        costs = [*training.of_fits(plan, run, fits), *training.of_candidates(plan, run, fits)]
        if evaluates:
            if plan.fits:
                costs += training.of_baselines(plan, run)
            costs += EvaluationCosts(plan, run, training.trials(plan) if plan.fits else None)
    return costs


def _costs_if_known(plan: Plan, run: RunFolder, fits: Sequence[Fit], evaluates: bool) -> list[Cost]:
    try:
        return costs_of(plan, run, fits, evaluates)
    except StoppedError:
        raise
    except Exception as error:  # a user's own part may fail at a trial's small size, and work at the study's
        say(f"There is no forecast, since a trial at a small size failed. {type(error).__name__}: {error}")
        return []


def by_stage(costs: Sequence[Cost], held: float) -> pd.DataFrame:
    """Return the seconds, and bytes of memory and disk, of each stage and of all. `held` is memory that stays."""
    table = pd.DataFrame(costs).groupby("stage", sort=False).agg({"seconds": "sum", "memory": "max", "disk": "sum"})
    table["memory"] += held
    table.loc["The study"] = [table["seconds"].sum(), table["memory"].max(), table["disk"].sum()]
    return table


def forecast(plan: Plan) -> pd.DataFrame | None:
    """For a new run folder. Return None if a trial fails."""
    nowhere = RunFolder(Path("a new run folder"))
    costs = _costs_if_known(plan, nowhere, plan.fits, evaluates=bool(plan.targets))
    return by_stage(costs, psutil.Process().memory_info().rss) if costs else None


def describe(plan: Plan, table: pd.DataFrame) -> list[str]:
    hardware = choose_hardware(plan.config.train)
    lines = [f"Forecast from short trials on this machine ({hardware.device}, {hardware.precision}, one process):"]
    lines.append(f"  {'':12}{'Time':>10}{'Memory':>10}{'Disk':>10}")
    for stage, (seconds, memory, disk) in table.iterrows():
        lines.append(f"  {stage:12}{duration(seconds):>10}{_size(memory):>10}{_size(disk):>10}")
    cached = sum(len(scans) * scans.image_bytes for scans in plan.all_scans if scans.has_images)
    if cached:
        lines.append(f"  The prepared images take another {_size(cached)}, in the cache.")
    return lines


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**29 else f"{math.ceil(count / 2**20)} MiB"


@contextmanager
def showing_time_left(plan: Plan, run: RunFolder, fits: Sequence[Fit], until: Step, evaluates: bool) -> Iterator[None]:
    """Within it, each training shows how long the whole command will still take."""
    untrained = [fit for fit in plan.with_inner_fits(fits) if not (run.fit(fit.name) / ENCODER).exists()]
    config = plan.config
    views = sum(len(fit.train) for fit in untrained) * config.train.epochs * config.train.views
    if evaluates:
        views += len(plan.scans) * config.eval.finetune_epochs
    costs = []
    if distributed.leads() and views and views * math.prod(config.input_shape) >= _WORTH_A_FORECAST:
        say("Trying each stage in small, to tell the time left")
        with distributed.alone():
            costs = _costs_if_known(plan, run, fits, evaluates)
    distributed.barrier()
    wanted = [cost for cost in costs if cost.stage in _STAGES_UNTIL.get(until, (cost.stage,))]
    with agenda.following([agenda.Task(cost.stage, cost.seconds, cost.checkpoints) for cost in wanted]):
        yield
