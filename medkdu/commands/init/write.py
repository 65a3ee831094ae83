"""`medkdu init`: guesses what a folder holds, measures it, applies the rules, and fits the study into its time."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from medkdu.cohort.labelled import CohortReader, load_cohort
from medkdu.cohort.problems import Problems
from medkdu.cohort.targets import with_listed_findings
from medkdu.commands.init import rules
from medkdu.commands.init.files import RECIPE, SITES, RecipeFiles
from medkdu.commands.init.guess_folder import SCANS_SAMPLED, Guess, guess_folder
from medkdu.commands.init.measure import Counts, Source, count, first_available, measure_images, seconds_to_prepare
from medkdu.commands.init.measurement_tables import find_measurements
from medkdu.commands.init.rules import Choice, Situation
from medkdu.commands.init.sizing import Plan, plan_for, untimed_plan
from medkdu.console import duration, quiet, say
from medkdu.data.cohort import Cohort
from medkdu.data.sites import Exclusion
from medkdu.data.tables.headers import is_age, is_sex
from medkdu.errors import InputError, listing
from medkdu.files import require_new
from medkdu.recipe.schema import Config
from medkdu.training.hardware import choose_hardware

_MOST_PROBLEMS = 3
# A study's time counts as the one that was asked for within this factor.
_LEEWAY = 1.5
_KINDS = {
    "heads": "T1-weighted heads with a skull",
    "brains": "T1-weighted brains without a skull",
    "maps": "finished tissue maps",
    "volumes": "volumes that are no T1-weighted brains",
    "radiographs": "grey pictures",
    "photographs": "natural images",
    "table": "rows of a table, and no scans",
}


@dataclass(frozen=True)
class _CheckedTable:
    """What `check` would find without reading the scans. `cohort` is None if it cannot be read at all."""

    cohort: Cohort | None
    counts: Counts
    doubts: list[str]


def init(folder: Path, table: Path | None, out: Path, minutes: float | None = None) -> str:
    """Write recipe.yaml into `out`, and sites.yaml if the table has sites. Return what was found."""
    root = folder.expanduser().resolve()
    if out.resolve().is_relative_to(root):
        raise InputError(f"{out}: the recipe would be written into the data folder {root}. Choose an --out outside it.")
    for name in (RECIPE, SITES):
        require_new(out / name, folder=False)

    guess = guess_folder(root, table.resolve() if table else None)
    with tempfile.TemporaryDirectory() as scratch:
        files, checked = _describe_data(guess, Path(scratch))
        sources: list[Source] = list(checked.cohort.sample(SCANS_SAMPLED).sources() if checked.cohort else guess.scans)
        config = files.read_back(Path(scratch), {})
        if guess.traits.has_images:
            say("Measuring a few scans, and timing this machine")
        case = _situation(config, sources, checked.counts, is_oriented=not guess.undescribed)
        plan, timing = _plan(case, minutes, files, sources, Path(scratch))
    written = files.write(out, _choices(plan))

    lines = [*_found(files, case), *timing]
    caveats = [guess.archive.caveat] if guess.archive and guess.archive.caveat else []
    doubts = dict.fromkeys([*caveats, *guess.doubts, *checked.doubts])
    if doubts:
        lines += ["To look into:", *(f"  - {doubt}" for doubt in doubts)]
    return "\n".join([*lines, f"Read {listing(written)}, then run: medkdu run {out / RECIPE} --out runs/first"])


def _describe_data(guess: Guess, scratch: Path) -> tuple[RecipeFiles, _CheckedTable]:
    """Try the guesses on the table, and add any table of measurements that lies beside it."""
    files = RecipeFiles(guess)
    checked = _check_table(files.read_back(scratch, {}), guess)
    cohort = checked.cohort
    measurements = find_measurements(cohort) if cohort and guess.targets else None
    if cohort is None or measurements is None:
        return files, checked
    unmeasured = None
    if measurements.lacking.any():
        column = cohort.roles["id"] or cohort.roles["subject"] or ""
        names = tuple(cohort.cells[column][measurements.lacking].unique())
        unmeasured = Exclusion(column=column, values=names, reason="The table of measurements has no row for them.")
    files = RecipeFiles(guess, measurements, unmeasured)
    return files, _check_table(files.read_back(scratch, {}), guess)


def _check_table(config: Config, guess: Guess) -> _CheckedTable:
    problems = Problems()
    rows = len(guess.cells) or len(guess.scans)
    counts = Counts(scans=rows, people=rows, sites=len(guess.sites), labels=rows if guess.targets else 0, folds=1)
    cohort, warnings = None, []
    with problems.noting("Table"):
        cohort = load_cohort("data", config)
        problems += cohort.faults
        reader = CohortReader(with_listed_findings(config, cohort), [cohort], problems, bool(guess.targets))
        reader.add_columns()
        if not any(problem.kind == "Features" for problem in problems):
            reader.read_labels()
        warnings = [*reader.cohorts[0].warnings, *reader.warnings]
        if reader.design and len(reader.targets) >= len(guess.targets):
            counts = count(reader.cohorts[0], reader.design, reader.targets)
    doubts = [*warnings, *(problem.text for problem in problems[:_MOST_PROBLEMS])]
    if len(problems) > _MOST_PROBLEMS:
        doubts.append(f"medkdu check lists {len(problems) - _MOST_PROBLEMS} more problem(s).")
    if cohort is None and guess.traits.has_images and not guess.scans:
        raise InputError(doubts[0])
    return _CheckedTable(cohort, counts, doubts)


def _situation(config: Config, sources: list[Source], counts: Counts, is_oriented: bool) -> Situation:
    images = measure_images(config, sources, is_oriented)
    has_gpu = choose_hardware(config.train).device.type == "cuda"
    only_age_and_sex = all(is_age(target.column) or is_sex(target.column) for target in config.eval.targets)
    case = Situation(images, counts, has_gpu, only_age_and_sex)
    weights = first_available([rules.WEIGHTS]) if rules.pictures(case) else None
    return replace(case, weights=weights, prior_model=first_available(rules.PRIOR_MODELS) if weights else None)


def _plan(
    case: Situation, minutes: float | None, files: RecipeFiles, sources: list[Source], scratch: Path
) -> tuple[Plan, list[str]]:
    """Fit the study into its time, and return that plan with what there is to say about it."""
    if not rules.with_images(case):
        return untimed_plan(case), []

    def recipe_of(plan: Plan) -> Config:
        return files.read_back(scratch, _choices(plan))

    wanted = 60 * (minutes or (rules.MINUTES_ON_A_GPU if case.has_gpu else rules.MINUTES_ON_A_CPU))
    try:
        with quiet(True):
            plan = plan_for(wanted, case, recipe_of)
    except InputError as error:
        cause = str(error).splitlines()[0]
        return untimed_plan(case), [f"The study could not be timed, so it has the usual size. {cause}"]
    assert plan.seconds is not None
    preparing = seconds_to_prepare(recipe_of(plan), sources, case.counts.scans)
    lines = [
        f"The study will take about {duration(plan.seconds)}, after {duration(preparing)} to prepare the scans once."
    ]
    if plan.seconds > wanted * _LEEWAY:
        lines.append(
            f"That is more than {duration(wanted)}, and this machine has no quicker way. Use a GPU, or fewer scans."
        )
    elif plan.seconds < wanted / _LEEWAY:
        lines.append(f"That is less than {duration(wanted)}, since a longer training would gain nothing.")
    return plan, lines


def _choices(plan: Plan) -> dict[str, Choice]:
    choices = rules.choose(plan.case)
    if not rules.with_images(plan.case):
        return choices
    reason = "the usual number, since the study could not be timed"
    if plan.seconds:
        why = "more would gain nothing" if plan.epochs == plan.case.epochs[-1] else "as many as the time allows"
        reason = f"{why}; the study then takes about {duration(plan.seconds)} on this machine"
    return choices | {"train.epochs": Choice(plan.epochs, reason)}


def _found(files: RecipeFiles, case: Situation) -> list[str]:
    """Return a sentence on the data, and one on each thing that was taken or had to be done without."""
    guess, counts = files.guess, case.counts
    summary = f"Found {guess.modality} data"
    if guess.archive:
        summary += f" from {guess.archive.name}"
    summary += f": {counts.scans:,} {_KINDS[case.images.kind]}"
    if counts.people < counts.scans:
        summary += f", of {counts.people:,} people"
    if files.sites:
        summary += f", at {len(files.sites)} site(s) ({listing(files.sites)})"
    lines = [f"{summary}."]
    if guess.targets:
        names = listing(target.column for target in guess.targets)
        lines.append(f"It will predict {names}, from at least {counts.labels:,} labelled rows in each fold.")
    if guessed := [f'"{names[0]}" as the {role}' for role, names in guess.columns.items()]:
        lines.append(f"Took {listing(guessed)}.")
    if files.measurements:
        lines.append(f"Took the measurements in {files.measurements.path.name} as a further input.")
    if rules.pictures(case) and not case.weights:
        lines.append(
            f"{rules.WEIGHTS} could not be downloaded, so the encoder starts from scratch, which is far worse. Run "
            "init again with a network connection if you can."
        )
    return lines
