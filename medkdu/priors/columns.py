"""Priors that are columns of the cohort's table, numeric or categorical."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.data.tables.values import encode_columns
from medkdu.errors import InputError
from medkdu.priors.base import Prior, Transform
from medkdu.recipe.schema import Config


class ColumnsPrior(Prior):
    """The columns that `prior.columns` names."""

    standardise = True
    key = "prior.columns"

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        names = self.names(cohorts[0])
        self._tables = {cohort.section: cohort.attributes(names, self.key) for cohort in cohorts}
        for cohort in cohorts:
            for name, column in self.given(cohort).items():
                where = f'{cohort.source}: the prior column "{name}"'
                if column.isna().all():
                    raise InputError(f"{where} is empty. Fill it in, or take it out of {self.key}.")
                if not _coded_alike(self.given(cohorts[0])[name], column):
                    raise InputError(f"{where} is coded unlike that of {cohorts[0].source}. Code both one way.")

    def names(self, cohort: Cohort) -> list[str]:
        """Return the columns' names. A name with a * stands for every column that it matches."""
        if not self.config.prior.columns:
            raise InputError("prior.kind=columns needs their names, as in prior.columns=age,sex.")
        found: list[str] = []
        for name in self.config.prior.columns:
            matches = [column for column in cohort.cells if fnmatchcase(column.casefold(), name.casefold())]
            found += matches if "*" in name and matches else [name]
        return found

    def given(self, cohort: Cohort) -> pd.DataFrame:
        return self._tables[cohort.section].loc[cohort.samples["id"].tolist()]

    def fit(self, train: Scans, folder: Path, modality: Modality) -> Transform:
        return lambda scans: encode_columns(self.given(train.cohort), self.given(scans.cohort))


class AttributesPrior(ColumnsPrior):
    """The attributes that come with a data set, as they are."""

    standardise = False

    def names(self, cohort: Cohort) -> list[str]:
        if not cohort.own_attributes:
            raise InputError(
                f"{cohort.source} comes with no attributes, as CUB-200 and UT-Zappos do. For a table's columns, "
                "set prior.kind=columns and prior.columns."
            )
        return list(cohort.own_attributes)


class AddedColumns(ColumnsPrior):
    """The columns that `prior.with_columns` sets beside another prior."""

    key = "prior.with_columns"

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        settings = config.prior.model_copy(update={"columns": config.prior.with_columns})
        super().__init__(config.model_copy(update={"prior": settings}), cohorts)


def _coded_alike(a: pd.Series, b: pd.Series) -> bool:
    """Say whether two columns are both numeric, or have a category in common."""
    if a.dtype == float or b.dtype == float:
        return bool(a.dtype == b.dtype)
    return bool(set(a.dropna().str.casefold()) & set(b.dropna().str.casefold()))
