"""Spends a study's time: on the largest size, then on the most epochs, and what is left on trials."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from medkdu.commands.init.rules import Situation
from medkdu.errors import InputError
from medkdu.evaluation.trials import FEWEST_LABELS
from medkdu.recipe.schema import Config
from medkdu.study.build import build_for_forecast
from medkdu.study.stages import costs_of_study
from medkdu.study.timings import Timings

# What no stage's forecast holds: the imports, the search for copies, and the run's own trials.
_SECONDS_TO_START = 30
# A forecast can be off either way, and a queue punishes ending late more than ending early.
_SHARE_PLANNED = 0.8


@dataclass(frozen=True)
class Plan:
    """A situation with its size settled, the epochs, and the seconds that they are forecast to take, if known.

    Attributes:
        has_trials: Short trials choose the kernel's strength.
    """

    case: Situation
    epochs: int
    seconds: float | None = None
    has_trials: bool = False


@dataclass(frozen=True)
class Forecast:
    """A study's time, as a part that is fixed and one for each epoch of all its trainings."""

    fixed: float
    an_epoch: float

    def seconds(self, epochs: int) -> float:
        return self.fixed + epochs * self.an_epoch


def forecast(config: Config, timings: Timings) -> Forecast:
    """Time a study on a few of its scans."""
    costs = costs_of_study(build_for_forecast(config), timings)
    if not costs:
        raise InputError("A trial of the study at a small size failed.")
    training = sum(cost.seconds for cost in costs if cost.checkpoints)
    rest = sum(cost.seconds for cost in costs if not cost.checkpoints)
    return Forecast(_SECONDS_TO_START + rest, training / max(1, config.train.epochs))


def untimed_plan(case: Situation) -> Plan:
    usual = replace(case, size=case.usual_size)
    return Plan(usual, usual.epochs[-1] if usual.size is None else usual.epochs[0])


def plan_for(seconds: float, case: Situation, recipe_of: Callable[[Plan], Config]) -> Plan:
    """Return the best plan that fits into so many seconds, or else the cheapest that there is."""
    timings = Timings()
    seconds *= _SHARE_PLANNED

    @cache
    def forecast_of(sized: Situation) -> Forecast:
        return forecast(recipe_of(Plan(sized, 1)), timings)

    def least_seconds(sized: Situation) -> float:
        return forecast_of(sized).seconds(sized.epochs[0])

    options = [replace(case, size=size) for size in case.sizes]
    fitting = bisect(options, seconds, key=least_seconds)
    best = options[max(0, fitting - 1)]
    timed = forecast_of(best)
    affordable = round((seconds - timed.fixed) / timed.an_epoch) if timed.an_epoch else 1
    epochs = max(1, min(affordable, best.epochs[-1]))
    plan = Plan(best, epochs, timed.seconds(epochs))
    if affordable < best.epochs[-1] or case.counts.labels < FEWEST_LABELS:
        return plan
    with_trials = replace(plan, has_trials=True)
    longer = forecast(recipe_of(with_trials), timings).seconds(epochs)
    return replace(with_trials, seconds=longer) if longer <= seconds else plan
