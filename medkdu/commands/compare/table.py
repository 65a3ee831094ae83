"""One table of scores and paired differences, across methods and seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from medkdu.evaluation import intervals, log_odds
from medkdu.evaluation.intervals import over_seeds
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import POOLED, Target
from medkdu.evaluation.model_ids import (
    BASELINES,
    BEST,
    INITIAL,
    SELECTED,
    STACK,
    ModelId,
    Variant,
    budget_name,
    budget_suffix,
)
from medkdu.evaluation.scores import Scored, pooled_score
from medkdu.reports.findings import headline_model
from medkdu.runs.predictions import FinishedRun

Arms = Mapping[str, Sequence[FinishedRun]]


@dataclass(frozen=True)
class Entry:
    """A model in the table. `predictions` has, for each seed, an array for each draw of the labels."""

    name: str
    marks: Sequence[str]
    predictions: Sequence[Sequence[np.ndarray]]


def compare_all(arms: Arms, targets: Sequence[str]) -> list[dict[str, Any]]:
    """Return a row for each target, metric and model, with Holm's correction over all of them."""
    reference = next(iter(arms.values()))[0]
    rows: list[dict[str, Any]] = []
    for target_name in targets:
        target = reference.target(target_name)
        for budget in _shared_budgets(arms, target):
            entries: list[Entry] = []
            for arm_name, seeds in arms.items():
                entries += _arm_entries(arm_name, seeds, target, budget, is_first=not entries)
            entries += _baseline_entries(arms, target, budget)
            for row in compare_entries(target, entries, _units(reference, target)):
                rows.append(row | {"labels": budget_name(budget)})

    tested = [row for row in rows if row["p"] is not None]
    corrected = intervals.holm([row["p"] for row in tested])
    for row, p_holm in zip(tested, corrected, strict=True):
        row["p_holm"] = p_holm
    return rows


def compare_entries(target: Target, entries: Sequence[Entry], units: Units) -> Iterator[dict[str, Any]]:
    """Yield each entry's mean over its seeds, and that minus the first entry's."""
    for metric in target.metrics:
        reference = None
        for entry in entries:
            scored = [Scored.of(metric, target, draws, units) for draws in entry.predictions]
            seeds = [each.mean for each in scored]
            pooled = float(np.mean([pooled_score(metric, target, draws) for draws in entry.predictions]))
            mean = over_seeds(seeds)
            row: dict[str, Any] = {
                "target": target.name,
                "metric": metric,
                "model": entry.name,
                "marks": list(entry.marks),
                "seeds": len(seeds),
                "value": mean.value,
                "ci95": intervals.interval(mean),
                "site_mean": float(np.mean([each.parts.unweighted.sum() for each in scored])),
                "pooled": {} if np.isnan(pooled) else {POOLED[metric]: pooled},
                "seed_sd": None,
                "difference": None,
                "difference_ci95": None,
                "p": None,
                "p_holm": None,
            }
            if len(seeds) > 1:
                row["seed_sd"] = float(np.std([seed.value for seed in seeds], ddof=1))
            if reference is None:
                reference = mean
            else:
                row["difference"] = mean.value - reference.value
                row["difference_ci95"] = intervals.difference_interval(mean, reference)
                row["p"] = intervals.p_value(mean, reference)
            yield row


def _units(run: FinishedRun, target: Target) -> Units:
    scans = run.scored_scans(target.name)
    folds = scans["fold"].to_numpy(str).astype(int)
    return Units(scans["site"].to_numpy(str), scans["subject"].to_numpy(str), folds)


def _shared_budgets(arms: Arms, target: Target) -> list[float]:
    """Return 1 for all labels, and then each smaller budget that every run has drawn equally often."""
    runs = [run for seeds in arms.values() for run in seeds]
    shared = [1.0]
    for budget in sorted({ModelId.parse(model).budget for model in runs[0].marks(target.name)} - {1}):
        counts = {len(run.draws(target, ModelId(run.method, budget=budget))) for run in runs}
        if len(counts) == 1 and counts != {0}:
            shared.append(budget)
    return shared


def _entry(name: str, seeds: Sequence[FinishedRun], target: Target, model: ModelId) -> Entry:
    marks = seeds[0].marks(target.name)[str(model)]
    return Entry(name + budget_suffix(model.budget), marks, [run.draws(target, model) for run in seeds])


def _arm_entries(
    name: str, seeds: Sequence[FinishedRun], target: Target, budget: float, is_first: bool
) -> Iterator[Entry]:
    """Yield the arm's method, its variants and combinations, and the ensemble of its seeds' leading models."""
    method = ModelId(seeds[0].method, budget=budget)
    scored_models = [ModelId.parse(model) for model in seeds[0].marks(target.name)]
    yield _entry(name, seeds, target, method)

    for variant in (Variant.FINETUNED, Variant.ADAPTED):
        if method.with_variant(variant) in scored_models:
            yield _entry(f"{name}, {variant}", seeds, target, method.with_variant(variant))

    for model in scored_models:
        plain = model.with_budget(1)
        is_combined = model.variant == Variant.COVARIATES or plain in (SELECTED, STACK)
        if is_combined and model.budget == budget:
            yield _entry(f"{name}, {plain}", seeds, target, model)

    # Where the seeds or their folds chose different models, the row holds each one's own choice.
    headlines = [ModelId.parse(headline_model(run.results)) for run in seeds]
    if method.has_all_labels and (len(set(headlines)) > 1 or headlines[0] == BEST):
        marks = [mark for run, own in zip(seeds, headlines, strict=True) for mark in run.marks(target.name)[str(own)]]
        chosen = [run.draws(target, own) for run, own in zip(seeds, headlines, strict=True)]
        yield Entry(f"{name}, best", list(dict.fromkeys(marks)), chosen)
    elif method.has_all_labels and headlines[0] in BASELINES and headlines[0] != method and not is_first:
        yield _entry(f"{name}, {headlines[0]}", seeds, target, headlines[0])  # the first arm's is among the baselines

    # With fewer labels each seed draws its own, so their ensemble would have had more.
    only_classes_are_stored = target.kind == "multiclass" and "auc" not in target.metrics
    if len(seeds) > 1 and method.has_all_labels and not only_classes_are_stored:
        saved = headlines[0] if len(set(headlines)) == 1 else method
        members = _entry(name if saved == method else f"{name}, {saved}", seeds, target, saved)
        ensemble = _ensemble(target, [draws[0] for draws in members.predictions])
        yield Entry(f"{members.name}, ensemble of {len(seeds)}", members.marks, [[ensemble]])


def _baseline_entries(arms: Arms, target: Target, budget: float) -> Iterator[Entry]:
    """Yield the first arm's baselines."""
    arm_name, seeds = next(iter(arms.items()))
    scored_models = seeds[0].marks(target.name)
    weights_differ = any(other[0].weights not in (None, seeds[0].weights) for other in arms.values())
    for baseline in BASELINES:
        model = baseline.with_budget(budget)
        if str(model) not in scored_models or model.base == seeds[0].method:  # a frozen run's own model is `initial`
            continue
        name = str(baseline)
        if baseline == INITIAL and weights_differ:
            name = f"{baseline}, of {arm_name}"
        yield _entry(name, seeds, target, model)


def _ensemble(target: Target, members: Sequence[np.ndarray]) -> np.ndarray:
    """Average values or probabilities, as `predict` does."""
    if target.classes:
        return log_odds.of_mean_probability(members)
    return np.mean(members, axis=0)
