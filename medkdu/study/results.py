"""Gathers what results.json holds."""

import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any, cast

import numpy as np
import pandas as pd

from medkdu.cohort.audit import seen_targets
from medkdu.cohort.label_draws import labelled_counts
from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.cohort import Cohort
from medkdu.data.tables.headers import header_key, is_age, is_sex
from medkdu.errors import by_kind, listing
from medkdu.evaluation.confounds import Harmoniser, openbhb_score, site_accuracy
from medkdu.evaluation.cross_validation import CrossValidation, ModelChoices
from medkdu.evaluation.model_ids import FEATURES, INITIAL, PRIOR, SELECTED, STACK, ModelId, Variant
from medkdu.evaluation.permutation import permutation_test
from medkdu.evaluation.records import FitSummary, Results, Score
from medkdu.evaluation.scores import (
    AGE_BANDS,
    MEAN,
    SCORING,
    Predictions,
    calibration_curve,
    score_mean,
    score_models,
    scores_at_thresholds,
    scores_by_group,
)
from medkdu.files import read_tensors
from medkdu.recipe.eval_keys import Eval
from medkdu.runs.folder import ENCODER, RunFolder
from medkdu.seeds import id_keys
from medkdu.study.alerts import candidate_alerts, prediction_alerts, training_alerts
from medkdu.study.fits import Fit
from medkdu.study.initial_weights import InitialWeights
from medkdu.study.sources import EncoderSource, StudySource
from medkdu.study.study import Study
from medkdu.training.checkpoints import read_log
from medkdu.training.hardware import choose_hardware

_PACKAGES = ("medkdu", "torch", "monai", "torchio", "nibabel", "scikit-learn", "numpy")
# The site is probed in at most so many scans of each site, and of all.
_SCANS_A_SITE = 300
_MOST_SCANS = 3000


def score_cohort(
    data: LabelledCohort,
    predictions: Predictions,
    headline: ModelId,
    thresholds: Mapping[str, Mapping[int, float]],
    with_mean: bool,
) -> Results:
    """Score held-out predictions, and return the results as far as a run's and a validation's are alike.

    Args:
        thresholds: Target -> fold -> the headline model's threshold.
        with_mean: Score the mean over the targets too.
    """
    targets, leads = data.tested_targets, [headline, STACK, SELECTED]
    scored = [score_models(target, predictions[target.name], data.units, leads) for target in targets]
    if with_mean and len(targets) > 1:
        scored.append(score_mean(targets, predictions, data.units, leads))
    fields = {
        "scoring": SCORING,
        "headline": str(headline),
        "protocol": data.design.protocol,
        "scores": [score for scores, _ in scored for score in scores],
        "comparisons": [comparison for _, comparisons in scored for comparison in comparisons],
        "targets": {
            target.name: {"kind": target.kind, "classes": list(target.classes), "scans": int(target.known.sum())}
            for target in targets
        },
        "details": _target_details(data, predictions, headline, thresholds),
        "folds": data.design.summary,
        "alerts": list(prediction_alerts(data, predictions, headline)),
        "versions": versions(),
    }
    return cast(Results, fields)


def gather_results(
    study: Study, run: RunFolder, sources: Sequence[StudySource], validation: CrossValidation
) -> Results:
    """Return the results of a study's cross-validation."""
    choices = validation.choices
    chosen = {fold: study.candidates[number - 1] for fold, number in validation.candidates.items()}
    results = score_cohort(
        study.data, validation.predictions, choices.headline, validation.thresholds, study.config.eval.mean
    )
    for score in results["scores"]:
        score["marks"] = _all_marks(study, choices, ModelId.parse(score["model"]), score["target"])
    results["alerts"] += [*training_alerts(study, study.fits, run), *candidate_alerts(chosen, run)]
    own_failures = [x["text"] for x in results["alerts"] if x["model"] == str(choices.headline) or not x["target"]]
    results |= {
        "method": study.model.base,
        "method_label": study.label,
        "modality": study.config.modality,
        "simulated": study.simulated,
        "site_probes": _site_probes(study, sources, results["scores"]),
        "confounds": study.confounds,
        "skipped": by_kind(study.faults),
        "shared_sites": sorted({site for each in study.with_candidates for site in each.shared_sites}),
        "warnings": list(dict.fromkeys([*study.warnings, *_chunk_warnings(study, run), *own_failures])),
        "provenance": _provenance(study, run, validation.winners),
    }
    if validation.stack_weights:
        results["stack_weights"] = dict(validation.stack_weights)
    if chosen:
        results["choices"] = {str(fold): candidate.name for fold, candidate in chosen.items()}
    return results


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


