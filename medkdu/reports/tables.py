"""The cohort's counts, for a page or a terminal."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from medkdu.data.tables.headers import header_key
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.records import Confound
from medkdu.reports.findings import METRIC_NAMES, Record, aligned, number


def cohort(
    groups: Sequence[tuple[str, object, np.ndarray]],
    subjects: np.ndarray,
    targets: list[Target],
    covariates: pd.DataFrame,
) -> list[Record]:
    """A row for each group, which is a site, a fold and a mask of scans, and one for all."""
    columns = {
        target.name: pd.Series(target.values).map(dict(enumerate(target.classes)) if target.classes else float)
        for target in targets
    }
    shown = set(map(header_key, columns))
    columns |= {name: column for name, column in covariates.items() if header_key(name) not in shown}
    return [
        {
            "site": site,
            "fold": fold,
            "scans": int(rows.sum()),
            "subjects": len(set(subjects[rows])),
            "columns": {name: _describe(column[rows]) for name, column in columns.items()},
        }
        for site, fold, rows in [*groups, ("Total", "", np.ones(len(subjects), bool))]
    ]


def _describe(column: pd.Series) -> str:
    present = column.dropna()
    counts = present.value_counts()
    names = {"0": "no", "1": "yes"} if set(counts.index) <= {"0", "1"} else {}
    parts = [f"{count} {names.get(x, f'× {x}' if str(x)[0].isdigit() else x)}" for x, count in sorted(counts.items())]
    if len(parts) > 6:
        parts = [f"{len(counts)} classes, of {counts.min()} to {counts.max()} each"]
    if column.dtype == float and present.nunique() > 2:
        mean, spread = (f"{x:.3g}" if abs(x) < 999.5 else f"{x:.0f}" for x in (present.mean(), present.std()))
        parts = [f"{mean} ± {spread}"]
    return ", ".join(parts + [f"{column.isna().sum()} missing"] * int(column.hasnans))


def as_text(rows: list[Record], confounds: list[Confound]) -> str:
    keys = ("site", "fold", "scans", "subjects")
    table = [[*keys, *rows[0]["columns"]], *([*(str(x[key]) for key in keys), *x["columns"].values()] for x in rows)]
    lines = [
        f"Alone, {x['by']} predicts {x['target']} with {METRIC_NAMES[x['metric']]} {number(x['value'], x['metric'])}"
        + (", pooled over sites." if x["by"] == "site" else ", held out.")
        for x in confounds
    ]
    return "\n".join([aligned(table), *lines])
