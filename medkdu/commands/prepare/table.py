"""The table of a prepared cohort: the user's own columns, and what was made of each scan."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from medkdu.commands.prepare.scans import Job, Outcome
from medkdu.data.channels import path_columns
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import read_whole_table
from medkdu.data.preprocessing import TIV
from medkdu.data.tables.headers import header_key

_MISSING = "n/a"
_CAUSE = " cause"  # no header starts with a space


def participants(cohort: Cohort, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Return a row for each scan, then those that had none. A user's column with one of our names gets `source_`."""
    made = pd.DataFrame([_cells(job, outcome) for job, outcome in zip(jobs, outcomes, strict=True)], dtype=object)
    if cohort.samples["order"].duplicated().any():  # a row had several sessions or runs
        made.insert(0, "id", cohort.ids)
    if cohort.samples["site"].any() and not cohort.has("site") and not cohort.data.columns.site:
        made.insert(0, "site", cohort.sites)

    own = cohort.cells
    left_out = _rows_left_out(cohort)
    if len(left_out):
        own = pd.concat([own, left_out[own.columns]], ignore_index=True)
        made = pd.concat(
            [made, left_out[[_CAUSE]].set_axis(["flag"], axis=1).assign(path="", mask="")], ignore_index=True
        )

    # A column such as path_T1w would be read before `path`.
    raw_paths = path_columns(own, cohort.channels, cohort.source)
    taken = {header_key(name) for name in [*own, *made]}
    for name in cohort.cells:
        if header_key(name) in made or name in raw_paths:
            renamed = f"source_{name}"
            while header_key(renamed) in taken:
                renamed = f"source_{renamed}"
            own = own.rename(columns={name: renamed})
    return pd.concat([own, made], axis=1).fillna(_MISSING)


def _rows_left_out(cohort: Cohort) -> pd.DataFrame:
    """Return the rows of the user's tables that had no scan to prepare, each with its cause."""
    causes = {place: f"not prepared: {fault.text}" for fault in cohort.faults for place in fault.rows}
    tables = [pd.DataFrame(columns=[*cohort.cells, _CAUSE])]
    for path in filter(Path.is_file, dict.fromkeys(cohort.samples["table"]) if causes else ()):
        cells = read_whole_table(cohort.section, cohort.data, path).cells
        cells[_CAUSE] = [causes.get(f"{path}, row {row}") for row in cells.index]
        tables.append(cells.dropna(subset=_CAUSE))
    return pd.concat(tables)


def _cells(job: Job, outcome: Outcome) -> dict[str, object]:
    has_mask = outcome.facts.tiv_ml is not None
    return {
        "path": "" if outcome.error else job.image.as_posix(),
        "mask": job.mask.as_posix() if has_mask else "",
        TIV: outcome.facts.tiv_ml,
        "fit": outcome.facts.fit,
        "flag": outcome.flag,
    }
