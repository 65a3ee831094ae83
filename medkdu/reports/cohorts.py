"""Counts the scans, subjects and labels of each cohort.

The counts are stored in cohorts.json, so that a report can be made again without the data.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from medkdu import upgrade
from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import site_settings
from medkdu.data.seen import NO_SITE, SeenHashes
from medkdu.data.sites import is_shipped
from medkdu.data.tables.headers import archive_of, header_key, is_sex
from medkdu.errors import ProblemsError
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.records import Confound, Results
from medkdu.evaluation.scores import Record
from medkdu.files import write_json
from medkdu.reports.findings import METRIC_NAMES, aligned, counted, number

_FILE = "cohorts.json"
# What a protocol calls its folds, where they do not go by number.
_FOLD_NAMES = {"split": {-1: "train", 0: "test"}, "none": {-1: "train"}, "external": {0: "test"}}


@dataclass(frozen=True)
class CohortFacts:
    """What a report says of one cohort.

    Attributes:
        rows: Those of its table: one for each site and fold, and then the total.
        left_out: How many scans were left out, by reason. None in a run that did not count them.
        rows_left_out: How many rows of the table were, where a row stands for several scans.
        datasets: The public data sets that it was recognised as.
        covariates: Their names.
        has_families: Several of its people count as one subject in folds and intervals.
    """

    rows: list[Record]
    scans: int
    subjects: int
    sites: int
    left_out: dict[str, int] | None = None
    rows_left_out: dict[str, int] = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)
    covariates: list[str] = field(default_factory=list)
    has_families: bool = False

    @property
    def size(self) -> str:
        """Its size in words, as in "36 scans of 30 subjects at 3 sites"."""
        subjects = f" of {counted(self.subjects, 'subject')}" if self.subjects else ""
        sites = f" at {counted(self.sites, 'site')}" if self.sites else ""
        return f"{counted(self.scans, 'scan')}{subjects}{sites}"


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
    cohorts = {"scored": _facts(data.cohort, rows, list(data.covariates))}
    if pretraining is not None:
        columns = _readable_columns(pretraining, rows[0]["columns"])
        total = _row("Total", "", pretraining.people, columns, np.ones(len(pretraining), bool))
        cohorts["pretraining"] = _facts(pretraining, [total], [])
    if seen and not seen.gaps:
        cohorts["start"] = _facts_of_hashes(seen)
    write_json(folder / _FILE, {role: asdict(facts) for role, facts in cohorts.items()})


def read_cohorts(
    folder: Path, results: Results, rows_of_scored_scans: Callable[[], list[Record]]
) -> dict[str, CohortFacts]:
    """Return the `scored` cohort, and where there is one, that of `pretraining` and that behind the `start`."""
    stored = upgrade.cohorts(folder / _FILE, results["provenance"], rows_of_scored_scans)
    for row in stored["scored"]["rows"]:
        row["columns"] |= {name: upgrade.counts_of_sex(text) for name, text in row["columns"].items() if is_sex(name)}
    return {role: CohortFacts(**stored[role]) for role in ("scored", "pretraining", "start") if role in stored}


def _facts(cohort: Cohort, rows: list[Record], covariates: list[str]) -> CohortFacts:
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


def _by_reason(exclusions: Iterable[tuple[str, int]]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for reason, count in exclusions:
        totals[reason] += count
    return dict(totals)


def _facts_of_hashes(seen: SeenHashes) -> CohortFacts:
    """Count the hashes of images, people and sites, which are all that a stored encoder keeps of its cohorts."""
    cohorts = [cohort for cohort in seen.cohorts if len(cohort.images)]  # the others are a prior's
    scans = _count_distinct([cohort.images for cohort in cohorts])
    subjects = _count_distinct([cohort.people_by_study for cohort in cohorts]) if seen.knows_people else 0
    sites = _count_distinct([cohort.sites for cohort in cohorts])
    return CohortFacts([{"scans": scans, "subjects": subjects or "–", "columns": {}}], scans, subjects, sites)


def _count_distinct(hashes: list[np.ndarray]) -> int:
    return len(np.unique(np.concatenate(hashes)))


def _readable_columns(cohort: Cohort, names: Iterable[str]) -> dict[str, pd.Series]:
    """Return these columns of a pretraining cohort. Nothing has checked them, so one with a faulty cell is left out."""
    columns = {}
    for name in filter(cohort.has, names):
        with suppress(ProblemsError):
            columns[name] = cohort.values(name, "")
    return columns


def cohort_table(data: LabelledCohort) -> list[Record]:
    """Return the rows of a cohort's table: one for each site and fold, and then the total."""
    rows = table_rows(data.cohort.sites, data.design.folds, data.cohort.people, data.targets, data.covariates)
    names = _FOLD_NAMES.get(data.design.protocol, {})
    return [row | {"fold": names.get(row["fold"], row["fold"])} for row in rows]


