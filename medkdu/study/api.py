"""Runs a study, whole or as far as one of its steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from medkdu.config.recipes import Sweep, load_recipes
from medkdu.config.schema import Config
from medkdu.console import say
from medkdu.errors import listing
from medkdu.files import read_json, write_json
from medkdu.study import outputs, steps, sweeps
from medkdu.study.evaluate import cross_validate
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Plan, make_plan
from medkdu.study.reporting import write_report

Step = Literal["prior", "pretrain", "embed", "evaluate"]
_STEPS = {"prior": steps.prior, "pretrain": steps.pretrain, "embed": steps.embed, "evaluate": steps.embed}


def run(recipe: str | Path, out: str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run a study into the folder `out`, or resume it there, and return what results.json holds.

    For a recipe with a `sweep`, it returns what sweep.json holds: the values and scores of each run.

    Args:
        recipe: A YAML file, or the name of a recipe that ships with medkdu.
        out: The run folder.
        overrides: Values by dotted key, as in {"train.epochs": 5}.

    Raises:
        InputError: The recipe, data or folder cannot be used. Nothing was trained.
        TrainingError: Training could not go on. The last good checkpoint is kept.
    """
    loaded = load_recipes(recipe, overrides)
    if isinstance(loaded, Sweep):
        return advance_sweep(loaded, Path(out), "evaluate")
    return read_json(advance(loaded, Path(out), "evaluate").results)


def advance_sweep(sweep: Sweep, out: Path, until: Step) -> dict[str, Any]:
    """Every run is checked before the first one trains."""
    out = out.expanduser().resolve()
    sweeps.check_folder(sweep, out)
    resolved = [make_plan(point.config).config for point in sweep.points]
    sweeps.check_earlier_runs(sweep, resolved[0], out)
    sweeps.write_summary(sweep, out)
    for at, point in enumerate(sweep.points, start=1):
        say(f"Run {at} of {len(sweep.points)}: {point.name}", style="bold")
        advance(point.config, out / point.name, until)
        sweeps.write_summary(sweep, out)
    return read_json(out / "sweep.json")


def check(config: Config) -> Plan:
    plan = make_plan(config)
    cohort, folds = plan.cohort, len(set(plan.folds))
    scheme = {
        "sites": f" at {len(set(cohort.sites))} sites, in {folds} folds",
        "subjects": f", in {folds} folds of whole subjects",
        "split": f", with {len(plan.tested)} scans held out",
    }
    say(f"{len(cohort)} scans of {len(set(cohort.subjects))} subjects{scheme[plan.design.protocol]}.")
    for target in plan.targets:
        classes = listing((f"{at} = {name}" for at, name in enumerate(target.classes)), 10)
        say(f"Target {target.name}: {target.kind}" + (f" ({classes})." if classes else "."))
    for warning in plan.warnings:
        say(f"Warning: {warning}", style="yellow")
    return plan


def advance(config: Config, out: Path, until: Step) -> RunFolder:
    """Do whatever is still missing in `out`, up to and including a step."""
    folder = RunFolder(out.expanduser().resolve())
    folder.check(config)
    plan = check(config)
    with folder.claim(plan.config, plan.fingerprint):
        write_json(folder.path / "folds.json", {"protocol": plan.design.protocol, "folds": plan.design.groups})
        if not _finished(folder):
            for fit in plan.fits:
                _STEPS[until](plan, folder, fit)
            if until == "evaluate":
                _evaluate(plan, folder)
    return folder


def _finished(folder: RunFolder) -> bool:
    return all((folder.path / name).exists() for name in ("results.json", "predictions.csv", "report.html", "model"))


def _evaluate(plan: Plan, folder: RunFolder) -> None:
    predictions = cross_validate(plan, folder)
    results = outputs.results(plan, folder, predictions)
    outputs.write_predictions(plan, folder, predictions)
    outputs.write_model(plan, folder, results)
    write_json(folder.results, results)
    write_report(plan, folder, results, predictions)
