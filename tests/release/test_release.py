"""What the releases wrote still opens.

A release's own code is taken from git and run, since its checkpoints are too large to keep as files.
"""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import redirect_stdout
from pathlib import Path

import as_released
import numpy as np
import pandas as pd
import pytest
import yaml
from support import command, editing, same_tensors, score, snapshot, write_cohort

import medkdu
from medkdu.files import read_json
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.schema import flatten
from medkdu.runs.folder import RunFolder

COMMITS = {"first": "87928a6", "second": "f0a5c1f"}
EARLIER_SCORING = "These scores were made by an earlier medkdu"
# The releases did not fold batch norm into the convolutions, and a probe magnifies the features' last digit.
ROUNDING = 1e-4


def written_by(release, home):
    """Put the cohort into `home / "data"`, and all that as_released.py makes of it beside that."""
    archive = subprocess.run(
        ["git", "archive", "--format=zip", COMMITS[release], "medkdu", "configs", "sites"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the commit {COMMITS[release]}")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(home / "code")
    for name in ("configs", "sites"):
        (home / "code" / name).rename(home / "code/medkdu" / name)
    with editing(write_cohort(home / "data")) as table:
        table["band"] = pd.cut(table["age"].astype(float), [0, 40, 60, 99], labels=["young", "middle", "old"])
    write_cohort(home / "new", {"north": (3, 3)}, prefix="n", seed=3)
    environment = os.environ | {"PYTHONPATH": str(home / "code"), "MEDKDU_CACHE": str(home / "cache")}
    words = [sys.executable, as_released.__file__, release, home / "data", home]
    done = subprocess.run(words, cwd=home, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return home


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return written_by("first", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return written_by("second", tmp_path_factory.mktemp("second"))


@pytest.fixture
def copy_of(released, tmp_path):
    return lambda name: shutil.copytree(released / name, tmp_path / name)


def test_every_recipe_and_key_loads_and_a_stored_recipe_keeps_its_values(released):
    recipes = list(released.glob("code/medkdu/configs/*.yaml"))
    assert len(recipes) > 10
    for recipe in recipes:
        assert load_recipe(recipe.stem).modality == load_recipe(recipe).modality
    path = released / "finished/config.yaml"
    stored = dict(flatten(yaml.safe_load(path.read_text())))
    assert len(stored) > 100
    now = dict(flatten(load_recipe(path).model_dump(mode="json")))
    for before, after in zip(stored.pop("eval.targets"), now["eval.targets"], strict=True):
        assert before.items() <= after.items()
    assert {key for key, value in stored.items() if key not in now or now[key] != value} == {"eval.resamples"}


def test_a_deleted_key_opens_in_a_stored_recipe_and_is_refused_as_an_override(released):
    path = released / "finished/config.yaml"
    assert "resamples" in path.read_text()
    assert RunFolder(path.parent).stored_config().eval.folds == load_recipe(path).eval.folds == 2
    with pytest.raises(medkdu.InputError, match=r"eval\.resamples"):
        load_recipe(path, {"eval.resamples": 200})


def test_a_finished_run_is_shown_as_it_is_with_a_warning(released, copy_of, capsys):
    run = copy_of("finished")
    before = snapshot(run)
    results = medkdu.run(released / "tiny.yaml", run, {"data.root": released / "data", **as_released.STUDY})
    assert results.items() >= read_json(released / "finished/results.json").items()
    assert command("run", run / "config.yaml", "--out", run) == 0
    assert EARLIER_SCORING in capsys.readouterr().out
    changed = {path.name for path, content in snapshot(run).items() if before.get(path) != content}
    assert changed <= {"config.yaml"}


def test_a_finished_run_gets_todays_report_with_its_own_scores(released, tmp_path):
    page = medkdu.report(released / "finished", tmp_path / "paper")
    assert EARLIER_SCORING in page.read_text()
    stored = [each["value"] for each in read_json(released / "finished/results.json")["scores"]]
    assert list(pd.read_csv(page.with_name("scores.csv"))["value"]) == pytest.approx(stored)
    assert "positive predictive value" in (page.parent / "tables/operating-points.csv").read_text()
    methods = page.with_name("methods.md").read_text()
    assert "Probabilities were not calibrated" in methods
    assert "did not count the scans that it left out" in methods
    with pytest.raises(medkdu.InputError, match=r"a sweep. Give one of its runs \(seed=0"):
        medkdu.report(released / "sweep", tmp_path / "other")


def contents(folder):
    return {path.relative_to(folder): content for path, content in snapshot(folder).items()}


@pytest.fixture(scope="module")
def scored_again(released, tmp_path_factory):
    """The first release's finished run after today's scoring, and what that printed. Labels are drawn only once."""
    run = shutil.copytree(released / "finished", tmp_path_factory.mktemp("again") / "finished")
    (run / "results.json").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("medkdu.cohort.label_draws._MOST_DRAWS", 1)
        with redirect_stdout(io.StringIO()) as printed:
            assert command("run", run / "config.yaml", "--out", run) == 0
        yield run, printed.getvalue()


def test_a_finished_run_is_scored_again_as_a_half_finished_one_is_once_it_has_resumed(released, scored_again, copy_of):
    run, printed = scored_again
    assert "predicts diagnosis" in printed
    assert EARLIER_SCORING not in printed
    assert contents(run / "fits") == contents(released / "finished/fits")
    old, new = (read_json(folder / "results.json") for folder in (released / "finished", run))
    assert old.keys() <= new.keys()
    for each in old["scores"]:
        again = score(new, each["model"], each["target"], each["metric"])
        assert each.keys() <= again.keys()
        assert each["by_site"].keys() == again["by_site"].keys()

    half = copy_of("half")
    assert [path.parent.name for path in half.glob("fits/*/*/checkpoint.safetensors")] == ["vae"]
    assert command("run", half / "config.yaml", "--out", half) == 0
    assert same_tensors(half / "model/encoder.safetensors", released / "finished/model/encoder.safetensors")
    resumed = read_json(half / "results.json")["scores"]
    assert [each["value"] for each in resumed] == pytest.approx([each["value"] for each in new["scores"]], rel=1e-4)


def test_a_sweep_takes_another_seed_and_is_compared(released, copy_of, tmp_path):
    sweep = copy_of("sweep")
    runs = medkdu.run(
        released / "tiny.yaml", sweep, {"data.root": released / "data", **as_released.SWEEP, "sweep.seed": "2"}
    )["runs"]
    assert [run["folder"] for run in runs] == ["seed=0", "seed=1", "seed=2"]
    assert [run["warnings"][:1] != [] and EARLIER_SCORING in run["warnings"][0] for run in runs] == [True, True, False]
    old, new = (pd.read_csv(folder / "sweep.csv") for folder in (released / "sweep", sweep))
    pd.testing.assert_frame_equal(new.iloc[: len(old), : old.shape[1]], old)

    def first_row(folder):
        out = tmp_path / f"compared-{folder.name}"
        assert command("compare", folder, "--out", out) == 0
        return read_json(out / "comparison.json")["rows"][0]

    # The earlier seeds' own scores weigh the sites otherwise.
    first = first_row(sweep)
    seeds = [first_row(sweep / f"seed={seed}")["value"] for seed in (0, 1)]
    seeds.append(score(runs[2], "kdu", "diagnosis", "auc")["value"])
    assert (first["seeds"], first["value"]) == (3, pytest.approx(np.mean(seeds)))


@pytest.mark.parametrize("model", ["finished", "sweep"])
def test_a_saved_model_predicts_what_it_did(released, tmp_path, capsys, model):
    assert command("predict", released / model, released / "data/participants.tsv", "--out", tmp_path / "new.csv") == 0
    now, then = pd.read_csv(tmp_path / "new.csv"), pd.read_csv(released / f"{model}.csv")
    pd.testing.assert_frame_equal(now, then, rtol=ROUNDING)
    assert EARLIER_SCORING in capsys.readouterr().out


def test_a_saved_model_embeds_explains_and_exports(released, tmp_path):
    model, scans = (
        shutil.copytree(released / "finished/model", tmp_path / "model"),
        sorted(released.glob("data/scans/*")),
    )
    with pytest.warns(UserWarning, match="was trained on some of these scans"):
        features = medkdu.Embedder(model).transform(scans)
    np.testing.assert_allclose(features, np.load(released / "features.npy"), rtol=0, atol=1e-7)
    assert command("explain", model, scans[0], "--out", tmp_path / "maps") == 0
    assert len(list(tmp_path.glob("maps/*.nii.gz"))) == 3 * 2
    assert command("export", model, "--out", tmp_path / "exported") == 0
    assert EARLIER_SCORING in (tmp_path / "exported/README.md").read_text()


def reuses(home, run, out, *keys):
    """The exit status of a study with another target, in which any training step fails."""
    words = [f"data.root={home / 'data'}", "eval.folds=2", "eval.targets=sex", "eval.skip=raw,demographics", *keys]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("medkdu.training.stepper.Stepper.__call__")
        return command("run", home / "tiny.yaml", *words, "eval.save=encoder", "--reuse", run, "--out", out)


def test_a_finished_run_is_reused_once_it_has_been_scored_again(released, scored_again, tmp_path, capsys):
    assert reuses(released, released / "finished", tmp_path) == 2
    assert "move its results.json aside" in capsys.readouterr().err
    assert reuses(released, scored_again[0], tmp_path) == 0
    assert same_tensors(tmp_path / "model/encoder.safetensors", released / "finished/model/encoder.safetensors")


def test_a_run_of_the_second_release_is_reused_as_it_is(second, tmp_path, capsys):
    assert reuses(second, second / "stack", tmp_path, "train.epochs=1") == 0
    assert "Embedding" not in capsys.readouterr().err
    assert same_tensors(tmp_path / "model/encoder.safetensors", second / "stack/model/encoder.safetensors")


def test_a_saved_model_is_validated_and_started_from_with_what_it_recorded(released, tmp_path):
    model, new = released / "finished/model", write_cohort(tmp_path / "new", prefix="n", seed=3)
    results = medkdu.validate(model, new / "participants.tsv", tmp_path / "validation")
    assert (list(results["targets"]), len(results["shared_sites"])) == (["diagnosis", "age"], 3)
    assert "did not record its people" in " ".join(results["warnings"])
    with pytest.raises(medkdu.InputError, match="are copies of images"):
        medkdu.check(released / "tiny.yaml", {"data.root": released / "data", "model.weights": model})


@pytest.mark.parametrize("name", ["stack", "table"])
def test_a_run_of_the_second_release_opens_as_it_is_and_its_model_predicts_what_it_did(second, tmp_path, name):
    run = shutil.copytree(second / name, tmp_path / name)
    before = snapshot(run)
    assert command("run", run / "config.yaml", "--out", run) == 0
    assert {path.name for path, content in snapshot(run).items() if before.get(path) != content} <= {"config.yaml"}
    assert EARLIER_SCORING in medkdu.report(run, tmp_path / "paper").read_text()

    model = shutil.move(run / "model", tmp_path / "shared")
    assert command("predict", model, second / "new/participants.tsv", "--out", tmp_path / "new.csv") == 0
    now, then = (pd.read_csv(path).drop(columns="flag") for path in (tmp_path / "new.csv", second / f"{name}.csv"))
    pd.testing.assert_frame_equal(now, then)


@pytest.mark.parametrize(
    ("key", "path", "refusal"),
    [
        ("model.weights", "stack", "are copies of images"),
        ("model.weights", "stack/fits/fold-0/encoder.safetensors", "have the ids of people"),
        ("model.weights", "exported", "Not every site is unseen"),
        ("eval.features_table", "features.csv", 'are flagged "a training scan"'),
    ],
)
def test_what_the_second_release_handed_on_is_audited(second, key, path, refusal):
    with pytest.raises(medkdu.InputError, match=refusal):
        medkdu.check(second / "tiny.yaml", {"data.root": second / "data", key: second / path})
