"""The Python interface, as a notebook uses it."""

import doctest

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from support import TINY, same_tensors, table_of, write_cohort

import medkdu
from medkdu import InputError
from medkdu.cli import app
from medkdu.data.feature_matrix import Features

COMMANDS = list(typer.main.get_command(app).commands)
# In an order in which each finds the folders that it reads. The demo and the doctor have tests of their own.
EXAMPLES = (
    "init check prepare run prior embed evaluate diagnose pretrain compare validate predict features explain export "
    "report bench"
)


def test_each_command_has_a_function_with_an_example():
    assert sorted(COMMANDS) == sorted(["demo", "doctor", *EXAMPLES.split()])
    assert [name for name in COMMANDS if f"medkdu.{name}(" not in getattr(medkdu, name).__doc__] == []


def test_the_examples_run(tmp_path, monkeypatch):
    write_cohort(tmp_path / "scans")
    write_cohort(tmp_path / "new", {"north": (8, 8)}, prefix="n", seed=1)
    (tmp_path / "recipe.yaml").write_text(f"extends: {TINY}\ndata: {{root: scans}}\nprior: {{kind: pca}}")
    monkeypatch.chdir(tmp_path)
    names = {"medkdu": medkdu, "pd": pd}
    for name in [*EXAMPLES.split(), "read_table", "InputError", "TrainingError"]:
        for example in doctest.DocTestParser().get_examples(getattr(medkdu, name).__doc__):
            exec(example.source, names)
    assert (names["recipe"].is_file(), names["rate"] > 0, names["results"]["protocol"]) == (True, True, "external")
    assert names["table"]["id"].tolist() == [f"n{number:03d}" for number in range(16)]
    assert all((tmp_path / path).exists() for path in ("comparison/comparison.json", "maps", "exported/model.onnx"))


@pytest.fixture
def recipe(clean_root):
    return {"extends": TINY, "data": {"root": clean_root}, "eval": {"targets": ["diagnosis"], "folds": 2}}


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
