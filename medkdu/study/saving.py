"""Writes model/: an encoder with all that embedding a new scan takes, and the probes of a study that has targets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from medkdu.cohort.label_draws import labelled_rows
from medkdu.console import say
from medkdu.data.cohort_builders import site_settings
from medkdu.data.preprocessing import ANATOMY_VERSION, TIV, appearance
from medkdu.data.seen import SeenHashes
from medkdu.data.tables.headers import header_key
from medkdu.evaluation.brain_age import line_of_gap
from medkdu.evaluation.cross_validation import CrossValidation, FittedModels, ModelChoices, fit_neighbours
from medkdu.evaluation.failures import possible_range
from medkdu.evaluation.model_ids import (
    BEST,
    DEMOGRAPHICS,
    INITIAL,
    PRIOR,
    RANDOM,
    RAW,
    REGIONS,
    SELECTED,
    ModelId,
    Variant,
)
from medkdu.evaluation.new_site import margin_over_sites
from medkdu.evaluation.probes import Probe
from medkdu.evaluation.records import Alert, Results, Score
from medkdu.evaluation.splits import Draw, Split
from medkdu.files import write_json
from medkdu.images.mri.regional_volumes import Atlas, are_tissue_maps
from medkdu.model.history import write_history
from medkdu.model.info import EncoderInfo, ModelInfo, preprocessing_version
from medkdu.model.predictor import ENCODER, Predictor
from medkdu.model.reference import suffixes_of, write_reference
from medkdu.model.saved import ATLAS, reader_file
from medkdu.networks.weights import describe_encoder
from medkdu.priors.atlas import measure_regions
from medkdu.recipe.schema import Config
from medkdu.runs.folder import RunFolder
from medkdu.study.alerts import training_alerts
from medkdu.study.finetune import fine_tune, fine_tuning_name
from medkdu.study.pretraining import Pretraining
from medkdu.study.results import describe_start, versions
from medkdu.study.sources import EncoderSource, ModelParts, StudySource, own_source
from medkdu.study.study import Study
from medkdu.training.checkpoints import save_weights
from medkdu.training.embedding import embed

_SCANS_FOR_REFERENCE = 50_000


def save_encoder(study: Study, run: RunFolder) -> None:
    """Write the model of a study that only pretrains."""
    source, split = own_source(study, run), study.data.final_split()
    assert isinstance(source, EncoderSource)
    seen = _history(study)
    _write_encoder(source.pretraining, run.model, source.network(split), source.features(split), split.train, seen)
    write_history(run.model, seen)
    alerts = list(training_alerts(study, study.fits, run))
    write_json(run.model / "model.json", EncoderInfo(**_describe_encoder(study), alerts=alerts).as_json())
    for alert in alerts:
        say(f"Warning: {alert['text']}", style="yellow")


def save_model(
    study: Study,
    run: RunFolder,
    sources: Sequence[StudySource],
    validation: CrossValidation,
    final: FittedModels,
    results: Results,
) -> str | None:
    """Write the model that the study saves, from its probes in `final`. Return the candidate that it holds, if any."""
    data, choices = study.data, validation.choices
    split = data.final_split()
    with_labels = split.only(labelled_rows(data, split.train, choices.saved_draw, study.config.seed))
    leaves = choices.leaves(choices.saved_probes)
    members = [source for source in sources if source.model in leaves]
    own, candidate = sources[0], None
    if SELECTED in leaves:  # whose encoder is then the one that is saved
        candidate = next(each for each in study.candidates if each.number == final.candidate)
        own = own_source(candidate.study, candidate.folder(run), SELECTED)
        members.append(own)

    parts = ModelParts(Predictor({target.name: {} for target in data.targets}))
    for source in members:
        is_the_encoder = source is own and isinstance(own, EncoderSource)
        probes = _probes_of(source, choices, final, split)
        source.export(split, probes, ENCODER if is_the_encoder else source.input_name, parts)

    seen = _history(own.study)
    if parts.networks and candidate:
        seen |= _history(study)
    seen = seen.also(data.as_seen("encoder" if choices.saves_fine_tuned else "probes", split.train))
    alerts = _alerts_of_model(choices, results)
    if isinstance(own, EncoderSource):
        network, features = own.network(split), own.features(split)
        if choices.saves_fine_tuned:
            features = _fine_tune(own, network, features, parts.predictor, with_labels, choices.saved_draw)
        _write_encoder(own.pretraining, run.model, network, features, split.train, seen)
        if candidate:
            of_its_fit = training_alerts(own.study, own.study.fits[-1:], own.run)
            alerts += [alert | {"model": str(SELECTED)} for alert in of_its_fit]
    write_history(run.model, seen)

    fields = _describe_encoder(own.study) | _describe_probes(study, choices, parts.predictor, results)
    fields["scans"] = {"probes": int((with_labels.train & data.has_a_label).sum()), **fields["scans"]}
    if study.config.eval.brain_age:
        age = next(target for target in data.targets if header_key(target.name) == "age")
        fields["scans"]["age_controls"] = int((split.train & age.known).sum())
    fields |= _describe_errors(study, validation)
    fields |= parts.predictor.save(run.model) | _write_further_inputs(study, parts, run.model)
    info = ModelInfo(**fields, choice=candidate.name if candidate else None, alerts=alerts)
    write_json(run.model / "model.json", info.as_json())
    return info.choice


def _probes_of(source: StudySource, choices: ModelChoices, final: FittedModels, split: Split) -> dict[str, Probe]:
    """Return, for each of its targets, the probe by which a source takes part in the saved model."""
    if choices.saved.variant == Variant.KNN:
        features = source.adjusted(split).values
        return {target.name: fit_neighbours(features, split, target) for target in source.targets}
    probes = {}
    for target in source.targets:
        threshold = final.outcome(target.name, choices.saved_probes.with_budget(choices.saved.budget)).threshold
        probe = _summands(choices, final, target.name, choices.saved_probes)[source.model]
        probes[target.name] = replace(probe, threshold=threshold)
    return probes


def _summands(choices: ModelChoices, final: FittedModels, target: str, model: ModelId) -> dict[ModelId, Probe]:
    """Return probes whose outputs add up to the model's, with any stack's weights folded in."""
    outcome = final.outcome(target, model.with_budget(choices.saved.budget))
    if outcome.stack is None:
        assert outcome.probe is not None
        return {model: outcome.probe}
    probes = {}
    for weight, member in zip(outcome.stack.weights, choices.members(model), strict=True):
        for leaf, probe in _summands(choices, final, target, member).items():
            probes[leaf] = replace(probe, weight=weight * probe.weight, bias=weight * probe.bias)
    first = next(iter(probes))
    return probes | {first: replace(probes[first], bias=probes[first].bias + outcome.stack.bias)}


def _history(study: Study) -> SeenHashes:
    """Return whom the study's last encoder has seen."""
    return study.pretraining.history(study.fits[-1]) if study.pretraining else SeenHashes()


