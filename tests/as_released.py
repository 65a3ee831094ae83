"""Writes what a user of a release has on disk: python as_released.py first|second DATA OUT

test_release.py runs it with that release's code first on the path. It also imports `interface`, for today's code.
"""

import inspect
import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import typer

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
TABLE = {"eval.targets": "diagnosis,age", "eval.features": "volume", "eval.folds": 2}
SWEEP = {"prior.kind": "pca", "train.epochs": 1, "eval.folds": 2, "sweep.seed": "0,1"}


def interface():
    """Return every command's arguments and flags, and every public name's parameters, with their defaults."""
    commands = {
        name: {" ".join(parameter.opts): repr(parameter.default) for parameter in command.params}
        for name, command in typer.main.get_command(app).commands.items()
    }
    names = {}
    for name in medkdu.__all__:
        thing = getattr(medkdu, name)
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        parameters = [] if is_error else inspect.signature(thing).parameters.values()
        names[name] = {parameter.name: repr(parameter.default) for parameter in parameters}
    return {"commands": commands, "names": names}


def stop_after_one_step(overrides, out):
    from medkdu.training.stepper import Stepper

    take_step = Stepper.__call__

    def step_and_stop(*given):
        take_step(*given)
        signal.raise_signal(signal.SIGTERM)

    with patch.object(Stepper, "__call__", step_and_stop), suppress(medkdu.TrainingError):
        medkdu.run(TINY, out, overrides)


def predict(model, table, out):
    app(["predict", str(model), str(table), "--out", str(out)], standalone_mode=False)


def first(data, out):
    from medkdu.recipe.documents import shipped

    root = {"data.root": data}
    # First, since afterwards the prior would come from the cache.
    stop_after_one_step(root | STUDY, out / "half")
    medkdu.run(TINY, out / "finished", root | STUDY)
    medkdu.run(TINY, out / "sweep", root | SWEEP)
    for model in ("finished", "sweep"):
        predict(out / model, data / "participants.tsv", out / f"{model}.csv")
    np.save(out / "features.npy", medkdu.Embedder(out / "finished").transform(sorted(data.glob("scans/*"))))
    about = interface() | {"recipes": list(shipped("configs"))}
    (out / "interface.json").write_text(json.dumps(about))


def second(data, out):
    """Only what the first release could not write: a stack, a model of a table, an export and a table of features."""
    keys = {"data.root": data, "prior.kind": "pca", "train.epochs": 1, "eval.folds": 2}
    medkdu.run(TINY, out / "stack", keys | {"eval.save": "stack"})
    medkdu.run("table", out / "table", {"data.table": data / "participants.tsv", **TABLE})
    for model in ("stack", "table"):
        predict(out / model, out / "new/participants.tsv", out / f"{model}.csv")
    medkdu.export(out / "stack", out / "exported")
    features = ["features", out / "stack", data / "participants.tsv", "--keep", "id", "--out", out / "features.csv"]
    app(list(map(str, features)), standalone_mode=False)


if __name__ == "__main__":
    release, data, out = sys.argv[1], *map(Path, sys.argv[2:])
    assert Path(medkdu.__file__).is_relative_to(out), "today's code was imported"
    TINY.write_text(json.dumps(RECIPE))
    {"first": first, "second": second}[release](data, out)
