"""The columns that an evaluation uses beside its targets: features, covariates to adjust for, and controls."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from medkdu.data.cache import digest
from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import join_rows, keys_and_cells
from medkdu.data.preprocessing import NO_FACTS
from medkdu.data.scans import Scans
from medkdu.data.seen import row_digests
from medkdu.data.tables.headers import header_key
from medkdu.data.tables.implausible import MeasurementLimits
from medkdu.data.tables.spelling import map_cells, meaning_key, without_missing
from medkdu.errors import InputError, listing, refuse_rows
from medkdu.evaluation.metrics import Target
from medkdu.recipe.schema import Config
from medkdu.study.checks.leaks import targets_in_prior
from medkdu.study.covariates import named_covariates
from medkdu.study.table_features import TableFeatures, read_features

_MOST_COLUMNS_AUDITED = 300


@dataclass(frozen=True)
class StudyColumns:
    """Each has a row for every scan.

    Attributes:
        features, removed, kept: The columns of `eval.features`, `eval.residualise` and `eval.harmonise_keep`.
        groups: The column of `eval.controls`, if it is set.
        controls: A mask of the controls. Without `eval.controls`, everyone.
        ages: With `eval.brain_age`, everyone's age. The target then has only the controls'.
        limits: Beyond these, a feature counted as a failed measurement.
        warnings: What was left out of the columns.
    """

    features: pd.DataFrame
    removed: pd.DataFrame
    kept: pd.DataFrame
    groups: pd.Series | None
    controls: np.ndarray
    ages: np.ndarray | None = None
    limits: MeasurementLimits = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def fingerprint_parts(self) -> list[object]:
        parts: list[object] = [table for table in (self.features, self.removed, self.kept) if len(table.columns)]
        if self.groups is not None:
            parts += [self.groups.to_frame(), self.ages]
        return parts


def with_features_table(cohort: Cohort, config: Config) -> Cohort:
    """Add the columns of `eval.features_table` to the cohort's, joined by id."""
    path = config.eval.features_table
    if path is None or cohort.joined_columns:
        return cohort
    keys, cells = keys_and_cells(path, cohort)
    ours = set(map(header_key, cohort.cells.columns.tolist()))
    named = set(map(header_key, config.eval.features))
    shared = [name for name in cells.columns.tolist() if header_key(name) in ours]
    both = [name for name in shared if header_key(name) in named]
    cells = cells.drop(columns=shared)
    if both:
        raise InputError(f"{path}: {cohort.source} has the column(s) {listing(both)} too. Rename one of each.")
    if cells.columns.empty:
        raise InputError(f"{path}: it has no column that {cohort.source} lacks. Give the table of features.")
    rows, hint = join_rows(path, keys, cohort.samples)
    absent = cohort.samples[rows < 0]
    refuse_rows(
        "Features",
        (
            ([where], f'{where}: {path} has no row for "{name}".{hint} Add it, or remove this row.')
            for where, name in zip(absent["where"], absent["id"], strict=True)
        ),
    )
    cells = cells.iloc[rows].reset_index(drop=True)
    if cohort.data.missing:
        cells = without_missing(cells, cohort.data.missing)
    joined = pd.concat([cohort.cells, cells], axis=1)
    return replace(cohort, cells=joined, joined_columns=tuple(cells), joined_source=str(path))


def read_columns(config: Config, cohort: Cohort, targets: Sequence[Target], covariates: pd.DataFrame) -> StudyColumns:
    settings = config.eval
    groups, controls = _controls(config, cohort)
    others = [*(target.name for target in targets), *covariates, *settings.residualise, *settings.harmonise_keep]
    features = TableFeatures(cohort.attributes((), "eval.features"), {}, [])
    if settings.has_features:
        is_labelled = np.any([np.zeros(len(cohort), bool), *(target.known for target in targets)], axis=0)
        features = read_features(settings.features or ["*"], cohort, [*others, *settings.controls], is_labelled)
    warnings = list(features.warnings)
    columns = StudyColumns(
        features=features.values,
        removed=named_covariates(cohort, settings.residualise, "eval.residualise", warnings),
        kept=named_covariates(cohort, settings.harmonise_keep, "eval.harmonise_keep", warnings),
        groups=groups,
        controls=controls,
        limits=features.limits,
        warnings=tuple(warnings),
    )
    # Each of these reaches a held-out scan's features, so a target among them would be read back.
    for key, table in (
        ("features", columns.features),
        ("residualise", columns.removed),
        ("harmonise_keep", columns.kept),
    ):
        for target, part in targets_in_prior(_most_telling(table, targets), targets).items():
            raise InputError(f'eval.{key}: the {part} gives away the target "{target}". Take it out of that list.')
    return columns


