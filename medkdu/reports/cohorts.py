"""What a report says of each cohort. It is stored, so that the report can be made again without the data."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import site_settings
from medkdu.data.seen import NO_SITE, SeenHashes
from medkdu.data.sites import is_shipped
from medkdu.data.tables.headers import archive_of, header_key
from medkdu.errors import ProblemsError
from medkdu.evaluation.records import Results
from medkdu.files import read_json, write_json
from medkdu.reports import tables
from medkdu.reports.content import CohortFacts, HeldOut

_FILE = "cohorts.json"


def write_cohorts(
    folder: Path, data: LabelledCohort, pretraining: Cohort | None = None, seen: SeenHashes | None = None
) -> None:
    """Store the counts of each cohort. `seen` is what the starting weights were trained on."""
    ages = data.columns.ages
    if ages is not None:  # for brain age, the target holds the controls' ages alone
        targets = [replace(each, values=ages) if header_key(each.name) == "age" else each for each in data.targets]
        data = replace(data, targets=targets)
    everyone = np.arange(len(data.cohort))
    certain = [target.scored(everyone) for target in data.targets]  # a policy's guesses are no findings
    rows = cohort_table(replace(data, targets=certain))
    cohorts = {"scored": asdict(_facts(data.cohort, rows, list(data.covariates)))}
    if pretraining is not None:
        columns = _described_columns(pretraining, list(rows[0]["columns"]))
        total = tables.cohort([], pretraining.people, [], columns)
        cohorts["pretraining"] = asdict(_facts(pretraining, total, []))
    if seen and not seen.gaps:
        cohorts["start"] = asdict(_from_hashes(seen))
    write_json(folder / _FILE, cohorts)


def read_cohorts(folder: Path, results: Results, held_out: HeldOut) -> dict[str, CohortFacts]:
    """Return the `scored` cohort, and where there is one, that of `pretraining` and that behind the `start`."""
    if not (folder / _FILE).exists():
        return _from_the_results(results, held_out)
    stored = read_json(folder / _FILE)
    return {role: CohortFacts(**stored[role]) for role in ("scored", "pretraining", "start") if role in stored}


def _from_hashes(seen: SeenHashes) -> CohortFacts:
    """A stored encoder keeps only hashes of its images, people and sites, which can be counted."""
    cohorts = [cohort for cohort in seen.cohorts if len(cohort.images)]  # the others are a prior's
    scans = _count_distinct([cohort.images for cohort in cohorts])
    subjects = _count_distinct([cohort.people_by_study for cohort in cohorts]) if seen.knows_people else 0
    sites = _count_distinct([cohort.sites for cohort in cohorts])
    return _only_counted(scans, subjects, sites)


def _count_distinct(hashes: list[np.ndarray]) -> int:
    return len(np.unique(np.concatenate(hashes)))


def _only_counted(scans: int, subjects: int, sites: int) -> CohortFacts:
    return CohortFacts([{"scans": scans, "subjects": subjects or "–", "columns": {}}], scans, subjects, sites)


def _facts(cohort: Cohort, rows: list[dict], covariates: list[str]) -> CohortFacts:
    label = site_settings(cohort.data)[0]
    archive = archive_of(cohort.cells)
    datasets = [cohort.dataset, Path(label).stem if is_shipped(label) else "", archive.citation if archive else ""]
    sites = len(set(cohort.sites) - {"", NO_SITE})
    return CohortFacts(
        rows,
        len(cohort),
        len(set(cohort.people)),
        sites,
        left_out=_by_reason(cohort.left_out),
        rows_left_out=_by_reason(cohort.rows_left_out),
        datasets=[*filter(None, datasets)],
        covariates=covariates,
        has_families=bool((cohort.people != cohort.subjects).any()),
    )


def _by_reason(exclusions: tuple[tuple[str, int], ...]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for reason, count in exclusions:
        totals[reason] = totals.get(reason, 0) + count
    return totals


def _described_columns(cohort: Cohort, names: list[str]) -> pd.DataFrame:
    """Nothing has checked these columns of a pretraining cohort, so one with a faulty cell is passed over."""
    columns = pd.DataFrame(index=cohort.cells.index)
    for name in filter(cohort.has, names):
        try:
            columns[name] = cohort.values(name, "")
        except ProblemsError:
            continue
    return columns


def _from_the_results(results: Results, held_out: HeldOut) -> dict[str, CohortFacts]:
    """An earlier release stored the totals, and of single scans only the scored ones."""
    provenance = results["provenance"]
    places = sorted(set(zip(held_out.sites.tolist(), held_out.folds.tolist(), strict=True)))
    groups = [(site, fold, (held_out.sites == site) & (held_out.folds == fold)) for site, fold in places]
    rows = tables.cohort(groups, held_out.subjects, held_out.targets, pd.DataFrame())
    rows[-1]["site"] = "All scored scans"
    sites = len(set(np.unique(held_out.sites)) - {NO_SITE})
    cohorts = {"scored": CohortFacts(rows, provenance["scans"], provenance["subjects"], sites)}

    for fit in provenance.get("fits", ()):
        if fit["name"] == "pretrain":
            cohorts["pretraining"] = _only_counted(fit["scans"], 0, len(set(fit["sites"]) - {NO_SITE}))
    return cohorts


def cohort_table(data: LabelledCohort) -> list[dict[str, Any]]:
    """Return the rows of the cohort's table: one for each site and fold."""
    sites, folds = data.cohort.sites, data.design.folds
    names = {"split": {-1: "train", 0: "test"}, "none": {-1: "train"}, "external": {0: "test"}}
    fold_names = names.get(data.design.protocol, {})
    groups = []
    for site, fold in sorted(set(zip(sites.tolist(), folds.tolist(), strict=True))):
        groups.append((site or NO_SITE, fold_names.get(fold, fold), (sites == site) & (folds == fold)))
    return tables.cohort(groups, data.cohort.people, data.targets, data.covariates)
