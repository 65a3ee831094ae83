"""Adds columns to a cohort's table: by the recipe's `data.join` and `data.extract`, and from BIDS's sessions files."""

import re
from pathlib import Path

import pandas as pd

from medkdu.data.people import column_of_people
from medkdu.data.tables.headers import FREESURFER_IDS, ROLES, find_column, header_key, looks_like_an_id, need_column
from medkdu.data.tables.numbers import contradict, require_whole_ids
from medkdu.data.tables.reader import Table, read_with_notes
from medkdu.data.tables.spelling import bare_id, is_missing, map_cells, meaning_key, person_key, value_key
from medkdu.errors import InputError, listing, with_private
from medkdu.recipe.data_keys import Data, Join

_KEY_ROLES = ("id", "subject", "session", "study", "path")
_VISIT_HEADERS = (*ROLES["session"], "visit", "viscode", "viscode2", "wave", "timepoint")


# A session's label -> its cells, by their headers' keys.
_Visits = dict[str, dict[str, str]]

# These say nothing about the person.
_BOOKKEEPING = {"session_id", "participant_id", "acq_time"}


def with_joins(section: str, data: Data, table: Table) -> Table:
    """Return the table with the columns that `data.join` and `data.extract` add.

    A column is cut out as soon as its source is there, so that a join can be by it, or bring its source.
    """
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

    parts = map_cells(source, part)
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
        written = "/".join(table.cells.loc[row, list(by)])
        text = f'{other.path} has no row for "{written}".{hint} Add it, or remove this row.'
        faults.append(table.fault("Joined tables", row, text))

    added = partners.reindex(wanted).set_axis(table.cells.index).fillna("")
    added, notes = _under_free_names(data, table, other, added)
    return table.changed(pd.concat([table.cells, added], axis=1), [*other.notes, *notes], faults)


