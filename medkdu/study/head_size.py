"""Offers each scan's intracranial volume as a column, to a recipe that names it."""

from collections.abc import Iterable
from dataclasses import replace

from medkdu.data.cache import prepare
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import TIV, Modality
from medkdu.data.tables.headers import header_key
from medkdu.recipe.schema import Config


def needs_head_size(cohort: Cohort, config: Config) -> bool:
    """A table's own column of that name comes first."""
    prior, settings = config.prior, config.eval
    names = [*(settings.covariates or ()), *prior.columns, *prior.with_columns, *prior.remove]
    names += [*settings.residualise, *settings.harmonise_keep, *settings.features]
    names += [target.column for target in settings.targets]
    return config.image.finds_brain and TIV in map(header_key, names) and not cohort.has(TIV)


def with_head_size(cohort: Cohort, modality: Modality, config: Config) -> Cohort:
    """Prepare the scans now if the recipe needs their volumes."""
    if not needs_head_size(cohort, config):
        return cohort
    return _with_volumes(cohort, [facts.tiv_ml for facts in prepare(cohort, modality, config).facts])


def with_stand_in_head_size(cohort: Cohort, config: Config) -> Cohort:
    """Fill the column with arbitrary numbers, so that the table can be checked before any scan is read."""
    return _with_volumes(cohort, range(len(cohort))) if needs_head_size(cohort, config) else cohort


def _with_volumes(cohort: Cohort, volumes: Iterable[float]) -> Cohort:
    return replace(cohort, cells=cohort.cells.assign(**{TIV: list(map(str, volumes))}))