def _fine_tune(
    source: EncoderSource, network: nn.Module, features: np.ndarray, predictor: Predictor, split: Split, draw: Draw
) -> np.ndarray:
    """Train the network and the predictor's probes further, both in place, and return the new features."""
    pretraining = source.pretraining
    linear = [probes[ENCODER] for probes in predictor.probes.values()]
    folder = source.folder(split).path / fine_tuning_name(split, draw)
    tuned = fine_tune(pretraining, network, features, linear, split, folder)
    for probes, probe in zip(predictor.probes.values(), tuned, strict=True):
        probes[ENCODER] = probe
    return embed(network, pretraining.scans, pretraining.config.train, "Embedding with the fine-tuned model")


def _write_encoder(
    pretraining: Pretraining,
    folder: Path,
    network: nn.Module,
    features: np.ndarray,
    train: np.ndarray,
    seen: SeenHashes,
) -> None:
    """Write the network, and what its training scans are like. `train` is a mask of those."""
    config, scans = pretraining.config, pretraining.scans
    description = describe_encoder(config, pretraining.method.vae(config), seen.by_the_encoder().as_text())
    save_weights(folder / "encoder.safetensors", network, description)
    rows = np.flatnonzero(train)
    rows = np.sort(rows[scans.keys[rows].argsort()[:_SCANS_FOR_REFERENCE]])
    write_reference(folder, scans.take(rows), features[rows], network, config)


