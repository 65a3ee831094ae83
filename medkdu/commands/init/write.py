"""`medkdu init`: guesses what a folder holds, measures it, applies the rules, and fits the study into its time."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from medkdu.cohort.labelled import CohortReader, load_cohort
from medkdu.cohort.leaks import targets_given_away
from medkdu.cohort.problems import Problems, without_bad_rows
from medkdu.cohort.targets import with_listed_findings
from medkdu.commands.init import rules
from medkdu.commands.init.files import RECIPE, SITES, RecipeFiles
from medkdu.commands.init.guess_folder import SCANS_SAMPLED, Guess, guess_folder
from medkdu.commands.init.measure import Counts, Source, count, first_available, measure_images, seconds_to_prepare
from medkdu.commands.init.measurement_tables import features_without_ratings, find_measurements
from medkdu.commands.init.rules import Choice, Situation
from medkdu.commands.init.sizing import Plan, plan_for, untimed_plan
from medkdu.console import duration, quiet, say
from medkdu.data.cohort import Cohort
from medkdu.data.tables.headers import is_age, is_sex
from medkdu.errors import InputError, listing
from medkdu.files import require_new
from medkdu.recipe.schema import Config
from medkdu.runs.folder import require_outside_data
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
    """What `check` would find without reading the scans.

    Attributes:
        cohort: None if it cannot be read at all.
        counts: They have no folds, and are only rough, if a problem stands in the way of the study.
    """

    cohort: Cohort | None
    counts: Counts
    doubts: list[str]
    has_covariates: bool = False


def init(folder: Path, table: Path | None, out: Path, minutes: float | None = None) -> str:
    """Write recipe.yaml into `out`, and sites.yaml if the table has sites. Return what was found."""
    root = folder.expanduser().resolve()
    for name in (RECIPE, SITES):
        require_new(out / name, folder=False)

    guess = guess_folder(root, table.resolve() if table else None)
    with tempfile.TemporaryDirectory() as scratch:
        first = RecipeFiles(guess).read_back(Path(scratch), {})
        require_outside_data(out / RECIPE, first, "the recipe", "Choose an --out outside it.")
        files, checked = _describe_data(guess, Path(scratch))
        sources: list[Source] = list(checked.cohort.sample(SCANS_SAMPLED).sources() if checked.cohort else guess.scans)
        config = files.read_back(Path(scratch), {})
        if guess.traits.has_images:
            say("Measuring a few scans, and timing this machine")
        case = _situation(config, sources, checked, is_oriented=not guess.undescribed)
        plan, timing = _plan(case, minutes, files, sources, Path(scratch))
    written = files.write(out, _choices(plan))

    lines = [*_found(files, case), *timing]
    caveats = [guess.archive.caveat] if guess.archive and guess.archive.caveat else []
    doubts = dict.fromkeys([*caveats, *guess.doubts, *checked.doubts])
    if doubts:
        lines += ["To look into:", *(f"  - {doubt}" for doubt in doubts)]
    return "\n".join([*lines, f"Read {listing(written)}, then run: medkdu run {out / RECIPE} --out runs/first"])


def _describe_data(guess: Guess, scratch: Path) -> tuple[RecipeFiles, _CheckedTable]:
    """Try the guesses on the table, and add the measurements that lie in it or beside it."""
    files = RecipeFiles(guess)
    checked = _check_table(files, scratch)
    if checked.cohort is None or not guess.targets:
        return files, checked
    files = replace(files, measurements=find_measurements(checked.cohort))
    config = files.read_back(scratch, {})
    if not config.eval.has_features:
        return files, checked
    files = replace(files, features=features_without_ratings(load_cohort("data", config), config))
    return files, _check_table(files, scratch)


def _check_table(files: RecipeFiles, scratch: Path) -> _CheckedTable:
    guess, config = files.guess, files.read_back(scratch, {})

    def attempt(cohorts: list[Cohort], problems: Problems) -> CohortReader | None:
        reader = CohortReader(with_listed_findings(config, cohorts[0]), cohorts, problems, bool(guess.targets))
        reader.add_columns()
        if not problems:
            reader.read_labels()
        return None if problems else reader

    problems = Problems()
    cohort, reader = None, None
    with problems.noting("Table"):
        cohort = load_cohort("data", config)
        reader = without_bad_rows([cohort], attempt)
        cohort = reader.cohorts[0]
        problems += cohort.faults
    doubts = [*(cohort.warnings if cohort else ()), *(reader.warnings if reader else ())]
    doubts += [problem.text for problem in problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        doubts.append(f"medkdu check lists {len(problems) - _MOST_PROBLEMS} more problem(s).")
    doubts = [doubt.replace(str(scratch / SITES), SITES) for doubt in doubts]

    if reader and reader.design:
        counts = count(reader.cohorts[0], reader.design, reader.targets)
        return _CheckedTable(cohort, counts, doubts, _has_usable_covariates(reader))
    if cohort is None and guess.traits.has_images and not guess.scans:
        raise InputError(doubts[0])
    rows = len(cohort) if cohort else len(guess.cells) or guess.scan_count
    counts = Counts(scans=rows, people=rows, sites=len(guess.sites), labels=rows if guess.targets else 0, folds=0)
    return _CheckedTable(cohort, counts, doubts)


def _has_usable_covariates(reader: CohortReader) -> bool:
    """Return whether there are covariates, none of which is a target or gives one away."""
    return len(reader.covariates.columns) > 0 and not targets_given_away(reader.covariates, reader.targets)


def _situation(config: Config, sources: list[Source], checked: _CheckedTable, is_oriented: bool) -> Situation:
    images = measure_images(config, sources, is_oriented)
    has_gpu = choose_hardware(config.train).device.type == "cuda"
    only_age_and_sex = all(is_age(target.column) or is_sex(target.column) for target in config.eval.targets)
    case = Situation(images, checked.counts, has_gpu, only_age_and_sex, checked.has_covariates)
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
        cause = " ".join(str(error).split()[:60]).replace(str(scratch / SITES), SITES)
        return untimed_plan(case), [f"The study could not be timed, so it has the usual size. {cause}"]
    assert plan.seconds is not None
    preparing = duration(seconds_to_prepare(recipe_of(plan), sources, case.counts.scans))
    lines = [f"The study will take about {duration(plan.seconds)}, after {preparing} to prepare the scans once."]
    if plan.seconds > wanted * _LEEWAY:
        lines.append(f"That is more than {duration(wanted)}, and there is no quicker way. Use a GPU, or fewer scans.")
    elif plan.seconds < wanted / _LEEWAY:
        lines.append(f"That is less than {duration(wanted)}, since a longer training is unlikely to gain anything.")
    return plan, lines


def _choices(plan: Plan) -> dict[str, Choice]:
    choices = rules.choose(plan.case)
    if not rules.with_images(plan.case):
        return choices
    if plan.has_trials:
        choices["loss.share"] = Choice("auto", "there is time for short trials of a strong kernel, a weak one and none")
    reason = "the usual number, since the study could not be timed"
    if plan.seconds:
        is_the_most = plan.epochs == plan.case.epochs[-1]
        why = "more are unlikely to gain anything" if is_the_most else "as many as the time allows"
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
        labels = f", from at least {counts.labels:,} labelled rows in each fold" if counts.folds else ""
        lines.append(f"It will predict {names}{labels}.")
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
