"""Writes what a finished run is read by: results and predictions."""

import platform
import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import numpy as np

from medkdu.config.schema import KERNEL_METHODS
from medkdu.core.kernels import default_ridge
from medkdu.errors import by_kind
from medkdu.evaluation.scores import MEAN, score_mean, score_models
from medkdu.evaluation.targets import Target
from medkdu.files import read_json, write_csv
from medkdu.priors.base import LearnedPrior
from medkdu.study.evaluate import Predictions
from medkdu.study.folder import RunFolder
from medkdu.study.labels import labelled_counts
from medkdu.study.plan import Fit, Plan
from medkdu.study.robustness import site_probes, target_details
from medkdu.study.survey import confounds
from medkdu.training.checkpoints import read_log
from medkdu.training.hardware import choose_hardware

_PACKAGES = ("medkdu", "torch", "monai", "torchio", "nibabel", "scikit-learn", "numpy")


def results(plan: Plan, run: RunFolder, predictions: Predictions) -> dict[str, Any]:
    config, cohort, targets = plan.config, plan.cohort, plan.tested_targets
    units = plan.units
    scored = [score_models(target, predictions[target.name], units) for target in targets]
    if config.eval.mean and len(targets) > 1:
        scored.append(score_mean(targets, predictions, units))
    scores, comparisons = ([record for pair in scored for record in pair[at]] for at in (0, 1))
    for score in scores:
        score["marks"] = list(_marks(plan, score["model"], score["target"]))
    fits = [_describe_fit(run, fit) for fit in plan.fits]
    hardware = choose_hardware(config.train)
    return {
        "method": config.method,
        "modality": config.modality,
        "protocol": plan.design.protocol,
        "simulated": plan.simulated,
        "scores": scores,
        "comparisons": comparisons,
        "targets": {target.name: _describe_target(target) for target in targets},
        "site_probes": site_probes(plan, run, scores),
        "details": target_details(plan, run, predictions),
        "confounds": confounds(plan),
        "skipped": by_kind(plan.faults),
        "folds": plan.design.summary,
        "shared_sites": plan.shared_sites,
        "warnings": [*plan.warnings, *_vae_warnings(plan, run), *_kernel_warnings(plan, fits)],
        "provenance": {
            "data": plan.fingerprint,
            "seed": config.seed,
            "scans": len(cohort),
            "subjects": len(set(cohort.subjects)),
            "fits": fits,
            "labelled": labelled_counts(plan),
            "prior": config.prior.kind,
            "bits": config.image.bits,
            "prior_saw_bits": _saw_bits(plan),
            "device": str(hardware.device),
            "precision": hardware.precision,
        },
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
    }


def _saw_bits(plan: Plan) -> bool | None:
    """None where that is not known."""
    config = plan.config
    if config.image.bits and config.prior.kind in ("run", "file"):
        return None
    return bool(config.image.bits and config.prior.sees_bits and isinstance(plan.prior, LearnedPrior))


def _marks(plan: Plan, model: str, target: str) -> Iterator[str]:
    """What a reader must know wherever a score is shown."""
    if "-adapted" in model:
        yield "adapted"
    model, labelled = re.split("[-@]", model)[0], plan.supervised if target == MEAN else target in plan.supervised
    if labelled and (model in KERNEL_METHODS or (model == plan.config.method and plan.config.train.pair_sites)):
        yield "supervised"
    if plan.shared_sites and model in (plan.config.method, "prior"):
        yield "shared_sites"


def _describe_target(target: Target) -> dict[str, Any]:
    return {"kind": target.kind, "classes": list(target.classes), "scans": int(target.known.sum())}


def _describe_fit(run: RunFolder, fit: Fit) -> dict[str, Any]:
    path = run.fit(fit.name) / "kernel.json"
    kernel = {key: value for key, value in read_json(path).items() if key != "format"} if path.exists() else None
    sites = sorted(set(fit.train.cohort.sites.tolist()) - {""})
    return {
        "name": fit.name,
        "scans": len(fit.train),
        "sites": sites,
        "folds": list(fit.folds),
        "kernel": kernel,
    }


def _vae_warnings(plan: Plan, run: RunFolder) -> Iterator[str]:
    for fit in plan.fits:
        history = read_log(run.fit(fit.name) / "vae")
        if history and history[-1]["kl"] < 1:
            yield (
                f"{fit.name}: the VAE has collapsed. Its code holds {history[-1]['kl']:.2f} nats about a scan, so "
                "the prior may be noise. Lower prior.beta, or raise prior.epochs."
            )


def _kernel_warnings(plan: Plan, fits: list[dict[str, Any]]) -> Iterator[str]:
    loss = plan.config.loss
    for name, kernel in ((fit["name"], fit["kernel"]) for fit in fits if fit["kernel"]):
        n, share = kernel["batch_size"], kernel["share"]
        kept = f"{name}: the kernel keeps {share:.0%} of a batch's degrees of freedom"
        if share > 0.95 / (1 + (loss.ridge or default_ridge(n)) * (plan.config.method != "yaware")):
            yield f"{kept}, so the prior has almost no effect. Raise loss.sigma, or set it to auto."
        elif share * n < 1.5:
            yield f"{kept}, so its centroids nearly merge. Lower loss.sigma, or raise loss.share or the batch."
        elif kernel["sigma"] and loss.sigma == "auto" and share < 0.9 * loss.share:
            yield f"{kept}, not {loss.share:.0%}: the prior has too few distinct values for more."


def write_predictions(plan: Plan, run: RunFolder, predictions: Predictions) -> None:
    cohort, folds, targets = plan.tested, plan.folds[plan.design.tested], plan.tested_targets
    who = list(zip(cohort.ids.tolist(), cohort.subjects.tolist(), cohort.sites.tolist(), folds.tolist(), strict=True))

    def each(chosen: list[Target]) -> Iterator[tuple[Target, str, int, np.ndarray]]:
        for target in chosen:
            for model, predicted in predictions[target.name].items():
                yield from ((target, model, row, predicted[row]) for row in np.flatnonzero(target.known).tolist())

    header = ["id", "subject", "site", "fold", "model", "target", "truth", "prediction"]
    rows = ([*who[row], model, target.name, *_cells(target, row, x)] for target, model, row, x in each(targets))
    write_csv(run.path / "predictions.csv", header, rows)
    if ranked := [target for target in targets if target.kind == "multiclass" and "auc" in target.metrics]:
        probabilities = (
            [who[row][0], model, target.name, *pair]
            for target, model, row, shares in each(ranked)
            for pair in zip(target.classes, shares.tolist(), strict=True)
        )
        write_csv(run.path / "probabilities.csv", ["id", "model", "target", "class", "probability"], probabilities)


def _cells(target: Target, row: int, predicted: np.ndarray) -> tuple[object, object]:
    truth = target.values[row]
    if target.kind == "continuous":
        return float(truth), float(predicted)
    if target.kind == "binary":
        return int(truth), float(predicted[1])
    return target.classes[int(truth)], target.classes[predicted.argmax()]
