"""Writes the out-of-fold predictions as tables. Of a model with fewer labels, those hold the first draw."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.special import expit

from medkdu.evaluation.failures import saturated
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.scores import Predictions
from medkdu.files import write_csv, write_json, write_tensors
from medkdu.study.plan import LabelledScans

COLUMNS = ("id", "subject", "site", "fold", "model", "target", "truth", "prediction")
CHECKSUMS = "checksums.json"
_TABLES = ("predictions.csv", "probabilities.csv", "log_odds.csv")


def write_predictions(labelled: LabelledScans, predictions: Predictions, folder: Path) -> None:
    for name in (CHECKSUMS, *_TABLES[1:]):  # of an earlier scoring, whose log odds would be taken for these
        (folder / name).unlink(missing_ok=True)
    write_csv(folder / "predictions.csv", COLUMNS, _prediction_rows(labelled, predictions))

    ranked = [target for target in labelled.tested_targets if "auc" in target.metrics]
    header = ["id", "model", "target", "class"]
    multiclass = [target for target in ranked if target.kind == "multiclass"]
    if multiclass:
        rows = ([*key, float(expit(value))] for key, value, _ in _class_rows(labelled, multiclass, predictions))
        write_csv(folder / "probabilities.csv", [*header, "probability"], rows)
    # A probability near 1 has lost the digits that an AUC ranks by.
    extreme = [[*key, value] for key, value, certain in _class_rows(labelled, ranked, predictions) if certain]
    if extreme:
        write_csv(folder / "log_odds.csv", [*header, "log_odds"], extreme)
    _write_draws(labelled, predictions, folder / "draws.safetensors")
    written = [name for name in _TABLES if (folder / name).exists()]
    write_json(folder / CHECKSUMS, {"sha256": {name: checksum(folder / name) for name in written}})


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_draws(labelled: LabelledScans, predictions: Predictions, path: Path) -> None:
    """Store every draw of the models with fewer labels: values, log odds, or for an accuracy the class alone."""
    tensors = {}
    for target in labelled.tested_targets:
        for model, draws in predictions[target.name].items():
            if not model.has_all_labels:
                stacked = np.stack(draws)
                is_ranked = not target.classes or "auc" in target.metrics
                tensors[f"{target.name}/{model}"] = stacked if is_ranked else stacked.argmax(2).astype(np.int32)
    if tensors:
        write_tensors(path, tensors, {"ids": labelled.tested.ids.tolist()})


def _prediction_rows(labelled: LabelledScans, predictions: Predictions) -> Iterator[list[object]]:
    cohort, folds = labelled.tested, labelled.units.folds
    who = list(zip(cohort.ids.tolist(), cohort.subjects.tolist(), cohort.sites.tolist(), folds.tolist(), strict=True))
    for target in labelled.tested_targets:
        for model, draws in predictions[target.name].items():
            for row in np.flatnonzero(target.known).tolist():
                yield [*who[row], str(model), target.name, *_truth_and_prediction(target, row, draws[0][row])]


def _truth_and_prediction(target: Target, row: int, predicted: np.ndarray) -> tuple[object, object]:
    truth = target.values[row]
    if target.kind == "continuous":
        return float(truth), float(predicted)
    if target.kind == "binary":
        return int(truth), float(expit(predicted[1]))
    return target.classes[int(truth)], target.classes[predicted.argmax()]


def _class_rows(
    labelled: LabelledScans, targets: Sequence[Target], predictions: Predictions
) -> Iterator[tuple[list[str], float, bool]]:
    """Yield the id, model, target and class, that class's log odds, and whether the scan's prediction is saturated."""
    ids = labelled.tested.ids.tolist()
    for target in targets:
        for model, draws in predictions[target.name].items():
            certain = saturated(draws[0]).tolist()
            for row in np.flatnonzero(target.known).tolist():
                for name, value in zip(target.classes, draws[0][row].tolist(), strict=True):
                    yield [ids[row], str(model), target.name, name], value, certain[row]
