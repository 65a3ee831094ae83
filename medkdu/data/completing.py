"""Makes one table of an archive's several: the joins of `data.join`, and the columns of `data.extract`."""

import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from medkdu.data.people import looks_like_an_id
from medkdu.data.spelling import header_key, is_missing, person_key, value_key
from medkdu.data.tables import ROLES, Table, each, find_column, need_column, read_with_notes
from medkdu.errors import InputError, listing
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
    cells = table.cells.copy()
    notes = [*other.notes, *_doubts_about_keys(section, table, other, by, is_stated=bool(join.by))]
    for name in added:
        own = find_column(table.cells, name)
        if own is None:
            # The other table's own row numbers must not become the scans' ids.
            is_an_id = header_key(name) in ROLES["id"] and name not in data.columns.model_dump().values()
            cells[f"{other.path.name.partition('.')[0]}.{name}" if is_an_id else name] = added[name]
        elif ((each(added[name], value_key) != each(cells[own], value_key)) & (added[name] != "")).any():
            renamed = f"{other.path.name.partition('.')[0]}.{name}"
            while find_column(cells, renamed):
                renamed += "_"
            cells[renamed] = added[name]
            notes.append(f'"{name}" differs between {table.path} and {other.path}. The second is called "{renamed}".')
    return table.changed(cells, notes, faults)


def _doubts_about_keys(section: str, table: Table, other: Table, by: dict[str, str], is_stated: bool) -> Iterator[str]:
    if is_stated:
        return
    remedy = f"say which columns match with `by` in {section}.join."
    if all(header_key(name) == "id" for name in by):
        yield f'{other.path} is joined by "id" alone. If that only numbers each table\'s rows, {remedy}'
    our_visits = [name for name in table.cells if header_key(name) in _VISITS and name not in by]
    their_visits = [name for name in other.cells if header_key(name) in _VISITS and name not in by.values()]
    if our_visits and their_visits:
        yield (
            f'{other.path} is joined by {listing(by)}, so every "{our_visits[0]}" gets the same row, whatever its '
            f'"{their_visits[0]}" is. To match the visits too, {remedy}'
        )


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
    shared = {name: find_column(other.cells, name) for name in table.cells}
    by = {
        own: theirs for own, theirs in shared.items() if theirs and (header_key(own) in naming or looks_like_an_id(own))
    }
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
    differs = repeated.groupby(level=0).nunique() > 1
    if differs.any(axis=None):
        raise InputError(
            f"{path}: several rows are for {listing(differs.index[differs.any(axis=1)], 3)}, and differ in "
            f"{listing(differs.columns[differs.any()])}. Keep one each, or add the visit to `by` in {section}.join."
        )
    return partners[~partners.index.duplicated()]
