"""Out-of-fold predictions of the method and of every other model, on the same folds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from medkdu.console import say
from medkdu.evaluation.linear_models import take_rows
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import BEST, DEMOGRAPHICS, SELECTED, STACK, ModelId, Variant, budget_suffix
from medkdu.evaluation.nonlinear_probes import knn_log_odds
from medkdu.evaluation.scores import SCORING, Predictions
from medkdu.study import stages
from medkdu.study.best import best_model
from medkdu.study.brain_age import fold_gaps
from medkdu.study.combining import combinations
from medkdu.study.feature_sources import FeatureSource, all_sources
from medkdu.study.finetune import fine_tune
from medkdu.study.fitting import probe_source, probed_features
from medkdu.study.folder import RunFolder
from medkdu.study.labels import ALL_LABELS, Draw, label_draws, labelled
from medkdu.study.lineup import Lineup, lineup_of
from medkdu.study.outcomes import Outcome, stored_outcomes
from medkdu.study.plan import Candidate, Plan
from medkdu.study.probing import save_probes
from medkdu.study.raw import Pixels, Voxels
from medkdu.study.selection import Keeper, choose
from medkdu.study.splits import Split
from medkdu.training import embedding


@dataclass
class Evaluation:
    """
    Attributes:
        lineup: With the choice of the saved model made.
        thresholds: Target -> fold -> the headline model's threshold.
        stack_weights: Target -> fold -> each member's share of the stack's weight.
        choices: Fold -> the candidate that was chosen with all labels.
        winners: Fold -> the contender that its training scans showed to be best.
        gaps: Each fold's brain-age gaps.
    """

    predictions: Predictions
    lineup: Lineup
    thresholds: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    stack_weights: dict[str, dict[str, dict[str, float]]] = field(default_factory=lambda: defaultdict(dict))
    choices: dict[int, Candidate] = field(default_factory=dict)
    winners: dict[int, ModelId] = field(default_factory=dict)
    gaps: list[pd.DataFrame] = field(default_factory=list)


def cross_validate(plan: Plan, run: RunFolder, raw: Pixels | Voxels | None) -> Evaluation:
    """Fit and score every model in every fold, from the embeddings and priors in the run's store."""
    sources = all_sources(plan, run, raw)
    lineup = lineup_of(plan)
    evaluation = Evaluation({target.name: {} for target in plan.targets}, lineup)
    for fold in np.unique(plan.units.folds).tolist():
        say(f"Fitting probes and baselines, without {plan.design.held_out(fold)}")
        split = plan.split(fold)
        outcomes, chosen = _fold_outcomes(plan, run, lineup, sources, split)
        if lineup.contenders:
            winner = evaluation.winners[fold] = best_model(plan, lineup, outcomes, split)
            outcomes += [replace(each, model=BEST, probe=None) for each in outcomes if each.model == winner]
            if lineup.with_covariates:
                of_the_winner = replace(lineup, stacked=[], with_covariates=BEST)
                outcomes += combinations(of_the_winner, plan.targets, {ALL_LABELS: split}, outcomes)
        for outcome in sorted(outcomes, key=_place_in_tables):
            _record(evaluation, plan, lineup, fold, outcome)
        if chosen:
            evaluation.choices[fold] = chosen
        if plan.config.eval.brain_age:
            evaluation.gaps.append(fold_gaps(plan, split, lineup.headline, outcomes))
        first_draws = [each for each in outcomes if each.draw == 0]
        linear = {f"{x.target}/{x.model}": x.probe for x in first_draws if x.probe and not x.probe.feature_map}
        save_probes(run.probes(fold), linear)
    if lineup.contenders:
        _settle_best(evaluation, _winner_on_all_scans(plan, run, sources, evaluation))
    return evaluation


def _winner_on_all_scans(plan: Plan, run: RunFolder, sources: list[FeatureSource], evaluation: Evaluation) -> ModelId:
    if plan.design.protocol == "split":  # its one fold trains on the saved model's scans
        return evaluation.winners[0]
    say("Choosing the model to save")
    lineup, split = evaluation.lineup, plan.final_split()
    contending = [source for source in sources if source.model in lineup.contenders]
    outcomes, _ = _probed_and_combined(plan, run, lineup, contending, split, {ALL_LABELS: split})
    return best_model(plan, lineup, outcomes, split)


def _settle_best(evaluation: Evaluation, saved: ModelId) -> None:
    """Where every fold chose the saved model, `best` is that one. Otherwise only `best` counts the cost of choosing."""
    winners = list(dict.fromkeys([saved, *evaluation.winners.values()]))
    is_unanimous = len(winners) == 1
    headline = saved if is_unanimous else BEST
    evaluation.lineup = replace(evaluation.lineup, saved=saved, headline=headline, contenders=winners)
    if is_unanimous:
        for models in evaluation.predictions.values():
            del models[BEST]
            with_covariates = models.pop(BEST.with_variant(Variant.COVARIATES), None)
            if with_covariates:
                models[saved.with_variant(Variant.COVARIATES)] = with_covariates


