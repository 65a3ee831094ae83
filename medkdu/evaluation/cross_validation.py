"""Fits every model on a split, and gathers the held-out predictions of all folds.

The saved model is fitted by the same `fit_models`, on the split that trains on all scans.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from medkdu.evaluation.feature_source import FeatureSource
from medkdu.evaluation.linear_models import take_rows
from medkdu.evaluation.metrics import Merit, Target
from medkdu.evaluation.model_ids import BEST, DEMOGRAPHICS, SELECTED, STACK, ModelId, Variant
from medkdu.evaluation.nonlinear_probes import knn_probe
from medkdu.evaluation.outcomes import Outcome, cached_outcomes
from medkdu.evaluation.probes import Probe
from medkdu.evaluation.scores import Predictions
from medkdu.evaluation.splits import ALL_LABELS, Draw, Split
from medkdu.evaluation.stacking import fit_stack

# The order of the models in every table. Within a group they keep the order of their sources.
_TABLE_ORDER = ("single", "chosen", Variant.ADAPTED, Variant.COVARIATES, "demographics", Variant.KNN, Variant.FINETUNED)


@dataclass(frozen=True)
class ModelChoices:
    """Which of a study's models are combined, compared and saved.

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

    @property
    def saves_fine_tuned(self) -> bool:
        return self.saved.variant == Variant.FINETUNED

    @property
    def saved_probes(self) -> ModelId:
        """The model whose linear probes are fitted for saving, whatever its labels. Fine-tuning starts from those."""
        is_linear = self.saved.variant not in (Variant.FINETUNED, Variant.KNN)
        return ModelId(self.saved.base, self.saved.variant if is_linear else None)

    @property
    def saved_draw(self) -> Draw:
        """The labels that the saved model gets."""
        return Draw(self.saved.budget, 0)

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


@dataclass(frozen=True)
class FittedModels:
    """Every model, fitted on one split.

    Attributes:
        candidate: The number of the candidate of `select` that did best with all labels.
        winner: The contender that the training scans showed to be best.
    """

    outcomes: list[Outcome]
    candidate: int | None = None
    winner: ModelId | None = None

    def outcome(self, target: str, model: ModelId) -> Outcome:
        return next(each for each in self.outcomes if (each.target, each.model) == (target, model))


def fit_models(
    sources: Sequence[FeatureSource],
    candidates: Mapping[int, FeatureSource],
    choices: ModelChoices,
    targets: Sequence[Target],
    draws: Mapping[Draw, Split],
    cache: Path | None = None,
    after_source: Callable[[], object] = lambda: None,
) -> FittedModels:
    """Fit each source's probes, choose a candidate, combine the models, and choose the best. No held-out scan counts.

    Args:
        candidates: The sources of which one becomes the model `selected`, by their numbers.
        draws: The split for each draw of the labels, `ALL_LABELS` among them.
        cache: A folder that keeps each source's outcomes, so that an evaluation resumes.
        after_source: It is called when each source's probes are fitted.
    """
    split = draws[ALL_LABELS]
    outcomes = []
    for number, source in enumerate(sources):
        fit = partial(source.fit, split, draws, is_judged=source.model in choices.judged)
        outcomes += cached_outcomes(cache, f"{number}-{source.model}", fit)
        after_source()
    candidate = None
    if candidates:
        selected, candidate = _select(candidates, targets, draws, cache)
        outcomes += selected
    if choices.stacked:
        outcomes += _combinations(STACK, choices, targets, draws, outcomes)
    if choices.with_covariates:
        model = choices.with_covariates.with_variant(Variant.COVARIATES)
        outcomes += _combinations(model, choices, targets, draws, outcomes)
    if not choices.contenders:
        return FittedModels(outcomes, candidate)
    winner = best_model(choices, targets, outcomes, split)
    outcomes += [replace(each, model=BEST, probe=None) for each in outcomes if each.model == winner]
    if choices.with_covariates:
        model = BEST.with_variant(Variant.COVARIATES)
        outcomes += _combinations(model, choices, targets, {ALL_LABELS: split}, outcomes)
    return FittedModels(outcomes, candidate, winner)


