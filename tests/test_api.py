"""The Python interface, as a notebook uses it."""

import doctest
import inspect
import re

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from support import TINY, command, same_tensors, table_of, write_cohort

import medkdu
from medkdu import InputError
from medkdu.cli import app
from medkdu.commands import bench, demo, doctor
from medkdu.data.feature_matrix import Features
from medkdu.images.xray import simulate

COMMANDS = list(typer.main.get_command(app).commands)
# Each of these writes a folder that a later example reads.
FIRST_EXAMPLES = ("run", "prior", "embed", "evaluate", "pretrain")


def test_each_command_has_a_function():
    assert set(COMMANDS) <= set(medkdu.__all__)


@pytest.mark.parametrize("name", medkdu.__all__)
def test_a_public_name_describes_every_argument_and_has_an_example(name):
    thing = getattr(medkdu, name)
    docstring = inspect.cleandoc(thing.__doc__)
    lists = "".join(re.findall(r"^(?:Args|Attributes):\n((?: .*\n)+)", docstring, re.MULTILINE))
    described = {word for names in re.findall(r"^    (\w[\w, ]*): ", lists, re.MULTILINE) for word in names.split(", ")}
    is_an_error = inspect.isclass(thing) and issubclass(thing, Exception)
    parameters = [] if is_an_error else inspect.signature(thing).parameters.values()
    named = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    assert named <= described
    assert f"medkdu.{name}" in docstring.partition("\nExample:\n")[2]


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    write_cohort(tmp_path / "scans")
    write_cohort(tmp_path / "new", {"north": (4, 4), "south": (4, 4)}, prefix="n", seed=1)
    quick = "prior: {kind: pca}\ntrain: {epochs: 1}\neval: {folds: 2, skip: [random, prior]}"
    (tmp_path / "recipe.yaml").write_text(f"extends: {TINY}\ndata: {{root: scans}}\n{quick}")
    monkeypatch.chdir(tmp_path)
    # At their own sizes, the demo, the doctor and the benchmark take minutes. Each has further tests of its own.
    monkeypatch.setattr(simulate, "_PATIENTS", {"train": 40, "valid": 24})
    small_demo = {"image.shape": 16, "model.options.width": 4, "train.epochs": 1, "train.batch_size": 16}
    small_demo |= {"eval.targets": "Edema", "eval.mean": False, "eval.maps": 0}
    monkeypatch.setitem(demo.DEMOS, "xray", demo.DEMOS["xray"]._replace(overrides=small_demo))
    monkeypatch.setattr(doctor, "_checks", lambda: [("Shared memory", doctor.check_shared_memory)])
    monkeypatch.setattr(bench, "matmul_rate", lambda hardware: 100.0)

    made = {}
    things = {name: getattr(medkdu, name) for name in (*FIRST_EXAMPLES, *medkdu.__all__)}
    for name, thing in (things | {"from_loss": medkdu.Method.from_loss}).items():
        made[name] = {"medkdu": medkdu, "pd": pd}
        for example in doctest.DocTestParser().get_examples(thing.__doc__):
            exec(example.source, made[name])

    assert made["init"]["recipe"].is_file()
    assert made["bench"]["rate"] > 0
    assert made["validate"]["results"]["protocol"] == "external"
    assert made["features"]["table"]["id"].tolist() == [f"n{number:03d}" for number in range(16)]
    assert made["read_image"]["axial_slice"].shape == (8, 8)
    assert made["demo"]["results"]["simulated"]
    assert made["doctor"]["is_sound"]
    assert all((tmp_path / path).exists() for path in ("comparison/comparison.json", "maps", "exported/model.onnx"))

    capsys.readouterr()
    assert command("demo", "xray") == 0
    assert str(tmp_path / "runs/demo-xray/report.html") in capsys.readouterr().out


def test_a_commands_conclusion_is_standard_output_only_on_the_command_line(clean_root, tmp_path, capsys):
    assert command("init", clean_root, "--out", tmp_path / "shell") == 0
    in_a_shell = capsys.readouterr()
    medkdu.init(clean_root, out=tmp_path / "python")
    in_python = capsys.readouterr()
    assert ["Found mri data" in text for text in (*in_a_shell, *in_python)] == [True, False, False, True]


