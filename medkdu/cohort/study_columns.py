"""The columns that a study uses beside its targets: features, covariates, controls and the head size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from medkdu.cohort.leaks import targets_given_away
from medkdu.cohort.table_features import TableFeatures, read_features
from medkdu.data.cache import prepare
from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import join_rows, keys_and_cells
from medkdu.data.preprocessing import TIV
from medkdu.data.tables.headers import header_key
from medkdu.data.tables.implausible import MeasurementLimits, improbable_values, is_checked
from medkdu.data.tables.numbers import contradict
from medkdu.data.tables.spelling import map_cells, meaning_key, without_missing
from medkdu.data.tables.values import parse_column, refuse_free_text
from medkdu.errors import InputError, ProblemsError, listing, refuse_rows, with_private
from medkdu.evaluation.metrics import Target
from medkdu.images.modalities import modality_named
from medkdu.recipe.schema import Config

_MOST_COLUMNS_AUDITED = 300
_MOST_UNREADABLE = 0.2


@dataclass(frozen=True)
class StudyColumns:
    """The columns that the recipe gives a part in the evaluation. Each has a row for every scan.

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


def with_features_table(cohort: Cohort, config: Config) -> Cohort:
    """Add the columns of `eval.features_table` to the cohort's, joined by id."""
    path = config.eval.features_table
    if path is None or cohort.joined_columns:
        return cohort
    keys, cells = keys_and_cells(path, cohort)
    ours = {header_key(name): name for name in cohort.cells.columns.tolist()}
    named = set(map(header_key, config.eval.features))
    shared = [name for name in cells.columns.tolist() if header_key(name) in ours]
    both = [name for name in shared if header_key(name) in named]
    if both:
        raise InputError(f"{path}: {cohort.source} has the column(s) {listing(both)} too. Rename one of each.")
    if len(shared) == len(cells.columns):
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
    differing = [
        name
        for name in shared
        if any(map(contradict, cells[name].fillna(""), cohort.cells[ours[header_key(name)]].fillna("").astype(str)))
    ]
    if differing:
        note = f"The two tables differ in {listing(differing)}. Those of eval.features_table are left out."
        cohort = cohort.warn(with_private(note, f"To use them, rename those columns in {path}."))
    cells = cells.drop(columns=shared)
    joined = pd.concat([cohort.cells, cells], axis=1)
    return replace(cohort, cells=joined, joined_columns=tuple(cells), joined_source=str(path))


def read_columns(config: Config, cohort: Cohort, targets: Sequence[Target], covariates: pd.DataFrame) -> StudyColumns:
    """Read the columns that the recipe's `eval` names, and refuse any that gives a target away."""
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
        for target, part in targets_given_away(_most_telling(table, targets), targets).items():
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
    """Keep only the controls' ages in the target, since brain age is fitted and scored on those."""
    ages = [target for target in targets if header_key(target.name) == "age" and not target.classes]
    if not ages:
        raise InputError('eval.brain_age needs the target "age". Add it to eval.targets.')
    of_controls = replace(ages[0], values=np.where(columns.controls, ages[0].values, np.nan))
    return replace(columns, ages=ages[0].values), [of_controls if each is ages[0] else each for each in targets]


def read_covariates(config: Config, cohort: Cohort, warnings: list[str]) -> pd.DataFrame:
    """Return the covariates that the recipe names, or else age and sex. Those two never stand in a study's way."""
    if config.eval.covariates is not None:
        return named_covariates(cohort, config.eval.covariates, "eval.covariates", warnings)

    table = cohort.attributes((), "eval.covariates")
    lost = []
    for name in filter(cohort.has, ("age", "sex" if cohort.has("sex") else "gender")):
        text = cohort.text(name, "eval.covariates")
        values = _readable_values(cohort, text)
        faulty = text[values.isna()].dropna()
        if len(faulty) > _MOST_UNREADABLE * text.count():
            lost.append(f'all of "{name}", since {len(faulty)} row(s) hold no value')
            continue
        table[name] = values.set_axis(table.index)
        if len(faulty):
            lost.append(_described(name, faulty))
    warnings += _warning_of(lost, cohort)
    return table


def named_covariates(cohort: Cohort, names: Sequence[str], key: str, warnings: list[str]) -> pd.DataFrame:
    """Return the columns that the recipe names under `key`. A number that nobody measured counts as missing."""
    table = cohort.attributes(names, key)
    lost = []
    for name in table:
        values = _without_improbable(table[name], cohort)
        faulty = table[name][values.isna()].dropna()
        if len(faulty):
            lost.append(_described(name, faulty.map("{:g}".format)))
            table[name] = values
    warnings += _warning_of(lost, cohort)
    return table


def _readable_values(cohort: Cohort, text: pd.Series) -> pd.Series:
    """Return the column with its faulty cells as missing."""
    places = cohort.samples["where"]
    while True:
        try:
            values = parse_column(text, places, cohort.missing_remedy, unchecked=cohort.data.unchecked)
            if values.dtype != float:
                refuse_free_text(values)
            return _without_improbable(values, cohort)
        except ProblemsError as error:
            rows = [row for problem in error.problems for row in problem.rows]
            text = text.mask(places.isin(rows or places))


def _without_improbable(values: pd.Series, cohort: Cohort) -> pd.Series:
    if values.dtype != float or not is_checked(str(values.name), cohort.data.unchecked):
        return values
    return values.mask(improbable_values(values))


def _described(name: str, faulty: pd.Series) -> str:
    return f'{listing(sorted(faulty.unique()), 3)} in "{name}" ({len(faulty)} row(s))'


def _warning_of(lost: list[str], cohort: Cohort) -> list[str]:
    if not lost:
        return []
    return [
        f"Among the covariates, these are codes or cannot be true, and count as missing: {'; '.join(lost)}. If the "
        f"numbers are true, list the column under {cohort.section}.unchecked."
    ]


def needs_head_size(cohort: Cohort, config: Config) -> bool:
    """Return whether the recipe names the intracranial volume, and the table has no such column of its own."""
    prior, settings = config.prior, config.eval
    names = [*(settings.covariates or ()), *prior.columns, *prior.with_columns, *prior.remove]
    names += [*settings.residualise, *settings.harmonise_keep, *settings.features]
    names += [target.column for target in settings.targets]
    return config.image.finds_brain and TIV in map(header_key, names) and not cohort.has(TIV)


def with_head_size(cohort: Cohort, config: Config) -> Cohort:
    """Prepare the scans now if the recipe needs their volumes."""
    if not needs_head_size(cohort, config):
        return cohort
    scans = prepare(cohort, modality_named(config.modality), config)
    return _with_volumes(cohort, [facts.tiv_ml for facts in scans.facts])


def with_stand_in_head_size(cohort: Cohort, config: Config) -> Cohort:
    """Fill the column with plausible volumes, so that the table can be checked before any scan is read."""
    if not needs_head_size(cohort, config):
        return cohort
    return _with_volumes(cohort, np.random.default_rng(0).uniform(1300, 1700, len(cohort)).tolist())


def _with_volumes(cohort: Cohort, volumes: Iterable[float]) -> Cohort:
    return replace(cohort, cells=cohort.cells.assign(**{TIV: list(map(str, volumes))}))
