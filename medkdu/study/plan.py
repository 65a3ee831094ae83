"""Everything that a study needs, read and checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from medkdu import plugins
from medkdu.cohort.hospitals import hospital_of_each_scan
from medkdu.data.augmentation import Augmentation
from medkdu.data.cache import digest
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.errors import Problem
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import FEATURES, ModelId
from medkdu.images.mri.regional_volumes import Atlas
from medkdu.methods import Method
from medkdu.priors import Prior
from medkdu.priors.refine import nuisance
from medkdu.recipe.identity import own_parts
from medkdu.recipe.schema import Config
from medkdu.study.columns import StudyColumns
from medkdu.study.splits import Design, Split
from medkdu.study.start import Start


@dataclass(frozen=True)
class Fit:
    """One prior and encoder: the scans that they learn from, and the folds that they are scored on.

    `labels` has a column for each target, if the method trains on them.
    """

    name: str
    train: Scans
    folds: tuple[int, ...]
    labels: np.ndarray | None = None


@dataclass(frozen=True)
class PriorPlan:
    """
    Attributes:
        source: What gives the values.
        columns: The table's columns that are set beside them.
        supervised: The targets that either contains.
    """

    source: Prior
    columns: Prior | None
    supervised: list[str]
    modality: Modality

    def given(self, cohort: Cohort) -> list[pd.DataFrame]:
        """Return the values that the user brought, a row for each sample."""
        return [prior.given(cohort) for prior in (self.source, self.columns) if prior]

    def column_names(self, cohort: Cohort) -> list[str]:
        return [name for table in self.given(cohort) for name in table if isinstance(name, str)]


@dataclass(frozen=True)
class TrainingPlan:
    """How every fit's encoder is trained.

    Attributes:
        start: The weights of `model.weights`, if it is set.
        classes: A count for each target, 0 if it is continuous.
    """

    config: Config
    method: Method
    augmentation: Augmentation
    start: Start | None
    classes: tuple[int, ...]

    @property
    def uses_prior(self) -> bool:
        return self.method.uses_prior(self.config)

    @property
    def has_random_baseline(self) -> bool:
        """A network that was handed over with its weights cannot be drawn anew."""
        return not plugins.is_built_network(self.config.model.encoder)


@dataclass(frozen=True)
class LabelledScans:
    """The cohort that is scored, with its labels and folds."""

    scans: Scans
    targets: list[Target]
    covariates: pd.DataFrame
    design: Design

    @property
    def cohort(self) -> Cohort:
        return self.scans.cohort

    @property
    def folds(self) -> np.ndarray:
        return self.design.folds

    @cached_property
    def hospitals(self) -> np.ndarray:
        return hospital_of_each_scan(self.cohort)

    @cached_property
    def tested(self) -> Cohort:
        return self.cohort.take(self.design.tested)

    @cached_property
    def tested_targets(self) -> list[Target]:
        return [target.scored(self.design.tested) for target in self.targets]

    @cached_property
    def units(self) -> Units:
        return self.design.units(self.cohort)

    @property
    def has_a_label(self) -> np.ndarray:
        return np.any([target.known for target in self.targets], axis=0)

    def split(self, fold: int) -> Split:
        return self._holding_out(fold, self.folds == fold)

    def final_split(self) -> Split:
        """Return the rows of the saved model: every scan but a fixed split's test scans."""
        return self._holding_out(-1, self.design.tested & (self.design.protocol == "split"))

    def _holding_out(self, fold: int, rows: np.ndarray) -> Split:
        cohort = self.cohort
        return Split(fold, ~rows, rows, cohort.sites, cohort.subjects, hospitals=self.hospitals)