def _select(
    candidates: Mapping[int, FeatureSource], targets: Sequence[Target], draws: Mapping[Draw, Split], cache: Path | None
) -> tuple[list[Outcome], int]:
    """Return the outcomes of each draw's best candidate, and the number of the one that is best with all labels.

    One candidate serves all targets, and the first wins a tie.
    """
    best: dict[Draw, tuple[tuple[float, float], int, list[Outcome]]] = {}
    for number, source in candidates.items():
        fit = partial(source.fit, draws[ALL_LABELS], draws, is_judged=True)
        outcomes = cached_outcomes(cache, f"candidate-{number}", fit)
        for draw, with_labels in draws.items():
            own = [each for each in outcomes if (each.model.budget, each.draw) == draw]
            merit = inner_merit(targets, own, with_labels)
            if draw not in best or merit > best[draw][0]:
                best[draw] = merit, number, own
    return [outcome for _, _, own in best.values() for outcome in own], best[ALL_LABELS][1]


def _combinations(
    model: ModelId,
    choices: ModelChoices,
    targets: Sequence[Target],
    draws: Mapping[Draw, Split],
    outcomes: Sequence[Outcome],
) -> list[Outcome]:
    """Return the outcomes of a model that is a weighted sum of others, wherever those are among `outcomes`."""
    known = {(outcome.target, outcome.model, outcome.draw): outcome for outcome in outcomes}
    combined = []
    for draw, with_labels in draws.items():
        for target in targets:
            keys = [(target.name, member.with_budget(draw.budget), draw.number) for member in choices.members(model)]
            if all(key in known for key in keys):
                members = [known[key] for key in keys]
                combined.append(_combine(model.with_budget(draw.budget), members, target, with_labels))
    return combined


def _combine(model: ModelId, members: Sequence[Outcome], target: Target, with_labels: Split) -> Outcome:
    inner = [member.inner for member in members if member.inner is not None]
    parts = with_labels.weighing_folds(target)
    known = target.known[with_labels.train]
    rows = with_labels.train & target.known
    stack = fit_stack(
        [each[known] for each in inner],
        target.values[rows],
        parts[known],
        with_labels.sites[rows],
        target.metrics[0],
        are_independent=model.variant == Variant.COVARIATES,
    )
    own_inner = np.full_like(inner[0], np.nan)
    own_inner[parts >= 0] = stack.decide([each[parts >= 0] for each in inner])
    predicted = stack.decide([member.predicted for member in members])
    return Outcome(target.name, model, members[0].draw, predicted, None, stack.threshold, own_inner, stack)


def best_model(choices: ModelChoices, targets: Sequence[Target], outcomes: Sequence[Outcome], split: Split) -> ModelId:
    """Return the contender that did best in the inner folds. One serves all targets, and the first wins a tie."""
    by_model = [[each for each in outcomes if each.model == model] for model in choices.contenders]
    if choices.judged.issuperset(choices.contenders):
        merits = [inner_merit(targets, own, split) for own in by_model]
    else:
        merits = _merits_of_probes(by_model)
    return choices.contenders[merits.index(max(merits))]


def inner_merit(targets: Sequence[Target], outcomes: Sequence[Outcome], with_labels: Split) -> tuple[float, float]:
    """Add up the targets' `Merit` for each scan, by one model's inner predictions."""
    total = np.zeros(2)
    inner = {outcome.target: outcome.inner for outcome in outcomes if outcome.inner is not None}
    for target in targets:
        known = target.known[with_labels.train]
        rows = with_labels.train & target.known
        merit = Merit(target.values[rows], with_labels.sites[rows], target.metrics[0])
        parts = with_labels.weighing_folds(target)[known]
        tried = parts[parts >= 0]
        for part in np.unique(tried):
            total += np.array(merit(parts == part, inner[target.name][known][parts == part])) / len(tried)
    skill, fit = total.round(9).tolist()
    return skill, fit


def _merits_of_probes(models: list[list[Outcome]]) -> list[tuple[float, float]]:
    """Compare models by the inner folds that chose their penalties, which costs no further fit."""
    totals = np.zeros((len(models), 2))
    for of_one_target in zip(*models, strict=True):
        by_fold = [outcome.merits for outcome in of_one_target]
        # Wide features are tried on the first folds alone.
        shared_folds = min(map(len, by_fold))
        totals += [merits[:shared_folds].sum(0) for merits in by_fold]
    return [(skill, fit) for skill, fit in totals.round(9).tolist()]


