"""A damaged cache is made again, and a folder counts as finished only for the inputs that it was made from."""

import errno
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support import build_tiny, editing, stored_fit

from medkdu import InputError, plugins
from medkdu.data import cache
from medkdu.files import read_json, write_json
from medkdu.recipe.loading import load_recipe
from medkdu.runs import store as reuse
from medkdu.runs.folder import ENCODER, PRIOR_OF_TRAINING_SCANS, RunFolder
from medkdu.study.build import build_study
from medkdu.study.stages import stages_of


def zero(file, start=None, count=256):
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2 if start is None else start)
        stream.write(bytes(count))


def images_of(plan):
    return plan.data.scans.stored(range(len(plan.data.scans))).numpy()


@pytest.mark.parametrize("start", [0, None], ids=["header", "images"])
@pytest.mark.parametrize("leaves_a_trace", [True, False])
def test_a_zeroed_shard_is_made_again(clean_root, tmp_path, monkeypatch, capsys, start, leaves_a_trace):
    first = build_tiny(clean_root, cache=tmp_path)
    expected = images_of(first)
    zero(first.scans.files[0], start, 64)
    if leaves_a_trace:  # as in a cache that is too large to be read at each start
        monkeypatch.setattr(cache, "_CHECKED_BYTES", 0)
    else:
        os.utime(first.scans.files[0].with_suffix(".checked"), (2**32, 2**32))
    np.testing.assert_array_equal(images_of(build_tiny(clean_root, cache=tmp_path)), expected)
    assert capsys.readouterr().err.count("is damaged") == 1


def test_the_shards_of_a_large_cache_are_checked_in_turn(clean_root, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SHARD_IMAGES", 12)
    monkeypatch.setattr(cache, "_CHECKED_BYTES", 1)
    for _ in range(2):
        shards = set(build_tiny(clean_root, cache=tmp_path).data.scans.files)
    checked = []
    monkeypatch.setattr(cache, "_is_intact", lambda shard: checked.append(shard) or True)
    for _ in shards:
        build_tiny(clean_root, cache=tmp_path)
    assert sorted(checked) == sorted(shards)


def test_a_disk_that_fills_while_caching_is_named(clean_root, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(InputError, match=r"cannot be written \(No space left on device\). Make room.*cache=DIR"):
            build_tiny(clean_root, cache=tmp_path)
    assert len(build_tiny(clean_root, cache=tmp_path).data.scans) == 36


@pytest.mark.parametrize("name", ["values.safetensors", "checkpoint.safetensors"])
def test_a_damaged_cached_prior_is_computed_again(clean_root, tmp_path, capsys, name):
    plan = build_tiny(clean_root, cache=tmp_path / "cache")
    first = stored_fit(plan, tmp_path / "first", step="prior").training_prior()
    (file,) = tmp_path.glob(f"cache/priors/*/{name}")
    zero(file, file.stat().st_size - 256)
    second = stored_fit(plan, tmp_path / "second", step="prior").training_prior()
    np.testing.assert_array_equal(second.values, first.values)
    assert "the prior is computed again" in capsys.readouterr().err


def test_reuse_names_a_damaged_file_and_does_not_copy_it(clean_root, tmp_path, capsys):
    plan = build_tiny(clean_root, prior__kind="pca", train__epochs=1)
    source, target = RunFolder(tmp_path / "source"), RunFolder(tmp_path / "target")
    store = stored_fit(plan, source.path, step="pretrain")
    reuse.record_stages(source, stages_of(plan))
    zero(store.folder / ENCODER)
    reuse.take_stages(target, plan.config, stages_of(plan), [reuse.silent_donor(source)])
    assert f"{store.folder / ENCODER} is damaged" in capsys.readouterr().err
    assert [target.store(plan.fits[0].name).has(name) for name in (PRIOR_OF_TRAINING_SCANS, ENCODER)] == [True, False]


def finish(run, plan, as_released=False):
    """Leave what marks a run as finished."""
    with run.claim(plan.config, plan.about, [], whole=True):
        write_json(run.results, {"provenance": {"columns": {"features": list(plan.data.columns.features)}}})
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


def test_an_earlier_releases_finished_run_opens_unplanned_until_a_file_changes(root, tmp_path):
    plan, run = build_tiny(root), RunFolder(tmp_path / "run")
    finish(run, plan)
    assert not run.opens_as_it_is(plan.config)
    finish(run, plan, as_released=True)
    assert run.opens_as_it_is(plan.config)
    elsewhere = plan.config.data.model_copy(update={"root": root / "scans"})
    assert not run.opens_as_it_is(plan.config.model_copy(update={"data": elsewhere}))
    zero(root / "scans/p003.nii.gz")
    assert not run.opens_as_it_is(plan.config)


PACKAGE = {
    "lab/__init__.py": "from .nets import build",
    "lab/nets.py": "from lab_settings import WIDTH\ndef build():\n    from . import blocks\n    return WIDTH",
    "lab/blocks.py": "DEPTH = 1",
    "lab/plots.py": "COLOUR = 1",
    "lab_settings.py": "import numpy\nWIDTH = 1",
}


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
