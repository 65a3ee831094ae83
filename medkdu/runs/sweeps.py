"""A sweep's folder, which holds a run folder for each combination of values."""

import shlex
from pathlib import Path
from typing import Any

from medkdu.errors import InputError, listing
from medkdu.files import read_json
from medkdu.recipe.loading import Sweep, load_recipe
from medkdu.recipe.schema import FREE_BESIDE_PATHS, Config, flatten
from medkdu.recipe.training_keys import PRIOR_SOURCES
from medkdu.runs.folder import RunFolder


def check_folder(sweep: Sweep, out: Path) -> None:
    """Refuse a folder that holds anything but runs of this sweep."""
    if out.exists() and not (out / "sweep.json").exists():
        names = sorted(path.name for path in out.iterdir()) if out.is_dir() else [out.name]
        others = [name for name in names if not name.startswith(".")]
        if others:
            raise InputError(f"{out}: this is not a sweep's folder ({listing(others, 4)}). Choose another --out.")
    for point in sweep.points:
        RunFolder(out / point.name).check(point.config)


def require_one_run(folder: Path, reason: str) -> None:
    """Refuse a sweep's folder. `reason` goes on from "each run of a sweep"."""
    if runs := listed_runs(folder.expanduser()):
        raise InputError(f"{folder}: each run of a sweep {reason}. Give one, such as {folder / runs[0]['folder']}.")


def check_earlier_runs(sweep: Sweep, resolved: Config, out: Path) -> None:
    """Refuse runs that differ from this sweep's in a key that is not swept. `resolved` is its first recipe."""
    first = sweep.points[0]
    wanted = dict(flatten(resolved.model_dump(mode="json")))
    # Unlike in a run, paths count: no fingerprint says that two runs of a sweep read the same data.
    free = {*FREE_BESIDE_PATHS, *first.values}
    if "prior.kind" in first.values:
        free.update(f"prior.{key}" for key in PRIOR_SOURCES)
    for run in listed_runs(out):
        recipe = RunFolder(out / run["folder"]).recipe
        if not recipe.exists() or any(point.name == run["folder"] for point in sweep.points):
            continue
        stored = dict(flatten(load_recipe(recipe).model_dump(mode="json")))
        changed = [key for key in stored | wanted if stored.get(key) != wanted.get(key)]
        changed = [key for key in changed if key not in free and key not in run["values"]]
        if changed:
            raise InputError(
                f"{out} holds a different sweep: {run['folder']} has another {listing(changed)}. Change --out, and add "
                f"{shlex.join(['--reuse', str(out)])} to keep what still holds."
            )


def read_summary(out: Path) -> dict[str, Any]:
    """Return what sweep.json holds, and nothing for a folder that is no sweep's."""
    return read_json(out / "sweep.json") if (out / "sweep.json").exists() else {}


def listed_runs(out: Path) -> list[dict[str, Any]]:
    """Return the `folder`, `values` and scores of each run of a sweep."""
    return read_summary(out).get("runs", [])


def runs_in(path: Path) -> list[RunFolder]:
    """Return the runs of a sweep's folder, or else the one run that a folder is."""
    return [RunFolder(path / run["folder"]) for run in listed_runs(path)] or [RunFolder(path)]