def _under_free_names(data: Data, table: Table, other: Table, added: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the `added` columns that are new, and a note on those that are renamed since the table's own differ."""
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
        elif any(map(_says_otherwise, added[name], table.cells[own])):
            names[name] = f"{stem}.{name}"
            while header_key(names[name]) in ours:
                names[name] += "_"
            differing.append(name)
    notes = []
    if differing:
        note = f"The joined tables differ in {listing(differing)}. The first table's values keep the name."
        renamed = listing(f'"{names[name]}"' for name in differing)
        notes.append(with_private(note, f"Those of {other.path} are called {renamed}."))
    return added[list(names)].rename(columns=names), notes


def _says_otherwise(theirs: str, ours: str) -> bool:
    return contradict(theirs, ours) or (is_missing(ours) and not is_missing(theirs))


def _key_columns(section: str, data: Data, table: Table, other: Table, join: Join) -> dict[str, str]:
    """Return each key's column in the cohort's table, with its partner in the other."""
    key = f"{section}.join"
    if join.by:
        return {
            need_column(table.cells, own, table.path, key): need_column(other.cells, theirs, other.path, key)
            for own, theirs in join.by.items()
        }
    roles = [name for role in _KEY_ROLES for name in (*ROLES[role], getattr(data.columns, role) or "")]
    naming = {*map(header_key, roles), *_VISIT_HEADERS}
    headers = {header_key(name): name for name in other.cells}
    shared = {name: headers.get(header_key(name)) for name in table.cells}
    by = {
        own: theirs for own, theirs in shared.items() if theirs and (header_key(own) in naming or looks_like_an_id(own))
    }
    if all(header_key(name) in (*_VISIT_HEADERS, *ROLES["study"]) for name in by):
        by = _subject_columns(data, table, other) | by
    if not by:
        raise InputError(
            f"{other.path}: it shares no id column with {table.path}. Say which columns match, as in "
            f"{key}='[{{table: {other.path.name}, by: {{OURS: THEIRS}}}}]'. Its own are: {listing(other.cells, 40)}."
        )
    return by


def _subject_columns(data: Data, table: Table, other: Table) -> dict[str, str]:
    """Pair the columns that name the people under two headers, as participant_id and sub_id do.

    Where one only counts them, the two tables may each number their people in their own way.
    """
    headers = (data.columns.subject or "", *ROLES["subject"])
    ours, theirs = (find_column(cells, *headers) or column_of_people(cells) for cells in (table.cells, other.cells))
    if ours is None or theirs is None:
        return {}
    if folders := find_column(other.cells, *FREESURFER_IDS):
        return {ours: folders}
    is_sure = not (_counts_people(table.cells[ours]) or _counts_people(other.cells[theirs]))
    return {ours: theirs} if is_sure and "id" not in map(header_key, (ours, theirs)) else {}


def _require_sure_keys(section: str, table: Table, other: Table, by: dict[str, str]) -> None:
    """Refuse a join by shared headers that may pair the wrong rows."""
    remedy = f"Say which columns match, as in {section}.join='[{{table: {other.path.name}, by: {{OURS: THEIRS}}}}]'."
    keys = [*(table.cells[name] for name in by), *(other.cells[name] for name in by.values())]
    if all(header_key(key.name) == "id" and _numbers_the_rows(key) for key in keys):
        raise InputError(f'{other.path}: it shares only "id" with {table.path}, which numbers the rows. {remedy}')
    our_visits = [name for name in table.cells if header_key(name) in _VISIT_HEADERS and name not in by]
    their_visits = [name for name in other.cells if header_key(name) in _VISIT_HEADERS and name not in by.values()]
    if our_visits and their_visits:
        raise InputError(
            f'{other.path}: joined by {listing(by)}, every "{our_visits[0]}" would get the same row, whatever its '
            f'"{their_visits[0]}" is. {remedy}'
        )


def _counts_people(column: pd.Series) -> bool:
    """Return whether ids are small numbers, such as sub-01 to sub-30, in any order and with dropouts."""
    ids = [bare_id(text) for text in column.unique() if not is_missing(text)]
    return all(text.isdecimal() and int(text) <= 3 * len(ids) for text in ids)


def _numbers_the_rows(column: pd.Series) -> bool:
    return any(column.tolist() == list(map(str, range(first, first + len(column)))) for first in (0, 1))


def _keys(columns: pd.DataFrame) -> pd.Series:
    parts = [map_cells(column, lambda text: bare_id(value_key(text))) for _, column in columns.items()]
    return pd.Series(["/".join(row) for row in zip(*parts, strict=True)], columns.index, dtype=object)


def _one_row_a_key(section: str, path: Path, partners: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each key. Rows that repeat each other count once, and those that differ are refused."""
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


def with_sessions(table: Table, root: Path, roles: dict[str, str | None]) -> Table:
    """Return the table with the columns of the sessions files under `root`, and a row for each visit.

    `roles` holds the column that each role is read from. A table that lists visits or files already keeps its rows.
    """
    subject = roles["subject"]
    if subject is None:
        return table
    folders = {person_key(folder.name): folder for folder in root.glob("sub-*")}
    visits, headers = _read_visits(root, folders)
    if not headers:
        return table
    if roles["session"] or roles["path"]:
        return _with_visit_columns(table, visits, headers, roles)

    rows = {}
    unscanned = []
    names = headers | {header_key(name): name for name in table.cells}
    for number, own in zip(table.cells.index, table.cells.to_dict("records"), strict=True):
        person = person_key(own[subject])
        if person not in visits:
            rows[number] = own
            continue
        scanned = _scanned_sessions(folders.get(person))
        labels = {person_key(label): label for label in [*visits[person], *scanned]}
        listed = {person_key(label): cells for label, cells in visits[person].items()}
        # A value that the visits give replaces the participant's at every visit, also at one that lacks it.
        given = {key for cells in listed.values() for key, text in cells.items() if not is_missing(text)}
        for key, label in labels.items():
            if scanned and label not in scanned:
                unscanned.append(f"{own[subject]}/{label}")
                continue
            row = own | {names[header]: listed.get(key, {}).get(header, "") for header in given}
            if roles["id"] not in (None, subject):
                row[roles["id"]] += f"/{label}"
            rows[f"{number} ({label})"] = row | {"session_id": label}

    columns = list(dict.fromkeys([*table.cells, "session_id", *names.values()]))
    cells = pd.DataFrame(rows.values(), pd.Index(rows, dtype=object), columns, dtype=object).fillna("")
    note = f"Each visit's {listing(headers.values())} is read from the sessions.tsv files."
    if unscanned:
        note += f" {len(unscanned)} listed visit(s) have no anat folder, and are left out."
        note = with_private(note, f"{listing(unscanned, 5)}.")
    return table.changed(cells, [note])


def _read_visits(root: Path, folders: dict[str, Path]) -> tuple[dict[str, _Visits], dict[str, str]]:
    """Return each person's visits, and each header by its key."""
    own_files = {folder / f"{folder.name}_sessions.tsv": person for person, folder in sorted(folders.items())}
    visits: dict[str, _Visits] = {}
    headers: dict[str, str] = {}
    for path in [root / "sessions.tsv", *own_files]:
        if not (path.exists() or path.is_symlink()):
            continue
        cells = read_with_notes(path, may_be_empty=True).cells
        if cells.empty:
            continue
        session = find_column(cells, "session") or need_column(cells, "session_id", path, "BIDS requires it")
        subject = None if path in own_files else need_column(cells, "participant_id", path, "BIDS requires it")
        names = [name for name in cells if name != session and header_key(name) not in _BOOKKEEPING]
        headers = headers | {header_key(name): name for name in names if header_key(name) not in headers}
        if cells.duplicated([session, subject or session]).any():
            raise InputError(f"{path}: it lists a session twice. Keep one row for each.")
        for row in cells.to_dict("records"):
            person = person_key(row[subject]) if subject else own_files[path]
            visit = visits.setdefault(person, {}).setdefault(row[session], {})
            visit |= {header_key(name): row[name] for name in names}
    return visits, headers


def _scanned_sessions(folder: Path | None) -> list[str]:
    return sorted(path.parent.name for path in folder.glob("ses-*/anat")) if folder else []


def _with_visit_columns(
    table: Table, visits: dict[str, _Visits], headers: dict[str, str], roles: dict[str, str | None]
) -> Table:
    """Add the columns that the table lacks, and give each row its visit's values where it has its person's.

    No column is added that would take a role, such as the split, since that would change the design.
    """
    taken = {header_key(name) for name in table.cells} | {name for names in ROLES.values() for name in names}
    new = {key: name for key, name in headers.items() if key not in taken or (key == "site" and not roles["site"])}
    if roles["session"]:
        labels = list(table.cells[roles["session"]])
    else:
        labels = ["".join(re.findall(r"ses-[A-Za-z0-9]+", path)[:1]) for path in table.cells[roles["path"]]]
    cells = table.cells.assign(**dict.fromkeys(new.values(), ""))
    people = cells[roles["subject"]]
    # A column that differs between one person's rows was written visit by visit, and stands.
    shared = {key: name for key in headers if (name := find_column(table.cells, key))}
    shared = {key: name for key, name in shared.items() if cells[name].groupby(people).nunique().max() == 1}
    replaced = set()
    for row, person, label in zip(cells.index, people, labels, strict=True):
        listed = {person_key(session): visit for session, visit in visits.get(person_key(person), {}).items()}
        for key, text in listed.get(person_key(label), {}).items():
            if key in new:
                cells.loc[row, new[key]] = text
            elif (
                key in shared and not is_missing(text) and meaning_key(text) != meaning_key(cells.loc[row, shared[key]])
            ):
                cells.loc[row, shared[key]] = text
                replaced.add(shared[key])
    note = f"Each visit's {listing(sorted(replaced))} is read from the sessions.tsv files, where the table differs."
    return table.changed(cells, [note] if replaced else [])
