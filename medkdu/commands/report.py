"""Writes a finished run's report anew, from its folder alone."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.errors import InputError, listing
from medkdu.evaluation.model_ids import ModelId
from medkdu.evaluation.scores import Predictions
from medkdu.files import atomic_folder, escape_formula, require_new
from medkdu.recipe.documents import read_yaml
from medkdu.reports.content import HeldOut
from medkdu.reports.loading import content_of
from medkdu.reports.writing import write_all
from medkdu.runs.folder import RunFolder
from medkdu.runs.predictions import FinishedRun, read_predictions
from medkdu.runs.sweeps import listed_runs


def report(path: Path, out: Path) -> Path:
    """Write the page and all files for a paper into the new folder `out`, and return the page."""
    run = RunFolder(path.expanduser().resolve())
    out = out.expanduser().resolve()
    _require_finished(run)
    require_new(out, folder=True)
    _require_outside_the_data(out, run)

    results = run.read_results()
    stored = FinishedRun(run.path, {}, None, results, read_predictions(run.path, results))
    content = content_of(run, results, _held_out(stored))
    with atomic_folder(out) as scratch:
        write_all(content, scratch)
    return out / "report.html"


def _require_finished(run: RunFolder) -> None:
    folders = [each["folder"] for each in listed_runs(run.path)]
    if folders:
        raise InputError(f"{run.path}: this is a sweep. Give one of its runs ({listing(folders, 4)}), or compare them.")
    if not run.results.is_file():
        raise InputError(f"{run.path}: this is no finished run. Check the path, or finish it with medkdu run.")


def _require_outside_the_data(out: Path, run: RunFolder) -> None:
    recipe = read_yaml(run.recipe) if run.recipe.is_file() else {}
    for section in ("data", "pretrain_data"):
        root = (recipe.get(section) or {}).get("root")
        if root and out.is_relative_to(Path(root).resolve()):
            raise InputError(f"{out}: the report would be written into the data folder {root}. Choose another --out.")


def _held_out(run: FinishedRun) -> HeldOut:
    """A target's predictions are stored only for the scans that have its label."""
    names = list(run.results["targets"])
    scans = pd.concat(map(run.scored_scans, names))
    scans = scans[~scans.index.duplicated()].sort_index()
    targets = []
    predictions: Predictions = {}
    for name in names:
        target = run.target(name)
        rows = scans.index.get_indexer(run.scored_scans(name).index)
        targets.append(replace(target, values=_spread(target.values, rows, len(scans), np.nan)))
        models = [model for model in map(ModelId.parse, run.marks(name)) if model.has_all_labels]
        predictions[name] = {
            model: [_spread(run.predictions(target, str(model)), rows, len(scans), 0)] for model in models
        }

    sites = {site for score in run.results["scores"] for site in (*score["by_site"], *score["unscored_sites"])}
    as_typed = {escape_formula(site): site for site in sites}
    site_names = np.array([as_typed.get(site, site) for site in scans["site"]])
    folds = scans["fold"].to_numpy(str).astype(int)
    return HeldOut(scans.index.to_numpy(str), site_names, scans["subject"].to_numpy(str), folds, targets, predictions)


def _spread(values: np.ndarray, rows: np.ndarray, count: int, fill: float) -> np.ndarray:
    whole = np.full((count, *values.shape[1:]), fill, float)
    whole[rows] = values
    return whole