def _most_telling(table: pd.DataFrame, targets: Sequence[Target]) -> pd.DataFrame:
    """Return those of very many columns that could give a target away, by their values or by where they are missing."""
    if len(table.columns) <= _MOST_COLUMNS_AUDITED:
        return table
    is_numeric = (table.dtypes.eq(float)).to_numpy()
    values = table.loc[:, is_numeric].to_numpy(float)
    likeness = np.zeros(values.shape[1])
    for target in targets:
        truth, known = target.values[target.known], values[target.known]
        wanted = _unit_columns(truth[:, None] == np.arange(len(target.classes)) if target.classes else truth[:, None])
        for given in (known, np.isnan(known)):
            likeness = np.maximum(likeness, abs(wanted.T @ _unit_columns(given)).max(0))
    is_telling = ~is_numeric
    is_telling[np.flatnonzero(is_numeric)[np.argsort(-likeness)[:_MOST_COLUMNS_AUDITED]]] = True
    return table.loc[:, is_telling]


def _unit_columns(matrix: np.ndarray) -> np.ndarray:
    """Return the columns centred and of length one, with 0 for a missing value."""
    matrix = matrix.astype(float)
    centred = np.nan_to_num(matrix - np.nansum(matrix, axis=0) / np.maximum((~np.isnan(matrix)).sum(0), 1))
    return centred / np.maximum(np.linalg.norm(centred, axis=0), np.finfo(float).tiny)


def control_mask(groups: pd.Series, values: Sequence[str]) -> np.ndarray:
    return map_cells(groups, meaning_key).isin(list(map(meaning_key, values))).to_numpy()


def _controls(config: Config, cohort: Cohort) -> tuple[pd.Series | None, np.ndarray]:
    for name, values in config.eval.controls.items():
        groups = cohort.text(name, "eval.controls")
        controls = control_mask(groups, values)
        if not controls.any():
            raise InputError(
                f'eval.controls: no row has {listing(values)} in "{name}". Choose from: '
                f"{listing(sorted(groups.dropna().unique()), 20)}."
            )
        return groups, controls
    return None, np.ones(len(cohort), bool)


def on_controls_alone(columns: StudyColumns, targets: list[Target]) -> tuple[StudyColumns, list[Target]]:
    """For brain age, the age model is fitted and scored on the controls."""
    ages = [target for target in targets if header_key(target.name) == "age" and not target.classes]
    if not ages:
        raise InputError('eval.brain_age needs the target "age". Add it to eval.targets.')
    of_controls = replace(ages[0], values=np.where(columns.controls, ages[0].values, np.nan))
    return replace(columns, ages=ages[0].values), [of_controls if each is ages[0] else each for each in targets]


def rows_as_scans(cohort: Cohort, features: pd.DataFrame, config: Config) -> Scans:
    """Return the rows of a study that has no images. Their features stand in for those in the search for copies."""
    rows = zip(cohort.ids.tolist(), features.to_numpy(), row_digests(features), strict=True)
    digests = [own or digest([name, *map(str, row.tolist())]) for name, row, own in rows]
    count = len(cohort)
    facts = np.fromiter((NO_FACTS for _ in range(count)), object, count)
    nowhere = np.zeros(count, int)
    return Scans(cohort, nowhere, nowhere, np.array(digests), (), "float32", config.image, facts)
