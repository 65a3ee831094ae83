"""Scores a saved model on a new labelled cohort. Nothing is fitted."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from medkdu import upgrade
from medkdu.cohort.audit import seen_sites
from medkdu.cohort.confounders import find_confounds
from medkdu.cohort.labelled import LabelledCohort, is_simulated
from medkdu.errors import by_kind, listing
from medkdu.evaluation.model_ids import ModelId
from medkdu.evaluation.records import Results
from medkdu.evaluation.scores import Predictions
from medkdu.files import atomic_folder, require_new, write_json
from medkdu.inference.new_cohort import read_new_cohort, recipe_for_table
from medkdu.model.saved import Model, load_model
from medkdu.reports.cohorts import write_cohorts
from medkdu.reports.content import held_out_of, read_content
from medkdu.reports.names import saved_label
from medkdu.reports.writing import write_check_page, write_report
from medkdu.runs.folder import RunFolder
from medkdu.runs.predictions import write_predictions
from medkdu.study.results import score_cohort


def validate(folder: Path, table: Path, out: Path, overrides: Mapping[str, Any], trust_code: bool = False) -> Results:
    """Write results.json, predictions.csv and the report into the new folder `out`, and return the results."""
    out = out.expanduser().resolve()
    require_new(out, folder=True)
    model = load_model(folder, trust_code)
    config = recipe_for_table(model, table.expanduser(), overrides)
    data, inputs, warnings = read_new_cohort(model, config, out, is_scored=True)
    warnings += upgrade.cautions_of_model(model.info.scoring)
    if others := sorted(site for site in set(data.cohort.sites.tolist()) if model.info.is_calibrated_elsewhere(site)):
        warnings.append(
            f"The model is calibrated for another site than {listing(others)}. Use the model as it was saved."
        )
    model_id = ModelId.parse(model.info.model)
    predictions = {target.name: {model_id: [model.predictor.decide(target.name, inputs)]} for target in data.targets}
    results = _results(model, data, predictions, config.eval.mean, warnings)

    with atomic_folder(out) as scratch:
        write_predictions(data, predictions, scratch)
        write_json(scratch / "results.json", results)
        write_cohorts(scratch, data)
        content = read_content(RunFolder(scratch), held_out_of(data, predictions, model_id))
        write_check_page(content, scratch)
        write_report(replace(content, title=out.name), scratch)
    return results


def _results(
    model: Model, data: LabelledCohort, predictions: Predictions, with_mean: bool, warnings: list[str]
) -> Results:
    info = model.info
    thresholds = {target: {0: model.predictor.threshold(target)} for target in info.targets}
    results = score_cohort(data, predictions, ModelId.parse(info.model), thresholds, with_mean)
    shared_sites = seen_sites(model.seen.without_calibration(), data.cohort)
    for score in results["scores"]:
        score["marks"] = ["shared_sites"] if shared_sites else []
        if info.calibration and score["target"] in info.calibration["targets"]:
            score["marks"].append("calibrated")
    results |= {
        "method": info.model,
        "method_label": saved_label(info),
        "modality": info.modality,
        "simulated": info.simulated or is_simulated(data.cohort),
        "expected": info.estimated_by,
        "site_probes": [],
        "confounds": find_confounds(data),
        "skipped": by_kind(data.cohort.faults),
        "shared_sites": shared_sites,
        "warnings": list(dict.fromkeys([*warnings, *(alert["text"] for alert in results["alerts"])])),
        "provenance": {
            "scans": len(data.cohort),
            "subjects": len(set(data.cohort.people)),
            "audit_gaps": list(model.seen.gaps),
            "model": {"protocol": info.protocol, "sites": info.sites, "scans": info.scans, "versions": info.versions},
        },
    }
    return results
