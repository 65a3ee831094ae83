"""What went wrong in a run. Alerts stand above its scores wherever those are shown."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from medkdu.data.seen import NO_SITE
from medkdu.errors import listing
from medkdu.evaluation.failures import Failure, find_failures, nearly_constant
from medkdu.evaluation.model_ids import DEMOGRAPHICS, SELECTED, ModelId
from medkdu.evaluation.records import Alert
from medkdu.evaluation.scores import Predictions
from medkdu.losses.bandwidth import is_collapsed, is_off
from medkdu.recipe.sections.training import Loss
from medkdu.study.checks.scorable import untested_classes
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Candidate, LabelledScans, Plan
from medkdu.study.selection import folder_of

_MOST_SITES_DESCRIBED = 3


def prediction_alerts(labelled: LabelledScans, predictions: Predictions, headline: ModelId) -> Iterator[Alert]:
    """Yield one alert for each target and model that fails at some site, and for classes that were never tested."""
    for whole, target in zip(labelled.targets, labelled.tested_targets, strict=True):
        if untested := untested_classes(target):
            yield {
                "model": str(headline),
                "target": target.name,
                "sites": [],
                "kinds": ["untested"],
                "text": untested,
            }
        for model, draws in predictions[target.name].items():
            # Demographics miss any site whose people differ, and a model with few labels is expected to be poor.
            if (model == DEMOGRAPHICS and model != headline) or not model.has_all_labels:
                continue
            failures = find_failures(target, draws[0], labelled.units, whole.values)
            if detail := nearly_constant(target, draws[0], labelled.units.folds):
                failures.insert(0, Failure(NO_SITE, "constant", detail))
            if failures:
                yield {
                    "model": str(model),
                    "target": target.name,
                    "sites": list(dict.fromkeys(failure.site for failure in failures)),
                    "kinds": sorted({failure.kind for failure in failures}),
                    "text": _describe(model, target.name, failures),
                }


def _describe(model: ModelId, target: str, failures: list[Failure]) -> str:
    by_site: dict[str, list[str]] = {}
    for failure in failures:
        by_site.setdefault(failure.site, []).append(failure.detail)
    sites = list(by_site)
    sentences = [f'The model "{model}" fails for "{target}".']
    for site in sites[:_MOST_SITES_DESCRIBED]:
        start = "Its held-out predictions" if site == NO_SITE else f"At {site}, its predictions"
        sentences.append(f"{start} {', and '.join(by_site[site])}.")
    if sites[_MOST_SITES_DESCRIBED:]:
        sentences.append(f"It also fails at {listing(sites[_MOST_SITES_DESCRIBED:], 100)}.")
    return " ".join(sentences)


def training_alerts(plan: Plan, run: RunFolder) -> Iterator[Alert]:
    """Yield an alert for each fit whose prior, training or kernel did not do its work."""
    config, method = plan.config, plan.training.method
    for fit in plan.fits:
        store = run.store(fit.name)
        failures = [method.failure(store.folder / method.folder_name(config))]
        if plan.prior:
            failures.append(plan.prior.source.failure(store.folder / plan.prior.source.folder_name))
        kernel = store.kernel()
        if kernel:
            failures.append(_idle_kernel(kernel, config.loss, method.kernel_by_rows))
        for failure in dict.fromkeys(filter(None, failures)):
            text = f"{fit.name}: {failure}"
            yield {"model": str(plan.model), "target": None, "sites": [], "kinds": ["training"], "text": text}


def candidate_alerts(run: RunFolder, choices: Mapping[int, Candidate]) -> Iterator[Alert]:
    """Yield the same for the fits that `selected` was scored with."""
    for fold, candidate in choices.items():
        if candidate.plan.fits:
            chosen = replace(candidate.plan, fits=[candidate.plan.fit_of(fold)])
            for alert in training_alerts(chosen, folder_of(run, candidate)):
                yield alert | {"model": str(SELECTED), "text": f"The candidate {candidate.name}, {alert['text']}"}


def _idle_kernel(kernel: dict[str, Any], loss: Loss, by_rows: bool) -> str | None:
    share = kernel["share"]
    kept = f"the kernel keeps {share:.0%} of a batch's degrees of freedom"
    if is_off(share, kernel["batch_size"], loss.ridge, by_rows):
        return f"{kept}, so the prior has almost no effect. Raise loss.sigma, or set it to auto."
    if is_collapsed(share, kernel["batch_size"]):
        return f"{kept}, so its centroids nearly merge. Lower loss.sigma, or raise loss.share or the batch."
    if kernel["sigma"] and loss.sigma == "auto" and share < 0.9 * loss.share:
        return f"{kept}, not {loss.share:.0%}: the prior has too few distinct values for more."
    return None
