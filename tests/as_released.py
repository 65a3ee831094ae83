"""Writes what a user of a release has on disk: python as_released.py first|second DATA OUT

test_release.py runs it with that release's code first on the path.
"""

import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from matplotlib.figure import Figure

import medkdu
from medkdu.cli import app

# The suite's tiny recipe, in the keys that the first release has.
RECIPE = {
    "image": {"shape": 8, "spacing": 2},
    "model": {"encoder": "convnet", "head_hidden": 16, "head_out": 8},
    "prior": {"kind": "vae", "dim": 4},
    "train": {"epochs": 2, "batch_size": 12, "lr": 1e-3, "device": "cpu", "precision": "fp32"},
    "eval": {"targets": ["diagnosis", "age"], "resamples": 200, "maps": 0},
}
TINY = Path("tiny.yaml")
STUDY = {"eval.targets": "diagnosis,age,band", "eval.folds": 2, "eval.label_shares": 0.5}
STACK = {"train.epochs": 1, "eval.folds": 2, "eval.save": "stack"}
TABLE = {"eval.targets": "diagnosis,age", "eval.features": "volume", "eval.folds": 2}
SWEEP = {"prior.kind": "pca", "train.epochs": 1, "eval.folds": 2, "eval.targets": "diagnosis", "sweep.seed": "0,1"}


def stop_after_one_step(overrides, out):
    from medkdu.training.stepper import Stepper

    take_step = Stepper.__call__

    def step_and_stop(*given):
        take_step(*given)
        signal.raise_signal(signal.SIGTERM)

    with patch.object(Stepper, "__call__", step_and_stop), suppress(medkdu.TrainingError):
        medkdu.run(TINY, out, overrides)


def leave_blank(*given, **options):
    pass


def predict(model, table, out):
    app(["predict", str(model), str(table), "--out", str(out)], standalone_mode=False)


def first(data, out):
    root = {"data.root": data}
    # First, since afterwards the prior would come from the cache.
    stop_after_one_step(root | STUDY, out / "half")
    medkdu.run(TINY, out / "finished", root | STUDY)
    medkdu.run(TINY, out / "sweep", root | SWEEP)
    for model in ("finished", "sweep"):
        predict(out / model, data / "participants.tsv", out / f"{model}.csv")
    np.save(out / "features.npy", medkdu.Embedder(out / "finished").transform(sorted(data.glob("scans/*"))))


def second(data, out):
    """Only what the first release could not write: a stack, a model of a table, an export and a table of features."""
    medkdu.run(TINY, out / "stack", {"data.root": data, **STACK})
    medkdu.run("table", out / "table", {"data.table": data / "participants.tsv", **TABLE})
    for model in ("stack", "table"):
        predict(out / model, out / "new/participants.tsv", out / f"{model}.csv")
    with patch("medkdu.inference.export.write_onnx", return_value=0.0):
        medkdu.export(out / "stack", out / "exported")
    features = ["features", out / "stack", data / "participants.tsv", "--keep", "id", "--out", out / "features.csv"]
    app(list(map(str, features)), standalone_mode=False)


if __name__ == "__main__":
    release, data, out = sys.argv[1], *map(Path, sys.argv[2:])
    assert Path(medkdu.__file__).is_relative_to(out), "today's code was imported"
    TINY.write_text(json.dumps(RECIPE))
    # No later release reads the pictures or the ONNX graph, and fewer penalties change no format.
    with patch.object(Figure, "savefig", leave_blank), patch("medkdu.evaluation.probes.PENALTIES", (1, 1e-2, 1e-4)):
        {"first": first, "second": second}[release](data, out)