def describe_start(start: InitialWeights | None) -> dict[str, Any] | None:
    """Return the name of the weights that the study started from, and what the leak audit cannot say of them."""
    return {"name": start.name, "gaps": list(start.seen.gaps)} if start else None


def _provenance(study: Study, run: RunFolder, winners: dict[int, ModelId]) -> dict[str, Any]:
    config = study.config
    return {
        "data": run.data_digest,
        "seed": config.seed,
        "scans": len(study.data.cohort),
        "subjects": len(set(study.data.cohort.people)),
        "start": describe_start(study.start),
        "fits": [_describe_fit(run, fit) for fit in study.fits],
        "labelled": labelled_counts(study.data, config),
        "winners": {str(fold): str(model) for fold, model in winners.items()},
        "columns": {name: list(getattr(study.data.columns, name)) for name in ("features", "removed", "kept")},
        "candidates": [candidate.name for candidate in study.candidates],
        "probe": config.eval.probe,
        "prior": config.prior.kind if study.prior else "none",
        "bits": config.image.bits,
        "prior_saw_bits": study.prior.source.saw_bits() if study.prior and config.image.bits else False,
        **_hardware(study, run),
    }


def _hardware(study: Study, run: RunFolder) -> dict[str, str]:
    """Return the `device` and `precision` of the last training. On a cluster, another machine evaluates."""
    here = choose_hardware(study.config.train)
    header = read_tensors(run.fit(study.fits[-1].name).path / ENCODER, mapped=True)[1] if study.fits else {}
    return header.get("hardware") or {"device": str(here.device), "precision": here.precision}


def _chunk_warnings(study: Study, run: RunFolder) -> Iterator[str]:
    """Say so if the machine's memory has decided how many samples batch norm sees."""
    config, train = study.config, study.config.train
    if study.pretraining is None or train.micro_batch != "auto":
        return
    sizes = set()
    recomputed = False
    for fit in study.fits:
        for row in read_log(run.fit(fit.name).path / study.pretraining.method.folder_name(config)):
            if 0 < row.get("micro_batch", 0) * row.get("processes", 1) < min(train.batch_size, len(fit.train)):
                sizes.add(int(row["micro_batch"]))
                recomputed |= bool(row.get("checkpointing"))
    if sizes:
        with_checkpointing = ", with train.checkpointing=true" if recomputed else ""
        yield (
            f"A batch of {train.batch_size} did not fit in memory, so batch norm saw at most {listing(sorted(sizes))} "
            "samples at a time in each process, and another machine gives another encoder. To repeat it, set "
            f"train.micro_batch to that number{with_checkpointing}. A handful at a time gives a worse encoder than a "
            "larger GPU would."
        )


def _all_marks(study: Study, choices: ModelChoices, model: ModelId, target: str) -> list[str]:
    """Return a model's marks. A combination has those of its members, and `selected` those of every candidate."""
    marks: list[str] = []
    for leaf in choices.leaves(model):
        if leaf.base == SELECTED.base:
            for candidate in study.candidates:
                marks += _marks(candidate.study, candidate.study.model.with_variant(leaf.variant), target)
        else:
            marks += _marks(study, leaf, target)
    return list(dict.fromkeys(marks))


