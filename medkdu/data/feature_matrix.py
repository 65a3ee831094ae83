"""Features that are joined to a cohort by id: priors and embeddings, and the rows of a user's own table of features."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.people import column_of_people
from medkdu.data.seen import Seen, SeenHashes
from medkdu.data.tables.headers import FREESURFER_IDS, ROLES, find_column, header_key
from medkdu.data.tables.numbers import require_whole_ids
from medkdu.data.tables.reader import read_cells
from medkdu.data.tables.spelling import bare_id, person_key, value_key, without_missing
from medkdu.errors import InputError, listing, with_private
from medkdu.files import read_tensors, write_tensors

_NAMED = ("subjects", "sites", "labels")
_MOST_BYTES_LOADED = 2**28


@dataclass(frozen=True)
class Features:
    """A matrix with a row for each sample's id. `source` is the data folder that the ids belong to."""

    ids: Sequence[str]
    values: np.ndarray
    source: str = ""
    seen: Seen = field(default_factory=Seen)

    def rows(self, ids: Sequence[str] | np.ndarray) -> np.ndarray:
        positions = pd.Index(self.ids).get_indexer(pd.Index(np.asarray(ids).tolist()))
        if (positions < 0).any():
            raise KeyError(f"There are no features for {np.asarray(ids)[positions < 0][:5]}")
        is_every_row = np.array_equal(positions, np.arange(len(self.values)))
        return self.values if is_every_row else self.values[positions]

    def doubts(self, cohort: Cohort) -> list[str]:
        """Return a warning if the features were made from another data folder than the cohort's."""
        if self.source == str(cohort.data.folder):
            return []
        warning = "The prior's features were made from another data folder, and are joined by id alone."
        return [with_private(warning, f"Check that equal ids are the same scans in {self.source or 'that folder'}.")]

    def save(self, path: Path) -> None:
        tensors = {"values": self.values}
        named = {name: sorted(getattr(self.seen, name)) for name in _NAMED}
        header: dict[str, Any] = {"ids": list(self.ids), "source": self.source, "fitted_on": named}
        if self.seen.inherited:
            hashes, header["inherited"] = self.seen.inherited.stored()
            tensors |= hashes
        write_tensors(path, tensors, header)

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors, header = read_tensors(path, mapped=path.stat().st_size > _MOST_BYTES_LOADED)
        if "ids" not in header:
            raise InputError(f"{path}: this file holds weights, not features. Use a run's embedding file.")
        subjects, sites, labels = (frozenset(header["fitted_on"][name]) for name in _NAMED)
        inherited = SeenHashes.from_stored(tensors, header["inherited"]) if "inherited" in header else SeenHashes()
        seen = Seen(subjects, sites, labels, inherited)
        return cls(header["ids"], tensors["values"], header["source"], seen)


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
        found["subject"] = column_of_people(cells.fillna(""))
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
    """Return each sample's row in the file or -1, and a hint at why. A participant's row serves all their scans."""
    roles = [role for role in keys if samples[role].any()]
    if roles == ["id"] and not samples["id"].map(bare_id).isin(keys["id"].map(bare_id)).any():
        keys, roles = keys.rename(columns={"id": "participant"}), ["participant"]

    def joined(table: pd.DataFrame) -> pd.Index:
        parts = [table[role].map(value_key if role == "study" else bare_id) for role in roles]
        return pd.Index(["/".join(row) for row in zip(*parts, strict=True)])

    have, wanted = joined(keys), joined(samples)
    if have.has_duplicates:
        raise InputError(f"{path}: more than one row is for {listing(have[have.duplicated()])}. Keep one each.")
    if (samples["subject"].groupby(wanted).nunique() > 1).any():
        raise InputError(f"{path}: some ids belong to several studies. Add a study column.")
    rows = have.get_indexer(wanted)
    near = [(key, name) for name in wanted[rows < 0][:1] for key in have if person_key(key) == person_key(name)]
    return rows, ' Ids are text: "{}" is not "{}".'.format(*near[0]) if near else ""
