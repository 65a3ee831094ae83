"""Writes model/: an encoder with all that embedding a new scan takes, and the probes of a study that has targets."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from medkdu.data.cohort_builders import site_settings
from medkdu.data.preprocessing import ANATOMY_VERSION, TIV, appearance
from medkdu.data.scans import Scans, pooled
from medkdu.data.seen import SeenCohort, SeenHashes, row_digests, short_digests
from medkdu.data.tables.headers import header_key
from medkdu.evaluation.confounds import Harmoniser
from medkdu.evaluation.failures import possible_range, unlikeness, usual_limit
from medkdu.evaluation.model_ids import BEST, DEMOGRAPHICS, INITIAL, RANDOM, RAW, REGIONS, SELECTED, ModelId, Variant
from medkdu.evaluation.records import Results, Score
from medkdu.files import write_bytes, write_json, write_tensors
from medkdu.images.mri.regional_volumes import Atlas, are_tissue_maps
from medkdu.networks.weight_files import describe_encoder
from medkdu.priors.atlas import measure_regions
from medkdu.recipe.schema import Config
from medkdu.study import stages
from medkdu.study.advancing import seen_in_pretraining
from medkdu.study.alerts import training_alerts
from medkdu.study.encoder import COARSE, feature_distance, template_features
from medkdu.study.final_fit import FinalFit, final_fit
from medkdu.study.finetune import fine_tune
from medkdu.study.folder import RunFolder
from medkdu.study.history import write_history
from medkdu.study.input_bounds import fit_bounds, suffixes_of
from medkdu.study.lineup import Lineup, lineup_of
from medkdu.study.plan import Plan
from medkdu.study.predictor import ENCODER, Predictor
from medkdu.study.raw import Pixels, Voxels
from medkdu.study.results import describe_start, versions
from medkdu.study.saved import ATLAS, reader_file
from medkdu.training import embedding
from medkdu.training.checkpoints import save_weights

_SCANS_FOR_TEMPLATE = 1000
_SCANS_FOR_REFERENCE = 50_000


def write_encoder(plan: Plan, run: RunFolder) -> None:
    """For pretraining alone."""
    store = run.store(plan.fits[-1].name)
    network = stages.trained_network(store, plan.training)
    features = store.embedding().rows(plan.cohort.ids)
    rows = np.arange(len(plan.scans))
    seen = seen_in_pretraining(plan)
    _write_tensors(plan, run.model, network, features, rows, seen)
    write_history(run.model, seen)
    write_json(
        run.model / "model.json", _describe_encoder(plan, plan.scans) | {"alerts": [*training_alerts(plan, run)]}
    )


def write_model(plan: Plan, run: RunFolder, results: Results, raw: Pixels | Voxels | None) -> str | None:
    """Fit the saved model and write it. Return the candidate that it holds, if it holds one."""
    lineup, split = lineup_of(plan), plan.final_split()
    final = final_fit(plan, run, lineup, raw)
    scans = plan.scans.take(split.train)
    is_tuned = lineup.saved.variant == Variant.FINETUNED
    seen = seen_in_pretraining(final.plan)
    if final.networks and final.plan is not plan:
        seen |= seen_in_pretraining(plan)
    fitted_on = SeenCohort.of_scans("encoder" if is_tuned else "probes", scans, final.predictor.probes)
    if not plan.scans.has_images:  # the digest of a row with few values is that of its id
        digests = filter(None, row_digests(plan.columns.features[split.train]))
        fitted_on = replace(fitted_on, images=np.unique(short_digests(digests)))
    seen = seen.also(fitted_on)

    if plan.scans.has_images:
        store = final.run.store(final.plan.fits[-1].name)
        network = stages.trained_network(store, final.plan.training)
        features = store.embedding().rows(plan.cohort.ids)
        if is_tuned:
            _fine_tune(plan, final.predictor, network, features, store.folder / "finetune-all")
            features = embedding.embed(network, plan.scans, plan.config.train, "Embedding with the fine-tuned model")
        _write_tensors(final.plan, run.model, network, features, np.flatnonzero(split.train), seen)
    write_history(run.model, seen)
    about = _describe_encoder(final.plan, scans) | _describe_probes(plan, lineup, final, scans, results)
    about |= final.predictor.save(run.model) | _write_further_inputs(plan, final, run.model)
    write_json(run.model / "model.json", about)
    return final.choice


def _fine_tune(plan: Plan, predictor: Predictor, network: nn.Module, features: np.ndarray, folder: Path) -> None:
    """Train the network and the predictor's probes further, both in place."""
    linear = [probes[ENCODER] for probes in predictor.probes.values()]
    tuned = fine_tune(plan, plan.training, network, features, linear, plan.final_split(), folder)
    for probes, probe in zip(predictor.probes.values(), tuned, strict=True):
        probes[ENCODER] = probe


