"""Chooses the columns of `eval.features`, and checks their values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import translate
from itertools import compress

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import site_settings
from medkdu.data.tables.headers import NAMES_FAMILIES, ROLES, header_key, looks_like_an_id, words_of
from medkdu.data.tables.implausible import (
    MeasurementLimits,
    codes_in_columns,
    failed_cells,
    is_checked,
    masked,
    measurement_limits,
    unmeasured_rows,
)
from medkdu.data.tables.numbers import as_number, has_two_readings
from medkdu.data.tables.values import is_date, is_day_and_month, plain_matrix
from medkdu.errors import InputError, listing, refuse, refuse_rows, with_private

# Headers of whole numbers that say who or which row, and last words of headers that say who or when.
_BOOKKEEPING = re.compile(
    r"unnamed:?_?\d*|index|level_\d|_?n_|#|nr\.?|\.{3}\d+|row.?(names?|id|no|nr|num|number|index)?"
    r"|(sub(j|ject)?|pat(ient)?|pt|participant|person|case|record|scan|image|study|sample|visit)"
    r".?(id|no\.?|nr\.?|num|number|code|key|index)?|[er]id|batch|fold|order|redcap_.*|.*serial.?(no|nr|number)"
)
_LAST_WORDS = {"id", "uid", "uuid", "idx", "mrn", "accession", "identifier", "date", "datetime", "timestamp", "dob"}
_NAMES_A_TIME = re.compile(r"date|time|day|dob|birth|month|visit|datum|fecha", re.IGNORECASE)
_FEWEST_COUNTED = 10
# n whole numbers at a usual distance d hold about n / 2d ties if they are measured, and none if they are counted.
_TIES_THAT_ARE_MISSED = 12
_MOST_IN_ANOTHER_UNIT = 0.25
_FEWEST_AT_A_SITE = 3


@dataclass(frozen=True)
class TableFeatures:
    """The columns of `eval.features`.

    Attributes:
        values: A row for every scan, with NaN for a missing or failed measurement.
        limits: Beyond these, a measurement has failed.
        warnings: What was left out, in at most one.
    """

    values: pd.DataFrame
    limits: MeasurementLimits
    warnings: list[str]


def read_features(
    patterns: Sequence[str], cohort: Cohort, used_otherwise: Sequence[str], is_labelled: np.ndarray
) -> TableFeatures:
    """Return the columns that the names and patterns stand for. A labelled row without features is refused."""
    names, passed_over = _choose(patterns, cohort, used_otherwise)
    table = cohort.attributes(names, "eval.features")
    checked = np.array([is_checked(name, cohort.data.unchecked) for name in names])
    codes = codes_in_columns(table) & checked
    limits = measurement_limits(masked(table, codes).loc[:, checked], cohort.sites)
    failed = failed_cells(table, limits)
    _refuse_two_units(cohort, table, failed)
    failed |= codes
    _refuse_unmeasured_rows(cohort, table, failed, is_labelled)
    warnings = _warning(cohort, table, passed_over, table.isna().to_numpy() & is_labelled[:, None], failed)
    return TableFeatures(masked(table, failed), limits, warnings)


def _choose(patterns: Sequence[str], cohort: Cohort, used_otherwise: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the columns to take, and those that a pattern matches, that hold digits and that are no measurements."""
    roles = [*site_settings(cohort.data)[2].model_dump().values(), *cohort.roles.values(), cohort.family_column, "run"]
    roles += [name for names in ROLES.values() for name in names]
    taken = set(map(header_key, [*used_otherwise, *filter(None, roles)]))
    headers = {header_key(name): name for name in cohort.cells.columns.tolist()}
    offered = [name for name in cohort.joined_columns or headers.values() if header_key(name) not in taken]

    names = []
    passed_over = []
    for pattern in patterns:
        if header_key(pattern) in headers and "*" not in pattern:
            names.append(headers[header_key(pattern)])
            continue
        matches = re.compile(translate(pattern), re.IGNORECASE).match
        measured, others = _measurements(cohort, list(filter(matches, offered)))
        if not measured:
            raise InputError(
                f'eval.features: "{pattern}" matches no column of numbers that is no id or counter, and that the '
                f"recipe has no other use for. The columns are {listing(cohort.joined_columns or cohort.cells, 40)}."
            )
        names += measured
        passed_over += others
    chosen = dict.fromkeys(names)
    return list(chosen), [name for name in dict.fromkeys(passed_over) if name not in chosen]


