"""Finds a table of measurements, such as FreeSurfer's, that lies beside a cohort's own table."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.cohort.study_columns import with_features_table
from medkdu.cohort.table_features import read_features
from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import join_rows, keys_and_cells
from medkdu.data.file_search import list_folder, tables_in
from medkdu.data.sites import Exclusion
from medkdu.data.tables.headers import is_age, is_sex
from medkdu.data.tables.reader import read_cells
from medkdu.data.tables.spelling import without_missing
from medkdu.data.tables.values import plain_matrix
from medkdu.errors import InputError
from medkdu.recipe.schema import Config

_FEWEST_MEASUREMENTS = 10
_LEAST_SHARE_OF_COLUMNS = 0.8
_LEAST_SHARE_OF_SCANS = 0.9
# A rating scale has small whole numbers. Whole numbers above this are sizes, as in mm³.
_LARGEST_RATING = 200
_MOST_TABLES_TRIED = 20


@dataclass(frozen=True)
class MeasurementTable:
    """A table with measurements of nearly every scan. `unmeasured` leaves out the others, if there are any."""

    path: Path
    unmeasured: Exclusion | None


def holds_measurements(path: Path) -> bool:
    with suppress(InputError):
        return _is_mostly_measured(without_missing(read_cells(path)))
    return False


def find_measurements(cohort: Cohort) -> MeasurementTable | None:
    """Return the first table in the root, or one folder down, that measures the cohort's scans."""
    column = cohort.roles["id"] or cohort.roles["path"] or cohort.roles["subject"]
    for path in list(_other_tables(cohort))[:_MOST_TABLES_TRIED]:
        with suppress(InputError):
            keys, cells = keys_and_cells(path, cohort)
            if not column or not _is_mostly_measured(cells.drop(columns=cohort.cells.columns, errors="ignore")):
                continue
            lacking = tuple(cohort.cells[column][join_rows(path, keys, cohort.samples)[0] < 0].unique())
            if 1 - cohort.cells[column].isin(lacking).mean() >= _LEAST_SHARE_OF_SCANS:
                reason = "The table of measurements lacks a scan of theirs."
                return MeasurementTable(
                    path, Exclusion(column=column, values=lacking, reason=reason) if lacking else None
                )
    return None


def features_without_ratings(cohort: Cohort, config: Config) -> list[str] | None:
    """Return the features to name, or None where all that a run would take by itself are fit to predict from.

    A symptom scale would predict a diagnosis that the scans do not, and a second column of ages the age.
    """
    named = [*(target.column for target in config.eval.targets), *(config.eval.covariates or ("age", "sex", "gender"))]
    try:
        features = read_features(["*"], with_features_table(cohort, config), named, np.zeros(len(cohort), bool)).values
    except InputError:  # which the check of the table reports
        return None
    is_kept = _are_measured(features.to_numpy(float)) | (features.nunique() < 2).to_numpy()
    if is_kept.mean() < 0.5:  # a table of ratings is a study of those
        is_kept[:] = True
    kept = [name for name in compress(features, is_kept) if not is_age(name) and not is_sex(name)]
    return kept if len(kept) < len(features.columns) else None


def _other_tables(cohort: Cohort) -> Iterator[Path]:
    root = cohort.data.folder
    own = {*cohort.samples.get("table", ()), *(join.table for join in cohort.data.join)}
    # BIDS keeps questionnaires and tests under that name.
    folders = [path for path in list_folder(root) if path.is_dir() and path.name != "phenotype"]
    for folder in (root, *folders):
        yield from (path for path in tables_in(folder) if path not in own)


def _is_mostly_measured(cells: pd.DataFrame) -> bool:
    numbers, is_plain = plain_matrix(cells)
    is_numeric = is_plain & ~np.isnan(numbers).all(0)
    measured = (is_numeric & _are_measured(numbers)).sum()
    return bool(measured >= max(_FEWEST_MEASUREMENTS, _LEAST_SHARE_OF_COLUMNS * is_numeric.sum()))


def _are_measured(numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that hold more than small whole numbers."""
    known = np.nan_to_num(numbers)
    return ((known != known.round()) | (known > _LARGEST_RATING)).any(0)
