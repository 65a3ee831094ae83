"""The authors' prior files, which have labels and no ids, and are in the data set's own order."""

from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.tables.values import has_finding
from medkdu.errors import InputError, listing
from medkdu.recipe.schema import Config


def ids_by_order(path: Path, labels: np.ndarray, cohort: Cohort, config: Config) -> np.ndarray:
    """The rows are the training split, that and the unlabelled images, or everything. The labels must agree."""
    cohort = cohort.take(cohort.samples["order"].to_numpy().argsort())
    split = cohort.samples["split"]
    choices = [split == "train", split.isin(["train", "unlabelled", "unlabeled"]), split.notna()]
    remedy = "Save it again with ids: numpy.savez(path, ids=list_of_text, features=matrix)."
    rows = next((rows for rows in choices if rows.sum() == len(labels)), None)
    if rows is None:
        sizes = listing(sorted({int(rows.sum()) for rows in choices} - {0}))
        raise InputError(f"{path}: it has {len(labels)} rows and no ids, and {cohort.source} has {sizes}. {remedy}")
    cohort, theirs = cohort.take(rows.to_numpy()), labels.reshape(len(labels), -1).T
    for target in config.eval.targets:
        ours = cohort.text(target.listed_in or target.column, "eval.targets")
        if target.listed_in:
            ours = has_finding(ours, target.column)
        # Uncertain labels are left out, since the file may hold them under another policy.
        ours = ours.mask(ours.isin(["-1", "-1.0"]))
        if not any(_same_groups(ours, pd.Series(column)[ours.notna()]) for column in theirs):
            raise InputError(
                f'{path}: its labels are not "{target.column}" of {cohort.source} row for row, so the order differs. '
                + remedy
            )
    return cohort.ids


def _same_groups(a: pd.Series, b: pd.Series) -> bool:
    in_blocks = (b.diff() != 0).sum() == b.nunique() > 2 if b.dtype.kind in "iuf" else False
    if in_blocks and not b.is_monotonic_increasing:  # then any order of the classes would agree
        return False
    return bool(1 < a.nunique() == b.nunique() == len(pd.DataFrame({"a": a.dropna(), "b": b}).drop_duplicates()))