def _measurements(cohort: Cohort, names: list[str]) -> tuple[list[str], list[str]]:
    """Return the columns of measurements, and those of other numbers. Columns of words are in neither list."""
    numbers, is_plain = plain_matrix(cohort.cells[names])
    has_values = ~np.isnan(numbers).all(0)
    is_whole = (np.isnan(numbers) | (numbers == np.round(numbers))).all(0)
    is_counter = np.zeros(len(names), bool)
    is_counter[is_whole] = _are_counters(numbers[:, is_whole], list(compress(names, is_whole)), cohort)
    source = cohort.joined_source or cohort.source
    measured: list[str] = []
    others: list[str] = []
    problems = []
    for at, name in enumerate(names):
        if is_plain[at]:
            if has_values[at]:
                (others if is_counter[at] or _names_who_or_when(name) else measured).append(name)
            continue
        texts = cohort.cells[name].dropna().tolist()
        share_of_numbers = sum(as_number(text) is not None for text in texts) / len(texts)
        if _names_who_or_when(name) or (_NAMES_A_TIME.search(name) and any(map(is_date, texts))):
            others += [name] if share_of_numbers > 0.5 else []
        elif damage := _damage(texts, share_of_numbers):
            problems.append(f'{source}: the feature "{name}" {damage} Or name the other columns in eval.features.')
        elif share_of_numbers > 0.5:  # a stray word is refused later
            measured.append(name)
        elif share_of_numbers or np.mean([text.lstrip("<>+-")[:1].isdigit() for text in texts]) > 0.5:
            others.append(name)
    refuse(problems)
    return measured, others


def _damage(texts: list[str], share_of_numbers: float) -> str:
    """Return what a spreadsheet has done to a column of numbers, with the remedy, or nothing."""
    dates = list(filter(is_date if share_of_numbers else is_day_and_month, texts))
    if dates:
        return (
            f'holds {len(dates)} date(s), such as "{dates[0]}", which a spreadsheet has made of numbers. Export the '
            "table again from its source, without opening it in a spreadsheet."
        )
    unsure = list(filter(has_two_readings, texts))
    if unsure:
        return (
            f'holds numbers such as "{unsure[0]}", whose comma may mark thousands or decimals. Save the table without '
            "thousands separators, and with decimal points."
        )
    return ""


def _names_who_or_when(header: str) -> bool:
    words = words_of(header)
    return not _LAST_WORDS.isdisjoint(words[-1:]) or words in (["acq", "time"], ["scan", "time"])


def _are_counters(whole: np.ndarray, names: list[str], cohort: Cohort) -> np.ndarray:
    """Return a mask of the columns that number the rows or the people, overall or within sites, in any order."""
    people = cohort.samples.drop_duplicates("subject")
    of_people = whole[people.index]
    sites = pd.factorize(people["site"])[0][:, None]
    site_by_site = of_people + sites * (3 * np.fmax.reduce(abs(whole), axis=0, initial=1))
    all_differ = ~(np.diff(np.sort(of_people, axis=0), axis=0) == 0).any(0)
    is_named_so = [
        bool(_BOOKKEEPING.fullmatch(key) or NAMES_FAMILIES.fullmatch(key)) or (differs and looks_like_an_id(name))
        for name, key, differs in zip(names, map(header_key, names), all_differ, strict=True)
    ]
    return (
        np.array(is_named_so, bool)
        | _lack_ties(whole)
        | _lack_ties(of_people)
        | _lack_ties(site_by_site)
        | _only_rise(of_people)  # with the ids
        | _only_rise(of_people[people["order"].to_numpy().argsort()])
    )


