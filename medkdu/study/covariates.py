"""Reads the covariates: those that the recipe names, or else age and sex."""

import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.values import doubts, typed
from medkdu.errors import ProblemsError, listing
from medkdu.recipe.schema import Config

_KEY = "eval.covariates"
_MOST_UNREADABLE = 0.2


def read_covariates(config: Config, cohort: Cohort, warnings: list[str]) -> pd.DataFrame:
    """A covariate that the recipe does not name never stands in the way of a study."""
    if config.eval.covariates is not None:
        warnings += [doubt for name in config.eval.covariates for doubt in doubts(cohort.text(name, _KEY))]
        return cohort.attributes(config.eval.covariates, _KEY)

    table = cohort.attributes((), _KEY)
    for name in filter(cohort.has, ("age", "sex" if cohort.has("sex") else "gender")):
        values = _readable_values(cohort, name, warnings)
        if values is not None:
            table[name] = values.set_axis(table.index)
    return table


def _readable_values(cohort: Cohort, name: str, warnings: list[str]) -> pd.Series | None:
    """Return the column with its faulty cells as missing, or None if it has too many of them."""
    whole = cohort.text(name, _KEY)
    places = cohort.samples["where"]
    text = whole
    while True:
        try:
            values = typed(text, places, cohort.missing_remedy)
            break
        except ProblemsError as error:
            text = text.mask(places.isin([row for problem in error.problems for row in problem.rows]))

    faulty = whole[text.isna()].dropna()
    examples = listing((f'"{cell}"' for cell in sorted(faulty.unique())), 5)
    if len(faulty) > _MOST_UNREADABLE * whole.count():
        warnings.append(f'"{name}" is not used as a covariate, since {len(faulty)} row(s) hold no value: {examples}.')
        return None
    if len(faulty):
        warnings.append(f'The covariate "{name}" counts as missing in {len(faulty)} row(s), which hold {examples}.')
    warnings += doubts(text)
    return values
