"""A folder counts as finished only for the inputs that it was made from."""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from support import build_tiny, editing, zero

from medkdu import InputError, plugins
from medkdu.files import read_json, write_json
from medkdu.recipe.loading import load_recipe
from medkdu.runs.folder import RunFolder
from medkdu.study.build import build_study
from medkdu.study.keys import fingerprint

PACKAGE = {
    "lab/__init__.py": "from .nets import build",
    "lab/nets.py": "from lab_settings import WIDTH\ndef build():\n    from . import blocks\n    return WIDTH",
    "lab/blocks.py": "DEPTH = 1",
    "lab/plots.py": "COLOUR = 1",
    "lab_settings.py": "import numpy\nWIDTH = 1",
}


def finish(run, study, as_released=False):
    """Leave what marks a run as finished."""
    with run.claim(study.config, fingerprint(study), study.data.design, [], whole=True):
        write_json(
            run.results, {"method": "kdu", "provenance": {"columns": {"features": list(study.data.columns.features)}}}
        )
        for path in (run.report, run.model, run.path / "predictions.csv"):
            path.touch()
    if as_released:
        write_json(run.record, {key: value for key, value in read_json(run.record).items() if key != "details"})


@pytest.mark.parametrize("as_released", [False, True])
def test_corrected_headers_make_a_different_run(root, tmp_path, as_released):
    with editing(root) as table:
        table[["roi_left", "roi_right"]] = np.random.default_rng(0).normal(3, 0.2, (36, 2))
    keys = {"data.table": root / "participants.tsv", "eval.targets": "diagnosis", "eval.features": "roi_*"}
    config, run = load_recipe("table", keys), RunFolder(tmp_path / "run")
    finish(run, build_study(config), as_released)
    finish(run, build_study(config), as_released)

    with editing(root) as table:
        table.columns = [*table.columns[:-2], "roi_right", "roi_left"]
    with pytest.raises(InputError, match="but the names of the features are not"):
        finish(run, build_study(config))


def test_an_earlier_releases_finished_run_opens_unread_until_a_file_changes(root, tmp_path):
    study, run = build_tiny(root), RunFolder(tmp_path / "run")
    finish(run, study)
    assert not run.is_shown_as_it_is(study.config)
    finish(run, study, as_released=True)
    assert run.is_shown_as_it_is(study.config)
    elsewhere = study.config.data.model_copy(update={"root": root / "scans"})
    assert not run.is_shown_as_it_is(study.config.model_copy(update={"data": elsewhere}))
    zero(root / "scans/p003.nii.gz")
    assert not run.is_shown_as_it_is(study.config)


@pytest.mark.parametrize("edited", PACKAGE)
def test_an_edit_counts_in_every_module_that_a_part_imports_and_in_no_other(tmp_path, monkeypatch, edited):
    def digest_in_a_new_process():
        digest = plugins.code_digest("lab:build")
        for module in ("lab", "lab.nets", "lab_settings"):
            del sys.modules[module]
        return digest

    monkeypatch.chdir(tmp_path)
    Path("lab").mkdir()
    for name, text in PACKAGE.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    before = digest_in_a_new_process()
    Path(edited).write_text(f"{PACKAGE[edited]}\nEDITED = True")
    assert (digest_in_a_new_process() == before) == (edited == "lab/plots.py")


@pytest.mark.parametrize(
    ("table", "others", "out", "is_allowed"),
    [
        ("t.csv", "notes{}.txt", "runs/x", True),
        ("participants.tsv", "sub-{}_stats.csv", "runs/x", True),
        ("t.csv", "scans/{}.nii.gz", "runs/x", True),
        ("t.csv", "scans/{}.nii.gz", "scans/runs/x", False),
        ("t.csv", "{}.png", "runs/x", False),
        ("t.csv", "sub-{}/anat/T1w.nii", "runs/x", False),
        ("participants.tsv", "scans/{}.nii.gz", "runs/x", False),
        ("t.csv", "notes{}.txt", ".", False),
    ],
)
def test_a_study_of_a_table_is_written_beside_it_but_never_among_scans(tmp_path, table, others, out, is_allowed):
    for name in (table, "atlas.nii", *map(others.format, range(12))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    config = load_recipe("table", {"data.table": tmp_path / table, "eval.targets": "age"})
    with nullcontext() if is_allowed else pytest.raises(InputError, match=r"the data folder|holds other files"):
        RunFolder(tmp_path / out).check(config)
