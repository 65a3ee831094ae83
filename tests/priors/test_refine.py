"""What can be done to any prior."""

import layouts
import numpy as np
import pandas as pd
import pytest
from prior_stage import training_prior
from support import build_tiny, editing, small, stored_fit
from tiny_training import set_up

from medkdu import InputError


def test_the_site_and_a_column_are_regressed_out_and_the_rest_whitened(root, tmp_path):
    with editing(root) as table:
        table["site"] = table["site"].map({"alpha": 1, "beta": 2, "gamma": 4})
    plan = build_tiny(root, prior__kind="pca", prior__remove="site,volume", prior__whiten=True)
    values = stored_fit(plan, tmp_path, -1, "prior").training_prior().values
    np.testing.assert_allclose(np.cov(values.T, bias=True), np.eye(4), atol=1e-4)
    np.testing.assert_allclose(pd.DataFrame(values).groupby(table["site"]).mean(), 0, atol=1e-4)
    np.testing.assert_allclose(table["volume"].astype(float) @ values / 1400, 0, atol=1e-3)
    with pytest.raises(InputError, match=r'prior\.remove.*gives away the target "age"'):
        build_tiny(root, prior__remove="age")


def test_bits_can_be_hidden_from_a_prior_or_regressed_out(tmp_path):
    root = layouts.write_npz(tmp_path / "data")
    scans = set_up(**small("natural", root, image__bits=2)).scans
    train = scans.take(np.flatnonzero(scans.cohort.samples["split"] == "train"))

    def values(name, **options):
        return training_prior(tmp_path / name, **small("natural", root, **options)).rows(train.cohort.ids)

    def leak(found):
        return np.abs(np.corrcoef(found.T, train.bits(range(48)).T)[:4, 4:]).max()

    assert leak(values("seen", image__bits=2)) > 0.7
    assert leak(values("removed", image__bits=2, prior__remove="bits")) < 1e-4
    np.testing.assert_array_equal(values("hidden", image__bits=2, prior__sees_bits=False), values("none"))
