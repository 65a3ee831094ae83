"""Out-of-fold predictions of the method and of every baseline, on the same folds."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from medkdu.console import progress
from medkdu.data.attributes import encode
from medkdu.data.scans import pooled
from medkdu.data.spelling import header_key
from medkdu.evaluation.probes import LARGE, Probe, fit_probe, nearest_neighbours
from medkdu.evaluation.targets import Target
from medkdu.evaluation.voxels import coordinates, gram_matrix
from medkdu.files import write_tensors
from medkdu.study import steps
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Plan

# Target -> model -> values (n,) or class probabilities (n, classes), for the tested scans. The method comes first.
Predictions = dict[str, dict[str, np.ndarray]]

_MOST_PIXELS = 1024


def cross_validate(plan: Plan, run: RunFolder) -> Predictions:
    ids, folds, method = plan.cohort.ids, plan.folds, plan.config.method
    untrained = steps.embed_untrained(plan, run).rows(ids)
    predictions: Predictions = {target.name: {} for target in plan.targets}

    def keep(target: Target, model: str, fold: int, held_out: np.ndarray) -> None:
        found = predictions[target.name]
        if model not in found:
            found[model] = np.full((len(plan.tested), *held_out.shape[1:]), np.nan)
        found[model][folds[plan.design.tested] == fold] = held_out

    pairs = [(fit, fold) for fit in plan.fits for fold in fit.folds]
    with progress("Fitting probes and baselines", len(pairs) * len(plan.targets)) as advance:
        raw = _raw(plan)
        for fit, fold in pairs:
            train, probes = folds != fold, {}
            shared = {method: steps.embed(plan, run, fit).rows(ids), "random": untrained}
            if prior := steps.scored_prior(plan, run, fit):
                shared["prior"] = prior.rows(ids)
            shared["raw"] = raw(train)
            for target in plan.targets:
                for model, features in _inputs(plan, target, shared, train):
                    probe = fit_on(plan, target, features, train, standardise=model != "raw")
                    keep(target, model, fold, probe.predict(features[~train]))
                    probes[f"{target.name}/{model}"] = probe
                if target.metrics == ("accuracy",):
                    rows, features = train & target.known, shared[method]
                    votes = nearest_neighbours(
                        features[rows], target.values[rows], len(target.classes), features[~train]
                    )
                    keep(target, f"{method}-knn", fold, votes)
                advance("")
            save_probes(run.path / "probes" / f"fold-{fold}.safetensors", probes)
    return predictions


def _raw(plan: Plan) -> Callable[[np.ndarray], np.ndarray]:
    """Training rows -> features for a linear model on voxels, or on pixels averaged over blocks."""
    scans = plan.scans.without_bits()
    if plan.modality.read is None:
        return partial(coordinates, gram_matrix(scans.mapped, len(scans)))
    pixels = np.empty((len(scans), pooled(scans.plain([0]), _MOST_PIXELS).shape[1]), np.float32)
    for rows in np.array_split(np.arange(len(scans)), -(-len(scans) // 128)):
        pixels[rows] = pooled(scans.plain(rows), _MOST_PIXELS)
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
