"""A study's prior: how it is audited, and how it is fitted and stored for one fit."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from medkdu.cohort import leaks
from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import Features
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.data.tables.headers import header_key
from medkdu.errors import InputError, TrainingError
from medkdu.evaluation.metrics import Target
from medkdu.priors import Prior
from medkdu.priors.pretrained import FrozenPrior
from medkdu.priors.refine import Refine, fit_combination, fit_refinement, nuisance_variables
from medkdu.recipe.schema import Config
from medkdu.runs.folder import PRIOR_OF_SCORED_SCANS, PRIOR_OF_TRAINING_SCANS, FitFolder
from medkdu.study.fits import Fit
from medkdu.training import distributed
from medkdu.training.embedding import embed


@dataclass(frozen=True)
class StudyPrior:
    """The prior as a study uses it.

    Attributes:
        source: What gives the values.
        columns: The table's columns that are set beside them.
        supervised: The targets that either contains.
    """

    source: Prior
    columns: Prior | None
    supervised: list[str]
    modality: Modality

    @property
    def standardises(self) -> bool:
        asked = self.source.config.prior.standardise
        return self.source.standardise if asked is None else asked

    @property
    def is_frozen(self) -> bool:
        """Whether its values are a published network's features of the prepared picture, and nothing more."""
        settings = self.source.config.prior
        is_refined = self.standardises or settings.whiten or settings.remove or settings.with_columns
        return isinstance(self.source, FrozenPrior) and not is_refined

    def takes_new_scans(self, protocol: str) -> bool:
        """Return whether a prepared scan is all that a scored one's values need. Of a new site, nothing is removed."""
        config = self.source.config
        needs_columns = self.columns or set(config.prior.remove) - ({"site"} if protocol == "sites" else set())
        return self.source.is_a_network and not needs_columns and not config.image.bits

    def as_network(self, train: Scans, folder: FitFolder) -> tuple[nn.Module, dict[str, Any]]:
        """Return a module that gives the values of `fit_prior` for a new site's scans, and what describes it."""
        source, config = self.source, self.source.config
        network, settings = source.as_network(train, folder.path / source.folder_name)
        described = {"kind": config.prior.kind, "settings": settings}
        if not (self.standardises or config.prior.whiten):
            return network, described
        values = embed(network, train, config.train, f"Encoding {len(train)} scans with the prior")
        scaling = fit_refinement(config, train, values, self.standardises).scaling
        assert scaling is not None
        layer = scaling.as_layer()
        return nn.Sequential(network, layer), described | {"scaling": layer.weight.shape}

    def given(self, cohort: Cohort) -> list[pd.DataFrame]:
        """Return the values that the user brought, a row for each sample."""
        return [prior.given(cohort) for prior in (self.source, self.columns) if prior]

    def column_names(self, cohort: Cohort) -> list[str]:
        return [name for table in self.given(cohort) for name in table if isinstance(name, str)]


def audit_prior(prior: Prior, data: LabelledCohort, fits: Sequence[Fit]) -> tuple[list[str], list[str]]:
    """Refuse a prior that holds a target, or whose model has seen what is held out.

    Where the recipe allows that, return those targets and those sites.
    """
    config, cohort, design, targets = prior.config, data.cohort, data.design, data.targets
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
    given_away |= leaks.targets_given_away(prior.given(cohort), targets)
    for target, part in given_away.items():
        if not config.prior.supervised:
            raise InputError(
                f'The prior\'s {part} gives away the target "{target}". Take it out of the prior, or '
                "set prior.supervised=true to pretrain with labels and have the report say so."
            )
    return list(given_away), sites


def check_removed(config: Config, scans: Scans, targets: list[Target]) -> None:
    """Refuse a target in `prior.remove`. A held-out row's prior would then carry minus its own label."""
    for target, part in leaks.targets_given_away(nuisance_variables(scans, config.prior.remove), targets).items():
        raise InputError(f'prior.remove: the {part} gives away the target "{target}". Take it out of that list.')


def fit_prior(prior: StudyPrior, train: Scans, scored: Scans, folder: FitFolder) -> None:
    """Fit the prior on `train`, and store its values for those scans and, if it covers them, for the scored ones."""
    source = prior.source
    if not (source.trained or distributed.is_main_process()):
        return
    with nullcontext() if source.trained else distributed.single_process():
        transform = source.fit(train, folder.path / source.folder_name, prior.modality)
        of_train = transform(train)
        of_scored = None if source.lacks(scored.cohort) else transform(scored)
    if not distributed.is_main_process():
        return

    config = source.config
    refine: Refine = fit_refinement(config, train, of_train, prior.standardises)
    if prior.columns:
        refine = fit_combination(refine, prior.columns.given, train, of_train, config.prior.column_share)
    refined = refine(train, of_train)
    if not (np.ptp(refined, axis=0) > 1e-7 * np.abs(refined).max(0)).any():
        raise TrainingError(f"{folder.path}: the prior is the same for every scan. Check the prior's settings.")

    seen = source.seen(train.cohort).also(train.cohort, [*prior.supervised, *prior.column_names(train.cohort)])
    data_folder = str(scored.cohort.data.folder)
    if of_scored is not None:
        features = Features(scored.cohort.ids.tolist(), refine(scored, of_scored), data_folder, seen)
        features.save(folder.path / PRIOR_OF_SCORED_SCANS)
    Features(train.cohort.ids.tolist(), refined, data_folder, seen).save(folder.path / PRIOR_OF_TRAINING_SCANS)
