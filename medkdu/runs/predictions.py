"""Writes a run's held-out predictions, and reads them again."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from medkdu.cohort.labelled import LabelledCohort
from medkdu.errors import DamagedFileError, InputError
from medkdu.evaluation import log_odds
from medkdu.evaluation.failures import saturated
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import ModelId
from medkdu.evaluation.records import Results, Score
from medkdu.evaluation.scores import Predictions
from medkdu.files import escape_formula, read_json, read_tensors, write_csv, write_json, write_tensors
from medkdu.recipe.schema import identity
from medkdu.recipe.yaml_files import read_yaml
from medkdu.runs.folder import RunFolder
from medkdu.upgrade import SCORE_AGAIN

COLUMNS = ("id", "subject", "site", "fold", "model", "target", "truth", "prediction")
CHECKSUMS = "checksums.json"
_TABLES = ("predictions.csv", "probabilities.csv", "log_odds.csv")
SCAN_COLUMNS = ["subject", "site", "fold", "truth"]


def write_predictions(data: LabelledCohort, predictions: Predictions, folder: Path) -> None:
    """Write the tables and their checksums. Of a model with fewer labels, they hold the first draw."""
    for name in (CHECKSUMS, *_TABLES[1:]):  # of an earlier scoring, whose log odds would be taken for these
        (folder / name).unlink(missing_ok=True)
    write_csv(folder / "predictions.csv", COLUMNS, _prediction_rows(data, predictions))

    ranked = [target for target in data.tested_targets if "auc" in target.metrics]
    header = ["id", "model", "target", "class"]
    multiclass = [target for target in ranked if target.kind == "multiclass"]
    if multiclass:
        rows = ([*key, float(expit(value))] for key, value, _ in _class_rows(data, multiclass, predictions))
        write_csv(folder / "probabilities.csv", [*header, "probability"], rows)
    # A probability near 1 has lost the digits that an AUC ranks by.
    extreme = [[*key, value] for key, value, certain in _class_rows(data, ranked, predictions) if certain]
    if extreme:
        write_csv(folder / "log_odds.csv", [*header, "log_odds"], extreme)
    _write_draws(data, predictions, folder / "draws.safetensors")
    written = [name for name in _TABLES if (folder / name).exists()]
    write_json(folder / CHECKSUMS, {"sha256": {name: checksum(folder / name) for name in written}})


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_draws(data: LabelledCohort, predictions: Predictions, path: Path) -> None:
    """Store every draw of the models with fewer labels: values, log odds, or for an accuracy the class alone."""
    tensors = {}
    for target in data.tested_targets:
        for model, draws in predictions[target.name].items():
            if not model.has_all_labels:
                stacked = np.stack(draws)
                is_ranked = not target.classes or "auc" in target.metrics
                tensors[f"{target.name}/{model}"] = stacked if is_ranked else stacked.argmax(2).astype(np.int32)
    if tensors:
        write_tensors(path, tensors, {"ids": data.tested.ids.tolist()})


def _prediction_rows(data: LabelledCohort, predictions: Predictions) -> Iterator[list[object]]:
    cohort, folds = data.tested, data.units.folds
    who = list(zip(cohort.ids.tolist(), cohort.subjects.tolist(), cohort.sites.tolist(), folds.tolist(), strict=True))
    for target in data.tested_targets:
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
    data: LabelledCohort, targets: Sequence[Target], predictions: Predictions
) -> Iterator[tuple[list[str], float, bool]]:
    """Yield the id, model, target and class, that class's log odds, and whether the scan's prediction is saturated."""
    ids = data.tested.ids.tolist()
    for target in targets:
        for model, draws in predictions[target.name].items():
            certain = saturated(draws[0]).tolist()
            for row in np.flatnonzero(target.known).tolist():
                for name, value in zip(target.classes, draws[0][row].tolist(), strict=True):
                    yield [ids[row], str(model), target.name, name], value, certain[row]


@dataclass(frozen=True)
class FinishedRun:
    """A finished run. Each of its files is read once.

    Attributes:
        recipe: The keys that make the run what it is, dotted.
        weights: The recipe's `model.weights`, which is a place and so not among those keys.
        table: predictions.csv, as text.
    """

    path: Path
    recipe: dict[str, Any]
    weights: str | None
    results: Results
    table: pd.DataFrame

    @property
    def method(self) -> str:
        """The name that the run's own model is scored under, which need not be the recipe's `method`."""
        return self.results["method"]

    def scored_scans(self, target: str) -> pd.DataFrame:
        """Return each scored scan's subject, site, fold and truth, in the order of the ids."""
        return self._rows(target, self.method)[SCAN_COLUMNS]

    def marks(self, target: str) -> dict[str, list[str]]:
        """Return the marks of each model that scored this target."""
        return {score["model"]: score["marks"] for score in self._scores(target)}

    def target(self, name: str) -> Target:
        classes = tuple(self.results["targets"][name]["classes"])
        truth = self.scored_scans(name)["truth"]
        if len(classes) > 2:
            truth = truth.map({escape_formula(label): index for index, label in enumerate(classes)})
        by_accuracy = self._scores(name)[0]["metric"] == "accuracy"
        return Target(name, truth.to_numpy(object).astype(float), classes, by_accuracy=by_accuracy)

    def predictions(self, target: Target, model: str) -> np.ndarray:
        """Return values, or each class's log odds, in the order of the ids."""
        rows = self._rows(target.name, model)
        cells = rows["prediction"].to_numpy(object)
        if target.kind == "continuous":
            return cells.astype(float)
        if target.kind == "binary":
            predicted = np.outer(log_odds.from_probabilities(cells.astype(float)), [-1, 1])
        elif "auc" in target.metrics:
            probabilities = _by_class(self._probabilities, target, model, rows.index)
            if np.isnan(probabilities).any():
                raise _damaged(self.path / "probabilities.csv", "rows are missing")
            predicted = log_odds.from_probabilities(probabilities)
        else:  # only the predicted class is stored
            classes = np.array([escape_formula(label) for label in target.classes], object)
            one_hot = cells[:, None] == classes
            return log_odds.from_probabilities(one_hot.astype(float))
        exact = np.full(predicted.shape, np.nan)
        if self._exact_log_odds is not None:
            exact = _by_class(self._exact_log_odds, target, model, rows.index)
        # The margin keeps rounding from asking for a scan that was only just not saturated.
        needs_them = self.results["rules"].stores_log_odds and "auc" in target.metrics
        if needs_them and np.isnan(exact[saturated(predicted - 0.1)]).any():
            raise _damaged(self.path / "log_odds.csv", "rows are missing")
        return np.where(np.isnan(exact), predicted, exact)

    def draws(self, target: Target, model: ModelId) -> list[np.ndarray]:
        """Return `predictions` for each draw of the labels. There are none of a budget that was not stored."""
        if model.has_all_labels:
            return [self.predictions(target, str(model))]
        tensors, ids = self._draws
        if f"{target.name}/{model}" not in tensors:
            return []
        stored = tensors[f"{target.name}/{model}"][:, ids.get_indexer(self.scored_scans(target.name).index)]
        if stored.dtype.kind == "i":
            return [log_odds.from_probabilities(np.eye(len(target.classes))[classes]) for classes in stored]
        return list(stored)

    def _scores(self, target: str) -> list[Score]:
        return [score for score in self.results["scores"] if score["target"] == target]

    def _rows(self, target: str, model: str) -> pd.DataFrame:
        return _select(self.table, target, model).set_index("id").sort_index()

    @cached_property
    def _draws(self) -> tuple[dict[str, np.ndarray], pd.Index]:
        path = self.path / "draws.safetensors"
        if not path.exists():
            return {}, pd.Index([])
        tensors, header = read_tensors(path)
        return tensors, pd.Index([escape_formula(name) for name in header["ids"]])

    @cached_property
    def _probabilities(self) -> pd.DataFrame:
        return _read_by_class(self.path / "probabilities.csv", "probability")

    @cached_property
    def _exact_log_odds(self) -> pd.DataFrame | None:
        """The log odds of the scans whose probabilities have lost digits, if there are any."""
        path = self.path / "log_odds.csv"
        return _read_by_class(path, "log_odds") if path.exists() else None


