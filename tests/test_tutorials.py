"""The manual's commands and code, as they are printed, on small generated data and with short training."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import layouts
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import typer
import yaml
from support import command, save, table_of, write_cohort

from medkdu.cli import app
from medkdu.data.sites import load_site_file
from medkdu.recipe.loading import load_recipes, parse_overrides

ROOT = Path(__file__).parents[1]
JOBS = ("bipolar.md", "chexpert.md", "natural-images.md", "own-folder.md")
SHORT = ["train.epochs=1", "prior.epochs=1", "train.batch_size=12", "eval.label_draws=2", "eval.maps=0"]
SHORT += ["model.encoder=convnet", "model.options.width=4", "model.head_hidden=16"]
FEWER_BASELINES = "eval.skip=random,prior"
# The stacks are too small to be recognised as BHB's, so their orientation is given.
SMALL_STACKS = [f"{cohort}.{key}" for cohort in ("data", "pretrain_data") for key in ("orientation=LAS", "voxel_mm=2")]
SMALL_STACKS += ["image.shape=8", "image.spacing=2", "image.centre=null", FEWER_BASELINES]
CUTS = {
    "bipolar": [*SMALL_STACKS, "prior.kind=pca"],
    "bipolar-stack": [*SMALL_STACKS, "eval.regions=false", "model.grid=2", "model.head_grid=1"],
    "chexpert": ["image.shape=16", "eval.targets=Edema,Cardiomegaly", FEWER_BASELINES],
    "cifar10": ["image.shape=16", "prior.kind=pca", "prior.dim=8", FEWER_BASELINES],
    "randbits-cpu": ["image.shape=16", "eval.report=false", FEWER_BASELINES],
    "recipe.yaml": [FEWER_BASELINES],
    "big/recipe.yaml": [],
}
# These need a cluster or time the machine, and have tests of their own. Here their arguments are only read.
NOT_RUN = ("submit", "status", "doctor")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def commands(page):
    """The arguments of each medkdu command on a page."""
    lines = [shlex.split(line) for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()]
    return [words[words.index("medkdu") + 1 :] for words in lines if "medkdu" in words]


def read_arguments(name, *words):
    given = typer.main.get_command(app).commands[name].make_context(name, list(words)).params
    if "recipe" in given:
        assert load_recipes(given["recipe"], parse_overrides(given["overrides"] or []))


def follow(page, *cuts):
    assert commands(page)
    for words in commands(page):
        if words[0] in NOT_RUN:
            read_arguments(*words)
            continue
        if words[0] in ("check", "run", "pretrain", "diagnose") and words[1] in CUTS:
            words += [*SHORT, *CUTS[words[1]], *(cuts if words[0] == "run" else ())]
        assert command(*words) == 0, shlex.join(words)


def compared(folder):
    return set(pd.read_csv(Path(folder, "comparison.csv"))["model"])


def write_stack(stem, **cohort):
    """Write a cohort as BHB and BIOBD come: one array, and a table with a row for each scan."""
    source = write_cohort(Path("unstacked", stem), **cohort)
    table = table_of(source).replace("patient", "bipolar disorder")
    Path(stem).parent.mkdir(exist_ok=True)
    np.save(f"{stem}_gs-raw_data64.npy", [nib.load(source / path).get_fdata()[None] for path in table.pop("path")])
    table.to_csv(f"{stem}_participants.csv", sep="\t", index=False)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def first_study(tmp_path_factory):
    """The folder in which own-folder.md has been followed. The later pages go on from there."""
    folder = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_cohort(Path("scans"), {"alpha": (10, 4), "beta": (10, 4)})
        write_cohort(Path("new"), {"north": (5, 5), "south": (3, 3)}, prefix="n", seed=3)
        shutil.copy("new/scans/n000.nii.gz", "new.nii.gz")
        follow("own-folder.md")
        Path("predictions.csv").rename("first.csv")
    return folder


@pytest.fixture
def _after_the_first_study(first_study, monkeypatch, _elsewhere):
    monkeypatch.chdir(first_study)


def test_the_readme_repeats_the_commands_of_the_job_pages():
    printed = [words for page in (*JOBS, "index.md") for words in commands(page)]
    assert [words for words in commands("../README.md") if words not in printed] == []


def test_bipolar():
    write_stack("BIOBD/biobd_t1mri_mwp1", sites=dict.fromkeys(("creteil", "galway"), (7, 7)))
    write_stack("BHB/first_t1mri_mwp1", sites={"far": (14, 0)}, prefix="h", seed=2)
    follow("bipolar.md")
    assert Path("runs/bipolar/report.html").exists()
    assert "kdu" in set(pd.read_csv("runs/bipolar/scores.csv").dropna(subset="fold_mean")["model"])
    assert {"kdu", "simclr"} <= compared("bipolar-comparison")


def test_chexpert():
    layouts.write_chexpert(Path(), patients=(8, 6))
    layouts.write_gloria(Path("chexpert_resnet18.ckpt"))
    follow("chexpert.md")
    assert Path("exported/encoder.safetensors").exists()
    assert {"kdu", "simclr"} <= compared("chexpert-comparison")
    read_arguments("run", "chexpert", *blocks("chexpert.md", "text")[-1].split(), "--out", "run")


def test_natural_images():
    layouts.write_cifar(Path("CIFAR"), "cifar10")
    follow("natural-images.md")
    assert Path("runs/cifar10/method=kdu/report.html").exists()
    assert {"kdu", "simclr"} <= compared("cifar10-comparison")


def test_own_folder(first_study):
    assert list(pd.read_csv(first_study / "first.csv")) == ["path", "diagnosis", "flag"]


@pytest.mark.usefixtures("_after_the_first_study")
class TestAfterTheFirstStudy:
    def test_data(self):
        follow("data.md")
        assert Path("prepared/overlays.html").exists()
        joins, sites = blocks("data.md", "yaml")
        assert load_recipes("recipe.yaml", yaml.safe_load(joins))
        Path("example-sites.yaml").write_text(sites)
        assert load_site_file("example-sites.yaml")

    def test_training(self):
        follow("training.md", "eval.report=false")
        assert Path("runs/diagnosis/diagnosis.html").exists()
        for recipe in blocks("training.md", "yaml"):
            assert load_recipes(yaml.safe_load(recipe))

    def test_experiments(self):
        table_of(Path("scans")).drop(columns="path").to_csv("measures.csv", index=False)
        follow("experiments.md", "eval.report=false")
        assert any("ensemble of 2" in model for model in compared("comparison"))
        assert Path("runs/age/brain_age.csv").exists()
        assert load_recipes(yaml.safe_load(*blocks("experiments.md", "yaml")))

    def test_hardware(self):
        for words in commands("hardware.md"):
            read_arguments(*words)
        assert load_recipes(yaml.safe_load(*blocks("hardware.md", "yaml")))

    def test_report(self):
        follow("report.md")
        assert Path("paper/methods.md").exists()

    def test_models(self):
        table_of(Path("new")).query("site == 'north'").to_csv("new/local.tsv", sep="\t", index=False)
        follow("models.md")
        assert set(pd.read_csv("runs/validation/predictions.csv")["site"]) == {"north", "south"}
        assert list(Path("maps").glob("*.nii.gz"))

    def test_encoders(self):
        write_cohort(Path("pool"), {"far": (14, 0)}, prefix="u", seed=4)
        Path("pool/participants.tsv").unlink()
        Path("frozen.yaml").write_text(*blocks("encoders.md", "yaml"))
        follow("encoders.md")
        assert list(pd.read_csv("features.csv"))[:3] == ["path", "id", "feature_0"]
        exec("\n".join(blocks("encoders.md", "python")), names := {})
        assert (len(names["features"]), len(names["scores"])) == (1, 2)


@pytest.mark.slow
def test_the_segmentation_example():
    random = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path("HEADS", folder).mkdir(parents=True)
    for number in range(12):
        distances = np.linalg.norm(np.indices((20, 20, 20)).T - random.uniform(8, 11, 3), axis=-1)
        brain, affine = distances < random.uniform(5, 7), np.diag([12.0, 12, 12, 1])
        save(f"HEADS/images/h{number:02d}_T1w.nii.gz", np.float32(5 * brain + random.random(brain.shape)), affine)
        save(f"HEADS/masks/h{number:02d}_mask.nii.gz", np.uint8(brain), affine)
    main = runpy.run_path(ROOT / "examples/segmentation.py")["main"]
    assert main(Path("HEADS"), side=16, epochs=1, steps=100, seeds=1).min(axis=None) > 0.6


def test_the_loss_alone():
    exec(*blocks("method.md", "python"), names := {})
    assert names["z"].grad.abs().sum() > 0


def test_the_commands_behind_the_results_are_valid():
    for words in commands("results.md"):
        read_arguments(*words)


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(path.relative_to(ROOT / "docs").as_posix() for path in ROOT.glob("docs/**/*.md"))
