"""Tiny simulated cohorts, and a recipe that runs on them in seconds."""

from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import medkdu
from medkdu import cli
from medkdu.evaluation.model_ids import RANDOM
from medkdu.files import read_tensors
from medkdu.recipe.loading import load_recipe
from medkdu.reports.figures import gallery
from medkdu.runs.folder import RunFolder
from medkdu.runs.store import Store
from medkdu.study import data_check
from medkdu.study.build import build_study
from medkdu.study.stages import fit_stages, run_stages

TINY = Path(__file__).with_name("tiny.yaml")
# Overrides of the tiny recipe that halve its time, and those of the least study that there is.
QUICK = {"prior__kind": "pca", "train__epochs": 1, "eval__folds": 2}
NO_BASELINES = {"eval__skip": "random,prior,raw,demographics"}
BARE = QUICK | NO_BASELINES | {"eval__targets": "age"}
SITES = {"alpha": (6, 6), "beta": (7, 5), "gamma": (5, 7)}
# Controls and patients.
BIOBD = {
    "sandiego": (74, 43),
    "mannheim": (38, 41),
    "creteil": (39, 34),
    "udine": (90, 36),
    "galway": (41, 28),
    "pittsburgh": (37, 77),
    "grenoble": (9, 23),
    "geneve": (28, 24),
}
BIOBD_SITES = np.array([site for site, counts in BIOBD.items() for _ in range(sum(counts))])
BIOBD_LABELS = np.concatenate([np.repeat([0.0, 1.0], counts) for counts in BIOBD.values()])

_DRAW_ALL, _PICTURE_OF_VIEWS, _SAVEFIG = gallery.draw_all, data_check._picture_of_views, Figure.savefig


@contextmanager
def with_figures(rendered=False):
    """Builds the figures that conftest.py leaves out, and if `rendered` draws them too. It also decorates a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "draw_all", _DRAW_ALL)
        patch.setattr(data_check, "_picture_of_views", _PICTURE_OF_VIEWS)
        if rendered:
            patch.setattr(Figure, "savefig", _SAVEFIG)
        yield


def save(path, voxels, affine=None, kind=nib.Nifti1Image):
    nib.save(kind(voxels, np.diag([2.0, 2, 2, 1]) if affine is None else affine), path)
    return path


def write_cohort(root, sites=SITES, effect=2.0, prefix="p", seed=0, anatomy=0):
    """Each site has its own pattern, age brightens one corner, and the disease darkens another."""
    random, rows = np.random.default_rng(seed), []
    (root / "scans").mkdir(parents=True)
    for site, (controls, patients) in sites.items():
        pattern = random.normal(size=(8, 8, 8))
        for ill in [0] * controls + [1] * patients:
            name, age = f"{prefix}{len(rows):03d}", round(random.uniform(20, 80), 1)
            voxels = 10 + 0.5 * pattern + random.normal(size=(8, 8, 8))
            voxels += anatomy * np.indices((8, 8, 8)).sum(0)
            voxels[:3, :3, :3] += age / 10
            voxels[5:, 5:, 5:] -= effect * ill
            save(root / "scans" / f"{name}.nii.gz", voxels.astype(np.float32))
            sex, volume = random.choice(["F", "M"]), round(random.normal(1400, 90), 1)
            rows.append([name, site, ["control", "patient"][ill], age, sex, volume, f"scans/{name}.nii.gz"])
    columns = ["participant_id", "site", "diagnosis", "age", "sex", "volume", "path"]
    pd.DataFrame(rows, columns=columns).to_csv(root / "participants.tsv", sep="\t", index=False)
    return root


def table_of(root):
    return pd.read_csv(root / "participants.tsv", sep="\t", dtype=object, keep_default_na=False)


@contextmanager
def editing(root):
    table = table_of(root)
    yield table
    table.to_csv(root / "participants.tsv", sep="\t", index=False)


def dotted(overrides):
    return {key.replace("__", "."): value for key, value in overrides.items()}


def tiny(root=None, **overrides):
    return load_recipe(TINY, {"data.root": root, **dotted(overrides)})


def build_tiny(root, **overrides):
    return build_study(tiny(root, **overrides))


def stored_fit(study, folder, fit=0, step="embed"):
    """Takes one fit as far as a step, and returns its folder."""
    run = RunFolder(folder)
    run_stages([stage for stage in fit_stages(study, study.fits[fit], run) if step in stage.steps], Store())
    return run.fit(study.fits[fit].name)


def trained_network(study, folder):
    return study.pretraining.trained_network(stored_fit(study, folder, step="pretrain"))


def untrained_embedding(study, folder):
    fit = RunFolder(folder).fit("random")
    study.pretraining.embed(RANDOM, fit)
    return fit.embedding()


def run_tiny(root, out, **overrides):
    return medkdu.run(TINY, out=out, overrides={"data.root": root, **dotted(overrides)})


def run_bare(root, out, **overrides):
    """The least study: one value, two folds and no baseline."""
    return run_tiny(root, out, **BARE | overrides)


def as_words(overrides):
    """The same overrides for the command line."""
    return [f"{key}={value}" for key, value in dotted(overrides).items()]


def command(*words):
    """The exit status of `medkdu WORDS`."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:  # noqa: PT012
        patch.setattr("sys.argv", ["medkdu", *map(str, words)])
        cli.main()
    return stop.value.code


def score(results, model, target, metric):
    (found,) = [s for s in results["scores"] if (s["model"], s["target"], s["metric"]) == (model, target, metric)]
    return found


def same_tensors(a, b):
    first, second = read_tensors(a)[0], read_tensors(b)[0]
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def small(modality, root, **overrides):
    """The tiny recipe's overrides for pictures."""
    target = "Edema" if modality == "xray" else "label"
    settings = {"modality": modality, "image__spacing": 1.5, "image__shape": 16, "eval__targets": target}
    return {"root": root, **settings, "prior__kind": "pca", **overrides}


def zero(file, start=None, count=256):
    """Damages a file, by default in its middle."""
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2 if start is None else start)
        stream.write(bytes(count))
