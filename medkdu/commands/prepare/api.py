"""Goes through a cohort, in one job or in several, and writes its table and its page of overlays."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from medkdu.cohort.processing import check_appearance, mixed_masks
from medkdu.commands.prepare.recipe import RECIPE, RECORD, recipe_for_prepared
from medkdu.commands.prepare.scans import Job, Outcome, prepare_one
from medkdu.commands.prepare.table import participants
from medkdu.console import progress, say
from medkdu.data.cache import cache_key, settings_key, source_keys
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import read_each
from medkdu.errors import InputError, Problem, ProblemsError, by_kind, listing
from medkdu.files import read_json, require_writable, write_csv, write_json, write_text
from medkdu.images.mri.layouts import load_cohort
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.evaluation import Eval
from medkdu.reports import page
from medkdu.reports.thumbnails import data_uri
from medkdu.runs.folder import check_cache, require_outside_data

TABLE = "participants.tsv"
_PAGE = "overlays.html"
_MOST_PICTURES = 200


def prepare(config: Config, out: Path, part: str | None = None) -> str:
    """Prepare the scans of `data` into `out`, or go on there, and return what was done.

    With `part`, such as "2/8", only that share is prepared, and no table or page is written.
    """
    if not config.traits.is_volume:
        raise InputError("medkdu prepare is for brain MRI. Pictures need no preparing: use medkdu check.")
    if not config.data.given:
        raise InputError("The recipe names no data. Add data.root=FOLDER, the folder with the scans.")
    share = _share(part)
    out = out.expanduser()
    study = config
    config = config.model_copy(update={"eval": Eval()})  # no target is needed, and so no table
    check_cache(config)
    require_outside_data(out, config, "the prepared scans", "Choose an --out outside it.")
    cohort = load_cohort("data", config)
    cohort = cohort.take(cohort.samples["order"].to_numpy().argsort(kind="stable"))
    _claim(out, cache_key(config.data.folder.resolve(), settings_key(config, cohort)), config)

    every = zip(cohort.ids.tolist(), cohort.sources(), source_keys(cohort), strict=True)
    jobs = [Job(name, path, item, key) for name, (path, item), key in every][share]
    outcomes = _prepare_all(jobs, config, out)
    if not (part or config.data.allow_mixed_processing):
        outcomes = _without_mixed_masks(cohort, outcomes, config)
    failures = [outcome.error for outcome in outcomes if outcome.error]
    if part:
        for error in failures:
            say(f"Warning: {error}", style="yellow")
        return f"Part {part} is done: {len(jobs) - len(failures)} scan(s). When all are, run this without --part."

    table = participants(cohort, jobs, outcomes)
    write_csv(out / TABLE, list(table), table.to_numpy().tolist(), delimiter="\t")
    _write_recipe(study, cohort, jobs, outcomes, out)
    problems = [*cohort.faults, *(Problem("Unusable scans", error) for error in dict.fromkeys(failures))]
    warnings = _warnings(cohort, outcomes, config)
    write_text(out / _PAGE, _page(cohort, jobs, outcomes, problems, warnings, config, out))
    for warning in warnings:
        say(f"Warning: {warning}", style="yellow")

    done = len(jobs) - len(failures)
    summary = f"{done} scan(s) are prepared, and listed in {out / TABLE}. Look at {out / _PAGE}."
    if problems and not (config.data.skip_bad and done):
        raise ProblemsError(problems, f"{summary} Correct these, or accept their loss with data.skip_bad=true.")
    for problem in problems:
        say(f"Left out: {problem.text}", style="yellow")
    names = config.image.prepared_channels
    return f"{summary} Each file holds the volumes {listing(names)}." if len(names) > 1 else summary


def _share(part: str | None) -> slice:
    if part is None:
        return slice(None)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f'--part is "{part}". Give K/N, with K from 1 to N, as in --part 2/8.')
    return slice(int(match[1]) - 1, None, int(match[2]))


def _claim(out: Path, key: str, config: Config) -> None:
    """Make `out` this preparation's folder, unless it holds anything else."""
    record = out / RECORD
    # A job for another part may be writing the record at this moment, under a hidden name.
    is_taken = out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir()))
    if not record.exists():
        if is_taken:
            raise InputError(f"{out}: this already exists. Choose another --out.")
        require_writable(record)
        write_json(record, {"key": key, "image": config.image.model_dump(mode="json")})
    if read_json(record)["key"] != key:
        raise InputError(f"{out} holds scans from another folder, or with other image keys. Choose another --out.")


def _write_recipe(study: Config, cohort: Cohort, jobs: Sequence[Job], outcomes: Sequence[Outcome], out: Path) -> None:
    """Write the recipe that runs the study on the prepared files. One that is there may have been edited, and stays."""
    done = [job for job, outcome in zip(jobs, outcomes, strict=True) if not outcome.error]
    if done and not (out / RECIPE).exists():
        write_text(out / RECIPE, recipe_for_prepared(study, cohort, out / done[0].image))


def _prepare_all(jobs: Sequence[Job], config: Config, out: Path) -> list[Outcome]:
    outcomes = []
    results = read_each(lambda job: prepare_one(job, config, out), jobs)
    with closing(results), progress(f"Preparing {len(jobs)} scans", len(jobs)) as advance:
        for result in results:
            if isinstance(result, InputError):  # not the scan's fault, which would be in its outcome
                raise result
            outcomes.append(result)
            advance("")
    return outcomes


def _facts(outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.fromiter((outcome.facts for outcome in outcomes), object, len(outcomes))


def _without_mixed_masks(cohort: Cohort, outcomes: Sequence[Outcome], config: Config) -> list[Outcome]:
    """Fail the rarer kind of scan at each site. A study of the prepared files could no longer tell the kinds apart."""
    causes = {row: each.text for each in mixed_masks(cohort, _facts(outcomes), config.image) for row in each.rows}
    rows = zip(cohort.samples["where"], outcomes, strict=True)
    return [Outcome(error=causes[where]) if where in causes else outcome for where, outcome in rows]


def _warnings(cohort: Cohort, outcomes: Sequence[Outcome], config: Config) -> list[str]:
    warnings = [*cohort.warnings, *check_appearance([(cohort, _facts(outcomes))], config.image)]
    flagged = [name for name, outcome in zip(cohort.ids, outcomes, strict=True) if outcome.notes]
    if flagged:
        warnings.append(f"{len(flagged)} scan(s) have a flag in the table: {listing(flagged)}.")
    return warnings


def _page(
    cohort: Cohort,
    jobs: Sequence[Job],
    outcomes: Sequence[Outcome],
    problems: Sequence[Problem],
    warnings: Sequence[str],
    config: Config,
    out: Path,
) -> str:
    # Failed scans come first, then those that fit the template least.
    order = sorted(range(len(jobs)), key=lambda row: (not outcomes[row].error, outcomes[row].facts.fit or 0))
    pictures = []
    for row in order[:_MOST_PICTURES]:
        file = out / jobs[row].picture
        pictures.append(
            {
                "id": jobs[row].id,
                "site": cohort.sites[row],
                "flag": outcomes[row].flag,
                "image": data_uri(file.read_bytes()) if file.exists() else "",
                **outcomes[row].facts._asdict(),
            }
        )
    return page.fill(
        "prepared.html.j2",
        faults=by_kind(problems),
        warnings=warnings,
        pictures=pictures,
        count=len(jobs),
        finds_brain=config.image.finds_brain,
    )
