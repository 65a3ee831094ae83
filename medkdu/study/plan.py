"""Reads and checks everything that a study needs, before any training."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np
import pandas as pd

from medkdu.config.schema import Config
from medkdu.data.cache import Scans, cache_folder, prepare
from medkdu.data.cohort import Cohort
from medkdu.data.modality import Augmentation, Modality
from medkdu.data.spelling import header_key
from medkdu.errors import InputError
from medkdu.evaluation.folds import assign_folds
from medkdu.evaluation.targets import Target
from medkdu.models.encoders import check_shape
from medkdu.mri.modality import MRI
from medkdu.priors import PRIORS, Prior
from medkdu.study import audit
from medkdu.study.folder import require_outside_data
from medkdu.study.targets import check_target, read_targets
from medkdu.training.hardware import choose_hardware

MODALITIES = {"mri": MRI}


@dataclass(frozen=True)
class Fit:
    """One prior and encoder: the scans that they learn from, and the folds that they are scored on."""

    name: str
    train: Scans
    folds: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """
    Attributes:
        fits: The last one becomes `model/`.
        supervised: The targets that the prior contains.
        shared_sites: Held-out sites whose unlabelled scans the pretraining cohort holds.
    """

    config: Config
    modality: Modality
    augmentation: Augmentation
    scans: Scans
    pretrain: Scans | None
    targets: list[Target]
    covariates: pd.DataFrame
    site_folds: dict[str, int]
    prior: Prior | None
    fits: list[Fit]
    supervised: list[str]
    shared_sites: list[str]
    warnings: list[str]

    @property
    def cohort(self) -> Cohort:
        return self.scans.cohort

    @property
    def folds(self) -> np.ndarray:
        return np.array([self.site_folds[site] for site in self.cohort.sites])

    @property
    def simulated(self) -> bool:
        cohorts = [scans.cohort for scans in (self.scans, self.pretrain) if scans]
        marks = [c.text("simulated", "").str.casefold() for c in cohorts if c.has("simulated")]
        return any(c.data.simulated for c in cohorts) or any(m.isin(["yes", "true", "1"]).any() for m in marks)

    def fingerprint(self) -> str:
        """Of everything that the run reads from its data, whatever the paths and the order of rows."""
        parts = [self.site_folds, self.covariates.to_numpy().tolist()]
        parts += [[target.classes, target.values.tolist()] for target in self.targets]
        for scans in filter(None, (self.scans, self.pretrain)):
            parts += [
                scans.cohort.samples[["id", "subject", "site"]].to_numpy().tolist(),
                scans.digests.tolist(),
            ]
            parts += [self.prior.given(scans.cohort).to_numpy().tolist()] if self.prior else []
        return hashlib.sha256(json.dumps(parts).casefold().encode()).hexdigest()


def make_plan(config: Config) -> Plan:
    """The cheap checks come first, so that a typing error does not wait for the cache."""
    if not config.data.given:
        raise InputError("The recipe names no data. Add data.root=FOLDER, the folder with the scans and table.")
    require_outside_data(cache_folder(config), config, "the cache", "Set cache=DIR to a folder outside it.")
    modality = MODALITIES[config.modality]
    choose_hardware(config.train)
    warnings = check_shape(config.model.encoder, config.image.shape)
    augmentation = modality.augmentation(config)

    cohort = modality.load_cohort("data", config.data)
    audit.check_sites(cohort)
    site_folds = _site_folds(config, cohort, warnings)
    folds = np.array([site_folds[site] for site in cohort.sites])
    targets = read_targets(config.eval.targets, cohort)
    for target in targets:
        warnings += check_target(target, cohort, folds)
    covariates = _covariates(config, cohort, targets, warnings)

    cohorts: list[Cohort] = [cohort]
    shared_sites: list[str] = []
    if config.pretrain_data.given:
        cohorts.append(modality.load_cohort("pretrain_data", config.pretrain_data))
        shared_sites, doubts = audit.check_separate(cohort, cohorts[1], config.eval.allow_shared_sites)
        warnings += doubts
    prior, supervised = _prior(config, cohorts, targets, warnings)

    prepared = [prepare(each, modality, config) for each in cohorts]
    warnings += [warning for each in prepared for warning in each.cohort.warnings]
    warnings += audit.check_distinct_images(prepared)
    scans, pretrain = prepared[0], prepared[1] if len(prepared) > 1 else None
    fits = _fits(scans, pretrain, folds)
    _check_fits(config, fits, prior, warnings)

    resolved = config.model_copy(update={each.section: each.data for each in cohorts})
    return Plan(
        config=resolved,
        modality=modality,
        augmentation=augmentation,
        scans=scans,
        pretrain=pretrain,
        targets=targets,
        covariates=covariates,
        site_folds=site_folds,
        prior=prior,
        fits=fits,
        supervised=supervised,
        shared_sites=shared_sites,
        warnings=warnings,
    )


def _site_folds(config: Config, cohort: Cohort, warnings: list[str]) -> dict[str, int]:
    wanted, fixed, sites = config.eval.folds, cohort.site_file.folds, np.unique(cohort.sites).tolist()
    if fixed and wanted != "site":
        count = len({fixed[site] for site in sites})
        if count < 2 or wanted not in (None, count):
            raise InputError(
                f"{cohort.data.sites} puts these sites in {count} fold(s), and eval.folds is {wanted or 'null'}. "
                "Set eval.folds=null to use its folds, which must be two or more, or eval.folds=site."
            )
        return {site: fixed[site] for site in sites}
    k = wanted if isinstance(wanted, int) else None
    if k and k > len(sites):
        warnings.append(f"eval.folds is {k}, and there are only {len(sites)} sites, so each is one fold.")
    return assign_folds(cohort.sites, k)


def _covariates(config: Config, cohort: Cohort, targets: list[Target], warnings: list[str]) -> pd.DataFrame:
    names = config.eval.covariates
    if names is None:
        names = tuple(filter(cohort.has, ("age", "sex" if cohort.has("sex") else "gender")))
    for target in targets:
        if all(header_key(name) == header_key(target.name) for name in names):
            warnings.append(
                f'There is no covariate beside "{target.name}", so its demographics baseline is a constant. '
                "Name some with eval.covariates."
            )
    return cohort.attributes(names, "eval.covariates")


def _prior(
    config: Config, cohorts: list[Cohort], targets: list[Target], warnings: list[str]
) -> tuple[Prior | None, list[str]]:
    if config.prior.kind == "none":
        return None, []
    prior = PRIORS[config.prior.kind](config, cohorts)
    warnings += prior.warnings
    audit.check_prior_subjects(prior.seen or (), cohorts[0], config.prior.path)
    leaks = audit.targets_in_prior(prior.given(cohorts[0]), targets)
    for target, column in leaks.items():
        if not config.prior.supervised:
            raise InputError(
                f'The prior\'s column "{column}" gives away the target "{target}". Take it out of the prior, or '
                "set prior.supervised=true to pretrain with labels and have the report say so."
            )
    return prior, list(leaks)


def _fits(scans: Scans, pretrain: Scans | None, folds: np.ndarray) -> list[Fit]:
    numbers = np.unique(folds).tolist()
    if pretrain:
        return [Fit("pretrain", pretrain, tuple(numbers))]
    return [*(Fit(f"fold-{n}", scans.take(folds != n), (n,)) for n in numbers), Fit("all-sites", scans, ())]


def _check_fits(config: Config, fits: list[Fit], prior: Prior | None, warnings: list[str]) -> None:
    for fit in fits:
        source, count = fit.train.cohort.source, len(fit.train)
        if count < 2:
            raise InputError(f"{source}: {fit.name} has one scan to learn from, and needs at least two.")
        given = prior.given(fit.train.cohort) if prior else pd.DataFrame()
        if len(given.columns) and given.nunique().max() < 2:
            raise InputError(f"{source}: the prior is the same for every scan of {fit.name}. Choose one that varies.")
        if count < config.train.batch_size:
            warnings.append(f"{fit.name} has {count} scans, so its batch is that and not {config.train.batch_size}.")
