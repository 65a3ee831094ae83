"""Which models a study scores, which of them it stacks, and which it saves."""

from dataclasses import dataclass

from medkdu.errors import InputError, did_you_mean, listing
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
from medkdu.study.checks.seen import seen_targets
from medkdu.study.plan import Plan

# In a recipe it stands for the method, whichever that is.
_ENCODER = "encoder"


@dataclass(frozen=True)
class Lineup:
    """
    Attributes:
        stacked: The members of the stack, or none.
        saved: The model in `model/`. It is `best` until the training scans have chosen among the contenders.
        headline: The model that the report leads with.
        with_covariates: The model that is also scored together with the covariates, if any.
        judged: The models whose predictions for the training scans are needed.
        contenders: The models that `best` is chosen from, or none.
    """

    stacked: list[ModelId]
    saved: ModelId
    headline: ModelId
    with_covariates: ModelId | None
    judged: set[ModelId]
    contenders: list[ModelId]

    def members(self, model: ModelId) -> list[ModelId]:
        """Return the models that a combination is made of. Any other model has none."""
        if model.variant == Variant.COVARIATES:
            return [ModelId(model.base), DEMOGRAPHICS]
        if model == BEST:
            return self.contenders
        return self.stacked if model.base == STACK.base else []

    def leaves(self, model: ModelId) -> list[ModelId]:
        """Return the models with probes of their own that a model is made of."""
        members = self.members(model)
        return list(dict.fromkeys(leaf for member in members for leaf in self.leaves(member))) or [model]


def lineup_of(plan: Plan) -> Lineup:
    """Refuse a recipe that names a model which this study does not have."""
    settings = plan.config.eval
    single = single_models(plan)
    stacked = _stacked(plan, single)
    tuned = plan.model.with_variant(Variant.FINETUNED)
    contenders = _contenders(plan, single, stacked)

    saved = tuned if settings.finetune_epochs else plan.model
    if contenders:
        saved = BEST
    elif settings.save:
        choices = [*single, *([STACK] if stacked else [])]
        if settings.with_covariates:
            choices += [model.with_variant(Variant.COVARIATES) for model in choices if model != DEMOGRAPHICS]
        if settings.finetune_epochs:
            choices.append(tuned)
        saved = _named(plan, settings.save, choices, "eval.save")

    headline = plan.model if saved == tuned else saved
    with_covariates = None
    if settings.with_covariates:
        with_covariates = plan.model if contenders else ModelId(headline.base)
    if with_covariates and DEMOGRAPHICS in (with_covariates, *stacked):
        raise InputError("eval.with_covariates adds demographics to a model that has them already. Unset it.")
    judged = set(stacked)
    if with_covariates:
        judged |= {with_covariates, DEMOGRAPHICS, *contenders}
    if settings.brain_age:
        judged.update(contenders or [headline])
    # A probe's own inner folds cannot judge an encoder that learned their labels, or a combination or a choice.
    if plan.learns_from_labels or stacked or plan.candidates or settings.probe_views:
        judged.update(contenders)
    lineup = Lineup(stacked, saved, headline, with_covariates, judged, contenders)
    if PRIOR in lineup.leaves(saved):
        raise InputError(
            "eval.save: a prior is not stored in a form that takes new scans. Leave it out. To save a hub's model, "
            "give it as model.weights with train.epochs=0, and to save a table's features, as eval.features."
        )
    return lineup


def _contenders(plan: Plan, single: list[ModelId], stacked: list[ModelId]) -> list[ModelId]:
    """Return the models that take a scan alone, unless the recipe has settled what is saved."""
    settings = plan.config.eval
    if settings.save or settings.finetune_epochs or settings.adapt or learned_labels_elsewhere(plan):
        return []
    needs_more_than_a_scan = {PRIOR, FEATURES, DEMOGRAPHICS} - {plan.model}
    contenders = [model for model in single if model not in needs_more_than_a_scan]
    if stacked and needs_more_than_a_scan.isdisjoint(stacked):
        contenders.append(STACK)
    return contenders if len(contenders) > 1 else []


def learned_labels_elsewhere(plan: Plan) -> str | None:
    """Name what learned the training scans' labels outside this study, and so cannot be fitted without some."""
    start = plan.training.start
    if start and seen_targets(start.seen, plan.targets) and start.seen.same_images(plan.scans).any():
        return f'The encoder "{start.name}"'
    if not (plan.prior and plan.training.uses_prior and (plan.supervised or plan.config.prior.supervised)):
        return None
    subjects, pretrain = set(plan.cohort.subjects.tolist()), plan.pretrain
    if pretrain and (subjects & set(pretrain.cohort.subjects) or set(pretrain.digests) & set(plan.scans.digests)):
        return "The encoder, through pretrain_data,"
    behind_the_prior = plan.prior.source.seen(plan.fits[-1].train.cohort)
    if behind_the_prior.labels and subjects & behind_the_prior.subjects:
        return "The model behind the prior"
    return None


def single_models(plan: Plan) -> list[ModelId]:
    has_images = plan.scans.has_images
    is_scored = {
        SELECTED: bool(plan.candidates),
        INITIAL: plan.training.start is not None,
        RANDOM: has_images and plan.training.has_random_baseline,
        PRIOR: plan.prior is not None and not plan.prior.source.lacks(plan.cohort) and not plan.supervised,
        RAW: has_images,
        REGIONS: plan.regions is not None,
        FEATURES: plan.config.eval.has_features,
        DEMOGRAPHICS: True,
    }
    others = [model for model, scored in is_scored.items() if scored and not plan.skips(model)]
    return list(dict.fromkeys([plan.model, *others]))


def _stacked(plan: Plan, single: list[ModelId]) -> list[ModelId]:
    settings = plan.config.eval
    saves_it = settings.save is not None and ModelId.parse(settings.save.lower()).base == STACK.base
    if saves_it and settings.stack is False:
        raise InputError("eval.stack is false, and eval.save names the stack. Add eval.save=encoder.")
    if not settings.stack and not saves_it:
        return []
    if isinstance(settings.stack, tuple) and settings.stack:
        members = [_named(plan, name, single, "eval.stack") for name in settings.stack]
    else:
        # What was selected takes the place of the method.
        members = [SELECTED if plan.candidates else plan.model]
        members += [model for model in (INITIAL, RAW, REGIONS, FEATURES) if model in single and model != plan.model]
    members = list(dict.fromkeys(members))
    if len(members) < 2:
        other_way = " Or skip fewer baselines, or add eval.save=encoder." if settings.skip else ""
        names = listing(map(str, single), 20)
        raise InputError(f"eval.stack needs two models or more. Name them from: {names}.{other_way}")
    return members


def _named(plan: Plan, name: str, choices: list[ModelId], key: str) -> ModelId:
    names = {str(model): model for model in choices}
    wanted = name.strip().lower()
    if wanted.startswith(_ENCODER):
        wanted = plan.model.base + wanted.removeprefix(_ENCODER)
    if wanted not in names:
        raise InputError(
            f'{key}: "{name}" is no model of this study that can be used there.{did_you_mean(name, names)} '
            f"Choose from: {listing(names, 30)}."
        )
    return names[wanted]
