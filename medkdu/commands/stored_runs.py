"""Reads a finished run's results and predictions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medkdu.errors import DamagedFileError, InputError, shareable
from medkdu.evaluation import log_odds
from medkdu.evaluation.failures import saturated
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import ModelId
from medkdu.files import escape_formula, read_json, read_tensors
from medkdu.recipe.documents import read_yaml
from medkdu.recipe.identity import identity
from medkdu.reports.findings import SCORE_AGAIN, as_one_warning, baseline_alerts, data_warnings, is_weighted
from medkdu.reports.privacy import shared_warnings, without_folders
from medkdu.study.folder import RunFolder
from medkdu.study.predictions import CHECKSUMS, COLUMNS, checksum

SCAN_COLUMNS = ["subject", "site", "fold", "truth"]
_EARLIER_PREDICTIONS = (
    "These predictions were made by an earlier medkdu, which neither calibrated them nor checked them for a failure "
    f"at a site. The scores and intervals here are today's. {SCORE_AGAIN}"
)
_EARLIER_RULES = (
    "Its own report was scored by earlier rules, in which every site counted equally. The scores here are today's, of "
    "the same predictions."
)


@dataclass(frozen=True)
class Run:
    """A finished run. Each of its files is read once.

    Attributes:
        recipe: The keys that make the run what it is, dotted.
        weights: The recipe's `model.weights`, which is a place and so not among those keys.
        table: predictions.csv, as text.
    """

    path: Path
    recipe: dict[str, Any]
    weights: str | None
    results: dict[str, Any]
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
        needs_them = "scoring" in self.results and "auc" in target.metrics
        if needs_them and np.isnan(exact[saturated(predicted - 0.1)]).any():
            raise _damaged(self.path / "log_odds.csv", "rows are missing")
        return np.where(np.isnan(exact), predicted, exact)

    def draws(self, target: Target, model: ModelId) -> list[np.ndarray]:
        """Return `predictions` for each draw of the labels. An earlier medkdu stored none with fewer labels."""
        if model.has_all_labels:
            return [self.predictions(target, str(model))]
        tensors, ids = self._draws
        if f"{target.name}/{model}" not in tensors:
            return []
        stored = tensors[f"{target.name}/{model}"][:, ids.get_indexer(self.scored_scans(target.name).index)]
        if stored.dtype.kind == "i":
            return [log_odds.from_probabilities(np.eye(len(target.classes))[classes]) for classes in stored]
        return list(stored)

    def warnings(self, shared: bool = False) -> list[str]:
        """Return what still holds once the predictions are scored anew. If `shared`, without ids and paths."""
        results = self.results
        warnings = [*filter(None, [RunFolder(self.path).objective_warning()]), *as_one_warning(results)]
        warnings += baseline_alerts(results)  # a comparison shows those models too
        if "scoring" not in results:
            warnings += [_EARLIER_PREDICTIONS, *self._tie_warnings()]
            results = results | {"warnings": [x for x in results["warnings"] if not x.endswith("too narrow.")]}
        elif not is_weighted(results):
            warnings.append(_EARLIER_RULES)
        if shared:
            return [*without_folders(list(map(shareable, warnings))), *shared_warnings(results)]
        return warnings + data_warnings(results)

    def _scores(self, target: str) -> list[dict[str, Any]]:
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

    def _tie_warnings(self) -> list[str]:
        """Warn of probabilities that were rounded to 1, in a run that stored no log odds."""
        auc_targets = {escape_formula(score["target"]) for score in self.results["scores"] if score["metric"] == "auc"}
        tables = [self.table.rename(columns={"prediction": "probability"})]
        if (self.path / "probabilities.csv").exists():
            tables.append(self._probabilities)
        stored = pd.concat(tables)
        rounded = stored[(stored["probability"] == "1.0") & stored["target"].isin(auc_targets)]
        return [
            f'{model} has probabilities of exactly 1 for "{target}", whose ties can distort its AUC.'
            for model, target in rounded[["model", "target"]].drop_duplicates().to_numpy()
        ]


def load_run(path: Path) -> Run:
    folder = RunFolder(path)
    if not (folder.results.is_file() and folder.record.is_file()):
        raise InputError(f"{path}: this is no finished run. Check the path, or finish it with medkdu run.")
    results = read_json(folder.results)
    return Run(
        path,
        recipe=identity(folder.stored_config()) | {"revision": folder.revision},
        weights=_starting_weights(folder),
        results=results,
        table=read_predictions(path, results),
    )


def read_predictions(folder: Path, results: Mapping[str, Any]) -> pd.DataFrame:
    """Return predictions.csv, unless a file of predictions differs from what was written.

    Earlier releases stored no checksums, so the table is also held against what results.json says of it.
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
