"""What went wrong in a run. Alerts stand above its scores wherever those are shown."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from medkdu.cohort.labelled import LabelledCohort
from medkdu.cohort.targets import untested_classes
from medkdu.data.seen import NO_SITE
from medkdu.errors import listing
from medkdu.evaluation.failures import Failure, find_failures, nearly_constant
from medkdu.evaluation.model_ids import DEMOGRAPHICS, SELECTED, ModelId
from medkdu.evaluation.records import Alert
from medkdu.evaluation.scores import Predictions
from medkdu.losses.kernels import is_collapsed, is_off
from medkdu.recipe.training_keys import Loss
from medkdu.runs.folder import RunFolder
from medkdu.study.fits import Fit
from medkdu.study.study import Candidate, Study

_MOST_SITES_DESCRIBED = 3


def prediction_alerts(data: LabelledCohort, predictions: Predictions, headline: ModelId) -> Iterator[Alert]:
    """Yield one alert for each target and model that fails at some site, and for classes that were never tested."""
    for whole, target in zip(data.targets, data.tested_targets, strict=True):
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
            if model != headline and (model == DEMOGRAPHICS or not model.has_all_labels):
                continue
            failures = find_failures(target, draws[0], data.units, whole.values)
            if detail := nearly_constant(target, draws[0], data.units.folds):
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


def training_alerts(study: Study, fits: Iterable[Fit], run: RunFolder) -> Iterator[Alert]:
    """Yield an alert for each of these fits whose prior, training or kernel did not do its work."""
    if study.pretraining is None:
        return
    config, method, prior = study.config, study.pretraining.method, study.prior
    for fit in fits:
        folder = run.fit(fit.name)
        failures = [method.failure(folder.path / method.folder_name(config))]
        if prior:
            failures.append(prior.source.failure(folder.path / prior.source.folder_name))
        kernel = folder.kernel()
        if kernel and kernel["kernel"]:
            failures.append(_idle_kernel(kernel, config.loss, method.kernel_by_rows))
        for failure in dict.fromkeys(filter(None, failures)):
            text = f"{fit.name}: {failure}"
            yield {"model": str(study.model), "target": None, "sites": [], "kinds": ["training"], "text": text}


def candidate_alerts(chosen: Mapping[int, Candidate], run: RunFolder) -> Iterator[Alert]:
    """Yield the same for the fits that `selected` was scored with. `chosen` has each fold's candidate."""
    for fold, candidate in chosen.items():
        fits = [fit for fit in candidate.study.fits if fold in fit.folds]
        for alert in training_alerts(candidate.study, fits, candidate.folder(run)):
            yield alert | {"model": str(SELECTED), "text": f"The candidate {candidate.name}, {alert['text']}"}


def _idle_kernel(kernel: dict[str, Any], loss: Loss, by_rows: bool) -> str | None:
    share = kernel["share"]
    kept = f"the kernel keeps {share:.0%} of a batch's degrees of freedom"
    if is_off(share, kernel["batch_size"], loss.ridge, by_rows):
        return f"{kept}, so the prior has almost no effect. Raise loss.sigma, or set it to auto."
    if is_collapsed(share, kernel["batch_size"]):
        return f"{kept}, so its centroids nearly merge. Lower loss.sigma, or raise loss.share or the batch."
    if kernel["sigma"] and loss.sigma == "auto" and loss.share != "auto" and share < 0.9 * loss.share:
        return f"{kept}, not {loss.share:.0%}: the prior has too few distinct values for more."
    return None
