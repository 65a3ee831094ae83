"""A damaged cache of images is made again."""

import errno
import os

import numpy as np
import pytest
from support import build_tiny, zero

from medkdu import InputError
from medkdu.data import cache


def images_of(study):
    return study.data.scans.stored(range(len(study.data.scans))).numpy()


@pytest.mark.parametrize("start", [0, None], ids=["header", "images"])
@pytest.mark.parametrize("leaves_a_trace", [True, False])
def test_a_zeroed_shard_is_made_again(clean_root, tmp_path, monkeypatch, capsys, start, leaves_a_trace):
    first = build_tiny(clean_root, cache=tmp_path)
    expected = images_of(first)
    zero(first.data.scans.files[0], start, 64)
    if leaves_a_trace:  # as in a cache that is too large to be read at each start
        monkeypatch.setattr(cache, "_CHECKED_BYTES", 0)
    else:
        os.utime(first.data.scans.files[0].with_suffix(".checked"), (2**32, 2**32))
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
