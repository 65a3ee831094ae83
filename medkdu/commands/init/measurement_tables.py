"""Finds a table of measurements, such as FreeSurfer's, that lies beside a cohort's own table."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import join_rows, keys_and_cells
from medkdu.data.file_search import list_folder, tables_in
from medkdu.data.tables.reader import read_cells
from medkdu.data.tables.spelling import without_missing
from medkdu.data.tables.values import plain_matrix
from medkdu.errors import InputError

_FEWEST_MEASUREMENTS = 10
_LEAST_SHARE_OF_COLUMNS = 0.8
_LEAST_SHARE_OF_SCANS = 0.9
# A rating scale has small whole numbers. Whole numbers above this are sizes, as in mm³.
_LARGEST_RATING = 200
_MOST_TABLES_TRIED = 20


@dataclass(frozen=True)
class MeasurementTable:
    """A table with measurements of nearly every scan.

    Attributes:
        columns: Those that hold measurements, or none if all its numbers are such.
        lacking: A mask of the cohort's scans that it has no row for.
    """

    path: Path
    columns: list[str]
    lacking: np.ndarray


def holds_measurements(path: Path) -> bool:
    with suppress(InputError):
        return bool(_measured_columns(without_missing(read_cells(path)))[0])
    return False


def find_measurements(cohort: Cohort) -> MeasurementTable | None:
    """Return the first table in the root, or one folder down, that measures the cohort's scans."""
    for path in list(_other_tables(cohort))[:_MOST_TABLES_TRIED]:
        with suppress(InputError):
            keys, cells = keys_and_cells(path, cohort)
            measured, others = _measured_columns(cells.drop(columns=cohort.cells.columns, errors="ignore"))
            lacking = join_rows(path, keys, cohort.samples)[0] < 0
            if measured and 1 - lacking.mean() >= _LEAST_SHARE_OF_SCANS:
                return MeasurementTable(path, measured if others else [], lacking)
    return None


def _other_tables(cohort: Cohort) -> Iterator[Path]:
    root = cohort.data.folder
    own = {*cohort.samples.get("table", ()), *(join.table for join in cohort.data.join)}
    # BIDS keeps questionnaires and tests under that name.
    folders = [path for path in list_folder(root) if path.is_dir() and path.name != "phenotype"]
    for folder in (root, *folders):
        yield from (path for path in tables_in(folder) if path not in own)


def _measured_columns(cells: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return the columns of measurements, if the table is mostly made of such, and its other columns of numbers.

    Ratings are kept out, since a symptom scale would predict a diagnosis that the scans do not.
    """
    numbers, is_plain = plain_matrix(cells)
    is_numeric = is_plain & ~np.isnan(numbers).all(0)
    known = np.nan_to_num(numbers)
    is_measured = is_numeric & ((known != known.round()) | (known > _LARGEST_RATING)).any(0)
    if is_measured.sum() < max(_FEWEST_MEASUREMENTS, _LEAST_SHARE_OF_COLUMNS * is_numeric.sum()):
        return [], []
    return list(compress(cells, is_measured)), list(compress(cells, is_numeric & ~is_measured))
