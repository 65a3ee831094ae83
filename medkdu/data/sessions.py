"""Reads BIDS's sessions.tsv files, which give each visit its own diagnosis, age or site."""

import re
from pathlib import Path

import pandas as pd

from medkdu.data.spelling import header_key, is_missing, meaning_key, person_key
from medkdu.data.tables import ROLES, Table, find_column, need_column, read_with_notes
from medkdu.errors import InputError, listing, with_private

# A session's label -> its cells, by their headers' keys.
Visits = dict[str, dict[str, str]]

# These say nothing about the person.
_BOOKKEEPING = {"session_id", "participant_id", "acq_time"}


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
        return _with_columns(table, visits, headers, roles)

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


def _read_visits(root: Path, folders: dict[str, Path]) -> tuple[dict[str, Visits], dict[str, str]]:
    """Return each person's visits, and each header by its key."""
    own_files = {folder / f"{folder.name}_sessions.tsv": person for person, folder in sorted(folders.items())}
    visits: dict[str, Visits] = {}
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


def _with_columns(
    table: Table, visits: dict[str, Visits], headers: dict[str, str], roles: dict[str, str | None]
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
