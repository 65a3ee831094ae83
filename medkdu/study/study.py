"""A study, read and checked: its data, its encoders, and the models that it scores."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from medkdu import plugins
from medkdu.cohort.audit import seen_targets
from medkdu.cohort.confounders import find_confounds
from medkdu.cohort.labelled import LabelledCohort, is_simulated
from medkdu.data.cohort import Cohort
from medkdu.errors import InputError, Problem, did_you_mean, listing
from medkdu.evaluation.cross_validation import ModelChoices, has_neighbours
from medkdu.evaluation.model_ids import (
    BEST,
    DEMOGRAPHICS,
    FEATURES,
    INITIAL,
    PRIOR,
    RANDOM,
    RAW,
    REGIONS,
    SELECTED,
    STACK,
    ModelId,
    Variant,
)
from medkdu.evaluation.records import Confound
from medkdu.evaluation.splits import Split
from medkdu.files import read_json
from medkdu.recipe.schema import Config
from medkdu.runs.folder import RunFolder
from medkdu.study.fits import Fit
from medkdu.study.initial_weights import InitialWeights
from medkdu.study.pretraining import Pretraining
from medkdu.study.prior import StudyPrior

# In a recipe it stands for the method, whichever that is.
_ENCODER = "encoder"


@dataclass(frozen=True)
class Study:
    """What `build_study` gives. With no targets, it only pretrains.

    Attributes:
        config: The recipe, with what only the table could say filled in.
        pretraining: None for a study of a table alone.
        regions: Each scan's regional volumes, if they are a baseline.
        shared_sites: Held-out sites whose unlabelled scans the encoder or the prior has seen.
        candidates: What `select` lists.
    """

    config: Config
    data: LabelledCohort
    pretraining: Pretraining | None
    regions: np.ndarray | None
    shared_sites: list[str]
    warnings: list[str]
    candidates: list["Candidate"] = field(default_factory=list)

    @property
    def model(self) -> ModelId:
        """The model that the study is about."""
        return ModelId(self.pretraining.method.name) if self.pretraining else FEATURES

    @property
    def label(self) -> str:
        """What a sentence calls that model."""
        return self.pretraining.method.label if self.pretraining else "the model on the table's features"

    @cached_property
    def baselines(self) -> list[ModelId]:
        """The other models that have probes of their own, in the order of the tables."""
        config, pretraining = self.config, self.pretraining
        is_possible = {}
        if pretraining:
            prior = pretraining.prior
            is_possible = {
                INITIAL: pretraining.start is not None,
                # A network that was handed over with its weights cannot be drawn anew.
                RANDOM: not plugins.is_built_network(config.model.encoder),
                PRIOR: prior is not None and not prior.source.lacks(self.data.cohort),
                RAW: True,
                REGIONS: self.regions is not None,
            }
        is_possible |= {FEATURES: config.eval.has_features, DEMOGRAPHICS: True}
        possible = [model for model, applies in is_possible.items() if applies and model != self.model]
        return [model for model in possible if str(model) not in config.eval.skip]

    @property
    def saves_the_fold(self) -> bool:
        """Whether the saved model takes the one fold's probes. Only linear ones are kept when an evaluation resumes."""
        are_linear = all(each.config.eval.probe == "linear" for each in self.with_candidates)
        return self.data.design.protocol == "split" and are_linear

    @property
    def fits(self) -> list[Fit]:
        return self.pretraining.fits if self.pretraining else []

    @property
    def start(self) -> InitialWeights | None:
        return self.pretraining.start if self.pretraining else None

    @property
    def prior(self) -> StudyPrior | None:
        return self.pretraining.prior if self.pretraining else None

    @property
    def has_frozen_prior(self) -> bool:
        """Whether the prior is a published network as it is. Only that joins the stack and the contenders unasked."""
        return self.prior is not None and self.prior.is_frozen

    @property
    def cohorts(self) -> list[Cohort]:
        """The one that is scored, and then any that is only pretrained on."""
        return [scans.cohort for scans in self.pretraining.all_scans] if self.pretraining else [self.data.cohort]

    @property
    def faults(self) -> list[Problem]:
        """Why rows were left out."""
        return list(dict.fromkeys(fault for cohort in self.cohorts for fault in cohort.faults))

    @property
    def simulated(self) -> bool:
        return any(map(is_simulated, self.cohorts)) or bool(self.start and self.start.simulated)

    @cached_property
    def confounds(self) -> list[Confound]:
        return find_confounds(self.data)

    @property
    def with_candidates(self) -> list["Study"]:
        return [self, *(candidate.study for candidate in self.candidates)]

    def finalists(self, run: RunFolder, split: Split) -> list["Candidate"]:
        """Return the candidates that a split chooses among. Until its trials are held, the first ones stand in."""
        settings = self.config.eval
        if not settings.trial_epochs:
            return self.candidates
        if not run.finalists(split.name).exists():
            return self.candidates[: settings.finalists]
        numbers = read_json(run.finalists(split.name))["candidates"]
        return [candidate for candidate in self.candidates if candidate.number in numbers]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One combination of the values under `select`. `trial` is the same with `eval.trial_epochs`, if that is set."""

    number: int
    name: str
    study: Study
    trial: Study | None

    def folder(self, run: RunFolder) -> RunFolder:
        return run.candidate(str(self.number))

    def trial_folder(self, run: RunFolder) -> RunFolder:
        return run.candidate(f"{self.number}-trial")


def model_choices(study: Study) -> ModelChoices:
    """Return what the recipe stacks, compares and saves. Refuse it if it names a model that the study does not have."""
    settings = study.config.eval
    single = _single_models(study)
    stacked = _stacked(study, single)
    tuned = study.model.with_variant(Variant.FINETUNED)
    contenders = _contenders(study, single, stacked)

    saved = tuned if settings.finetune_epochs else study.model
    if contenders:
        saved = BEST
    elif settings.save:
        saved = _named(study, settings.save, _savable(study, single, stacked), "eval.save")
    headline = saved.with_variant(None) if saved.variant == Variant.FINETUNED else saved

    with_covariates = None
    if settings.with_covariates:
        with_covariates = study.model if contenders else ModelId(headline.base)
    if with_covariates and DEMOGRAPHICS in (with_covariates, *stacked):
        raise InputError("eval.with_covariates adds demographics to a model that has them already. Unset it.")

    judged = set(stacked)
    if with_covariates:
        judged |= {with_covariates, DEMOGRAPHICS, *contenders}
    if settings.brain_age:
        judged.update(contenders or [headline])
    # A probe's own inner folds cannot judge an encoder that learned their labels, or a combination or a choice.
    learns_from_labels = study.pretraining and study.pretraining.learns_from_labels
    if learns_from_labels or stacked or study.candidates or settings.probe_views:
        judged.update(contenders)

    choices = ModelChoices(stacked, saved, headline, with_covariates, judged, contenders)
    saves_the_prior = PRIOR in choices.leaves(choices.saved_probes)
    if study.prior and saves_the_prior and not study.prior.takes_new_scans(study.data.design.protocol):
        raise InputError(
            "eval.save: this prior needs more than a prepared scan, so a saved model cannot hold it. Give a hub's "
            "model as prior.kind=frozen, a table's columns as eval.features, and an atlas as eval.regions. Unset "
            "prior.with_columns, and prior.remove unless it is the site and sites are left out."
        )
    return choices


def _savable(study: Study, single: list[ModelId], stacked: list[ModelId]) -> list[ModelId]:
    """Return the models that `eval.save` may name."""
    settings = study.config.eval
    models = [*single, *([STACK] if stacked else [])]
    if settings.with_covariates:
        models += [model.with_variant(Variant.COVARIATES) for model in models if model != DEMOGRAPHICS]
    if settings.finetune_epochs:
        models.append(study.model.with_variant(Variant.FINETUNED))
    # With fewer labels, each draw selects a candidate of its own, and there are no gaps of brain age.
    if not (study.candidates or settings.brain_age):
        models += [model.with_budget(budget) for model in models for budget in settings.label_budgets]
    if all(map(has_neighbours, study.data.targets)):
        models.append(study.model.with_variant(Variant.KNN))
    return models


def learned_labels_elsewhere(study: Study) -> str | None:
    """Name what learned the training scans' labels outside this study, and so cannot be fitted without some."""
    data, start, pretraining = study.data, study.start, study.pretraining
    if start and seen_targets(start.seen, data.targets) and start.seen.same_images(data.digests).any():
        return f'The encoder "{start.name}"'
    if not (pretraining and pretraining.prior and pretraining.has_labelled_prior):
        return None
    subjects, separate = set(data.cohort.subjects.tolist()), pretraining.separate
    if separate and (subjects & set(separate.cohort.subjects) or set(separate.digests) & set(data.digests)):
        return "The encoder, through pretrain_data,"
    behind_the_prior = pretraining.prior.source.seen(pretraining.fits[-1].train.cohort)
    if behind_the_prior.labels and subjects & behind_the_prior.subjects:
        return "The model behind the prior"
    return None


