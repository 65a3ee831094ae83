"""Gathers a report's content from a run's folder."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
from markupsafe import Markup

from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.feature_matrix import Features
from medkdu.evaluation.records import Results
from medkdu.evaluation.scores import Predictions
from medkdu.files import escape_formula, read_json, read_tensors
from medkdu.model.info import read_info
from medkdu.priors import PRIORS
from medkdu.reports.cohorts import read_cohorts
from medkdu.reports.content import Content, Embedding, HeldOut, MeanMap
from medkdu.reports.diagnosis import section
from medkdu.runs.folder import EMBEDDING, RunFolder
from medkdu.training.checkpoints import read_log

MAPS = "maps.safetensors"
_MOST_SCANS_MAPPED = 2000


def held_out_of(data: LabelledCohort, predictions: Predictions) -> HeldOut:
    """Scans without any label are left out, as they are from the stored predictions."""
    rows = np.any([target.known for target in data.tested_targets], axis=0)
    tested = data.tested
    targets = [target.scored(rows) for target in data.tested_targets]
    kept = {
        name: {model: [draws[0][rows]] for model, draws in models.items() if model.has_all_labels}
        for name, models in predictions.items()
    }
    return HeldOut(tested.ids[rows], tested.sites[rows], tested.subjects[rows], data.units.folds[rows], targets, kept)


def content_of(run: RunFolder, results: Results, held_out: HeldOut) -> Content:
    """A validation's folder has no recipe, and nothing of a training."""
    cohorts = read_cohorts(run.path, results, held_out)
    content = Content(
        run.path.name, results, held_out, cohorts["scored"], cohorts.get("pretraining"), cohorts.get("start")
    )
    if results["protocol"] == "external":
        return content
    config = run.stored_config()
    return replace(
        content,
        config=config,
        saved=read_info(run.model) if (run.model / "model.json").exists() else None,
        recipe=run.recipe.read_text("utf-8") if run.recipe.exists() else "",
        curves=_curves(run, results),
        maps=_stored_maps(run, config.colours),
        embedding=_embedding(run, results, held_out),
        diagnosis=section(read_json(run.diagnosis)) if run.diagnosis.exists() else Markup(),
    )


def _stored_maps(run: RunFolder, colours: int) -> dict[str, MeanMap]:
    reference = run.model / "reference.safetensors"
    if not ((run.path / MAPS).exists() and reference.exists()):
        return {}
    maps, header = read_tensors(run.path / MAPS)
    background = read_tensors(reference)[0]["template"][:colours].mean(0)
    return {name: MeanMap(background, values, header.get("scans")) for name, values in maps.items()}


def _curves(run: RunFolder, results: Results) -> dict[str, dict[str, list[float]]]:
    """Objective -> fit -> the loss of each epoch. Fine-tuning is left out."""
    curves: dict[str, dict[str, list[float]]] = {}
    for fit in results["provenance"]["fits"]:
        for folder in sorted(run.fit(fit["name"]).path.glob("*/")):
            if folder.name.startswith("finetune"):
                continue
            history = read_log(folder)
            if not history:
                continue
            columns = PRIORS[folder.name].curves if folder.name in PRIORS else ("loss",)
            for column in columns:
                title = folder.name if column == "loss" else f"{folder.name} {column}"
                curves.setdefault(title, {})[fit["name"]] = [row[column] for row in history]
    return curves


def _embedding(run: RunFolder, results: Results, held_out: HeldOut) -> Embedding | None:
    """The ids of stored predictions are as a CSV file holds them."""
    fits = results["provenance"]["fits"]
    if not fits:
        return None
    path = run.fit(fits[-1]["name"]).path / EMBEDDING
    if not path.exists():
        return None
    features = Features.load(path)
    rows = np.arange(0, len(held_out.ids), math.ceil(len(held_out.ids) / _MOST_SCANS_MAPPED))
    positions = pd.Series(range(len(features.ids)), list(map(escape_formula, features.ids)))
    chosen = positions[list(map(escape_formula, held_out.ids[rows].tolist()))].to_numpy()
    return Embedding(rows, np.asarray(features.values[chosen], np.float32))
