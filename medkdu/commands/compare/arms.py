"""Groups the runs that differ only in their seed into arms, and names each arm."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from medkdu.errors import InputError
from medkdu.reports.privacy import without_folders
from medkdu.runs.predictions import FinishedRun

_LONGEST_NAME = 50


def named_arms(runs: Sequence[FinishedRun]) -> dict[str, list[FinishedRun]]:
    """Return name -> the seeds of one recipe on one set of data.

    A name is the method, and how the arm differs from the first. Where that is too long or does not tell it from
    another arm, it is the method and the run's folder.
    """
    arms = _group_seeds(runs)
    weights_names = short_names([seeds[0].weights for seeds in arms if seeds[0].weights])
    weights_differ = len({seeds[0].weights for seeds in arms}) > 1

    named: dict[str, list[FinishedRun]] = {}
    for seeds in arms:
        run = seeds[0]
        words = [run.method]
        if weights_differ and run.weights:
            words.append(f"weights={weights_names[run.weights]}")
        words += _changed_keys(run, runs[0])
        name = " ".join(words)
        if len(name) > _LONGEST_NAME or name in named:
            name = f"{run.method} {run.path.name}"
        if name in named:
            name = f"{run.method} {run_names(runs)[run.path]}"
        named[name] = seeds
    return named


def run_names(runs: Sequence[FinishedRun]) -> dict[Path, str]:
    """Name each run's folder, without the folders above it that do not tell it from the others."""
    names = short_names([str(run.path) for run in runs])
    return {run.path: names[str(run.path)] for run in runs}


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Name each path or hub name by as few of its last parts as tell it from the others."""
    parts = {path: PurePath(path).parts for path in paths}
    names = {}
    for path, own_parts in parts.items():
        others = [other_parts for other, other_parts in parts.items() if other != path]
        length = 2 if own_parts[-1:] == ("model",) else 1  # every run has a model/ folder, so that alone says nothing
        while length < len(own_parts) and any(other[-length:] == own_parts[-length:] for other in others):
            length += 1
        names[path] = PurePath(*own_parts[-length:]).as_posix()
    return names


def _group_seeds(runs: Sequence[FinishedRun]) -> list[list[FinishedRun]]:
    arms: dict[str, list[FinishedRun]] = {}
    for run in runs:
        # The fingerprint of the data covers the starting weights too.
        recipe_and_data = repr((run.recipe | {"seed": 0}, run.results["provenance"]["data"]))
        seeds = arms.setdefault(recipe_and_data, [])
        for earlier in seeds:
            if earlier.recipe["seed"] == run.recipe["seed"]:
                raise InputError(
                    f"{run.path} repeats {earlier.path}, seed and all, and would count twice. Give one of them."
                )
        seeds.append(run)
    return list(arms.values())


def _changed_keys(run: FinishedRun, reference: FinishedRun) -> list[str]:
    """Return `key=value` for each key of the recipe that differs from the reference's."""
    left_out = {"seed", "method"}
    if run.method != reference.method:
        left_out.add("revision")  # each method counts its own
    changed = []
    for key, value in run.recipe.items():
        if key not in left_out and value != reference.recipe.get(key):
            changed.append(f"{key}={_as_typed(without_folders(value))}")
    return changed


def _as_typed(value: object) -> str:
    """Return a list as a command line takes it, and a transform without arguments by its name alone."""
    if isinstance(value, list):
        return ",".join(map(_as_typed, value))
    if isinstance(value, dict) and not any(value.values()):
        return ",".join(value)
    return str(value)
