"""The generated references, the recipes' JSON Schema and shell completion follow the code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import reference
import yaml
from support import command

from medkdu import completion
from medkdu.recipe.loading import load_recipe, parse_overrides


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(completion.schema_file().read_text("utf-8"))
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_what_is_committed_is_what_the_code_gives():
    stale = [path.name for path, text in reference.generated().items() if path.read_text("utf-8") != text]
    assert stale == [], "Run: make reference"


@pytest.mark.parametrize("example", reference.COMMON_KEYS)
def test_the_example_of_a_common_key_changes_a_recipe(example):
    assert load_recipe("ixi-cpu", parse_overrides([example])) != load_recipe("ixi-cpu")


def test_the_schema_accepts_shipped_written_and_stored_recipes(validator, finished, clean_root, tmp_path):
    assert command("init", clean_root, "--out", tmp_path) == 0
    assert str(completion.schema_file()) in (tmp_path / "recipe.yaml").read_text().splitlines()[0]
    shipped = sorted(completion.schema_file().parent.glob("*.yaml"))
    assert len(shipped) > 20
    for path in (*shipped, tmp_path / "recipe.yaml", finished / "config.yaml"):
        assert [error.message for error in validator.iter_errors(yaml.safe_load(path.read_text()))] == [], path


@pytest.mark.parametrize(
    "wrong", ["trian: {epochs: 1}", "train: {epoch: 1}", "train: {optimizer: adamm}", "train: {epochs: many}"]
)
def test_the_schema_marks_a_mistake(validator, wrong):
    assert not validator.is_valid(yaml.safe_load(wrong))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("medkdu rep", ["report"]),
        ("medkdu run ixi-b", ["ixi-best"]),
        ("medkdu run ixi-best train.ep", ["train.epochs="]),
        ("medkdu run ixi-best --o", ["--out"]),
    ],
)
def test_bash_completes(typed, offered):
    asked = {"_MEDKDU_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    program = Path(sys.executable).with_name("medkdu")
    done = subprocess.run([program], env=os.environ | asked, capture_output=True, text=True)
    assert done.stdout.split() == offered, done.stderr
