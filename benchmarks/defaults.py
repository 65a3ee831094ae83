"""Holds what `medkdu init` writes, unedited, against a plain script and the best shipped recipe, on every real task.

    MEDKDU_TEST_DATA=DATA python benchmarks/defaults.py DIR [--minutes 15] [--by init plain shipped] [COHORT...]

Results are kept in DIR/results.json, and a second call computes only what is missing. Delete an entry and its folder to
have it again. A study's minutes are those of `medkdu run`, once its scans are prepared.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import plain
from PIL import Image

from medkdu.cohort.label_draws import splits_by_draw
from medkdu.cohort.labelled import LabelledCohort
from medkdu.evaluation import log_odds
from medkdu.evaluation.model_ids import ModelId, budget_suffix
from medkdu.evaluation.scores import Scored
from medkdu.files import write_text
from medkdu.recipe.loading import load_recipe, one_run, parse_overrides
from medkdu.study.build import build_study
from medkdu.study.recipes import load_study

WAYS = ("init", "plain", "shipped")
# A task, as "age mae" or "diagnosis@44 auc" -> its score. A run has its "minutes" too.
Scores = dict[str, float]


@dataclass(frozen=True)
class Case:
    """A folder as a user would have it.

    Attributes:
        files: Those of the data that it holds.
        shipped: The best shipped recipe for it.
        rows: Its table keeps only so many rows, spread evenly.
        further: Keys of a second run, which takes the first one's encoder and only scores it again.
    """

    files: list[str]
    shipped: str
    rows: int | None = None
    further: list[str] = field(default_factory=list)


IXI = ["ixi/images", "ixi/participants.tsv"]
CASES = {
    "ixi": Case(IXI, "ixi-vbm"),
    "ixi-135": Case(IXI, "ixi-vbm", rows=135),
    "ixi-thickness": Case([*IXI, "tables/ixi_thickness.csv"], "ixi-vbm"),
    "guangzhou": Case(
        ["guangzhou/images", "guangzhou/participants.tsv"], "guangzhou-cpu", further=["eval.label_counts=44,440"]
    ),
    "nih": Case(["nih/images", "nih/labels.csv"], "nih-cpu"),
    "cifar10": Case(["cifar10/cifar10.npz"], "cifar10-cpu"),
    "abide": Case(["tables/abide_freesurfer.tsv"], "table"),
    "fcon1000": Case(["tables/fcon1000.csv"], "table"),
}


def medkdu(*words: object) -> float:
    """Run a command, and return its minutes."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "medkdu", *map(str, words)], check=True)
    return (time.perf_counter() - started) / 60


def initialise(case: Case, folder: Path, minutes: float) -> Path:
    """Lay out the data with links, and return the recipe that `init` writes for them."""
    recipe, root = folder / "recipe.yaml", folder / "data"
    if recipe.exists():
        return recipe
    root.mkdir(parents=True, exist_ok=True)
    for name in case.files:
        source = Path(os.environ["MEDKDU_TEST_DATA"], name).resolve()
        (root / source.name).unlink(missing_ok=True)
        if case.rows and source.suffix == ".tsv":
            header, *rows = source.read_text().splitlines(keepends=True)
            kept = np.linspace(0, len(rows) - 1, case.rows).round().astype(int)
            (root / source.name).write_text("".join([header, *(rows[row] for row in kept)]))
        else:
            (root / source.name).symlink_to(source)
    medkdu("init", root, "--minutes", minutes, "--out", folder)
    return recipe


def headline_scores(run: Path) -> Scores:
    results = json.loads((run / "results.json").read_text())
    scores = {}
    for score in results["scores"]:
        model = ModelId.parse(score["model"])
        if str(model.with_budget(1)) == results["headline"]:
            scores[f"{score['target']}{budget_suffix(model.budget)} {score['metric']}"] = score["value"]
    return scores


def by_init(case: Case, recipe: Path) -> Scores:
    run = recipe.with_name("init")
    build_study(one_run(load_study(recipe)))  # which prepares the scans
    minutes = medkdu("run", recipe, "--out", run)
    if case.further:
        medkdu("run", recipe, *case.further, "eval.maps=0", "--reuse", run, "--out", run := recipe.with_name("further"))
    return headline_scores(run) | {"minutes": minutes}


