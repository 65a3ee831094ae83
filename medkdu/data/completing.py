"""Makes one table of an archive's several: the joins of `data.join`, and the columns of `data.extract`."""

import re
from pathlib import Path

import pandas as pd

from medkdu.data.people import looks_like_an_id
from medkdu.data.spelling import header_key, is_missing, person_key, value_key
from medkdu.data.tables import (
    FREESURFER_IDS,
    ROLES,
    Table,
    each,
    find_column,
    need_column,
    read_with_notes,
    require_whole_ids,
)
from medkdu.errors import InputError, listing, with_private
from medkdu.recipe.sections.data import Data, Join

_KEY_ROLES = ("id", "subject", "session", "study", "path")
_VISITS = (*ROLES["session"], "visit", "viscode", "viscode2", "wave", "timepoint")


def completed(section: str, data: Data, table: Table) -> Table:
    """A column is cut out as soon as its source is there, so that a join can be by it, or bring its source."""
    pending = dict(data.extract)

    def with_extracted(table: Table, is_last: bool) -> Table:
        for name, rule in list(pending.items()):
            if is_last or find_column(table.cells, rule.column):
                table = _extracted(table, name, pending.pop(name).column, rule.pattern, f"{section}.extract.{name}")
        return table

    for join in data.join:
        table = _joined(section, data, with_extracted(table, is_last=False), join)
    return with_extracted(table, is_last=True)


def _extracted(table: Table, name: str, column: str, pattern: str, key: str) -> Table:
    if find_column(table.cells, name):
        raise InputError(f'{table.path}: it has a column "{name}" already ({key}). Choose another name.')
    source = table.cells[need_column(table.cells, column, table.path, key)]

    def part(text: str) -> str:
        match = re.search(pattern, text)
        return (match[1 if match.re.groups else 0] or "") if match else ""

    parts = each(source, part)
    faults = [
        table.fault("Table", row, f'"{text}" does not fit {pattern}. Correct it, or {key}.')
        for row, text in source[parts == ""].items()
        if not is_missing(text)
    ]
    return table.changed(table.cells.assign(**{name: parts}), faults=faults)


def _joined(section: str, data: Data, table: Table, join: Join) -> Table:
    """Give each row the cells of its one partner in the other table. A row without a partner is a bad row."""
    other = read_with_notes(join.table)
    by = _key_columns(section, data, table, other, join)
    if not join.by:
        _require_sure_keys(section, table, other, by)
    for key, theirs in by.items():
        require_whole_ids(table.path, table.cells[key])
        require_whole_ids(other.path, other.cells[theirs])
    wanted = _keys(table.cells[list(by)])
    offered = _keys(other.cells[list(by.values())])
    is_used = offered.isin(wanted) & other.cells[list(by.values())].map(is_missing).eq(False).all(axis=1)
    partners = other.cells[is_used].drop(columns=list(by.values())).set_axis(offered[is_used])
    partners = _one_row_a_key(section, other.path, partners)

    faults = []
    near = {person_key(key): key for key in offered} if not wanted.isin(offered).all() else {}
    for row, key in wanted[~wanted.isin(partners.index)].items():
        hint = f' Ids are text: "{near[person_key(key)]}" is not "{key}".' if person_key(key) in near and key else ""
        text = f'{other.path} has no row for "{key}".{hint} Add it, or remove this row.'
        faults.append(table.fault("Joined tables", row, text))

    added = partners.reindex(wanted).set_axis(table.cells.index).fillna("")
    ours = {header_key(name): name for name in table.cells}
    stated = data.columns.model_dump().values()
    stem = other.path.name.partition(".")[0]
    names = {}
    differing = []
    for name in added:
        own = ours.get(header_key(name))
        if own is None:
            # The other table's own row numbers must not become the scans' ids.
            names[name] = f"{stem}.{name}" if header_key(name) in ROLES["id"] and name not in stated else name
        elif ((each(added[name], value_key) != each(table.cells[own], value_key)) & (added[name] != "")).any():
            names[name] = f"{stem}.{name}"
            while header_key(names[name]) in ours:
                names[name] += "_"
            differing.append(name)
    notes = list(other.notes)
    if differing:
        note = f"The joined tables differ in {listing(differing)}. The first table's values keep the name."
        renamed = listing(f'"{names[name]}"' for name in differing)
        notes.append(with_private(note, f"Those of {other.path} are called {renamed}."))
    cells = pd.concat([table.cells, added[list(names)].rename(columns=names)], axis=1)
    return table.changed(cells, notes, faults)