def _write_further_inputs(plan: Plan, final: FinalFit, folder: Path) -> dict[str, Any]:
    """Write what gives the inputs beside the encoder's features, and return what model.json says of them."""
    config = plan.config
    about: dict[str, Any] = {}
    for name, network in final.networks.items():
        vae = plan.training.method.vae(config) if name == str(plan.model) else None
        seen = SeenHashes() if name == str(RANDOM) else seen_in_pretraining(plan)
        save_weights(reader_file(folder, name), network, describe_encoder(config, vae, seen.as_text()))
        about.setdefault("networks", {})[name] = {"encoder": _architecture(config), "vae": vae}
    if final.projection:
        save_weights(reader_file(folder, str(RAW)), final.projection)
    if str(REGIONS) in final.predictor.inputs:
        write_bytes(folder / ATLAS, Atlas(config.eval.atlas).as_file())
        about["regions_are_volumes"] = are_tissue_maps(measure_regions(config, plan.cohort, config.eval.atlas))
    if TIV in map(header_key, final.predictor.columns):
        measured = [facts.tiv_ml for facts in plan.scans.facts]
        about["measures_head_size"] = plan.cohort.values(TIV, "").tolist() == measured
    return about


def _architecture(config: Config) -> dict[str, Any]:
    return config.model.model_dump(exclude={"weights", "freeze"})


def _write_tensors(
    plan: Plan, folder: Path, network: nn.Module, features: np.ndarray, rows: np.ndarray, seen: SeenHashes
) -> None:
    """`rows` are those of the plan's scans and of `features` that the model was fitted on."""
    config, scans = plan.config, plan.scans
    description = describe_encoder(config, plan.training.method.vae(config), seen.by_the_encoder().as_text())
    save_weights(folder / "encoder.safetensors", network, description)
    rows = np.sort(rows[scans.keys[rows].argsort()[:_SCANS_FOR_REFERENCE]])
    reference = _reference(scans.take(rows), features[rows], config)
    reference["template_features"] = template_features(network, reference["template"])
    write_tensors(folder / "reference.safetensors", reference, {})


def _describe_encoder(plan: Plan, scans: Scans) -> dict[str, Any]:
    config, method = plan.config, plan.training.method
    columns = site_settings(config.data)[2].model_dump(exclude={"split"})
    reading = config.data.model_dump(
        include={"orientation", "voxel_mm", "pattern", "views", "volumes", "missing", "site_from_dicom"}
    )
    return {
        "model": str(plan.model),
        "method": str(plan.model),
        "method_label": plan.label,
        "modality": config.modality,
        "preprocessing": {"version": plan.modality.version, **config.image.model_dump()},
        "anatomy_version": ANATOMY_VERSION if config.image.finds_brain else None,
        "data": reading | {"columns": columns},
        "orients_headers": bool(config.data.orientation) and not _are_arrays(scans),
        "image_kind": plan.cohort.image_kind,
        "suffixes": suffixes_of(scans.cohort.samples["path"]) if config.traits.is_volume else [],
        "appearance": appearance(scans.facts),
        "encoder": _architecture(config),
        "start": describe_start(plan),
        "vae": method.vae(config),
        "prior": config.prior.kind if plan.prior else "none",
        "sites": np.unique(scans.cohort.sites).tolist(),
        "scans": {"pretraining": _pretraining_scans(plan)},
        "simulated": plan.simulated,
        "versions": versions(),
    }