def by_shipped(case: Case, recipe: Path) -> Scores:
    """Run the shipped recipe on the rows and targets that `init` chose."""
    config = one_run(load_study(recipe))
    keys = {"extends": case.shipped, "data": config.data.model_dump(mode="json", exclude_defaults=True)}
    keys["eval"] = config.eval.model_dump(mode="json", include={"targets", "features_table"}) | {
        "mean": False,
        "maps": 0,
    }
    prior = load_recipe(case.shipped).prior
    if prior.columns and not prior.supervised:  # a column that init predicts must leave the prior
        targets = {target.column for target in config.eval.targets}
        keys["prior"] = {"columns": [name for name in prior.columns if name not in targets]}
    write_text(shipped := recipe.with_name("shipped.yaml"), json.dumps(keys))
    minutes = medkdu("run", shipped, *case.further, "--out", shipped.with_suffix(""))
    return headline_scores(shipped.with_suffix("")) | {"minutes": minutes}


def plain_features(data: LabelledCohort, modality: str) -> list[np.ndarray]:
    """Return each thing that the plain script can be given."""
    sources = list(data.cohort.sources())
    inputs = [data.columns.features.to_numpy(float)] if len(data.columns.features.columns) else []
    if modality == "mri":
        inputs.append(plain.voxels([path for path, _ in sources]))
    elif modality == "natural":
        arrays = dict(np.load(sources[0][0]))
        splits_and_ids = zip(data.cohort.samples["split"], data.cohort.ids, strict=True)
        pixels = [arrays[f"x_{split}"][int(name.rpartition("-")[2])] for split, name in splits_and_ids]
        inputs.append(plain.imagenet_features(list(map(Image.fromarray, pixels))))
    elif modality == "xray":
        inputs.append(plain.imagenet_features([Image.open(path).copy() for path, _ in sources]))
    return inputs


def by_plain(case: Case, recipe: Path) -> Scores:
    """Score the plain script on the same folds and labels. Of two inputs, the one that scores better counts."""
    study = build_study(one_run(load_study(recipe, parse_overrides(case.further))))
    data = study.data
    rows = []
    for features in plain_features(data, study.config.modality):
        for target, tested in zip(data.targets, data.tested_targets, strict=True):
            scoring = ("accuracy" if target.by_accuracy else "roc_auc_ovr") if target.classes else None
            shape = (len(target.values), len(target.classes)) if target.classes else len(target.values)
            predicted = {}
            for split in map(data.split, data.tested_folds):
                for draw, labelled in splits_by_draw(data, split, study.config).items():
                    train = labelled.train & target.known
                    with warnings.catch_warnings(action="ignore"):
                        found = plain.predict(features[train], target.values[train], features[split.held_out], scoring)
                    own = predicted.setdefault(draw.budget, {}).setdefault(draw.number, np.zeros(shape))
                    own[split.held_out] = log_odds.from_logits(found) if scoring else found
            for budget, draws in predicted.items():
                for metric in target.metrics:
                    scored = Scored.of(
                        metric, tested, [each[data.design.tested] for each in draws.values()], data.units
                    )
                    rows.append((f"{target.name}{budget_suffix(budget)} {metric}", scored.mean.value))
    by_task = pd.DataFrame(rows, columns=["task", "value"]).groupby("task", sort=False)["value"]
    return {task: values.min() if task.endswith(" mae") else values.max() for task, values in by_task}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cohorts", nargs="*", metavar="COHORT", help=", ".join(CASES))
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--by", nargs="*", choices=WAYS, default=WAYS)
    arguments = parser.parse_intermixed_args()

    kept = arguments.folder / "results.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    for name in arguments.cohorts or CASES:
        for way, score in zip(WAYS, (by_init, by_plain, by_shipped), strict=True):
            if way in arguments.by and way not in results.setdefault(name, {}):
                recipe = initialise(CASES[name], arguments.folder.resolve() / name, arguments.minutes)
                results[name][way] = score(CASES[name], recipe)
                write_text(kept, json.dumps(results, indent=1))
    table = pd.concat({name: pd.DataFrame(ways, columns=WAYS) for name, ways in results.items()})
    print(table.to_string(float_format="{:.3f}".format, na_rep=""))


if __name__ == "__main__":
    main()
