"""Scores a saved model on a new labelled cohort. Nothing is fitted."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from medkdu.errors import by_kind, listing, with_private
from medkdu.evaluation.model_ids import ModelId
from medkdu.evaluation.records import Results
from medkdu.evaluation.scores import SCORING, Predictions
from medkdu.files import atomic_folder, require_new, write_json
from medkdu.inference.new_cohort import NewCohort, read_new_cohort
from medkdu.recipe.sections.training import Train
from medkdu.reports import findings
from medkdu.reports.writing import write_all, write_check_page
from medkdu.study import qc
from medkdu.study.alerts import prediction_alerts
from medkdu.study.cohort_facts import write_cohorts
from medkdu.study.folder import RunFolder
from medkdu.study.plan import is_simulated
from medkdu.study.predictions import write_predictions
from medkdu.study.predictor import ENCODER
from medkdu.study.reporting import content_of, held_out_of
from medkdu.study.results import describe_targets, score_all, versions
from medkdu.study.robustness import target_details
from medkdu.study.saved import Model, SavedModel, load_model
from medkdu.training.embedding import embed

_VOXELS_AT_ONCE = 2**22


def validate(folder: Path, table: Path, out: Path, overrides: Mapping[str, Any], trust_code: bool = False) -> Results:
    """Write results.json, predictions.csv and the report into the new folder `out`, and return the results."""
    out = out.expanduser().resolve()
    require_new(out, folder=True)
    model = load_model(folder, trust_code)
    new = read_new_cohort(model, table.expanduser(), overrides, out)
    inputs = dict(new.inputs)
    cautions = []
    if isinstance(model, SavedModel):
        for input_name, reader in model.readers.items():
            inputs[input_name] = embed(reader, new.scans, Train(), f"Embedding {len(new.scans)} scans for {input_name}")
        cautions = list(_cautions(model, new, inputs[ENCODER]))
    name = ModelId.parse(model.about["model"])
    predictions = {target.name: {name: [model.predictor.decide(target.name, inputs)]} for target in new.targets}
    results = _results(model, new, predictions, cautions)

    with atomic_folder(out) as scratch:
        write_predictions(new, predictions, scratch)
        write_json(scratch / "results.json", results)
        write_cohorts(scratch, new)
        content = content_of(RunFolder(scratch), results, held_out_of(new, predictions))
        write_check_page(content, scratch)
        write_all(replace(content, title=out.name), scratch)
    return results


def _results(model: Model, new: NewCohort, predictions: Predictions, cautions: list[str]) -> Results:
    about, name = model.about, ModelId.parse(model.about["model"])
    scores, comparisons = score_all(new, predictions, new.config.eval.mean)
    for score in scores:
        score["marks"] = ["shared_sites"] if new.shared_sites else []
    alerts = list(prediction_alerts(new, predictions, name))
    thresholds = {target: {0: model.predictor.threshold(target)} for target in model.targets}
    return {
        "scoring": SCORING,
        "method": str(name),
        "headline": str(name),
        "method_label": findings.saved_label(about),
        "modality": about["modality"],
        "protocol": new.design.protocol,
        "simulated": about["simulated"] or is_simulated(new.cohort),
        "scores": scores,
        "comparisons": comparisons,
        "expected": about["estimated_by"],
        "targets": describe_targets(new),
        "site_probes": [],
        "details": target_details(new, predictions, name, thresholds),
        "confounds": qc.confounds(new),
        "skipped": by_kind(new.cohort.faults),
        "folds": {},
        "shared_sites": new.shared_sites,
        "alerts": alerts,
        "warnings": list(dict.fromkeys([*new.warnings, *cautions, *(alert["text"] for alert in alerts)])),
        "provenance": {
            "scans": len(new.cohort),
            "subjects": len(set(new.cohort.people)),
            "audit_gaps": list(model.seen.gaps),
            "model": {key: about[key] for key in ("protocol", "sites", "scans", "versions")},
        },
        "versions": versions(),
    }


def _cautions(model: SavedModel, new: NewCohort, features: np.ndarray) -> Iterator[str]:
    if "scoring" not in model.about:
        yield "The model was made by an earlier medkdu, which did not calibrate its probabilities."
    step = max(1, _VOXELS_AT_ONCE // model.reference["template"].size)
    strangeness = []
    for start in range(0, len(features), step):
        rows = np.arange(start, min(start + step, len(features)))
        strangeness.append(model.strangeness(new.scans.plain(rows), features[rows]))
    unlike = ~(np.concatenate(strangeness) <= 1)
    if unlike.any():
        text = f"{unlike.sum()} of {len(unlike)} scan(s) are unlike the training scans."
        yield with_private(text, listing(new.cohort.ids[unlike]))
