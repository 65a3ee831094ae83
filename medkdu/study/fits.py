"""Which encoders a study trains, on which scans, and by which scans their training is judged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.scans import Scans
from medkdu.errors import InputError
from medkdu.evaluation.groups import first_of_each
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import INITIAL
from medkdu.recipe.schema import Config
from medkdu.training import distributed


@dataclass(frozen=True)
class Fit:
    """One prior and encoder: the scans that they learn from, and the folds that they are scored on.

    Attributes:
        judged_by: A mask of the scored cohort's labelled scans that may judge its training, since it is scored on none.
        labels: A column for each target, if the method trains on them.
    """

    name: str
    train: Scans
    folds: tuple[int, ...]
    judged_by: np.ndarray
    labels: np.ndarray | None = None


@dataclass(frozen=True)
class Sample:
    """One scan of each of some people, with their labels."""

    scans: Scans
    targets: list[Target]

    @classmethod
    def of(cls, scans: Scans, targets: Sequence[Target], among: np.ndarray, most: int) -> "Sample":
        """Take at most so many of the scans in the mask `among`. Their ids alone decide which."""
        order = scans.keys.argsort()
        rows = first_of_each(scans.cohort.subjects, order[among[order]])[:most]
        return cls(scans.take(rows), [replace(each, values=each.values[rows], guessed=None) for each in targets])


def make_fits(data: LabelledCohort, separate: Scans | None, epochs: int, with_labels: bool) -> list[Fit]:
    """Return a fit for each fold and a last one on all scans, unless one encoder serves every fold.

    Args:
        separate: The scans of `pretrain_data`.
        with_labels: The method trains on the targets.
    """
    scans, design, folds = data.scans, data.design, tuple(data.tested_folds)
    assert scans is not None, "a table has no encoder"
    if not epochs:
        nothing = np.zeros(len(scans), bool)
        return [Fit(INITIAL.base, scans.take(nothing), folds, nothing)]
    if separate or not folds:
        return [Fit("pretrain", separate or scans, folds, ~design.tested & data.has_a_label)]
    fit = partial(_fit, data, with_labels)
    if design.protocol == "split":
        return [fit("train", ~design.tested, folds)]
    fits = [fit(f"fold-{fold}", design.folds != fold, (fold,)) for fold in folds]
    fits.append(fit("all-sites" if design.protocol == "sites" else "all", np.ones(len(scans), bool), ()))
    return fits


def make_inner_fits(data: LabelledCohort, fits: Sequence[Fit], with_labels: bool) -> dict[str, list[Fit]]:
    """Return for each fit one without each inner fold. Only those can be judged by the training scans' labels."""
    inner_fits = {}
    for fit in fits:
        outer = data.split(fit.folds[0]) if fit.folds else data.final_split()
        # A stored fit counts as done by its name, so the two kinds of inner fold must not share one.
        name = f"{fit.name}-inner-site" if outer.has_two_fair_sites else f"{fit.name}-inner"
        inner_fits[fit.name] = [_fit(data, with_labels, f"{name}-{x.part}", x.train, ()) for x in outer.for_weighing()]
    return inner_fits


def _fit(data: LabelledCohort, with_labels: bool, name: str, rows: np.ndarray, folds: tuple[int, ...]) -> Fit:
    assert data.scans is not None
    labelled = rows & data.has_a_label
    if not with_labels:
        return Fit(name, data.scans.take(rows), folds, labelled)
    return Fit(name, data.scans.take(labelled), folds, labelled, _labels(data.targets, labelled))


def _labels(targets: Sequence[Target], rows: np.ndarray) -> np.ndarray:
    """Return class numbers, and continuous values standardised among these rows."""
    columns = []
    for target in targets:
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
        if smallest < 2 * distributed.world_size():
            raise InputError(
                f"A batch of {smallest} is too small for {distributed.world_size()} processes. Each needs two samples."
            )
    fewest = min(fits, key=lambda fit: len(fit.train), default=None)
    if fewest and len(fewest.train) < config.train.batch_size:
        yield f"{fewest.name} has {len(fewest.train)} scans, so its batch is that and not {config.train.batch_size}."
