"""Columns of the table, numeric or categorical."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from medkdu.config.schema import Config
from medkdu.data.attributes import encode
from medkdu.data.cache import Scans
from medkdu.data.cohort import Cohort
from medkdu.errors import InputError
from medkdu.priors.base import Prior, Transform


class ColumnsPrior(Prior):
    standardise = True

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        self._tables = {c.section: c.attributes(config.prior.columns, "prior.columns") for c in cohorts}
        for cohort in cohorts:
            for name, column in self.given(cohort).items():
                where = f'{cohort.source}: the prior column "{name}"'
                if column.isna().all():
                    raise InputError(f"{where} is empty. Fill it in, or take it out of prior.columns.")
                if not _coded_alike(self.given(cohorts[0])[name], column):
                    raise InputError(f"{where} is coded unlike that of {cohorts[0].source}. Code both one way.")
                if column.isna().any():
                    self.warnings.append(f"{where} lacks {column.isna().sum()} value(s). The mean was used.")

    def given(self, cohort: Cohort) -> pd.DataFrame:
        return self._tables[cohort.section].loc[cohort.ids]

    def fit(self, train: Scans, folder: Path) -> Transform:
        return lambda scans: encode(self.given(train.cohort), self.given(scans.cohort))


def _coded_alike(a: pd.Series, b: pd.Series) -> bool:
    if a.dtype == float or b.dtype == float:
        return bool(a.dtype == b.dtype)
    return bool(set(a.dropna().str.casefold()) & set(b.dropna().str.casefold()))