def _require_sure_keys(section: str, table: Table, other: Table, by: dict[str, str]) -> None:
    """Refuse a join by shared headers that may pair the wrong rows."""
    remedy = f"Say which columns match, as in {section}.join='[{{table: {other.path.name}, by: {{OURS: THEIRS}}}}]'."
    keys = [*(table.cells[name] for name in by), *(other.cells[name] for name in by.values())]
    if all(header_key(key.name) == "id" and _numbers_the_rows(key) for key in keys):
        raise InputError(f'{other.path}: it shares only "id" with {table.path}, which numbers the rows. {remedy}')
    our_visits = [name for name in table.cells if header_key(name) in _VISITS and name not in by]
    their_visits = [name for name in other.cells if header_key(name) in _VISITS and name not in by.values()]
    if our_visits and their_visits:
        raise InputError(
            f'{other.path}: joined by {listing(by)}, every "{our_visits[0]}" would get the same row, whatever its '
            f'"{their_visits[0]}" is. {remedy}'
        )


def _numbers_the_rows(column: pd.Series) -> bool:
    return any(column.tolist() == list(map(str, range(first, first + len(column)))) for first in (0, 1))


def _key_columns(section: str, data: Data, table: Table, other: Table, join: Join) -> dict[str, str]:
    """Return each key's column in the cohort's table, with its partner in the other."""
    key = f"{section}.join"
    if join.by:
        return {
            need_column(table.cells, own, table.path, key): need_column(other.cells, theirs, other.path, key)
            for own, theirs in join.by.items()
        }
    roles = [name for role in _KEY_ROLES for name in (*ROLES[role], getattr(data.columns, role) or "")]
    naming = {*map(header_key, roles), *_VISITS}
    headers = {header_key(name): name for name in other.cells}
    shared = {name: headers.get(header_key(name)) for name in table.cells}
    by = {
        own: theirs for own, theirs in shared.items() if theirs and (header_key(own) in naming or looks_like_an_id(own))
    }
    subject = find_column(table.cells, data.columns.subject or "", *ROLES["subject"])
    if not by and subject and (folders := find_column(other.cells, *FREESURFER_IDS)):
        by = {subject: folders}
    if not by:
        raise InputError(
            f"{other.path}: it shares no id column with {table.path}. Say which columns match, as in "
            f"{key}='[{{table: {other.path.name}, by: {{OURS: THEIRS}}}}]'. Its own are: {listing(other.cells, 40)}."
        )
    return by


def _keys(columns: pd.DataFrame) -> pd.Series:
    parts = [each(column, value_key) for _, column in columns.items()]
    return pd.Series(["/".join(row) for row in zip(*parts, strict=True)], columns.index, dtype=object)


def _one_row_a_key(section: str, path: Path, partners: pd.DataFrame) -> pd.DataFrame:
    """Rows that repeat each other count once."""
    repeated = partners[partners.index.duplicated(keep=False)]
    if repeated.empty:
        return partners
    differs = repeated.groupby(level=0).nunique() > 1
    if differs.any(axis=None):
        raise InputError(
            f"{path}: several rows are for {listing(differs.index[differs.any(axis=1)], 3)}, and differ in "
            f"{listing(differs.columns[differs.any()])}. Keep one each, or add the visit to `by` in {section}.join."
        )
    return partners[~partners.index.duplicated()]
