"""Refuses a prior that holds a target, or whose model has seen what is held out."""

import numpy as np

from medkdu.data.scans import Scans
from medkdu.data.tables.headers import header_key
from medkdu.errors import InputError
from medkdu.evaluation.metrics import Target
from medkdu.priors import Prior
from medkdu.priors.refine import nuisance
from medkdu.recipe.schema import Config
from medkdu.study.checks import leaks
from medkdu.study.plan import Fit, LabelledScans


def audit_prior(config: Config, prior: Prior, labelled: LabelledScans, fits: list[Fit]) -> tuple[list[str], list[str]]:
    """Return the targets that the prior contains, and the held-out sites that it has seen, where that is allowed."""
    cohort, design, targets = labelled.cohort, labelled.design, labelled.targets
    labels: set[str] = set()
    sites = []
    for fit in fits:
        train = fit.train.cohort
        if problem := prior.lacks(train):
            raise InputError(f"{problem} The prior is needed for every scan that is trained on.")
        seen = prior.seen(train)
        labels.update(map(header_key, seen.inherited.labels))
        if seen.subjects:
            held_out = cohort.take(np.isin(design.folds, fit.folds))
            leaks.check_prior_subjects(seen.subjects, held_out, config.prior.path)
            if design.protocol == "sites":
                sites += leaks.check_prior_sites(seen.sites, held_out, config)
            labels.update(map(header_key, seen.labels))
        given = prior.given(train)
        if len(given.columns) and not any(column.nunique() > 1 for _, column in given.items()):
            raise InputError(
                f"{train.source}: the prior is the same for every scan of {fit.name}. Choose one that varies."
            )
    given_away = {target.name: "model" for target in targets if header_key(target.name) in labels}
    given_away |= leaks.targets_in_prior(prior.given(cohort), targets)
    for target, part in given_away.items():
        if not config.prior.supervised:
            raise InputError(
                f'The prior\'s {part} gives away the target "{target}". Take it out of the prior, or '
                "set prior.supervised=true to pretrain with labels and have the report say so."
            )
    return list(given_away), sites


def check_removed(config: Config, scans: Scans, targets: list[Target]) -> None:
    """A held-out row's prior would carry minus its own label, had that been regressed out."""
    for target, part in leaks.targets_in_prior(nuisance(scans, config.prior.remove), targets).items():
        raise InputError(f'prior.remove: the {part} gives away the target "{target}". Take it out of that list.')
