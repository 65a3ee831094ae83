"""Out-of-fold predictions of the method and of every baseline, on the same folds."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from medkdu.console import say
from medkdu.data.attributes import encode
from medkdu.data.spelling import header_key
from medkdu.evaluation.harmonise import Harmoniser
from medkdu.evaluation.probes import LARGE, Probe, fit_probe, nearest_neighbours
from medkdu.evaluation.targets import Target
from medkdu.evaluation.voxels import coordinates, gram_matrix
from medkdu.files import write_tensors
from medkdu.study import steps
from medkdu.study.finetune import fine_tune
from medkdu.study.folder import RunFolder
from medkdu.study.labels import labelled, shares
from medkdu.study.plan import Fit, Plan
from medkdu.training import inference

# Target -> model -> values (n,) or class probabilities (n, classes), for the tested scans. The method comes first.
Predictions = dict[str, dict[str, np.ndarray]]

_MOST_PIXELS = 1024


def cross_validate(plan: Plan, run: RunFolder) -> Predictions:
    predictions: Predictions = {target.name: {} for target in plan.targets}
    raw, folds = _raw(plan), plan.folds
    for fold, fit in {fold: each for each in plan.fits for fold in each.folds}.items():
        say(f"Fitting probes and baselines, without {plan.design.held_out(fold)}")
        probes: dict[str, Probe] = {}
        for target, model, held_out in _one_fold(plan, run, fit, fold, raw(folds != fold), probes):
            found = predictions[target.name].setdefault(model, np.full((len(plan.tested), *held_out.shape[1:]), np.nan))
            found[folds[plan.design.tested] == fold] = held_out
        save_probes(run.path / "probes" / f"fold-{fold}.safetensors", probes)
    return predictions


def _one_fold(
    plan: Plan, run: RunFolder, fit: Fit, fold: int, raw: np.ndarray, probes: dict[str, Probe]
) -> Iterator[tuple[Target, str, np.ndarray]]:
    """Each model's predictions for the held-out scans. Its probe goes into `probes`."""
    ids, method, train = plan.cohort.ids, plan.config.method, plan.folds != fold
    shared = {method: steps.embed(plan, run, fit).rows(ids), "random": steps.embed_untrained(plan, run).rows(ids)}
    if prior := steps.scored_prior(plan, run, fit):
        shared["prior"] = prior.rows(ids)
    shared["raw"] = raw
    if plan.regions is not None:
        shared["regions"] = plan.regions
    shared = harmonised(plan, shared, train)
    for suffix, share in shares(plan).items():
        rows = labelled(plan, train, share)
        for target in plan.targets:
            for model, features in _inputs(plan, target, shared, train):
                if model.endswith("-adapted"):
                    probe = probes[f"{target.name}/{model.removesuffix('-adapted')}{suffix}"]
                else:
                    encoded = model in (method, "random")
                    probe = fit_on(
                        plan, target, features, rows, plan.config.eval.standardise if encoded else model != "raw"
                    )
                probes[f"{target.name}/{model}{suffix}"] = probe
                yield target, model + suffix, probe.predict(features[~train])
            if target.metrics == ("accuracy",) and not suffix:
                known, features = train & target.known, shared[method]
                votes = nearest_neighbours(features[known], target.values[known], len(target.classes), features[~train])
                yield target, f"{method}-knn", votes
        if plan.config.eval.finetune_epochs:
            network, name = steps.pretrain(plan, run, fit), f"finetune-fold-{fold}{suffix}"
            first = [probes[f"{target.name}/{method}{suffix}"] for target in plan.targets]
            tuned = fine_tune(plan, network, first, rows, run.fit(fit.name) / name)
            features = inference.embed(network, plan.scans.take(~train), plan.config.train, f"Embedding with {name}")
            for target, probe in zip(plan.targets, tuned, strict=True):
                yield target, f"{method}-finetuned{suffix}", probe.predict(features)


def harmonised(plan: Plan, features: dict[str, np.ndarray], train: np.ndarray) -> dict[str, np.ndarray]:
    """The training sites are moved together. A held-out one follows only in the models that end in -adapted."""
    settings, sites, found = plan.config.eval, plan.cohort.sites, dict(features)
    for model in features if settings.harmonise != "none" else ():
        if model != "prior":
            # ComBat depends on the basis, and voxels are here in that of their principal axes. Centring does not.
            kind = "centre" if model == "raw" else settings.harmonise
            moved = Harmoniser.fit(kind, features[model][train], sites[train])(features[model], sites)
            found[model] = np.where(train[:, None], moved, features[model])
            found |= {f"{model}-adapted": moved} if settings.adapt else {}
    return found


def _raw(plan: Plan) -> Callable[[np.ndarray], np.ndarray]:
    """Training rows -> features for a linear model on voxels, or on pixels averaged over blocks."""
    if plan.modality.read is None:
        return partial(coordinates, gram_matrix(plan.scans.mapped, len(plan.scans)))
    pixels = plan.scans.coarse(_MOST_PIXELS)
    return lambda train: pixels


def _inputs(
    plan: Plan, target: Target, shared: dict[str, np.ndarray], train: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    for model, features in shared.items():
        # A prior that holds the target would just read the held-out label back.
        if model != "prior" or target.name not in plan.supervised:
            yield model, features
    others = plan.covariates[[name for name in plan.covariates if header_key(name) != header_key(target.name)]]
    yield "demographics", encode(others[train], others) if len(others.columns) else np.zeros((len(train), 1))


def fit_on(plan: Plan, target: Target, features: np.ndarray, rows: np.ndarray, standardise: bool = True) -> Probe:
    rows, cohort = rows & target.known, plan.cohort
    # The solver's many small products are slower on several threads than on one.
    with threadpool_limits(1 if rows.sum() <= LARGE else None):
        return fit_probe(
            features[rows],
            target.values[rows],
            len(target.classes),
            cohort.sites[rows],
            cohort.subjects[rows],
            standardise,
            target.metrics[0],
        )


def save_probes(path: Path, probes: dict[str, Probe]) -> None:
    parts = {f"{name}/{part}": np.asarray(x) for name, probe in probes.items() for part, x in asdict(probe).items()}
    write_tensors(path, parts, {})
