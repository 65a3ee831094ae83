"""Runs a study, whole or as far as one of its steps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from medkdu.config.recipes import load_recipe
from medkdu.config.schema import Config
from medkdu.console import say
from medkdu.files import read_json, write_json
from medkdu.study import outputs, steps
from medkdu.study.evaluate import cross_validate
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Plan, make_plan
from medkdu.study.reporting import write_report

Step = Literal["prior", "pretrain", "embed", "evaluate"]
_STEPS = {"prior": steps.prior, "pretrain": steps.pretrain, "embed": steps.embed, "evaluate": steps.embed}


def run(recipe: str | Path, out: str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run a study into the folder `out`, or resume it there, and return what results.json holds.

    Args:
        recipe: A YAML file, or the name of a recipe that ships with medkdu.
        out: The run folder.
        overrides: Values by dotted key, as in {"train.epochs": 5}.

    Raises:
        InputError: The recipe, data or folder cannot be used. Nothing was trained.
        TrainingError: Training could not go on. The last good checkpoint is kept.
    """
    return read_json(advance(load_recipe(recipe, overrides), Path(out), "evaluate").results)


def check(config: Config) -> Plan:
    plan = make_plan(config)
    cohort = plan.cohort
    subjects, folds = len(set(cohort.subjects)), len(set(plan.site_folds.values()))
    say(f"{len(cohort)} scans of {subjects} subjects at {len(plan.site_folds)} sites, in {folds} folds.")
    for target in plan.targets:
        classes = ", ".join(f"{at} = {name}" for at, name in enumerate(target.classes))
        say(f"Target {target.name}: {target.kind}" + (f" ({classes})." if classes else "."))
    for warning in plan.warnings:
        say(f"Warning: {warning}", style="yellow")
    return plan


def advance(config: Config, out: Path, until: Step) -> RunFolder:
    """Do whatever is still missing in `out`, up to and including a step."""
    folder = RunFolder(out.expanduser().resolve())
    folder.check(config)
    plan = check(config)
    with folder.claim(plan.config, plan.fingerprint()):
        write_json(folder.path / "folds.json", {"folds": plan.site_folds})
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
