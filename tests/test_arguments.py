"""A mistyped key or path is refused before torch is imported, which takes seconds."""

import json
import subprocess
import sys

import pytest
from support import TINY

from medkdu import InputError
from medkdu.arguments import refuse_typos

RECIPE_FAULTS = {
    "absent.yaml": "absent.yaml: no such file",
    "recipe.yaml train.epoch=1": 'unknown key "train.epoch"',
    "guangzhou-cpu train.epoch=1": 'unknown key "train.epoch"',  # whose model.weights are a hub's
    "guangzhou-cpu data.root=absent": "absent: no such folder. Check data.root.",
    "recipe.yaml data.table=absent.tsv": "absent.tsv: cannot be read",
    "recipe.yaml data.join=absent.tsv": "absent.tsv: cannot be read",
    "recipe.yaml data.sites=absent": "absent: no such file",
    "recipe.yaml model.weights=scans/absent": "scans/absent: no such file or folder (model.weights)",
}
STUDY_FAULTS = {
    "recipe.yaml prior.kind=file prior.path=absent.csv": "absent.csv: no such file or folder. Check prior.path.",
    "recipe.yaml pretrain_data.root=absent": "absent: no such folder. Check pretrain_data.root.",
    "recipe.yaml sweep.data.root=scans,absent": "absent: no such folder",
}
STEPS = ("run", "prior", "pretrain", "embed", "evaluate")
NO_MODEL = "absent: model.json, encoder.safetensors, reference.safetensors not found"
COMMANDS = {
    **{
        f"{name} {words} --out out": message
        for name in (*STEPS, "check", "diagnose", "prepare", "bench")
        for words, message in RECIPE_FAULTS.items()
    },
    **{
        f"{name} {words} --out out": message
        for name in (*STEPS, "check", "diagnose")
        for words, message in STUDY_FAULTS.items()
    },
    **{f"{name} recipe.yaml --reuse absent --out out": "--reuse absent: this is no run's folder" for name in STEPS},
    **{f"{name} absent scan.nii --out out": NO_MODEL for name in ("predict", "features", "explain", "validate")},
    "export absent --out out": NO_MODEL,
    "validate scans absent.tsv --out out": "absent.tsv: cannot be read",
    "validate scans table.tsv data.colums.site=x --out out": 'Did you mean "columns"',
    "diagnose recipe.yaml --prior 'pca prior.dimm=2' --out out": 'Did you mean "dim"',
    "compare scans absent": "absent: this is no finished run",
    "predict scans absent.tsv --out out.csv": "absent.tsv: no such file",
    "features scans absent.nii --out out.csv": "absent.nii: no such file",
    "explain scans absent.nii --out out": "absent.nii: no such file",
    "report absent --out out": "absent: this is no finished run",
    "init absent --out out": "absent: no such folder",
    "init scans --table absent.tsv --out out": "absent.tsv: cannot be read",
}
CALLS = {
    "medkdu.run('recipe.yaml', 'out', {'train.epoch': 1})": "unknown key",
    "medkdu.run('recipe.yaml', 'out', reuse='absent')": "this is no run's folder",
    "medkdu.run({'data.root': 'absent', 'data.table': DataFrame(), 'prior': ones(3)}, 'out')": "absent: no such folder",
    "medkdu.predict('absent', DataFrame())": NO_MODEL,
}
PROGRAM = """
import contextlib, io, json, shlex, sys
from numpy import ones
from pandas import DataFrame
import medkdu, medkdu.cli

commands, calls = json.load(sys.stdin)
said = {}
for line in commands:
    sys.argv = ["medkdu", *shlex.split(line)]
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        try:
            medkdu.cli.main()
        except SystemExit as stop:
            said[line] = stream.getvalue() if stop.code == 2 else ""
for call in calls:
    try:
        eval(call)
    except medkdu.InputError as error:
        said[call] = str(error)
print(json.dumps([said, "torch" in sys.modules]))
"""


def test_every_command_refuses_a_mistyped_key_or_path_without_importing_torch(tmp_path):
    (tmp_path / "scans").mkdir()
    (tmp_path / "recipe.yaml").write_text(f"extends: {TINY}\ndata: {{root: scans}}")
    asked = json.dumps([list(COMMANDS), list(CALLS)])
    done = subprocess.run([sys.executable, "-c", PROGRAM], input=asked, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said, has_torch = json.loads(done.stdout)
    assert {case: said[case] for case, message in (COMMANDS | CALLS).items() if message not in said[case]} == {}
    assert not has_torch
    assert not (tmp_path / "out").exists()


def test_missing_paths_are_listed_at_once_and_only_those_that_will_be_read(tmp_path):
    keys = {"data.root": tmp_path / "scans", "data.table": "inside.csv", "model.weights": "timm/resnet18.a1_in1k"}
    keys |= {"pretrain_data.root": tmp_path / "healthy", "prior.kind": "file", "prior.path": tmp_path / "prior.csv"}

    def missing(more_keys, **options):
        with pytest.raises(InputError) as refusal:
            refuse_typos(TINY, keys | more_keys, **options)
        return [line.rpartition("Check ")[2] for line in str(refusal.value).splitlines()]

    assert missing({}) == ["data.root.", "pretrain_data.root.", "prior.path."]
    assert missing({"train.epochs": 0}) == missing({}, only_data=True) == ["data.root."]