def _write_further_inputs(study: Study, parts: ModelParts, folder: Path) -> dict[str, Any]:
    """Write what gives the inputs beside the encoder's features, and return the fields of `ModelInfo` on them."""
    config, cohort, pretraining = study.config, study.data.cohort, study.pretraining
    fields: dict[str, Any] = {}
    if pretraining is None:
        return fields
    for name, network in parts.networks.items():
        vae = pretraining.method.vae(config) if name == str(study.model) else None
        seen = SeenHashes() if name == str(RANDOM) else _history(study)
        save_weights(reader_file(folder, name), network, describe_encoder(config, vae, seen.as_text()))
        fields.setdefault("networks", {})[name] = {"encoder": _architecture(config), "vae": vae}
    if parts.prior:
        network, fields["prior_network"] = parts.prior
        save_weights(reader_file(folder, str(PRIOR)), network)
    if parts.projection:
        save_weights(reader_file(folder, str(RAW)), parts.projection)
    if str(REGIONS) in parts.predictor.inputs:
        Atlas(config.eval.atlas).write(folder / ATLAS)
        fields["regions_are_volumes"] = are_tissue_maps(measure_regions(config, cohort, config.eval.atlas))
    if TIV in map(header_key, parts.predictor.columns):
        measured = [facts.tiv_ml for facts in pretraining.scans.facts]
        fields["measures_head_size"] = cohort.values(TIV, "").tolist() == measured
    return fields


def _architecture(config: Config) -> dict[str, Any]:
    return config.model.model_dump(exclude={"weights", "freeze"})


def _describe_encoder(study: Study) -> dict[str, Any]:
    """Return the fields of `EncoderInfo`, but for its alerts."""
    config, data, pretraining = study.config, study.data, study.pretraining
    train = data.final_split().train
    paths = data.cohort.samples["path"][train]
    are_arrays = all(str(path).lower().endswith(".npy") for path in paths)
    reading = config.data.model_dump(
        include={"orientation", "voxel_mm", "pattern", "views", "volumes", "missing", "site_from_dicom"}
    )
    return {
        "model": str(study.model),
        "method": str(study.model),
        "method_label": study.label,
        "modality": config.modality,
        "preprocessing": {"version": preprocessing_version(config), **config.image.model_dump()},
        "anatomy_version": ANATOMY_VERSION if config.image.finds_brain else None,
        "data": reading | {"columns": site_settings(config.data)[2].model_dump(exclude={"split"})},
        "orients_headers": bool(config.data.orientation) and not are_arrays,
        "image_kind": data.cohort.image_kind,
        "suffixes": suffixes_of(paths) if config.traits.is_volume else [],
        "appearance": appearance(pretraining.scans.facts[train] if pretraining else ()),
        "encoder": _architecture(config),
        "start": describe_start(study.start),
        "vae": pretraining.method.vae(config) if pretraining else None,
        "prior": config.prior.kind if study.prior else "none",
        "sites": np.unique(data.cohort.sites[train]).tolist(),
        "scans": {"pretraining": len(study.fits[-1].train) if pretraining else 0},
        "simulated": study.simulated,
        "versions": versions(),
    }


