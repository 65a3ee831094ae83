"""Features are stored whole, however large they are."""

import numpy as np

from medkdu import files
from medkdu.data import feature_matrix
from medkdu.data.feature_matrix import Features
from medkdu.data.seen import Seen


def test_ids_that_outgrow_the_metadata_are_stored_and_large_features_stay_in_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LONGEST_HEADER", 100)
    monkeypatch.setattr(feature_matrix, "_MOST_BYTES_LOADED", 100)
    ids = [f"é{subject}" for subject in range(240)]
    values = np.random.default_rng(0).random((240, 30), np.float32)
    Features(ids, values, "here", Seen(frozenset(ids))).save(tmp_path / "features")
    assert int.from_bytes((tmp_path / "features").read_bytes()[:8], "little") < 400
    loaded = Features.load(tmp_path / "features")
    assert (loaded.ids, loaded.seen.subjects) == (ids, set(ids))
    assert not loaded.rows(ids).flags.owndata
    np.testing.assert_array_equal(loaded.rows(ids[::-1]), values[::-1])
