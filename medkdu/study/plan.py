"""Reads and checks everything that a study needs, before any training."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from medkdu.config.schema import Config
from medkdu.data.augmentation import Augmentation
from medkdu.data.cache import prepare
from medkdu.data.cohort import Cohort
from medkdu.data.modality import Modality
from medkdu.data.scans import Scans
from medkdu.data.spelling import header_key
from medkdu.errors import InputError
from medkdu.evaluation.targets import Target
from medkdu.methods import METHODS
from medkdu.models.encoders import check_shape
from medkdu.priors import PRIORS, Prior
from medkdu.priors.refine import nuisance
from medkdu.study import audit
from medkdu.study.design import Design, make_design
from medkdu.study.folder import check_cache
from medkdu.study.modalities import modality_named
from medkdu.study.scorable import check_target
from medkdu.study.targets import read_targets
from medkdu.training import world
from medkdu.training.hardware import choose_hardware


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
    design: Design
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
        return self.design.folds

    @cached_property
    def tested(self) -> Cohort:
        return self.cohort.take(self.design.tested)

    @cached_property
    def tested_targets(self) -> list[Target]:
        return [target.scored(self.design.tested) for target in self.targets]

    @property
    def simulated(self) -> bool:
        cohorts = [scans.cohort for scans in (self.scans, self.pretrain) if scans]
        marks = [c.text("simulated", "").str.casefold() for c in cohorts if c.has("simulated")]
        return any(c.data.simulated for c in cohorts) or any(m.isin(["yes", "true", "1"]).any() for m in marks)

    @cached_property
    def fingerprint(self) -> str:
        """Of everything that the run reads from its data, whatever the paths and the order of rows."""
        parts: list[object] = [self.folds, self.covariates, self.prior and self.prior.identity()]
        for target in (*self.targets, *self.tested_targets):
            parts += [target.classes, target.values]
        for scans in filter(None, (self.scans, self.pretrain)):
            parts += [scans.cohort.samples[["id", "subject", "site"]], scans.digests]
            if self.prior:
                parts += [self.prior.given(scans.cohort), nuisance(scans, self.config.prior.remove)]
        return digest(*parts)


def digest(*parts: object) -> str:
    """Of tables, arrays and anything that JSON can hold. The case of text does not count."""
    found = hashlib.sha256()
    for part in parts:
        for piece in [column.to_numpy() for _, column in part.items()] if isinstance(part, pd.DataFrame) else [part]:
            if isinstance(piece, np.ndarray) and piece.dtype != object:
                found.update(
                    np.where(piece == piece, piece, np.nan).tobytes() if piece.dtype.kind == "f" else piece.tobytes()
                )
            else:
                found.update(json.dumps(piece, default=list).casefold().encode())
    return found.hexdigest()


def make_plan(config: Config) -> Plan:
    """The cheap checks come first, so that a typing error does not wait for the cache."""
    if not config.data.given and not config.data.download:
        raise InputError("The recipe names no data. Add data.root=FOLDER, the folder with the scans and table.")
    check_cache(config)
    modality = modality_named(config.modality)
    choose_hardware(config.train)
    warnings = check_shape(config.model, config.image.shape)
    if config.method in METHODS and config.train.views < METHODS[config.method].least_views:
        raise InputError(f"method={config.method} compares views with each other. Set train.views to 2 or more.")
    augmentation = modality.augmentation(config)

    cohort, design = make_design(config, modality.load_cohort("data", config))
    targets = read_targets(config, cohort, modality.benchmark, warnings)
    for target in targets:
        warnings += check_target(target, cohort, design)
    covariates = _covariates(config, cohort, targets, warnings)

    cohorts: list[Cohort] = [cohort]
    shared_sites: list[str] = []
    if config.pretrain_data.given and config.method == "supervised":
        warnings.append(
            "Supervised training needs the targets, so it uses each fold's training scans, not pretrain_data."
        )
    elif config.pretrain_data.given or config.pretrain_data.download:
        cohorts.append(modality.load_cohort("pretrain_data", config))
        shared_sites, doubts = audit.check_separate(
            cohort.take(design.tested), cohorts[1], design.protocol == "sites", config.eval.allow_shared_sites
        )
        warnings += doubts
    prior = PRIORS[config.prior.kind](config, cohorts) if config.prior.kind != "none" else None

    prepared = [prepare(each, modality, config) for each in cohorts]
    warnings += [warning for each in prepared for warning in each.cohort.warnings]
    warnings += audit.check_distinct_images(prepared, design.folds, modality.benchmark)
    scans, pretrain = prepared[0], prepared[1] if len(prepared) > 1 else None
    fits = _fits(config, scans, pretrain, design, targets)
    warnings += _check_sizes(config, fits)
    supervised: list[str] = []
    if prior:
        supervised, seen_sites = _audit_prior(config, prior, cohort, design, fits, targets)
        shared_sites = sorted({*shared_sites, *seen_sites})
        _check_removed(config, prepared, targets)
        warnings += prior.warnings
        if problem := prior.lacks(cohort):
            warnings.append(f"{problem} So the prior is not scored alone.")

    return Plan(
        config=config.model_copy(update={each.section: each.data for each in cohorts}),
        modality=modality,
        augmentation=augmentation,
        scans=scans,
        pretrain=pretrain,
        targets=targets,
        covariates=covariates,
        design=design,
        prior=prior,
        fits=fits,
        supervised=supervised,
        shared_sites=shared_sites,
        warnings=warnings,
    )


def _covariates(config: Config, cohort: Cohort, targets: list[Target], warnings: list[str]) -> pd.DataFrame:
    names = config.eval.covariates
    if names is None:
        names = tuple(filter(cohort.has, ("age", "sex" if cohort.has("sex") else "gender")))
    for target in targets:
        if config.modality != "natural" and all(header_key(name) == header_key(target.name) for name in names):
            warnings.append(
                f'There is no covariate beside "{target.name}", so its demographics baseline is a constant. '
                "Name some with eval.covariates."
            )
    return cohort.attributes(names, "eval.covariates")


def _audit_prior(
    config: Config, prior: Prior, cohort: Cohort, design: Design, fits: list[Fit], targets: list[Target]
) -> tuple[list[str], list[str]]:
    """The targets that the prior contains, and the held-out sites that it has seen, if the recipe allows them."""
    labels: set[str] = set()
    sites = []
    for fit in fits:
        train = fit.train.cohort
        if problem := prior.lacks(train):
            raise InputError(f"{problem} The prior is needed for every scan that is trained on.")
        if (seen := prior.seen(train)).subjects:
            held_out = cohort.take(np.isin(design.folds, fit.folds))
            audit.check_prior_subjects(seen.subjects, held_out, config.prior.path)
            sites += audit.check_prior_sites(seen.sites, held_out, config) if design.protocol == "sites" else []
            labels.update(map(header_key, seen.labels))
        given = prior.given(train)
        if len(given.columns) and not any(column.nunique() > 1 for _, column in given.items()):
            raise InputError(
                f"{train.source}: the prior is the same for every scan of {fit.name}. Choose one that varies."
            )
    leaks = {x.name: "model" for x in targets if header_key(x.name) in labels}
    leaks |= audit.targets_in_prior(prior.given(cohort), targets)
    for target, part in leaks.items():
        if not config.prior.supervised:
            raise InputError(
                f'The prior\'s {part} gives away the target "{target}". Take it out of the prior, or '
                "set prior.supervised=true to pretrain with labels and have the report say so."
            )
    return list(leaks), sites


def _check_removed(config: Config, prepared: list[Scans], targets: list[Target]) -> None:
    """A held-out row's prior would carry minus its own label, had that been regressed out."""
    removed = [nuisance(scans, config.prior.remove) for scans in prepared][0]  # noqa: RUF015
    for target, part in audit.targets_in_prior(removed, targets).items():
        raise InputError(f'prior.remove: the {part} gives away the target "{target}". Take it out of that list.')