def _lack_ties(whole: np.ndarray) -> np.ndarray:
    """Return for each column whether its numbers all differ, although they lie too close for that to be chance."""
    steps = np.sort(np.diff(np.sort(whole, axis=0), axis=0), axis=0)
    if len(steps) < _FEWEST_COUNTED:
        return np.zeros(whole.shape[1], bool)
    counts = (~np.isnan(steps)).sum(0)
    usual_step = np.take_along_axis(steps, counts[None] // 2, axis=0)[0]
    is_a_run = np.nansum(steps, axis=0) == counts
    is_dense = is_a_run | (counts >= 2 * _TIES_THAT_ARE_MISSED * usual_step)
    return (counts >= _FEWEST_COUNTED) & (steps[0] > 0) & is_dense


def _only_rise(whole: np.ndarray) -> np.ndarray:
    """A few rows may share a number, as those who were enrolled together do."""
    steps = np.diff(whole, axis=0)
    return ((steps > 0).sum(0) >= max(_FEWEST_COUNTED, len(whole) / 3)) & ~(steps < 0).any(0)


def _refuse_two_units(cohort: Cohort, table: pd.DataFrame, failed: np.ndarray) -> None:
    """Refuse columns in which a whole site, or a large part of the rows, is on another scale."""
    names = table.columns[failed.any(0)]
    values, failed = table[names].to_numpy(float), failed[:, failed.any(0)]
    is_positive = values > 0
    apart = failed & is_positive
    parts = {"many rows": apart.sum(0) > _MOST_IN_ANOTHER_UNIT * is_positive.sum(0)}
    for site in filter(None, np.unique(cohort.sites).tolist()):
        counts = apart[cohort.sites == site].sum(0)
        parts[f'the rows of site "{site}"'] = (counts >= _FEWEST_AT_A_SITE) & (
            counts > is_positive[cohort.sites == site].sum(0) / 2
        )
    for rows, columns in reversed(parts.items()):
        if columns.any():
            at = columns.argmax()
            theirs, others = (np.median(values[mask[:, at], at]) for mask in (apart, is_positive & ~failed))
            raise InputError(
                f"{cohort.joined_source or cohort.source}: in {listing(names[columns], 5)}, {rows} seem to be in "
                f'another unit: "{names[at]}" is about {theirs:.4g} there, and {others:.4g} elsewhere. Convert them. '
                f"If the values are true, list the columns under {cohort.section}.unchecked."
            )


def _refuse_unmeasured_rows(cohort: Cohort, table: pd.DataFrame, failed: np.ndarray, is_labelled: np.ndarray) -> None:
    """Such a row would be scored from the means that fill it. Sparse and constant columns are not asked of any."""
    if not is_labelled.any():
        return
    missing = table.isna().to_numpy()
    lacking = missing | failed
    is_empty = lacking.all(1)
    if is_empty[is_labelled].all():
        raise InputError(
            f"{cohort.source}: no row that has a label has a feature. If a person's labels and features are in "
            "different rows, as in REDCap's events, give the labels' rows as data.table, and the features' rows as "
            "eval.features_table, without their session column."
        )
    is_usual = lacking[is_labelled & ~is_empty].mean(0) <= 0.5
    numbers = table.loc[:, table.dtypes.eq(float)]
    is_usual[table.dtypes.eq(float)] &= (numbers.max() > numbers.min()).to_numpy()
    rows = cohort.samples[is_labelled & (is_empty | unmeasured_rows(lacking[:, is_usual]))]
    labelled = cohort.samples["site"][is_labelled].value_counts()
    problems = []
    for site, own in rows.groupby("site"):
        if site and len(own) == labelled[site] >= _FEWEST_AT_A_SITE:
            text = f'{cohort.source}: the {len(own)} rows of site "{site}" lack most features, or hold 0 for them.'
            problems.append((own["where"].tolist(), f"{text} Fill them in, or remove the site."))
            continue
        for row, where in own["where"].items():
            counts = {"are empty": missing[row].sum(), "are 0 or in another unit": failed[row].sum()}
            causes = " and ".join(f"{count} {cause}" for cause, count in counts.items() if count)
            text = f"{where}: of its {len(table.columns)} features, {causes}, so it says nothing of this person."
            problems.append(([where], f"{text} Correct or remove the row."))
    refuse_rows("Features", problems)


def _warning(
    cohort: Cohort, table: pd.DataFrame, passed_over: list[str], missing: np.ndarray, failed: np.ndarray
) -> list[str]:
    sentences = []
    if passed_over:
        sentences.append(
            f"Ids, counters, dates and columns that are not plain numbers are no features: {listing(passed_over)}. "
            "To take one, name it in eval.features."
        )
    if failed.any():
        others = f", as do {missing.sum()} empty cell(s)" if missing.any() else ""
        sentences.append(
            f"{failed.sum()} value(s) in {listing(table.columns[failed.any(0)], 2)} are 0, a code or in another unit, "
            f"and count as the training mean{others}. If they are true, list the column under "
            f"{cohort.section}.unchecked."
        )
    elif missing.any():
        sentences.append(f"The features lack {missing.sum()} value(s), which count as the training mean.")
    if not failed.any():
        return [" ".join(sentences)] if sentences else []
    rows, columns = (positions[:20] for positions in np.nonzero(failed))
    cells = [
        f'{cohort.ids[row]} has {table.iat[row, at]:g} in "{table.columns[at]}"'
        for row, at in zip(rows, columns, strict=True)
    ]
    rest = f" and {failed.sum() - len(cells)} more" if failed.sum() > len(cells) else ""
    return [with_private(" ".join(sentences), f"{', '.join(cells)}{rest}.")]
