"""What a report says beside the scores: the site in the features, calibration, thresholds and groups."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from medkdu.data.tables.headers import header_key, is_age, is_sex
from medkdu.evaluation.confounds import Harmoniser, openbhb_score, site_accuracy
from medkdu.evaluation.model_ids import ModelId, Variant
from medkdu.evaluation.permutation import permutation_test
from medkdu.evaluation.records import Score
from medkdu.evaluation.scores import AGE_BANDS, Predictions, calibration_curve, scores_at_thresholds, scores_by_group
from medkdu.recipe.sections.evaluation import Eval
from medkdu.study.feature_sources import encoder_sources
from medkdu.study.folder import RunFolder
from medkdu.study.plan import LabelledScans, Plan

_SCANS_A_SITE = 300
_MOST_SCANS = 3000


def site_probes(plan: Plan, run: RunFolder, scores: list[Score]) -> list[dict[str, Any]]:
    """Return how well each model's features name the site, as a mean over folds."""
    records = []
    for model, by_fold in _site_accuracies(plan, run).items():
        mean = {key: float(np.mean([fold[key] for fold in by_fold])) for key in by_fold[0]}
        own_scores = [score for score in scores if score["model"] == str(model)]
        openbhb = None
        for score in own_scores:
            if plan.design.protocol == "sites" and (header_key(score["target"]), score["metric"]) == ("age", "mae"):
                openbhb = openbhb_score(score["value"], max(mean["linear"], mean["chance"]))
        marks = sorted({mark for score in own_scores for mark in score["marks"]})
        records.append({"model": str(model), "marks": marks, **mean, "openbhb": openbhb})
    return records


def rows_for_site_probes(plan: Plan) -> np.ndarray:
    sites = plan.cohort.sites
    names = np.unique(sites)
    order = plan.scans.keys.argsort()
    scans_a_site = min(_SCANS_A_SITE, _MOST_SCANS // len(names))
    return np.concatenate([order[sites[order] == name][:scans_a_site] for name in names])


def _site_accuracies(plan: Plan, run: RunFolder) -> dict[ModelId, list[dict[str, float]]]:
    """Probe all sites' features as each fold's probes get them. Features that folds share are probed once."""
    cohort = plan.cohort
    if len(np.unique(cohort.sites)) < 2:
        return {}
    rows = rows_for_site_probes(plan)
    is_harmonised = plan.config.eval.harmonise != "none"

    accuracies: dict[ModelId, list[dict[str, float]]] = {}
    for position, source in enumerate(encoder_sources(plan, run)):
        folds = np.unique(plan.units.folds).tolist()
        if not is_harmonised:
            of_each_fit = [fit.folds[0] for fit in plan.fits if fit.folds]
            folds = of_each_fit if position == 0 and of_each_fit else folds[:1]
        for split in map(plan.split, folds):
            embedding = source.fit_transform(split)[rows]
            for variant, features in _as_probed(plan.config.eval, embedding, cohort.sites[rows], split.train[rows]):
                accuracy = site_accuracy(features, cohort.sites[rows], cohort.subjects[rows])
                if accuracy:
                    accuracies.setdefault(source.model.with_variant(variant), []).append(accuracy)
    return accuracies


def _as_probed(
    settings: Eval, features: np.ndarray, sites: np.ndarray, train: np.ndarray
) -> Iterator[tuple[Variant | None, np.ndarray | Callable[[np.ndarray], np.ndarray]]]:
    features = features / (features.std(0) + 1e-12) if settings.standardise else features
    if settings.harmonise == "none":
        yield None, features
        return
    move = Harmoniser.fit(settings.harmonise, features[train], sites[train])
    yield None, lambda known: move(features, sites, known & train)
    if settings.adapt:
        yield Variant.ADAPTED, lambda known: move(features, sites, known)


def target_details(
    labelled: LabelledScans, predictions: Predictions, model: ModelId, thresholds: Mapping[str, Mapping[int, float]]
) -> dict[str, dict[str, Any]]:
    """Return a model's calibration, subgroups and permutation test by target. `thresholds` are by target and fold."""
    units = labelled.units
    groups = {name: rows[labelled.design.tested] for name, rows in _groups(labelled.covariates)}
    by_target = {}
    for target in labelled.tested_targets:
        predicted = predictions[target.name][model][0]
        operating = None
        if target.kind == "binary":
            operating = scores_at_thresholds(target, predicted, thresholds[target.name], units)
        by_target[target.name] = {
            "calibration": calibration_curve(target, predicted),
            "operating": operating,
            "permutation": permutation_test(target, predicted, units),
            "groups": list(scores_by_group(target, predicted, groups, units)),
        }
    return by_target


def _groups(covariates: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    for name, column in covariates.items():
        if is_sex(name):
            for value in sorted(column.dropna().unique()):
                label = f"{value:g}" if column.dtype == float else value
                yield f"{name} {label}", (column == value).to_numpy()
        elif is_age(name) and column.dtype == float:
            for band, (low, high) in AGE_BANDS.items():
                yield f"age {band}", column.between(low, high, inclusive="left").to_numpy()