def _record(evaluation: Evaluation, plan: Plan, lineup: Lineup, fold: int, outcome: Outcome) -> None:
    draws = evaluation.predictions[outcome.target].setdefault(outcome.model, [])
    if len(draws) == outcome.draw:
        draws.append(np.full((len(plan.tested), *outcome.predicted.shape[1:]), np.nan))
    draws[outcome.draw][plan.units.folds == fold] = outcome.predicted
    if outcome.model == lineup.headline:
        evaluation.thresholds[outcome.target][fold] = outcome.threshold
    if outcome.model == STACK and outcome.stack:
        shares = (outcome.stack.weights / outcome.stack.weights.sum()).tolist()
        evaluation.stack_weights[outcome.target][str(fold)] = dict(zip(map(str, lineup.stacked), shares, strict=True))


def _place_in_tables(outcome: Outcome) -> tuple[float, int, int]:
    """Models that tie keep the order of their sources, so the method comes first."""
    model = outcome.model
    budget = 0 if model.has_all_labels else model.budget
    groups = {None: 0, Variant.ADAPTED: 2, Variant.COVARIATES: 3, Variant.KNN: 5, Variant.FINETUNED: 6}
    group = groups[model.variant]
    if model.variant is None:
        group = {BEST.base: 1, SELECTED.base: 1, STACK.base: 1, DEMOGRAPHICS.base: 4}.get(model.base, 0)
    return budget, outcome.draw, group


def _fold_outcomes(
    plan: Plan, run: RunFolder, lineup: Lineup, sources: list[FeatureSource], split: Split
) -> tuple[list[Outcome], Candidate | None]:
    """Return every model's outcomes, and the candidate that was chosen with all labels."""
    draws = {draw: split.only(labelled(plan, split.train, draw)) for draw in label_draws(plan.config.eval)}
    outcomes, chosen = _probed_and_combined(plan, run, lineup, sources, split, draws)

    keep = _keeper(run, split)
    method = sources[0]
    outcomes += keep("neighbours", partial(_neighbours, plan, method, split))
    if plan.config.eval.finetune_epochs:
        for draw, with_labels in draws.items():
            compute = partial(_fine_tuned, plan, run, method, with_labels, draw, list(outcomes))
            outcomes += keep(fine_tuning_name(split, draw), compute)
    return outcomes, chosen


def _probed_and_combined(
    plan: Plan, run: RunFolder, lineup: Lineup, sources: list[FeatureSource], split: Split, draws: dict[Draw, Split]
) -> tuple[list[Outcome], Candidate | None]:
    keep = _keeper(run, split)
    outcomes = []
    for number, source in enumerate(sources):
        compute = partial(probe_source, plan, source, split, draws, source.model in lineup.judged)
        outcomes += keep(f"{number}-{source.model}", compute)
    choices = choose(plan, run, split, draws, keep)
    outcomes += [outcome for choice in choices.values() for outcome in choice.outcomes]
    outcomes += combinations(lineup, plan.targets, draws, outcomes)
    return outcomes, choices[ALL_LABELS].candidate if choices else None


def _keeper(run: RunFolder, split: Split) -> Keeper:
    """An evaluation that another version of the scoring began is not continued."""
    folder = run.unfinished / f"{split.name}-scoring-{SCORING}"

    def keep(name: str, compute: Callable[[], Iterable[Outcome]]) -> list[Outcome]:
        return stored_outcomes(folder / f"{name}.safetensors", compute)

    return keep


def _neighbours(plan: Plan, method: FeatureSource, split: Split) -> Iterator[Outcome]:
    """Benchmarks, which are scored by accuracy alone, also get the nearest neighbours' vote."""
    for target in method.targets:
        if target.metrics == ("accuracy",):
            predicted = _vote(target, probed_features(plan, method, split).values, split.only(target.known))
            yield Outcome(target.name, method.model.with_variant(Variant.KNN), 0, predicted)


def _vote(target: Target, features: np.ndarray, split: Split) -> np.ndarray:
    rows = split.train
    to_calibrate_by = split.inner()[0].held_out[rows]
    classes = len(target.classes)
    voters = take_rows(features, rows)
    return knn_log_odds(voters, target.values[rows], classes, features[split.held_out], to_calibrate_by)


def fine_tuning_name(split: Split, draw: Draw) -> str:
    return f"finetune-fold-{split.fold}{budget_suffix(draw.budget)}-draw-{draw.number}"


def _fine_tuned(
    plan: Plan, run: RunFolder, method: FeatureSource, split: Split, draw: Draw, outcomes: list[Outcome]
) -> Iterator[Outcome]:
    """Start from the method's linear probes of the same draw, which are among `outcomes`."""
    linear: ModelId = method.model.with_budget(draw.budget)
    probes = [each.probe for each in outcomes if each.probe and each.model == linear and each.draw == draw.number]
    store = run.store(plan.fit_of(split.fold).name)
    name = fine_tuning_name(split, draw)
    network = stages.trained_network(store, plan.training)
    tuned = fine_tune(plan, plan.training, network, method.fit_transform(split), probes, split, store.folder / name)
    features = embedding.embed(network, plan.scans.take(split.held_out), plan.config.train, f"Embedding with {name}")
    for target, probe in zip(plan.targets, tuned, strict=True):
        yield Outcome(target.name, linear.with_variant(Variant.FINETUNED), draw.number, probe.decide(features))
