"""Which encoders a study trains, and on which scans."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from medkdu.data.scans import Scans
from medkdu.errors import InputError
from medkdu.evaluation.model_ids import INITIAL
from medkdu.recipe.schema import Config
from medkdu.study.plan import Fit, LabelledScans, Plan, TrainingPlan
from medkdu.training import distributed


def make_fits(labelled: LabelledScans, pretrain: Scans | None, training: TrainingPlan) -> list[Fit]:
    """Return a fit for each fold and a last one on all scans, unless one encoder serves every fold."""
    scans, design = labelled.scans, labelled.design
    folds = tuple(np.unique(design.folds[design.tested]).tolist())
    if not scans.has_images:
        return []
    if not training.config.train.epochs:
        return [Fit(INITIAL.base, scans.take(np.zeros(len(scans), bool)), folds)]
    if pretrain or not folds:
        return [Fit("pretrain", pretrain or scans, folds)]

    fit = partial(_fit, labelled, training)
    if design.protocol == "split":
        return [fit("train", ~design.tested, folds)]
    fits = [fit(f"fold-{fold}", design.folds != fold, (fold,)) for fold in folds]
    fits.append(fit("all-sites" if design.protocol == "sites" else "all", np.ones(len(scans), bool), ()))
    return fits


def make_inner_fits(plan: Plan) -> dict[str, list[Fit]]:
    """Return for each fit one without each inner fold. Only those can be judged by the training scans' labels."""
    inner_fits = {}
    for fit in plan.fits:
        splits = plan.splits_of(fit)[0].for_weighing()
        inner_fits[fit.name] = [_fit(plan, plan.training, f"{fit.name}-inner-{x.part}", x.train, ()) for x in splits]
    return inner_fits


def _fit(labelled: LabelledScans, training: TrainingPlan, name: str, rows: np.ndarray, folds: tuple[int, ...]) -> Fit:
    if not training.method.needs_labels:
        return Fit(name, labelled.scans.take(rows), folds)
    rows = rows & labelled.has_a_label
    return Fit(name, labelled.scans.take(rows), folds, _labels(labelled, rows))


def _labels(labelled: LabelledScans, rows: np.ndarray) -> np.ndarray:
    """Return class numbers, and continuous values standardised among these rows."""
    columns = []
    for target in labelled.targets:
        values = target.values[rows]
        columns.append(values if target.classes else (values - np.nanmean(values)) / np.nanstd(values))
    return np.column_stack(columns)


def check_sizes(config: Config, fits: list[Fit]) -> Iterator[str]:
    """Refuse a fit with too few scans to train on, and yield a warning of the smallest if it cannot fill a batch."""
    if not config.train.epochs:
        return
    for fit in fits:
        source, count = fit.train.cohort.source, len(fit.train)
        if count < 2:
            raise InputError(f"{source}: {fit.name} has one scan to learn from, and needs at least two.")
        if config.train.pair_sites and len(set(fit.train.cohort.sites)) < 2:
            raise InputError(
                f"{source}: {fit.name} learns from one site, so none can be paired. Unset train.pair_sites."
            )
        smallest = min(count, config.train.batch_size, config.prior.batch_size or count)
        if smallest < 2 * distributed.size():
            raise InputError(
                f"A batch of {smallest} is too small for {distributed.size()} processes. Each needs two samples."
            )
    fewest = min(fits, key=lambda fit: len(fit.train), default=None)
    if fewest and len(fewest.train) < config.train.batch_size:
        yield f"{fewest.name} has {len(fewest.train)} scans, so its batch is that and not {config.train.batch_size}."