def table_rows(
    sites: np.ndarray, folds: np.ndarray, subjects: np.ndarray, targets: list[Target], covariates: pd.DataFrame
) -> list[Record]:
    """Return the same from arrays with a row for each scan. Folds go by number."""
    columns = {
        target.name: pd.Series(target.values).map(dict(enumerate(target.classes)) if target.classes else float)
        for target in targets
    }
    shown = set(map(header_key, columns))
    columns |= {name: column for name, column in covariates.items() if header_key(name) not in shown}
    rows = []
    for site, fold in sorted(set(zip(sites.tolist(), folds.tolist(), strict=True))):
        rows.append(_row(site or NO_SITE, fold, subjects, columns, (sites == site) & (folds == fold)))
    return [*rows, _row("Total", "", subjects, columns, np.ones(len(subjects), bool))]


def _row(
    site: str, fold: int | str, subjects: np.ndarray, columns: Mapping[str, pd.Series], mask: np.ndarray
) -> Record:
    return {
        "site": site,
        "fold": fold,
        "scans": int(mask.sum()),
        "subjects": len(set(subjects[mask])),
        "columns": {name: _summary(name, column[mask]) for name, column in columns.items()},
    }


def _summary(header: str, column: pd.Series) -> str:
    """Return the mean ± the standard deviation of numbers, or the count of each class. Then the missing cells."""
    present = column.dropna()
    counts = present.value_counts()
    if column.dtype == float and len(counts) > 2:
        mean, spread = (f"{x:.3g}" if abs(x) < 999.5 else f"{x:.0f}" for x in (present.mean(), present.std()))
        parts = [f"{mean} ± {spread}"]
    elif len(counts) > 6:
        parts = [f"{len(counts)} classes, of {counts.min()} to {counts.max()} each"]
    elif is_sex(header) and set(counts.index) <= {"0", "1", "2", 0, 1, 2}:
        parts = [f"{count} coded {int(cast(str, name))}" for name, count in sorted(counts.items())]
    elif set(counts.index) <= {"0", "1"}:
        parts = [f"{count} {'yes' if name == '1' else 'no'}" for name, count in sorted(counts.items())]
    else:
        parts = [f"{count} {'× ' if str(name)[0].isdigit() else ''}{name}" for name, count in sorted(counts.items())]
    if column.hasnans:
        parts.append(f"{column.isna().sum()} missing")
    return ", ".join(parts)


def count_labels(target: Target) -> str:
    """Say how many scans have a target's label, with the classes' counts if there are few classes."""
    counts = [f"{(target.values == at).sum():,} {name}" for at, name in enumerate(target.classes)]
    if is_sex(target.name) and all(map(str.isdigit, target.classes)):
        counts = [f"{(target.values == at).sum():,} coded {name}" for at, name in enumerate(target.classes)]
    elif target.classes == ("0", "1"):
        counts = [f"{(target.values == 1).sum():,} positive"]
    return counted(target.known.sum(), "scan") + (f" ({', '.join(counts)})" if 0 < len(counts) <= 4 else "")


def cohort_summary(rows: list[Record], confounds: list[Confound]) -> str:
    """Return a cohort's table, and what predicts its targets without an image, for a terminal."""
    keys = ("site", "fold", "scans", "subjects")
    table = [[*keys, *rows[0]["columns"]]]
    table += [[*(str(row[key]) for key in keys), *row["columns"].values()] for row in rows]
    lines = [aligned(table)]
    for each in confounds:
        score = f"{METRIC_NAMES[each['metric']]} {number(each['value'], each['metric'])}"
        taken = "pooled over sites" if each["by"] == "site" else "held out"
        lines.append(f"Alone, {each['by']} predicts {each['target']} with {score}, {taken}.")
    return "\n".join(lines)