def load_run(path: Path) -> FinishedRun:
    folder = RunFolder(path)
    if not (folder.results.is_file() and folder.record.is_file()):
        raise InputError(f"{path}: this is no finished run. Check the path, or finish it with medkdu run.")
    results = folder.read_results()
    return FinishedRun(
        path,
        recipe=identity(folder.stored_config()) | {"revision": folder.revision},
        weights=_starting_weights(folder),
        results=results,
        table=read_predictions(path, results),
    )


def read_predictions(folder: Path, results: Results) -> pd.DataFrame:
    """Return predictions.csv, unless a file of predictions differs from what was written.

    A run may have no checksums, so the table is also held against what results.json says of it.
    """
    if (folder / CHECKSUMS).exists():
        for name, written in read_json(folder / CHECKSUMS)["sha256"].items():
            if not (folder / name).is_file() or checksum(folder / name) != written:
                raise _damaged(folder / name, "it is not what was written")
    path = folder / "predictions.csv"
    table = _read_csv(path, COLUMNS)
    by_model = dict(list(table.groupby(["target", "model"])))
    for target, about in results["targets"].items():
        models = dict.fromkeys(score["model"] for score in results["scores"] if score["target"] == target)
        scans = None
        for model in models:
            rows = by_model.get((escape_formula(target), model), table[:0])
            if not len(rows) == rows["id"].nunique() == about["scans"]:
                raise _damaged(path, f'{model} has {len(rows)} of {about["scans"]} rows for "{target}"')
            own = rows.set_index("id")[SCAN_COLUMNS].sort_index()
            scans = own if scans is None else scans
            if not own.equals(scans) or not _are_possible(rows, about["classes"]):
                raise _damaged(path, f'a row of {model} for "{target}" cannot be right')
    return table