def _single_models(study: Study) -> list[ModelId]:
    """Return the models that are no combination, and that predict every target."""
    models = [study.model, *([SELECTED] if study.candidates else []), *study.baselines]
    prior_holds_a_target = study.prior and study.prior.supervised
    return [model for model in models if not (model == PRIOR and prior_holds_a_target)]


def _contenders(study: Study, single: list[ModelId], stacked: list[ModelId]) -> list[ModelId]:
    """Return the models that take a scan alone, unless the recipe has settled what is saved."""
    settings = study.config.eval
    if settings.save or settings.finetune_epochs or settings.adapt or learned_labels_elsewhere(study):
        return []
    needs_more_than_a_scan = {FEATURES, DEMOGRAPHICS} - {study.model}
    if not study.has_frozen_prior:
        needs_more_than_a_scan.add(PRIOR)
    contenders = [model for model in single if model not in needs_more_than_a_scan]
    if stacked and needs_more_than_a_scan.isdisjoint(stacked):
        contenders.append(STACK)
    return contenders if len(contenders) > 1 else []


def _stacked(study: Study, single: list[ModelId]) -> list[ModelId]:
    settings = study.config.eval
    saves_it = settings.save is not None and ModelId.parse(settings.save.lower()).base == STACK.base
    if saves_it and settings.stack is False:
        raise InputError("eval.stack is false, and eval.save names the stack. Add eval.save=encoder.")
    if not settings.stack and not saves_it:
        return []
    if isinstance(settings.stack, tuple) and settings.stack:
        members = [_named(study, name, single, "eval.stack") for name in settings.stack]
    else:
        # What was selected takes the place of the method.
        members = [SELECTED if study.candidates else study.model]
        before_pretraining = INITIAL if study.start else RANDOM
        others = (before_pretraining, *([PRIOR] if study.has_frozen_prior else []), RAW, REGIONS, FEATURES)
        members += [model for model in others if model in study.baselines]
        # Few labels favour the first member, and on volumes no encoder is as safe a bet as the linear model.
        if study.config.traits.is_volume and RAW in members:
            members.remove(RAW)
            members.insert(0, RAW)
    members = list(dict.fromkeys(members))
    if len(members) < 2:
        other_way = " Or skip fewer baselines, or add eval.save=encoder." if settings.skip else ""
        names = listing(map(str, single), 20)
        raise InputError(f"eval.stack needs two models or more. Name them from: {names}.{other_way}")
    return members


def _named(study: Study, name: str, known: list[ModelId], key: str) -> ModelId:
    names = {str(model): model for model in known}
    wanted = name.strip().lower()
    if wanted.startswith(_ENCODER):
        wanted = study.model.base + wanted.removeprefix(_ENCODER)
    if wanted not in names:
        raise InputError(
            f'{key}: "{name}" is no model of this study that can be used there.{did_you_mean(name, names)} '
            f"Choose from: {listing(names, 30)}."
        )
    return names[wanted]