@dataclass(frozen=True)
class Plan(LabelledScans):
    """With no targets, the plan is for pretraining alone.

    Attributes:
        pretrain: The cohort of `pretrain_data`.
        regions: Each scan's regional volumes, if they are a baseline.
        fits: The last one becomes `model/`. A study without images has none.
        inner_fits: For a fit that learns from the labels, those without each of its inner folds, if any are needed.
        candidates: What `select` lists.
        shared_sites: Held-out sites whose unlabelled scans the encoder or the prior has seen.
    """

    config: Config
    modality: Modality
    pretrain: Scans | None
    prior: PriorPlan | None
    training: TrainingPlan
    regions: np.ndarray | None
    fits: list[Fit]
    shared_sites: list[str]
    warnings: list[str]
    columns: StudyColumns
    inner_fits: dict[str, list[Fit]] = field(default_factory=dict)
    candidates: list["Candidate"] = field(default_factory=list)

    @property
    def model(self) -> ModelId:
        """The model that the study is about."""
        return ModelId(self.training.method.name) if self.scans.has_images else FEATURES

    @property
    def label(self) -> str:
        """What a sentence calls that model."""
        return self.training.method.label if self.scans.has_images else "the model on the table's features"

    def skips(self, model: ModelId) -> bool:
        """Whether the recipe leaves this baseline out. The study's own model is none."""
        return model != self.model and str(model) in self.config.eval.skip

    @property
    def learns_from_labels(self) -> bool:
        """Whether the encoders are trained with the labels of the scored cohort's training scans."""
        has_labelled_prior = self.training.uses_prior and (bool(self.supervised) or self.config.prior.supervised)
        return self.pretrain is None and (self.training.method.needs_labels or has_labelled_prior)

    @property
    def supervised(self) -> list[str]:
        """The targets that the prior contains."""
        return self.prior.supervised if self.prior else []

    def fit_of(self, fold: int) -> Fit:
        """Return the fit whose encoder is scored on a fold, or with -1 is saved."""
        return self.fits[-1] if fold < 0 else next(fit for fit in self.fits if fold in fit.folds)

    def fit_for(self, split: Split) -> Fit:
        """Return the fit whose encoder has not learned from the labels that `split` holds out."""
        fit = self.fit_of(split.fold)
        return self.inner_fits[fit.name][split.part] if split.part is not None and self.inner_fits else fit

    def with_inner_fits(self, fits: Sequence[Fit]) -> list[Fit]:
        return [each for fit in fits for each in (fit, *self.inner_fits.get(fit.name, ()))]

    def splits_of(self, fit: Fit) -> list[Split]:
        splits = [self.split(fold) for fold in fit.folds]
        return [*splits, self.final_split()] if fit is self.fits[-1] else splits

    @property
    def all_scans(self) -> list[Scans]:
        return [self.scans, self.pretrain] if self.pretrain else [self.scans]

    @property
    def faults(self) -> list[Problem]:
        """Why rows were left out."""
        return list(dict.fromkeys(fault for scans in self.all_scans for fault in scans.cohort.faults))

    @property
    def about(self) -> dict[str, Any]:
        """What a run folder records of the data."""
        design = self.design
        return {"data": self.fingerprint, "details": self.details, "protocol": design.protocol, "folds": design.groups}

    @property
    def details(self) -> dict[str, str]:
        """Digests of what `fingerprint` leaves out. They are kept apart from it, since earlier runs have none."""
        plans = [self, *(candidate.plan for candidate in self.candidates)]
        prior_columns = [plan.prior.column_names(plan.cohort) for plan in plans if plan.prior]
        atlas = self.config.eval.atlas
        code = [plugins.code_digest(name) for plan in plans for name in own_parts(plan.config)]
        return {
            "the names of the features": digest(list(self.columns.features)),
            "the names of the prior's columns": digest(prior_columns),
            "the positions of the atlas's voxels": digest(Atlas(atlas).affine if atlas else None),
            "the modules that your own code imports": digest(code),
        }

    @property
    def simulated(self) -> bool:
        start = self.training.start
        return any(is_simulated(scans.cohort) for scans in self.all_scans) or bool(start and start.simulated)

    @cached_property
    def fingerprint(self) -> str:
        """Of the values that the run reads beside its recipe, whatever the paths and the order of rows."""
        prior = self.prior
        kind = self.config.prior.kind
        source = prior and (plugins.module_digest(kind) if plugins.is_own(kind) else prior.source.identity())
        parts: list[object] = [self.folds, self.covariates, source]
        for target in (*self.targets, *self.tested_targets):
            parts += [target.classes, target.values]
        for scans in self.all_scans:
            parts += [scans.cohort.samples[["id", "subject", "site"]], scans.digests]
            if prior:
                values, *columns = prior.given(scans.cohort)
                parts += [values, nuisance(scans, self.config.prior.remove), *columns]
        if self.config.eval.atlas:
            parts.append(Atlas(self.config.eval.atlas).labels)
        if self.training.start:
            parts.append(self.training.start.digest)
        parts += map(plugins.module_digest, own_parts(self.config))
        parts += self.columns.fingerprint_parts()
        parts += [candidate.plan.fingerprint for candidate in self.candidates]
        return digest(*parts)


@dataclass(frozen=True)
class Candidate:
    """One combination of the values under `select`. `trial` is the same with `eval.trial_epochs`, if that is set."""

    number: int
    name: str
    plan: Plan
    trial: Plan | None


def is_simulated(cohort: Cohort) -> bool:
    if cohort.data.simulated:
        return True
    if not cohort.has("simulated"):
        return False
    return bool(cohort.text("simulated", "").str.casefold().isin(["yes", "true", "1"]).any())
