"""Makes a binary target of each finding in a column that lists several, as `Edema|Mass` does."""

from medkdu.data.cohort import Cohort
from medkdu.data.tables.spelling import value_key
from medkdu.data.tables.values import is_no_finding, listed_findings, plain_matrix
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.evaluation import Target


def with_listed_findings(config: Config, cohort: Cohort) -> Config:
    """Return the recipe with a target for each finding, which says in which column it is listed."""
    targets = [each for target in config.eval.targets for each in _as_findings(target, cohort)]
    return config.model_copy(update={"eval": config.eval.model_copy(update={"targets": tuple(targets)})})


def _as_findings(target: Target, cohort: Cohort) -> list[Target]:
    if target.listed_in or target.classes or target.kind not in ("auto", "binary"):
        return [target]
    if not cohort.has(target.column):
        return [target.model_copy(update={"listed_in": column_that_lists(target.column, cohort)})]

    text = cohort.text(target.column, "eval.targets")
    ignored = set(map(value_key, target.ignore))
    is_ignored = text.map(value_key, na_action="ignore").isin(ignored)
    names = [name for name in listed_findings(text[~is_ignored]) if not is_no_finding(name)]
    names = [name for name in names if value_key(name) not in ignored]
    if not names:
        return [target]
    return [Target(column=name, listed_in=target.column, ignore=target.ignore) for name in sorted(names)]


def column_that_lists(finding: str, cohort: Cohort) -> str | None:
    """Return the one column that has this finding in its lists, if there is one."""
    cells = cohort.cells.loc[:, ~plain_matrix(cohort.cells)[1]]
    columns = [name for name, texts in cells.items() if value_key(finding) in map(value_key, listed_findings(texts))]
    return columns[0] if len(columns) == 1 else None