def _are_possible(rows: pd.DataFrame, classes: Sequence[str]) -> bool:
    cells = rows[["truth", "prediction"]]
    if len(classes) > 2:
        fit = cells.isin([escape_formula(label) for label in classes]).all(axis=None)
    else:
        numbers = cells.apply(pd.to_numeric, errors="coerce").to_numpy(float)
        fit = ((numbers >= 0) & (numbers <= 1)).all() if classes else np.isfinite(numbers).all()
    return bool(fit and rows["fold"].str.isdecimal().all())


def _starting_weights(folder: RunFolder) -> str | None:
    """Take `model.weights` from the run's recipe as it is written, since the weights may have moved since."""
    if not folder.recipe.is_file():
        return None
    return read_yaml(folder.recipe).get("model", {}).get("weights")


def _read_csv(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    try:
        with path.open("rb") as file:
            ends_a_line = file.seek(-1, os.SEEK_END) > 0 and file.read() == b"\n"
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
    except (OSError, ValueError) as error:
        raise _damaged(path, "it cannot be read") from error
    if not ends_a_line or list(table) != list(columns):
        raise _damaged(path, "its first or last line is not whole")
    return table


def _read_by_class(path: Path, value: str) -> pd.DataFrame:
    table = _read_csv(path, ["id", "model", "target", "class", value])
    if table.iloc[:, :-1].duplicated().any() or pd.to_numeric(table[value], errors="coerce").isna().any():
        raise _damaged(path, "a row cannot be right")
    return table


def _damaged(path: Path, cause: str) -> DamagedFileError:
    return DamagedFileError(
        f"{path}: the file is missing, cut short or damaged ({cause}). Restore it, or have it made again. {SCORE_AGAIN}"
    )


def _select(table: pd.DataFrame, target: str, model: str) -> pd.DataFrame:
    return table[(table["target"] == escape_formula(target)) & (table["model"] == model)]


def _by_class(table: pd.DataFrame, target: Target, model: str, ids: pd.Index) -> np.ndarray:
    """Turn a table with a row for each scan and class into (scans, classes), with NaN where it has no row."""
    wide = _select(table, target.name, model).pivot(index="id", columns="class", values=table.columns[-1])
    classes = [escape_formula(label) for label in target.classes]
    return wide.reindex(index=ids, columns=classes).to_numpy(object).astype(float)
