"""A checked table of samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from medkdu.data.channels import Files
from medkdu.data.sites import SiteFile
from medkdu.data.tables.headers import find_column, need_column
from medkdu.data.tables.spelling import unify_case
from medkdu.data.tables.values import parse_columns
from medkdu.errors import Problem, ProblemsError
from medkdu.recipe.data_keys import Data


@dataclass(frozen=True)
class Cohort:
    """Samples sorted by id, so that the order of a table's rows can change nothing.

    Attributes:
        section: The recipe's name for it, `data` or `pretrain_data`.
        source: Its table or tables, for messages.
        samples: id, subject, participant, study, session, site, split and path as text, empty where unknown;
            item, the position in a stack or -1; order, the position in the data set as it came; and where,
            the table and row for messages. Where each channel has a file of its own, channel_paths holds them
            all, and path the first. The subject is what no fold parts: once a design has joined a family, it
            names them all, and person tells them apart.
        cells: The table's own columns as text, row for row with `samples`, NaN where missing.
        own_attributes: The columns that the data set itself offers as a prior.
        image_kind: Which of a folder's kinds of image was taken, where medkdu chose.
        channels: The recipe's image.channels, which its files were found for.
        knows_people: False where, for want of a table, a file's name stands in for its subject.
        joined_columns: Those of `cells` that came from `eval.features_table`.
        joined_source: That table, for messages.
        faults: Why rows were taken out. A study is refused over them, unless the recipe skips bad rows.
        left_out: Each reason for which rows were taken out, with their number.
        rows_left_out: The same, from before a row became several scans.
        dataset: The public data set whose layout it has.
        roles: The column that each role, such as site, was read from.
        joined_by: What showed that several ids are one person or family, for messages.
    """

    section: str
    data: Data
    source: str
    samples: pd.DataFrame
    cells: pd.DataFrame
    site_file: SiteFile = field(default_factory=SiteFile)
    warnings: tuple[str, ...] = ()
    own_attributes: tuple[str, ...] = ()
    faults: tuple[Problem, ...] = ()
    image_kind: str = ""
    channels: tuple[str, ...] = ()
    knows_people: bool = True
    joined_columns: tuple[str, ...] = ()
    joined_source: str = ""
    left_out: tuple[tuple[str, int], ...] = ()
    rows_left_out: tuple[tuple[str, int], ...] = ()
    dataset: str = ""
    roles: dict[str, str | None] = field(default_factory=dict)
    joined_by: str = ""

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def ids(self) -> np.ndarray:
        return self.samples["id"].to_numpy(str)

    @cached_property
    def subjects(self) -> np.ndarray:
        return self.samples["subject"].to_numpy(str)

    @cached_property
    def people(self) -> np.ndarray:
        """Each scan's person, which tells a family's members apart, as `subjects` does not. People are counted so."""
        return self.samples.get("person", self.samples["subject"]).to_numpy(str)

    @property
    def names_subjects(self) -> bool:
        """Whether a column names the people, apart from those that name the scans."""
        return self.roles.get("subject") not in (None, self.roles.get("id"), self.roles.get("path"))

    @property
    def family_column(self) -> str | None:
        return self.data.columns.family or self.site_file.columns.family

    @cached_property
    def sites(self) -> np.ndarray:
        return self.samples["site"].to_numpy(str)

    @property
    def unlabelled(self) -> np.ndarray:
        return self.samples["split"].str.startswith("unlabel").to_numpy(bool)

    def sources(self, rows: Sequence[int] | slice = slice(None)) -> Iterator[tuple[Files, int]]:
        """Yield each sample's file, or a file for each of its channels, and its position in that file or -1."""
        items = self.samples["item"].iloc[rows].tolist()
        if "channel_paths" in self.samples:
            return zip(self.samples["channel_paths"].iloc[rows], items, strict=True)
        return zip(map(Path, self.samples["path"].iloc[rows]), items, strict=True)

    @property
    def missing_remedy(self) -> str:
        return f"Correct it, or list it under {self.section}.missing if it means that there is no value."

    def sample(self, most: int) -> Self:
        """Return at most so many samples, spread evenly over the ids."""
        return self.take(np.unique(np.linspace(0, len(self) - 1, most).round().astype(int)))

    def take(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            samples=self.samples.iloc[rows].reset_index(drop=True),
            cells=self.cells.iloc[rows].reset_index(drop=True),
        )

    def excluding(self, mask: np.ndarray, reason: str) -> Self:
        """Return the other rows. The report's flow diagram counts these under `reason`."""
        if not mask.any():
            return self
        return replace(self.take(~mask), left_out=(*self.left_out, (reason, int(mask.sum()))))

    def without(self, problems: Sequence[Problem]) -> Self:
        """Return the cohort without the rows that `problems` spoil, and with those problems among its faults."""
        places = set(self.samples["where"]) if problems else set()
        relevant = [problem for problem in problems if not places.isdisjoint(problem.rows)]
        if not relevant:
            return self
        faults = (*self.faults, *relevant)
        bad = self.samples["where"].isin([row for problem in relevant for row in problem.rows]).to_numpy()
        if bad.all():
            raise ProblemsError([problem._replace(rows=()) for problem in faults])
        cohort = replace(self, faults=faults)
        for kind in dict.fromkeys(problem.kind for problem in relevant):
            rows = [row for problem in relevant if problem.kind == kind for row in problem.rows]
            cohort = cohort.excluding(cohort.samples["where"].isin(rows).to_numpy(), f"failed a check ({kind.lower()})")
        return cohort

    def sifted(self, step: Callable[[Self], Self]) -> Self:
        """Return `step(self)`. Rows that the step refuses are taken out as faults, and it runs again on the rest.

        Return `step` of the rows that it accepts, so that later checks can still find what else is wrong.
        """
        try:
            return step(self)
        except ProblemsError as error:
            fewer = self.without(error.problems)
            if fewer is self:
                raise
        return fewer.sifted(step)

    def at(self, paths: Sequence[Files] | Sequence[str]) -> Self:
        """Return the cohort with a file of its own for each row, or a tuple of them for its channels."""
        first_files = [path[0] if isinstance(path, tuple) else path for path in paths]
        samples = self.samples.assign(path=first_files, item=-1)
        if any(isinstance(path, tuple) for path in paths):
            samples["channel_paths"] = pd.Series(paths, samples.index, dtype=object)
        return replace(self, samples=samples)

    def warn(self, *warnings: str) -> Self:
        return replace(self, warnings=(*self.warnings, *warnings))

    def has(self, name: str) -> bool:
        return find_column(self.cells, name) is not None

    def text(self, name: str, key: str) -> pd.Series:
        """Return a column with one spelling for each value. `key` is the recipe key that asked for it."""
        return unify_case(self.cells[need_column(self.cells, name, self.source, key)])

    def values(self, name: str, key: str) -> pd.Series:
        """Return a column as floats if it holds numbers, and otherwise as text."""
        column = need_column(self.cells, name, self.source, key)
        return self.attributes([column], key)[column].set_axis(self.samples.index)

    def attributes(self, names: Sequence[str], key: str) -> pd.DataFrame:
        """Return several columns as `values` gives them, indexed by id."""
        columns = {name: need_column(self.cells, name, self.source, key) for name in names}
        cells = self.cells[list(columns.values())].set_axis(list(columns), axis=1)
        others = dict.fromkeys(self.joined_columns, self.joined_source)
        table = parse_columns(cells, self.samples["where"], self.missing_remedy, others, self.data.unchecked)
        return table.set_axis(self.samples["id"].tolist())  # an index of numpy's strings would be five times as large
