"""Reads the covariates: those that the recipe names, or else age and sex."""

from collections.abc import Sequence

import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.tables.implausible import improbable_values, is_checked
from medkdu.data.tables.values import parse_column, refuse_free_text
from medkdu.errors import ProblemsError, listing
from medkdu.recipe.schema import Config

_KEY = "eval.covariates"
_MOST_UNREADABLE = 0.2


def read_covariates(config: Config, cohort: Cohort, warnings: list[str]) -> pd.DataFrame:
    """A covariate that the recipe does not name never stands in the way of a study."""
    if config.eval.covariates is not None:
        return named_covariates(cohort, config.eval.covariates, _KEY, warnings)

    table = cohort.attributes((), _KEY)
    lost = []
    for name in filter(cohort.has, ("age", "sex" if cohort.has("sex") else "gender")):
        text = cohort.text(name, _KEY)
        values = _readable_values(cohort, text)
        faulty = text[values.isna()].dropna()
        if len(faulty) > _MOST_UNREADABLE * text.count():
            lost.append(f'all of "{name}", since {len(faulty)} row(s) hold no value')
            continue
        table[name] = values.set_axis(table.index)
        if len(faulty):
            lost.append(_described(name, faulty))
    warnings += _warning_of(lost, cohort)
    return table


def named_covariates(cohort: Cohort, names: Sequence[str], key: str, warnings: list[str]) -> pd.DataFrame:
    """Return the columns that the recipe names under `key`. A number that nobody measured counts as missing."""
    table = cohort.attributes(names, key)
    lost = []
    for name in table:
        values = _without_improbable(table[name], cohort)
        faulty = table[name][values.isna()].dropna()
        if len(faulty):
            lost.append(_described(name, faulty.map("{:g}".format)))
            table[name] = values
    warnings += _warning_of(lost, cohort)
    return table


def _readable_values(cohort: Cohort, text: pd.Series) -> pd.Series:
    """Return the column with its faulty cells as missing."""
    places = cohort.samples["where"]
    while True:
        try:
            values = parse_column(text, places, cohort.missing_remedy, unchecked=cohort.data.unchecked)
            if values.dtype != float:
                refuse_free_text(values)
            return _without_improbable(values, cohort)
        except ProblemsError as error:
            rows = [row for problem in error.problems for row in problem.rows]
            text = text.mask(places.isin(rows or places))


def _without_improbable(values: pd.Series, cohort: Cohort) -> pd.Series:
    if values.dtype != float or not is_checked(str(values.name), cohort.data.unchecked):
        return values
    return values.mask(improbable_values(values))


def _described(name: str, faulty: pd.Series) -> str:
    return f'{listing(sorted(faulty.unique()), 3)} in "{name}" ({len(faulty)} row(s))'


def _warning_of(lost: list[str], cohort: Cohort) -> list[str]:
    if not lost:
        return []
    return [
        f"Among the covariates, these are codes or cannot be true, and count as missing: {'; '.join(lost)}. If the "
        f"numbers are true, list the column under {cohort.section}.unchecked."
    ]