def _are_arrays(scans: Scans) -> bool:
    return all(str(path).lower().endswith(".npy") for path in scans.cohort.samples["path"])


def _pretraining_scans(plan: Plan) -> int:
    return len(plan.fits[-1].train) if plan.fits else 0


def _describe_probes(plan: Plan, lineup: Lineup, final: FinalFit, scans: Scans, results: Results) -> dict[str, Any]:
    settings, model = plan.config.eval, lineup.saved
    # `predict --adapt` moves the encoder's features, and nothing else.
    can_adapt = final.predictor.inputs == [ENCODER] and not (settings.residualise or settings.harmonise_keep)
    trainings = {str(leaf.with_variant(None)) for leaf in lineup.leaves(model)}
    # Where the folds chose different models to save, the score of each fold's own choice is the honest estimate.
    estimate = BEST if results.get("headline") == str(BEST) else model
    adapted = model.with_variant(Variant.ADAPTED)
    alerts = [x for x in results["alerts"] if x["model"] in ((str(model), str(estimate)) if x["target"] else trainings)]
    alerts += [x for x in results["alerts"] if "untested" in x["kinds"] and x not in alerts]
    if final.choice and final.plan.fits:
        saved_fit = replace(final.plan, fits=final.plan.fits[-1:])
        alerts += [alert | {"model": str(SELECTED)} for alert in training_alerts(saved_fit, final.run)]
    baselines = {INITIAL, RANDOM, RAW, DEMOGRAPHICS}
    if model.variant != Variant.FINETUNED:
        baselines |= {plan.model, *lineup.leaves(model)}
    baselines.discard(estimate)
    return {
        "model": str(model),
        "scoring": results["scoring"],
        "protocol": results["protocol"],
        "targets": results["targets"],
        "labels": settings.model_dump(mode="json", include={"targets", "uncertain", "unmentioned", "mean"}),
        "scans": {"probes": len(scans), "pretraining": _pretraining_scans(final.plan)},
        "choice": final.choice,
        "members": list(map(str, lineup.leaves(model))),
        "holds_training_rows": final.predictor.has_a_lift,
        "age_controls": settings.controls if settings.brain_age else None,
        "estimated_by": _scores_of(results, estimate),
        "harmonise": settings.harmonise,
        "adapted_by": _scores_of(results, adapted) if can_adapt else [],
        "uncalibrated": _uncalibrated(results, model, estimate),
        "uncalibrated_if_adapted": _uncalibrated(results, adapted),
        "baselines": _scores_of(results, *baselines),
        "alerts": alerts,
        "ranges": {target.name: possible_range(target.values) for target in plan.targets if not target.classes},
    }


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


def _reference(scans: Scans, features: np.ndarray, config: Config) -> dict[str, np.ndarray]:
    """Return what the training scans are like."""
    some = scans.sample(_SCANS_FOR_TEMPLATE)
    template = sum((some.plain([row]) for row in range(len(some))), torch.zeros(())) / len(some)
    cached_channels = template[:, : scans.shape[0]]
    mean = features.mean(0)
    spread = features.std(0)
    distances = (
        unlikeness(some.coarse(COARSE), pooled(cached_channels, COARSE)[0]),
        feature_distance(features, mean, spread),
    )
    return {
        "template": template[0].numpy(),
        "mean": mean,
        "spread": spread,
        "within_sites": Harmoniser.fit("", features, scans.cohort.sites).spread,
        "limits": np.array([max(usual_limit(own), np.quantile(own, 0.99)) for own in distances]),
        **fit_bounds(scans, template[0].numpy(), len(some), config),
    }
