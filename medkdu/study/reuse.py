"""`--reuse`: copies from other runs each stage whose inputs are the same. The new run is then whole by itself."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from medkdu.console import say
from medkdu.errors import InputError, listing
from medkdu.files import atomic, is_whole, read_json, write_json
from medkdu.recipe.identity import differences, own_parts
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.schema import Config
from medkdu.study.folder import RunFolder
from medkdu.study.keys import Stage, stages_of
from medkdu.study.plan import Plan
from medkdu.study.planning import make_plan
from medkdu.study.store import ENCODER
from medkdu.study.sweeps import listed_runs
from medkdu.training import distributed


class Recorded(NamedTuple):
    """What a run stores of each `Stage`."""

    fit: str
    key: str
    epochs: int


@dataclass(frozen=True)
class Donor:
    """A run to take from. One that the user did not ask for is of the same sweep."""

    run: RunFolder
    stages: list[Recorded]
    asked_for: bool


def record_stages(run: RunFolder, stages: Sequence[Stage]) -> None:
    write_json(run.stages, {"stages": [Recorded(stage.fit, stage.key, stage.epochs)._asdict() for stage in stages]})


def open_donors(paths: Sequence[Path]) -> list[Donor]:
    """Open the runs that the user named. A sweep stands for its runs."""
    donors = []
    for path in paths:
        path = path.expanduser().resolve()
        runs = [RunFolder(path / run["folder"]) for run in listed_runs(path)] or [RunFolder(path)]
        begun = [run for run in runs if run.record.is_file()]
        if not begun:
            raise InputError(
                f"--reuse {path}: this is no run's folder. Check the path. To start from a model, set model.weights."
            )
        for run in begun:
            stages = _recorded_stages(run) if run.stages.exists() else _stages_of_an_earlier_release(run)
            donors.append(Donor(run, stages, asked_for=True))
    return donors


def sweep_donors(sweep_folder: Path) -> list[Donor]:
    runs = [RunFolder(sweep_folder / run["folder"]) for run in listed_runs(sweep_folder)]
    return [silent_donor(run) for run in runs if run.stages.exists()]


def silent_donor(run: RunFolder) -> Donor:
    return Donor(run, _recorded_stages(run), asked_for=False)


def _recorded_stages(run: RunFolder) -> list[Recorded]:
    return [Recorded(each["fit"], each["key"], each["epochs"]) for each in read_json(run.stages)["stages"]]


def _stages_of_an_earlier_release(run: RunFolder) -> list[Recorded]:
    """Such a run recorded no keys, so they are worked out from its recipe, if its data are still as they were."""
    refusal = f"--reuse {run.path}: an earlier medkdu made it, so its stages can be told only from its own data"
    try:
        config = load_recipe(run.recipe)
        if own_parts(config):
            raise InputError("its recipe was edited")
        plan = make_plan(config)
    except InputError as error:
        raise InputError(f"{refusal}, which cannot be read. Restore them, or leave out --reuse.\n{error}") from error
    if plan.fingerprint != read_json(run.record)["data"] or differences(run.stored_config(), plan.config):
        raise InputError(f"{refusal} and recipe, which have changed since. Restore them, or leave out --reuse.")
    # Its fine-tuning started from other probes, and its objective may have been corrected since.
    kinds = ["prior"] if run.objective_warning() else ["prior", "checkpoint", "encoder", "embedding"]
    return [Recorded(stage.fit, stage.key, stage.epochs) for stage in stages_of(plan) if stage.kind in kinds]


def take_stages(run: RunFolder, config: Config, stages: Sequence[Stage], donors: Sequence[Donor]) -> None:
    """Copy what `run` lacks of these stages, and say what was taken."""
    taken: dict[Path, dict[str, list[str]]] = {}
    for stage in stages:
        for donor, theirs in _matches(stage, donors):
            if _copy_missing(donor.run.fit(theirs.fit), run.fit(stage.fit), stage.files):
                taken.setdefault(donor.run.path, {}).setdefault(stage.kind, []).append(stage.fit)
    for path, by_kind in taken.items():
        parts = [f"the {kind} of {listing(dict.fromkeys(fits))}" for kind, fits in by_kind.items()]
        say(f"Reused from {path}: {'; '.join(parts)}.")

    untrained = [stage.fit for stage in stages if stage.kind == "checkpoint" and not _is_begun(run, stage)]
    if untrained and config.train.epochs:
        for donor in donors:
            if donor.asked_for:
                say(f"{donor.run.path} has no training to reuse for {listing(untrained)}. {_why_not(donor, config)}")


def take_from_other_fits(plan: Plan, run: RunFolder, fit: str) -> None:
    """With three sites, each inner fit of the saved model has the very scans of one fold."""
    if distributed.leads() and run.stages.exists():
        stages = [stage for stage in stages_of(plan) if stage.fit == fit]
        take_stages(run, plan.config, stages, [silent_donor(run)])
    distributed.barrier()


def _matches(stage: Stage, donors: Sequence[Donor]) -> list[tuple[Donor, Recorded]]:
    """Return the donors' stages with the same inputs, the furthest training first."""
    matches = [
        (donor, theirs)
        for donor in donors
        for theirs in donor.stages
        if theirs.key == stage.key and theirs.epochs <= stage.epochs and theirs.fit in donor.run.fit_names()
    ]
    return sorted(matches, key=lambda match: -match[1].epochs)


def _copy_missing(source: Path, target: Path, patterns: Sequence[str]) -> bool:
    files = [file for pattern in patterns for file in sorted(source.glob(pattern))]
    missing = [file for file in files if not (target / file.relative_to(source)).exists()]
    damaged = [file for file in missing if not is_whole(file)]
    if damaged:
        say(f"{damaged[0]} is damaged, so that stage is not reused.", style="yellow")
        return False
    for file in missing:
        with atomic(target / file.relative_to(source)) as scratch:
            shutil.copyfile(file, scratch)
    return bool(missing)


def _is_begun(run: RunFolder, training: Stage) -> bool:
    return any((run.fit(training.fit) / name).exists() for name in (*training.files, ENCODER))


def _why_not(donor: Donor, config: Config) -> str:
    changed = [key for key in differences(donor.run.stored_config(), config) if not key.startswith("eval.")]
    if not changed:
        return "It has not been trained, or its scans, folds, weights or prior values are not these."
    reason = f"It differs in {listing(changed)}."
    if "train.epochs" in changed:
        reason += (
            " More epochs continue a training only under a constant or step schedule, and with a trained prior only "
            "if prior.epochs keeps that as it was."
        )
    return reason