@pytest.fixture
def recipe(clean_root):
    scoring = {"targets": ["diagnosis"], "folds": 2}
    return {"extends": TINY, "data": {"root": clean_root}, "train": {"epochs": 1}, "eval": scoring}


def test_a_dict_a_dataframe_and_an_array_equal_the_same_in_files(recipe, clean_root, tmp_path):
    table = pd.read_csv(clean_root / "participants.tsv", sep="\t").sample(frac=1, random_state=0)
    overrides = {"data.table": table.set_index("participant_id"), "prior": table["volume"].to_numpy()}
    results = medkdu.run(recipe, tmp_path / "objects", overrides)
    table[["participant_id", "volume"]].to_csv(tmp_path / "prior.csv", index=False)
    in_files = medkdu.run(recipe, tmp_path / "files", {"prior.kind": "file", "prior.path": tmp_path / "prior.csv"})
    assert results["scores"] == in_files["scores"]

    prior = Features.load(tmp_path / "objects/fits/fold-0/prior.safetensors")
    np.testing.assert_array_equal(prior.rows(table["participant_id"])[:, 0], table["volume"])
    assert medkdu.run(recipe, tmp_path / "objects", overrides) == results
    assert medkdu.run(tmp_path / "objects/config.yaml", tmp_path / "objects") == results


def test_bad_objects_are_refused_and_leave_nothing_behind(recipe, clean_root, tmp_path):
    table = table_of(clean_root)
    for overrides, message in [
        ({"prior": np.zeros((35, 2))}, "has 35 rows"),
        ({"prior": (table["diagnosis"] == "patient").to_numpy()}, "gives away the target"),
        ({"prior": table["sex"].to_numpy()}, "Give numbers"),
        ({"data.table": table, "data.root": None}, "Set data.root"),
        ({"data.table": table.drop(columns="site")}, "no column gives the site"),
    ]:
        with pytest.raises(InputError, match=message):
            medkdu.run(recipe, tmp_path / "run", overrides)
        assert not (tmp_path / "run").exists()


def test_a_loss_that_is_edited_in_a_notebook_is_another_method(recipe, tmp_path):
    def pretrain(name, loss, **options):
        keys = {"method": medkdu.Method.from_loss("own", loss), "prior.kind": "none"}
        return medkdu.pretrain(recipe, tmp_path / name, keys, fold=0, **options) / "fits/fold-0/encoder.safetensors"

    def first(z):
        return z.var(1).mean()

    def second(z):
        return z.var(1).mean() - z.var(0).mean()

    second.__qualname__, second.__name__ = first.__qualname__, first.__name__
    old = pretrain("old", first)
    assert pretrain("old", first) == old
    with pytest.raises(InputError, match="holds a different run"):
        pretrain("old", second)
    assert not same_tensors(old, pretrain("new", second, reuse=tmp_path / "old"))


def test_a_transform_is_given_as_an_object_with_or_without_arguments(recipe, tmp_path):
    def speckle(image, amount=0.1):
        return image * (1 + amount * torch.randn_like(image))

    def pretrain(name, entry):
        keys = {"augment": [entry, "Cutout"], "prior.kind": "pca"}
        return medkdu.pretrain(recipe, tmp_path / name, keys, fold=0) / "fits/fold-0/encoder.safetensors"

    bare = pretrain("bare", speckle)
    assert same_tensors(bare, pretrain("same", {speckle: {"amount": 0.1}}))
    assert not same_tensors(bare, pretrain("stronger", {speckle: {"amount": 0.5}}))


def test_a_built_network_is_the_initial_model_and_has_no_random_twin(recipe, tmp_path):
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 4, 3), torch.nn.Flatten())
    results = medkdu.run(recipe, tmp_path, {"model.encoder": network, "train.epochs": 0})
    assert [score["model"] for score in results["scores"]] == ["initial", "raw", "demographics"]
    assert "the leak audit cannot cover them" in " ".join(results["warnings"])
    assert "The leak audit has a gap" in (tmp_path / "report.html").read_text()
