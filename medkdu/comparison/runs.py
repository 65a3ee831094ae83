"""Reads finished runs, and groups those that differ only in their seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medkdu.config.recipes import flatten
from medkdu.errors import InputError, listing
from medkdu.evaluation.targets import Target
from medkdu.files import inert, read_json

_WHO = ["subject", "site", "fold", "truth"]


@dataclass(frozen=True)
class Run:
    """`recipe` is by dotted key. `table` is predictions.csv, as text."""

    path: Path
    recipe: dict[str, Any]
    results: dict[str, Any]
    table: pd.DataFrame

    def rows(self, target: str, model: str) -> pd.DataFrame:
        chosen = (self.table["target"] == inert(target)) & (self.table["model"] == model)
        return self.table[chosen].set_index("id").sort_index()

    def who(self, target: str) -> pd.DataFrame:
        return self.rows(target, self.results["method"])[_WHO]

    def models(self, target: str) -> dict[str, list[str]]:
        """Model -> its marks."""
        return {x["model"]: x["marks"] for x in self.results["scores"] if x["target"] == target}

    def target(self, name: str) -> Target:
        classes, truth = tuple(self.results["targets"][name]["classes"]), self.who(name)["truth"]
        values = truth.map({inert(x): at for at, x in enumerate(classes)}) if len(classes) > 2 else truth
        by_accuracy = next(x for x in self.results["scores"] if x["target"] == name)["metric"] == "accuracy"
        return Target(name, values.to_numpy(object).astype(float), classes, by_accuracy=by_accuracy)

    def predictions(self, target: Target, model: str) -> np.ndarray:
        rows, classes = self.rows(target.name, model), [inert(x) for x in target.classes]
        if target.kind != "multiclass":
            values = rows["prediction"].to_numpy(object).astype(float)
            return np.column_stack([1 - values, values]) if classes else values
        if "auc" not in target.metrics:
            return (rows["prediction"].to_numpy(object)[:, None] == np.array(classes, object)).astype(float)
        table = _read(self.path / "probabilities.csv")
        table = table[(table["target"] == inert(target.name)) & (table["model"] == model)]
        wide = table.pivot(index="id", columns="class", values="probability")
        return wide.loc[rows.index, classes].to_numpy(object).astype(float)


def _read(path: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(path, dtype=str, keep_default_na=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Restore it, or run the study again.") from error


def run_folders(path: Path) -> list[Path]:
    """A sweep's folder stands for its runs."""
    return (
        [path / x["folder"] for x in read_json(path / "sweep.json")["runs"]]
        if (path / "sweep.json").exists()
        else [path]
    )


def load_runs(paths: Sequence[Path]) -> list[Run]:
    runs = []
    for path in dict.fromkeys(folder.resolve() for x in paths for folder in run_folders(x.expanduser())):
        if not all((path / name).is_file() for name in ("results.json", "run.json")):
            raise InputError(f"{path}: this is no finished run. Check the path, or finish it with medkdu run.")
        recipe = dict(flatten(read_json(path / "run.json")["recipe"]))
        runs.append(Run(path, recipe, read_json(path / "results.json"), _read(path / "predictions.csv")))
    return runs


def shared_targets(runs: Sequence[Run]) -> list[str]:
    """Refuses runs that did not score the same scans, in the same folds, against the same truth."""
    first = runs[0]
    names = [name for name in first.results["targets"] if all(name in run.results["targets"] for run in runs)]
    if not names:
        raise InputError(f"{listing(x.path for x in runs)}: these runs have no target in common. Compare others.")
    for run, name in ((run, name) for run in runs[1:] for name in names):
        ours, theirs, start = first.who(name), run.who(name), f"{run.path} cannot be paired with {first.path}:"
        if len(odd := ours.index.symmetric_difference(theirs.index)):
            raise InputError(f"{start} only one of them scores {listing(odd, 4)}. Run both on the same subjects.")
        for column in (x for x in _WHO if (ours[x] != theirs[x]).any()):
            odd = ours.index[ours[column] != theirs[column]]
            raise InputError(f"{start} the {column} differs for {listing(odd, 4)}. Run both with one table and folds.")
        if (a := first.target(name)).classes != (b := run.target(name)).classes or a.metrics != b.metrics:
            raise InputError(f'{start} "{name}" has other classes. Run both with the same eval.targets.')
    return names


def arms(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Name -> the seeds of one recipe on one set of data. A name says how it differs from the first."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        same = groups.setdefault(repr((run.recipe | {"seed": 0}, run.results["provenance"]["data"])), [])
        for twin in (x for x in same if x.recipe["seed"] == run.recipe["seed"]):
            raise InputError(f"{run.path} repeats {twin.path}, seed and all, and would count twice. Give one of them.")
        same.append(run)
    named: dict[str, list[Run]] = {}
    for group in groups.values():
        own, path = group[0].recipe, group[0].path
        keys = [
            f"{key}={x}" for key, x in own.items() if key not in ("seed", "method") and x != runs[0].recipe.get(key)
        ]
        name = " ".join([own["method"], *keys])
        name = name if len(name) <= 50 and name not in named else f"{own['method']} {path.name}"
        named[name if name not in named else f"{own['method']} {path}"] = group
    return named
