"""Joins a table of the user's own, such as one of features, to a cohort by id."""

from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.spelling import header_key, person_key, tidy, value_key
from medkdu.data.tables import FREESURFER_IDS, ROLES, find_column, read_cells, require_whole_ids, without_missing
from medkdu.errors import InputError, listing


def keys_and_cells(path: Path, cohort: Cohort) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the columns that say whose each row is, by role, and the other columns as text."""
    cells = without_missing(read_cells(path))
    custom = cohort.site_file.columns.model_dump() | cohort.data.columns.model_dump(exclude_none=True)
    found = {
        role: find_column(cells, *filter(None, [custom[role], *names, cohort.roles.get(role)]))
        for role, names in ROLES.items()
    }
    found["run"] = find_column(cells, "run")
    if not found["id"] and not found["subject"]:
        raise InputError(f"{path}: no column says whose each row is. Call one id or participant_id.")
    parts = {"participant": found["subject"]} | {role: found[role] for role in ("study", "session", "run")}
    if found["id"] and not (found["id"] == found["subject"] and found["session"]):
        parts = {"id": found["id"]}
    elif header_key(found["subject"] or "") in FREESURFER_IDS and not found["session"]:  # a scan's or a person's
        parts = {"id": found["subject"]}
    for name in filter(None, parts.values()):
        require_whole_ids(path, cells[name])
    keys = pd.DataFrame({role: cells[name].fillna("") for role, name in parts.items() if name})
    nameless = keys.eq("").all(axis=1).sum()
    if nameless > 1:
        column = found["id"] or found["subject"]
        raise InputError(f'{path}: {nameless} rows have nothing in "{column}". Fill it in, or remove those rows.')
    naming = {*found.values(), *(name for name in cells if header_key(name) in FREESURFER_IDS)}
    return keys, cells.loc[:, ~cells.columns.isin(naming)]


def join_rows(path: Path, keys: pd.DataFrame, samples: pd.DataFrame) -> tuple[np.ndarray, str]:
    """Each sample's row in the file or -1, and a hint at why. A participant's row serves all their scans."""
    roles = [role for role in keys if samples[role].any()]
    if roles == ["id"] and not samples["id"].isin(keys["id"].map(tidy)).any():
        keys, roles = keys.rename(columns={"id": "participant"}), ["participant"]

    def joined(table: pd.DataFrame) -> pd.Index:
        parts = [table[role].map(value_key if role == "study" else tidy) for role in roles]
        return pd.Index(["/".join(row) for row in zip(*parts, strict=True)])

    have, wanted = joined(keys), joined(samples)
    if have.has_duplicates:
        raise InputError(f"{path}: more than one row is for {listing(have[have.duplicated()])}. Keep one each.")
    if (samples["subject"].groupby(wanted).nunique() > 1).any():
        raise InputError(f"{path}: some ids belong to several studies. Add a study column.")
    rows = have.get_indexer(wanted)
    near = [(key, name) for name in wanted[rows < 0][:1] for key in have if person_key(key) == person_key(name)]
    return rows, ' Ids are text: "{}" is not "{}".'.format(*near[0]) if near else ""
