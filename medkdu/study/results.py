"""Gathers what results.json holds."""

import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import pandas as pd

from medkdu.errors import by_kind
from medkdu.evaluation.model_ids import FEATURES, INITIAL, PRIOR, SELECTED, STACK, ModelId, Variant
from medkdu.evaluation.records import Comparison, Confound, FitSummary, Results, Score, TargetSummary
from medkdu.evaluation.scores import MEAN, SCORING, Predictions, score_mean, score_models
from medkdu.study.alerts import candidate_alerts, prediction_alerts, training_alerts
from medkdu.study.brain_age import summarise_gaps
from medkdu.study.checks.seen import seen_targets
from medkdu.study.evaluate import Evaluation
from medkdu.study.folder import RunFolder
from medkdu.study.labels import labelled_counts
from medkdu.study.lineup import Lineup
from medkdu.study.plan import Fit, LabelledScans, Plan
from medkdu.study.robustness import site_probes, target_details
from medkdu.training.hardware import choose_hardware

_PACKAGES = ("medkdu", "torch", "monai", "torchio", "nibabel", "scikit-learn", "numpy")


def gather_results(plan: Plan, run: RunFolder, evaluation: Evaluation, confounds: list[Confound]) -> Results:
    predictions, lineup = evaluation.predictions, evaluation.lineup
    scores, comparisons = score_all(plan, predictions, plan.config.eval.mean, [lineup.headline, STACK, SELECTED])
    for score in scores:
        score["marks"] = _all_marks(plan, lineup, ModelId.parse(score["model"]), score["target"])
    alerts = [*prediction_alerts(plan, predictions, lineup.headline), *training_alerts(plan, run)]
    alerts += candidate_alerts(run, evaluation.choices)
    own_failures = [alert["text"] for alert in alerts if alert["model"] == str(lineup.headline) or not alert["target"]]
    results: Results = {
        "scoring": SCORING,
        "method": plan.model.base,
        "method_label": plan.label,
        "modality": plan.config.modality,
        "protocol": plan.design.protocol,
        "simulated": plan.simulated,
        "scores": scores,
        "comparisons": comparisons,
        "targets": describe_targets(plan),
        "site_probes": site_probes(plan, run, scores),
        "details": target_details(plan, predictions, lineup.headline, evaluation.thresholds),
        "confounds": confounds,
        "skipped": by_kind(plan.faults),
        "folds": plan.design.summary,
        "shared_sites": sorted({site for each in _with_candidates(plan) for site in each.shared_sites}),
        "alerts": alerts,
        "warnings": list(dict.fromkeys([*plan.warnings, *own_failures])),
        "provenance": _provenance(plan, run, evaluation.winners),
        "versions": versions(),
    }
    results["headline"] = str(lineup.headline)
    if evaluation.stack_weights:
        results["stack_weights"] = dict(evaluation.stack_weights)
    if evaluation.choices:
        results["choices"] = {str(fold): candidate.name for fold, candidate in evaluation.choices.items()}
    if evaluation.gaps:
        results["brain_age"] = summarise_gaps(pd.concat(evaluation.gaps, ignore_index=True), lineup.headline)
    return results


def score_all(
    labelled: LabelledScans, predictions: Predictions, mean: bool, leads: Sequence[ModelId] = ()
) -> tuple[list[Score], list[Comparison]]:
    """Score each target, and with `mean` also the mean over them."""
    targets, units = labelled.tested_targets, labelled.units
    scored = [score_models(target, predictions[target.name], units, leads) for target in targets]
    if mean and len(targets) > 1:
        scored.append(score_mean(targets, predictions, units, leads))
    scores = [score for own, _ in scored for score in own]
    comparisons = [comparison for _, own in scored for comparison in own]
    return scores, comparisons


def describe_targets(labelled: LabelledScans) -> dict[str, TargetSummary]:
    return {
        target.name: {"kind": target.kind, "classes": list(target.classes), "scans": int(target.known.sum())}
        for target in labelled.tested_targets
    }


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


def describe_start(plan: Plan) -> dict[str, Any] | None:
    """Return the name of the weights that the study started from, and what the leak audit cannot say of them."""
    start = plan.training.start
    return {"name": start.name, "gaps": list(start.seen.gaps)} if start else None


def _provenance(plan: Plan, run: RunFolder, winners: dict[int, ModelId]) -> dict[str, Any]:
    config, hardware = plan.config, choose_hardware(plan.config.train)
    return {
        "data": plan.fingerprint,
        "seed": config.seed,
        "scans": len(plan.cohort),
        "subjects": len(set(plan.cohort.people)),
        "start": describe_start(plan),
        "fits": [_describe_fit(run, fit) for fit in plan.fits],
        "labelled": labelled_counts(plan),
        "winners": {str(fold): str(model) for fold, model in winners.items()},
        "columns": {name: list(getattr(plan.columns, name)) for name in ("features", "removed", "kept")},
        "candidates": [candidate.name for candidate in plan.candidates],
        "probe": config.eval.probe,
        "prior": config.prior.kind if plan.prior else "none",
        "bits": config.image.bits,
        "prior_saw_bits": plan.prior.source.saw_bits() if plan.prior and config.image.bits else False,
        "device": str(hardware.device),
        "precision": hardware.precision,
    }


def _with_candidates(plan: Plan) -> list[Plan]:
    return [plan, *(candidate.plan for candidate in plan.candidates)]


def _all_marks(plan: Plan, lineup: Lineup, model: ModelId, target: str) -> list[str]:
    """A combination has the marks of its members, and `selected` those of every candidate."""
    marks: list[str] = []
    for leaf in lineup.leaves(model):
        if leaf.base == SELECTED.base:
            for candidate in plan.candidates:
                marks += _marks(candidate.plan, candidate.plan.model.with_variant(leaf.variant), target)
        else:
            marks += _marks(plan, leaf, target)
    return list(dict.fromkeys(marks))


def _marks(plan: Plan, model: ModelId, target: str) -> Iterator[str]:
    """Yield what a reader must know wherever a score is shown."""
    is_method = model.base == plan.model.base
    if model.variant == Variant.ADAPTED:
        yield "adapted"
    trained_on = []
    if is_method and plan.training.uses_prior:
        trained_on += plan.supervised
    if plan.training.start and (is_method or model.base == INITIAL.base):
        trained_on += seen_targets(plan.training.start.seen, plan.targets)
    if target in trained_on or (target == MEAN and trained_on):
        yield "supervised"
    if plan.shared_sites and (is_method or model.base in (PRIOR.base, INITIAL.base, FEATURES.base)):
        yield "shared_sites"


def _describe_fit(run: RunFolder, fit: Fit) -> FitSummary:
    return {
        "name": fit.name,
        "scans": len(fit.train),
        "sites": sorted(set(fit.train.cohort.sites.tolist()) - {""}),
        "folds": list(fit.folds),
        "kernel": run.store(fit.name).kernel(),
    }
