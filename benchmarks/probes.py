"""Holds medkdu's linear probes against plain scikit-learn pipelines, on the same features and folds.

    MEDKDU_TEST_DATA=DATA python benchmarks/probes.py [NAME...]

Tables give their measures, and images their voxels or pixels, as the model `raw` gets them.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from medkdu.evaluation import log_odds
from medkdu.evaluation.feature_source import fit_on
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import FEATURES, RAW
from medkdu.evaluation.scores import Scored
from medkdu.recipe.loading import load_recipe
from medkdu.runs.folder import RunFolder
from medkdu.study.build import build_study
from medkdu.study.sources import sources_of


def with_ixi_labels(data: Path, path: Path) -> Path:
    """Write IXI's cortical thicknesses beside its people's site, age and sex."""
    thicknesses = pd.read_csv(data / "tables/ixi_thickness.csv")
    thicknesses["participant_id"] = thicknesses["participant_id"].str.removeprefix("sub-")
    people = pd.read_csv(data / "ixi/participants.tsv", sep="\t").drop(columns="path")
    people.merge(thicknesses).to_csv(path, index=False)
    return path


def studies(data: Path, scratch: Path) -> dict[str, tuple[str, dict[str, object]]]:
    """Return each cohort's recipe and keys."""
    tables = data / "tables"
    fcon = {"data.table": tables / "fcon1000.csv", "eval.targets": "age,sex"}
    abide = {"data.table": tables / "abide_freesurfer.tsv", "eval.targets": "age,sex,autism"}
    thickness = {"data.table": with_ixi_labels(data, scratch / "thickness.csv"), "eval.targets": "age,sex"}
    heads = {"data.root": data / "heads", "data.sites": None, "data.allow_mixed_processing": True, "image.spacing": 6}
    films = {"prior.kind": "pca", "prior.columns": None, "eval.mean": False}
    return {
        "fcon1000": ("table", fcon),
        "abide": ("table", abide),
        "ixi-thickness": ("table", thickness),
        "heads": ("ixi-cpu", heads),
        "ixi": ("ixi-cpu", {"data.root": data / "ixi"}),
        "ixi-best": ("ixi-best", {"data.root": data / "ixi", "eval.regions": False}),
        "nih": ("nih-cpu", films | {"data.root": data / "nih", "eval.targets": "age,sex,Effusion,Cardiomegaly"}),
        "guangzhou": ("nih-cpu", films | {"data.root": data / "guangzhou", "eval.targets": "diagnosis"}),
        "cifar10": ("cifar10-cpu", {"data.root": data / "cifar10"}),
    }


def by_scikit_learn(
    features: np.ndarray, target: Target, train: np.ndarray, held_out: np.ndarray, standardise: bool
) -> np.ndarray:
    """Voxels are given in a basis of the training scans, so they share one scale."""
    rows = train & target.known
    if not standardise:
        features = features / np.sqrt(features[rows].var(0).mean())
    scaler = StandardScaler(with_std=standardise)
    if not target.classes:
        ridge = make_pipeline(scaler, RidgeCV(np.logspace(-3, 7, 21)))
        return ridge.fit(features[rows], target.values[rows]).predict(features[held_out])
    scoring = "accuracy" if target.by_accuracy else "roc_auc_ovr"
    grid = {"logisticregression__C": np.logspace(-4, 1, 6)}
    search = GridSearchCV(make_pipeline(scaler, LogisticRegression()), grid, scoring=scoring, cv=3)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        search.fit(features[rows], target.values[rows])
    return log_odds.from_logits(search.predict_log_proba(features[held_out]))


def compare(name: str, recipe: str, keys: dict[str, object]) -> None:
    study = build_study(load_recipe(recipe, keys))
    data, model = study.data, RAW if study.pretraining else FEATURES
    source = next(source for source in sources_of(study, RunFolder(Path())) if source.model == model)
    for target, tested in zip(data.targets, data.tested_targets, strict=True):
        shape = (len(target.values), len(target.classes)) if target.classes else len(target.values)
        ours, theirs = np.zeros(shape), np.zeros(shape)
        for split in map(data.split, data.tested_folds):
            features = source.features(split)
            ours[split.held_out] = fit_on(split, target, features, source.standardise).decide(features[split.held_out])
            theirs[split.held_out] = by_scikit_learn(features, target, split.train, split.held_out, source.standardise)
        for metric in target.metrics:
            scores = [Scored.of(metric, tested, [each[data.design.tested]], data.units) for each in (ours, theirs)]
            values = " | ".join(f"{score.mean.value:.3f}" for score in scores)
            print(f"| {name} | {target.name} | {metric} | {values} |", flush=True)


def main(names: list[str]) -> None:
    print("| Cohort | Target | Metric | medkdu | scikit-learn |")
    with tempfile.TemporaryDirectory() as scratch:
        known = studies(Path(os.environ["MEDKDU_TEST_DATA"]), Path(scratch))
        for name in names or known:
            compare(name, *known[name])


if __name__ == "__main__":
    main(sys.argv[1:])
