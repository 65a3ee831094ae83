"""A matrix joined to a cohort by sample id. Priors and embeddings are both this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.seen import SeenCohort, SeenHashes
from medkdu.errors import InputError, with_private
from medkdu.files import read_tensors, write_tensors

_NAMED = ("subjects", "sites", "labels")
_MOST_BYTES_LOADED = 2**28


@dataclass(frozen=True)
class Seen:
    """What the model behind some features is known to have been fitted on.

    Attributes:
        labels: Columns' names.
        inherited: Whom the weights that it started from have seen, who are known only as hashes.
    """

    subjects: frozenset[str] = frozenset()
    sites: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()
    inherited: SeenHashes = field(default_factory=SeenHashes)

    def also(self, cohort: Cohort, labels: Sequence[str] = ()) -> "Seen":
        sites = frozenset(filter(None, cohort.sites.tolist()))
        # A family goes by its first member's id, and another cohort may hold only the others.
        members = (
            f"{study}/{name}" if study else name for study, name in cohort.samples[["study", "participant"]].to_numpy()
        )
        return self | Seen(frozenset([*cohort.subjects.tolist(), *members]), sites, frozenset(labels))

    def hashed(self) -> SeenHashes:
        if not self.subjects:
            return self.inherited
        return self.inherited.also(SeenCohort.of_names("encoder", self.subjects, self.sites, self.labels))

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(
            self.subjects | other.subjects,
            self.sites | other.sites,
            self.labels | other.labels,
            self.inherited | other.inherited,
        )


@dataclass(frozen=True)
class Features:
    """`source` is the data folder that the ids belong to."""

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