def _marks(study: Study, model: ModelId, target: str) -> Iterator[str]:
    """Yield what a reader must know wherever a score is shown."""
    is_method = model.base == study.model.base
    if model.variant == Variant.ADAPTED:
        yield "adapted"
    trained_on = []
    if is_method and study.pretraining and study.pretraining.uses_prior:
        trained_on += study.pretraining.supervised
    if study.start and (is_method or model.base == INITIAL.base):
        trained_on += seen_targets(study.start.seen, study.data.targets)
    if target in trained_on or (target == MEAN and trained_on):
        yield "supervised"
    if study.shared_sites and (is_method or model.base in (PRIOR.base, INITIAL.base, FEATURES.base)):
        yield "shared_sites"


def _describe_fit(run: RunFolder, fit: Fit) -> FitSummary:
    return {
        "name": fit.name,
        "scans": len(fit.train),
        "sites": sorted(set(fit.train.cohort.sites.tolist()) - {""}),
        "folds": list(fit.folds),
        "kernel": run.fit(fit.name).kernel(),
    }


def _site_probes(study: Study, sources: Sequence[StudySource], scores: list[Score]) -> list[dict[str, Any]]:
    """Return how well each model's features name the site, as a mean over folds."""
    records = []
    for model, by_fold in _site_accuracies(study, sources).items():
        mean = {key: float(np.mean([fold[key] for fold in by_fold])) for key in by_fold[0]}
        own_scores = [score for score in scores if score["model"] == str(model)]
        openbhb = None
        for score in own_scores:
            is_the_error_of_age = header_key(score["target"]) == "age" and score["metric"] == "mae"
            if is_the_error_of_age and study.data.design.protocol == "sites":
                openbhb = openbhb_score(score["value"], max(mean["linear"], mean["chance"]))
        marks = sorted({mark for score in own_scores for mark in score["marks"]})
        records.append({"model": str(model), "marks": marks, **mean, "openbhb": openbhb})
    return records


def rows_for_site_probes(cohort: Cohort) -> np.ndarray:
    """Return an equal sample of each site, which does not depend on the order of the rows."""
    sites = cohort.sites
    names = np.unique(sites)
    order = id_keys(cohort.ids).argsort()
    scans_a_site = min(_SCANS_A_SITE, _MOST_SCANS // len(names))
    return np.concatenate([order[sites[order] == name][:scans_a_site] for name in names])


def _site_accuracies(study: Study, sources: Sequence[StudySource]) -> dict[ModelId, list[dict[str, float]]]:
    """Probe all sites' features as each fold's probes get them. Features that folds share are probed once."""
    cohort = study.data.cohort
    if len(np.unique(cohort.sites)) < 2:
        return {}
    rows = rows_for_site_probes(cohort)
    is_harmonised = study.config.eval.harmonise != "none"

    accuracies: dict[ModelId, list[dict[str, float]]] = {}
    encoders = [source for source in sources[1:] if isinstance(source, EncoderSource)]
    for position, source in enumerate([sources[0], *encoders]):
        folds = study.data.tested_folds
        if not is_harmonised:
            of_each_fit = [fit.folds[0] for fit in study.fits if fit.folds]
            folds = of_each_fit if position == 0 and of_each_fit else folds[:1]
        for split in map(study.data.split, folds):
            embedding = source.features(split)[rows]
            for variant, features in _as_probed(study.config.eval, embedding, cohort.sites[rows], split.train[rows]):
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


def _target_details(
    data: LabelledCohort, predictions: Predictions, model: ModelId, thresholds: Mapping[str, Mapping[int, float]]
) -> dict[str, dict[str, Any]]:
    """Return a model's calibration, subgroups and permutation test by target. `thresholds` are by target and fold."""
    units = data.units
    groups = {name: rows[data.design.tested] for name, rows in _groups(data.covariates)}
    by_target = {}
    for target in data.tested_targets:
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
