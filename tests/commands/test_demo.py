"""The demo, run as a user would: from a built wheel, outside the checkout."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from scipy.stats import ttest_ind
from support import command, score

from medkdu import read_table
from medkdu.files import read_json, read_tensors
from medkdu.images.mri.simulate import EFFECT_CENTRES_MM, EFFECT_RADIUS_MM
from medkdu.images.mri.steps import to_native_space
from medkdu.model.saved import SavedModel

pytestmark = pytest.mark.figures

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A function that runs Python with the wheel's contents first on its path."""
    home = tmp_path_factory.mktemp("wheel")
    for name in ("medkdu", "configs", "sites"):
        shutil.copytree(CHECKOUT / name, home / "source" / name)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, home / "source")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", home, home / "source"]
    subprocess.run(build, check=True, capture_output=True)
    shutil.unpack_archive(next(home.glob("*.whl")), home / "site", "zip")

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(home / "site")}
        done = subprocess.run([sys.executable, *words], cwd=home, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return home, python


@pytest.fixture(scope="module")
def demo(installed):
    home, python = installed
    return home / "runs/demo", python("-m", "medkdu", "demo")


def test_the_wheel_holds_every_recipe_and_site_file(installed):
    home, python = installed
    code = "from medkdu.recipe.yaml_files import shipped as s; print(*s('configs').values(), *s('sites').values())"
    expected = [*CHECKOUT.glob("configs/*.yaml"), *CHECKOUT.glob("sites/*.yaml")]
    assert set(python("-c", code).split()) == {str(home / "site/medkdu" / p.relative_to(CHECKOUT)) for p in expected}


@pytest.mark.slow
def test_the_demo_finds_the_disease_and_says_that_it_is_simulated(demo):
    out, printed = demo
    results = read_json(out / "results.json")
    assert score(results, "kdu", "diagnosis", "auc")["ci95"][0] > 0.5
    assert results["simulated"]
    assert "simulated" in printed
    assert "These data are simulated" in (out / "report.html").read_text()
    assert (out / "fits/pretrain/vae/metrics.csv").exists()


@pytest.mark.slow
def test_the_simulated_disease_is_where_it_is_said_to_be(demo):
    root = demo[0] / "simulated/study"
    table = read_table(root / "participants.tsv")
    scans = np.stack([nib.load(root / path).get_fdata() for path in table["path"]])
    for site in table["site"].unique():
        scans[table["site"] == site] /= scans[table["site"] == site].mean()
    ill, brain = table["diagnosis"] == "patient", scans.mean(0) > 1
    peak = np.argwhere(brain)[ttest_ind(scans[ill][:, brain], scans[~ill][:, brain]).statistic.argmin()]
    place = nib.affines.apply_affine(nib.load(root / table["path"][0]).affine, peak)
    assert np.linalg.norm(place - EFFECT_CENTRES_MM, axis=1).min() < EFFECT_RADIUS_MM
    assert np.ptp(ill.groupby(table["site"]).mean()) > 0.3


@pytest.mark.slow
def test_the_demo_can_be_run_again_but_not_over_other_files(demo, tmp_path, capsys):
    assert command("demo", "--out", demo[0]) == 0
    assert capsys.readouterr().out == demo[1]
    (tmp_path / "thesis.tex").touch()
    assert command("demo", "--out", tmp_path) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.slow
def test_the_maps_find_the_planted_effect(demo, tmp_path):
    def distance(values, affine):
        peak = nib.affines.apply_affine(affine, np.unravel_index(values.argmax(), values.shape))
        return np.linalg.norm(peak - EFFECT_CENTRES_MM, axis=1).min()

    root, model = demo[0] / "simulated/study", SavedModel.load(demo[0])
    patients = [root / path for path in read_table(root / "participants.tsv").query("diagnosis == 'patient'")["path"]]
    place = partial(to_native_space, prepared=model.prepare(patients[0]))
    mean = place(read_tensors(demo[0] / "maps.safetensors")[0]["diagnosis"])
    assert distance(ndimage.gaussian_filter(mean.get_fdata(), 1.5), mean.affine) < 1.5 * EFFECT_RADIUS_MM

    # A scan's map also shows how its scanner differs from the mean image, which that site's controls share.
    north = read_table(root / "participants.tsv").query("site == 'north'").groupby("diagnosis").head(5)
    files = [root / path for path in north["path"]]
    assert command("explain", demo[0], *files, "--target", "diagnosis", "--method", "occlusion", "--out", tmp_path) == 0
    maps = np.stack([nib.load(path).get_fdata() for path in sorted(tmp_path.glob("*.nii.gz"))])
    ill = (north["diagnosis"] == "patient").to_numpy()
    assert distance(maps[ill].mean(0) - maps[~ill].mean(0), mean.affine) < 1.5 * EFFECT_RADIUS_MM