def has_neighbours(target: Target) -> bool:
    """Return whether the nearest neighbours' vote is scored. It is where accuracy alone counts, as in a benchmark."""
    return target.metrics == ("accuracy",)


def fit_neighbours(features: np.ndarray, split: Split, target: Target) -> Probe:
    labelled = split.only(target.known)
    rows = labelled.train
    to_calibrate_by = labelled.inner()[0].held_out[rows]
    return knn_probe(take_rows(features, rows), target.values[rows], len(target.classes), to_calibrate_by)


def neighbours_vote(source: FeatureSource, split: Split) -> Iterator[Outcome]:
    """Yield the nearest neighbours' vote on each target that has one."""
    for target in filter(has_neighbours, source.targets):
        features = source.adjusted(split).values
        predicted = fit_neighbours(features, split, target).decide(features[split.held_out])
        yield Outcome(target.name, source.model.with_variant(Variant.KNN), 0, predicted)


@dataclass
class CrossValidation:
    """The held-out predictions of all folds, and what each fold chose.

    Attributes:
        folds: The fold of each scan that is tested.
        thresholds: Target -> fold -> the headline model's threshold.
        stack_weights: Target -> fold -> each member's share of the stack's weight.
        candidates: Fold -> the number of the candidate that was chosen with all labels.
        winners: Fold -> the contender that its training scans showed to be best.
    """

    choices: ModelChoices
    folds: np.ndarray
    predictions: Predictions
    thresholds: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    stack_weights: dict[str, dict[str, dict[str, float]]] = field(default_factory=lambda: defaultdict(dict))
    candidates: dict[int, int] = field(default_factory=dict)
    winners: dict[int, ModelId] = field(default_factory=dict)

    def add(self, fold: int, fitted: FittedModels) -> None:
        """Take in one fold's models."""
        if fitted.candidate is not None:
            self.candidates[fold] = fitted.candidate
        if fitted.winner is not None:
            self.winners[fold] = fitted.winner
        for outcome in sorted(fitted.outcomes, key=_place_in_tables):
            draws = self.predictions[outcome.target].setdefault(outcome.model, [])
            if len(draws) == outcome.draw:
                draws.append(np.full((len(self.folds), *outcome.predicted.shape[1:]), np.nan))
            draws[outcome.draw][self.folds == fold] = outcome.predicted
            if outcome.model == self.choices.headline and outcome.draw == 0:
                self.thresholds[outcome.target][fold] = outcome.threshold
            if outcome.model == STACK and outcome.stack:
                shares = (outcome.stack.weights / outcome.stack.weights.sum()).tolist()
                names = map(str, self.choices.stacked)
                self.stack_weights[outcome.target][str(fold)] = dict(zip(names, shares, strict=True))

    def set_saved(self, saved: ModelId) -> None:
        """Record which contender is saved.

        Where every fold chose it too, `best` is that model and goes. Otherwise only `best` counts the cost of choosing.
        """
        winners = list(dict.fromkeys([saved, *self.winners.values()]))
        is_unanimous = len(winners) == 1
        self.choices = replace(self.choices, saved=saved, headline=saved if is_unanimous else BEST, contenders=winners)
        if not is_unanimous:
            return
        for models in self.predictions.values():
            del models[BEST]
            with_covariates = models.pop(BEST.with_variant(Variant.COVARIATES), None)
            if with_covariates:
                models[saved.with_variant(Variant.COVARIATES)] = with_covariates


def _place_in_tables(outcome: Outcome) -> tuple[float, int, int]:
    model = outcome.model
    if model.variant:
        group: str = model.variant
    elif model.base in (BEST.base, SELECTED.base, STACK.base):
        group = "chosen"
    elif model.base == DEMOGRAPHICS.base:
        group = "demographics"
    else:
        group = "single"
    return 0 if model.has_all_labels else model.budget, outcome.draw, _TABLE_ORDER.index(group)