def _describe_probes(study: Study, choices: ModelChoices, predictor: Predictor, results: Results) -> dict[str, Any]:
    """Return the fields of `ModelInfo` on what the model predicts, and how well."""
    settings, model, estimate = study.config.eval, choices.saved, _estimated_by(choices)
    adapted = model.with_variant(Variant.ADAPTED)
    # `predict --adapt` moves the encoder's features, and nothing else.
    members = choices.leaves(choices.saved_probes)
    can_adapt = predictor.inputs == [ENCODER] and not (settings.residualise or settings.harmonise_keep)
    baselines = {INITIAL, RANDOM, RAW, DEMOGRAPHICS}
    if not choices.saves_fine_tuned:
        baselines |= {study.model, *members}
    baselines.discard(estimate)
    return {
        "model": str(model),
        "scoring": results["scoring"],
        "protocol": results["protocol"],
        "targets": results["targets"],
        "labels": settings.model_dump(mode="json", include={"targets", "uncertain", "unmentioned", "mean"}),
        "members": list(map(str, members if len(members) > 1 else [model])),
        "holds_training_rows": predictor.holds_training_rows,
        "age_controls": settings.controls if settings.brain_age else None,
        "estimated_by": _scores_of(results, estimate),
        "harmonise": settings.harmonise,
        "adapted_by": _scores_of(results, adapted) if can_adapt else [],
        "uncalibrated": _uncalibrated(results, model, estimate),
        "uncalibrated_if_adapted": _uncalibrated(results, adapted),
        "baselines": _scores_of(results, *baselines),
        "ranges": {target.name: possible_range(target.values) for target in study.data.targets if not target.classes},
    }


def _describe_errors(study: Study, validation: CrossValidation) -> dict[str, Any]:
    """Return the fields of `ModelInfo` that come from the held-out errors of its values."""
    choices, sites = validation.choices, study.data.tested.sites
    fields: dict[str, Any] = {"margins": {}, "margins_if_adapted": {}, "age_gap": None, "calibration": None}
    models = {"margins": _estimated_by(choices), "margins_if_adapted": choices.saved.with_variant(Variant.ADAPTED)}
    for target in study.data.tested_targets:
        if target.classes:
            continue
        truth, own_sites = target.values[target.known], sites[target.known]
        predictions = validation.predictions[target.name]
        errors = {model: draws[0][target.known] - truth for model, draws in predictions.items()}
        for field, model in models.items():
            if model in errors and (margin := margin_over_sites(errors[model], own_sites)) is not None:
                fields[field][target.name] = margin
        if study.config.eval.brain_age and header_key(target.name) == "age":
            slope, intercept = line_of_gap(truth, errors[_estimated_by(choices)], own_sites)
            fields["age_gap"] = {"slope": slope, "intercept": intercept, "spread": None}
    return fields


def _estimated_by(choices: ModelChoices) -> ModelId:
    """Return whose scores estimate the saved model. Where the folds chose differently, only `best` is honest."""
    return BEST if choices.headline == BEST else choices.saved


def _alerts_of_model(choices: ModelChoices, results: Results) -> list[Alert]:
    """Return the alerts on the saved model's predictions, on its members' trainings, and on untested classes."""
    predicting = {str(choices.saved), str(_estimated_by(choices))}
    trained = {leaf.base for leaf in choices.leaves(choices.saved_probes)}
    alerts = [alert for alert in results["alerts"] if alert["model"] in (predicting if alert["target"] else trained)]
    return alerts + [alert for alert in results["alerts"] if "untested" in alert["kinds"] and alert not in alerts]


def _uncalibrated(results: Results, *models: ModelId) -> list[str]:
    """Return the targets whose probabilities were off where they were held out."""
    off = {
        alert["target"]
        for alert in results["alerts"]
        if alert["model"] in map(str, models) and {"level", "saturated"}.intersection(alert["kinds"])
    }
    return [name for name, target in results["targets"].items() if target["classes"] and name in off]


def _scores_of(results: Results, *models: ModelId) -> list[Score]:
    return [score for score in results["scores"] if ModelId.parse(score["model"]) in models]