def _fits(config: Config, scans: Scans, pretrain: Scans | None, design: Design, targets: list[Target]) -> list[Fit]:
    numbers = np.unique(design.folds[design.tested]).tolist()
    if pretrain:
        return [Fit("pretrain", pretrain, tuple(numbers))]
    usable = np.any([x.known for x in targets], axis=0) | (config.method != "supervised")
    if design.protocol == "split":
        return [Fit("train", scans.take(usable & ~design.tested), (0,))]
    whole = Fit("all-sites" if design.protocol == "sites" else "all", scans.take(usable), ())
    return [*(Fit(f"fold-{n}", scans.take(usable & (design.folds != n)), (n,)) for n in numbers), whole]


def _check_sizes(config: Config, fits: list[Fit]) -> Iterator[str]:
    for fit in fits:
        source, count = fit.train.cohort.source, len(fit.train)
        if count < 2:
            raise InputError(f"{source}: {fit.name} has one scan to learn from, and needs at least two.")
        smallest = min(count, config.train.batch_size, config.prior.batch_size or count)
        if smallest < 2 * world.size():
            raise InputError(
                f"A batch of {smallest} is too small for {world.size()} processes. Each needs two samples."
            )
        if count < config.train.batch_size:
            yield f"{fit.name} has {count} scans, so its batch is that and not {config.train.batch_size}."
