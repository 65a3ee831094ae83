"""Runs tiny studies of every kind, and writes all that they store as text, to show that a change leaves it the same.

    python tests/record_studies.py before [NAME...]
    python tests/record_studies.py after [NAME...]
    diff -r before after

Tensors and pictures are written as their digests, and times are left out. Another CPU rounds differently, so both
records must come from one machine.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import pandas as pd
from layouts import write_chexpert, write_npz
from safetensors import safe_open
from support import write_cohort

import medkdu
from medkdu.methods import METHODS

TINY = {
    "image": {"shape": 8, "spacing": 2},
    "model": {"encoder": "convnet", "head_hidden": 16, "head_out": 8},
    "prior": {"kind": "vae", "dim": 4},
    "train": {"epochs": 2, "batch_size": 12, "lr": 1e-3, "device": "cpu", "precision": "fp32"},
    "eval": {"targets": ["diagnosis", "age"], "maps": 0, "save": "encoder"},
}
QUICK = {"prior.kind": "pca", "train.epochs": 1, "eval.folds": 2}
PICTURES = {"image.spacing": 1.5, "image.shape": 16, "prior.kind": "pca", "train.epochs": 1}
NEW = "new/participants.tsv"


def run(out, keys, **options):
    return medkdu.run(TINY, f"runs/{out}", {"data.root": "data", **keys}, **options)


def use(model):
    medkdu.predict(f"runs/{model}", NEW, f"runs/{model}-predicted.csv", keep=["id"])
    medkdu.validate(f"runs/{model}", NEW, f"runs/{model}-validated")


def default():
    run("default", {"eval.save": None, "eval.maps": 2})
    use("default")
    medkdu.features("runs/default", NEW, "runs/features.csv")
    medkdu.explain("runs/default", "new/scans/n000.nii.gz", "runs/maps")
    medkdu.export("runs/default", "runs/exported")
    medkdu.report("runs/default", "runs/paper")
    run("reused", {"eval.targets": "sex", "train.epochs": 2}, reuse="runs/default")


def stack():
    keys = {"eval.save": "stack-covariates", "eval.with_covariates": True, "eval.features": "volume"}
    run("stack", QUICK | keys | {"eval.label_shares": 0.5, "eval.label_draws": 2, "eval.residualise": "sex"})
    use("stack")


def brain_age():
    keys = {"eval.targets": "age", "eval.brain_age": True, "eval.controls": {"diagnosis": "control"}}
    run("brain-age", QUICK | keys | {"eval.folds": 3, "eval.harmonise": "combat", "eval.adapt": True})


def select():
    keys = {"select": {"method": ["kdu", "du", "supervised"]}, "eval.trial_epochs": 1, "eval.finalists": 2}
    run("select", QUICK | keys | {"train.epochs": 2, "eval.targets": "age", "eval.save": None})


def fine_tuning():
    keys = {"eval.finetune_epochs": 1, "eval.probe_views": 1, "eval.save": None, "eval.targets": "diagnosis"}
    run("tuned", QUICK | keys | {"augment": ["Cutout", "RandomGamma"]})


def table():
    keys = {"data.table": "data/participants.tsv", "eval.targets": "diagnosis,age", "eval.features": "volume"}
    medkdu.run("table", "runs/table", keys)
    use("table")


def pretrained():
    write_cohort(Path("healthy"), {"delta": (12, 0)}, prefix="h", seed=5)
    medkdu.pretrain(TINY, "runs/encoder", {"data.root": "healthy", "eval.targets": None})
    run("started", QUICK | {"model.weights": "runs/encoder", "eval.targets": "age", "eval.probe": "svm"})
    run("sweep", QUICK | {"pretrain_data.root": "healthy", "eval.targets": "age", "sweep.seed": "0,1"})
    medkdu.compare(["runs/sweep", "runs/started"], "runs/compared")
    medkdu.diagnose(TINY, "runs/diagnosed", {"data.root": "data", **QUICK})


def pictures():
    write_chexpert(Path("films"))
    keys = {"modality": "xray", "data.root": "films", "eval.targets": "Edema"}
    run("xray", PICTURES | keys | {"eval.uncertain": "ignore", "eval.unmentioned": "negative"})
    write_npz(Path("photographs"))
    run("natural", PICTURES | {"modality": "natural", "data.root": "photographs", "eval.targets": "label"})


def methods():
    write_npz(Path("colours"))
    in_colour = PICTURES | {"modality": "natural", "data.root": "colours", "eval.targets": "label"}
    for method in METHODS:
        keys = {"data.root": "data", "prior.kind": "pca", "method": method, "loss.queue": 12}
        if method == "cmc":  # which needs several channels
            medkdu.pretrain(TINY, f"runs/{method}", keys | in_colour)
        else:
            medkdu.pretrain(TINY, f"runs/{method}", keys, fold=0)


STUDIES = (default, stack, brain_age, select, fine_tuning, table, pretrained, pictures, methods)


def digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def as_json(content):
    """The order of a file's own keys, and of its stages, says nothing."""
    if "stages" in content:
        content["stages"].sort(key=str)
    text = json.dumps(dict(sorted(content.items())), indent=1, ensure_ascii=False)
    return re.sub(r'"seconds": [\d.e-]+', '"seconds"', text)


def as_text(path):
    if path.suffix == ".safetensors":
        with safe_open(path, "np") as file:
            lines = [f"{name} {digest(file.get_tensor(name).tobytes())}" for name in sorted(file.keys())]
            headers = [as_json(json.loads(text)) for key, text in sorted(file.metadata().items()) if key != "crc32"]
            return "\n".join([*lines, *headers])
    if path.suffix == ".json":
        return as_json(json.loads(path.read_text()))
    if path.name == "metrics.csv":
        return pd.read_csv(path, dtype=str).drop(columns="seconds").to_csv(index=False)
    if path.suffix in (".csv", ".html", ".md", ".tex", ".bib", ".yaml"):
        return re.sub(r"base64,[\w+/=]+", lambda found: digest(found[0].encode()), path.read_text())
    return digest(path.read_bytes()) if path.suffix != ".onnx" else "It holds the lines of source that it came from."


def record(study, out):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["MEDKDU_CACHE"] = str(Path("cache").absolute())
        write_cohort(Path("data"))
        write_cohort(Path("new"), {"north": (6, 6)}, prefix="n", seed=3)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            study()
        for path in Path("runs").rglob("[!.]*"):
            if path.is_file():
                copy = out / study.__name__ / f"{path.relative_to('runs')}.txt"
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(as_text(path).replace(scratch, "") + "\n")


if __name__ == "__main__":
    out, *names = sys.argv[1:]
    os.environ["SOURCE_DATE_EPOCH"] = "0"
    for study in STUDIES:
        if not names or study.__name__ in names:
            print(study.__name__, flush=True)
            record(study, Path(out).absolute())
