"""Out-of-fold predictions of the method and of every baseline, on the same folds."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from medkdu.console import progress
from medkdu.data.attributes import encode
from medkdu.data.spelling import header_key
from medkdu.evaluation.probes import Probe, fit_probe
from medkdu.evaluation.targets import Target
from medkdu.evaluation.voxels import coordinates, gram_matrix
from medkdu.files import write_tensors
from medkdu.study import steps
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Plan

# Target -> model -> values (n,) or class probabilities (n, classes). The method comes first.
Predictions = dict[str, dict[str, np.ndarray]]


def cross_validate(plan: Plan, run: RunFolder) -> Predictions:
    ids, folds = plan.cohort.ids, plan.folds
    untrained = steps.embed_untrained(plan, run).rows(ids)
    predictions: Predictions = {target.name: {} for target in plan.targets}
    pairs = [(fit, fold) for fit in plan.fits for fold in fit.folds]
    with progress("Fitting probes and baselines", len(pairs) * len(plan.targets)) as advance:
        gram = gram_matrix(plan.scans.mapped, len(ids))
        for fit, fold in pairs:
            train, probes = folds != fold, {}
            shared = {plan.config.method: steps.embed(plan, run, fit).rows(ids), "random": untrained}
            if prior := steps.prior(plan, run, fit):
                shared["prior"] = prior[1].rows(ids)
            shared["raw"] = coordinates(gram, train)
            for target in plan.targets:
                for model, features in _inputs(plan, target, shared, train):
                    probe = fit_on(plan, target, features, train, standardise=model != "raw")
                    held_out = probe.predict(features[~train])
                    empty = np.full((len(ids), *held_out.shape[1:]), np.nan)
                    predictions[target.name].setdefault(model, empty)[~train] = held_out
                    probes[f"{target.name}/{model}"] = probe
                advance("")
            save_probes(run.path / "probes" / f"fold-{fold}.safetensors", probes)
    return predictions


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
    with threadpool_limits(1 if rows.sum() < 2000 else None):
        return fit_probe(
            features[rows],
            target.values[rows],
            len(target.classes),
            cohort.sites[rows],
            cohort.subjects[rows],
            standardise,
        )


def save_probes(path: Path, probes: dict[str, Probe]) -> None:
    parts = {f"{name}/{part}": np.asarray(x) for name, probe in probes.items() for part, x in asdict(probe).items()}
    write_tensors(path, parts, {})
