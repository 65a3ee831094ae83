"""ComBat against neuroCombat, covariates' effects, and the probes for the site."""

from importlib import import_module

import numpy as np
import pandas as pd
import pytest

from medkdu.evaluation.confounds import CovariateEffect, Harmoniser, openbhb_score, site_accuracy

reference = import_module("neuroCombat.neuroCombat")


def three_sites(counts):
    """Each site has its own offset and scale for each feature, and the features' units differ."""
    random = np.random.default_rng(0)
    sites = np.repeat(["a", "b", "c"], counts)
    scales = random.uniform(0.5, 2, (3, 30)).repeat(counts, axis=0)
    offsets = random.normal(size=(3, 30)).repeat(counts, axis=0)
    return (random.normal(size=(len(sites), 30)) * scales + offsets) * np.logspace(-2, 2, 30), sites


def assert_is_neurocombats(moved, features, sites):
    expected = reference.neuroCombat(features.T, pd.DataFrame({"site": sites}), "site")["data"].T
    np.testing.assert_allclose(moved / features.std(0), expected / features.std(0), atol=1e-4, rtol=0)


def combat(features, sites):
    return Harmoniser.fit("combat", features, sites)(features, sites)


@pytest.mark.parametrize("counts", [(40, 25, 60), (5, 6, 9), (300, 5, 20)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_combat_is_neurocombats(counts, dtype):
    features, sites = three_sites(counts)
    assert_is_neurocombats(combat(features.astype(dtype), sites), features, sites)


def test_features_that_are_silent_at_one_site_follow_neurocombats_rule(monkeypatch):
    # Its rule is for a variance of exactly 0, which rounding often leaves at 1e-32.
    rule = reference.convert_zeroes
    monkeypatch.setattr(reference, "convert_zeroes", lambda variances: rule(variances.round(20)))
    features, sites = three_sites((40, 25, 60))
    features[sites == "a", :8] = 0
    assert_is_neurocombats(combat(features, sites), features, sites)


def test_features_that_are_silent_everywhere_stay_so_and_change_no_other():
    features, sites = three_sites((40, 25, 60))
    moved = combat(np.column_stack([features, np.zeros((125, 8))]), sites)
    assert not moved[:, 30:].any()
    assert_is_neurocombats(moved[:, :30], features, sites)


def test_site_probes_tell_a_shift_from_a_spread_from_nothing(random):
    sites, subjects, noise = np.repeat(["a", "b"], [160, 80]), np.arange(240).astype(str), random.normal(size=(240, 8))
    moved = (sites == "b")[:, None]
    shift, spread, nothing = (
        site_accuracy(x, sites, subjects) for x in (noise + 3 * moved, noise * (1 + 3 * moved), noise)
    )
    assert min(shift["linear"], shift["nonlinear"], spread["nonlinear"]) > 0.9
    assert max(spread["linear"], nothing["linear"], nothing["nonlinear"]) < 0.65
    repeated = site_accuracy(noise[::2].repeat(2, axis=0), sites, subjects[::2].repeat(2))
    assert repeated["nonlinear"] < 0.65
    assert openbhb_score(4, 0.5) == pytest.approx(3.249, abs=1e-3)


def test_combat_removes_offset_and_scale_and_centring_only_the_offset(random):
    sites, clean = np.repeat(["a", "b", "new"], 400), random.normal(size=(1200, 30))
    features = clean * np.repeat([1, 2, 3], 400)[:, None] + random.normal(size=(3, 30)).repeat(400, axis=0)
    for kind, ratio in (("combat", 1), ("centre", 3)):
        moved = Harmoniser.fit(kind, features[:800], sites[:800])(features, sites)
        assert np.abs(moved[800:].mean(0) - features[:800].mean(0)).max() < 0.15
        assert moved[800:].std(0).mean() / moved[:400].std(0).mean() == pytest.approx(ratio, rel=0.03)
        assert np.corrcoef(moved[800:, 0], clean[800:, 0])[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("width", [40, 4000])
def test_site_probes_of_harmonised_features_are_at_chance_and_not_below(random, width):
    sites, subjects = np.repeat(["a", "b"], 150), np.arange(300).astype(str)
    features = (random.normal(size=(300, width)) + 2 * (sites == "b")[:, None]).astype(np.float32)
    move = Harmoniser.fit("centre", features, sites)
    found = site_accuracy(lambda known: move(features, sites, known), sites, subjects)
    assert (found["linear"], found["nonlinear"]) == pytest.approx((0.5, 0.5), abs=0.1)


def test_a_sites_offset_is_not_put_down_to_its_peoples_age():
    sites = np.repeat(["young", "old"], 50)
    covariates = np.column_stack([np.linspace(20, 80, 100), np.random.default_rng(0).normal(1.5e6, 1e5, 100)])
    features = covariates @ [[0.1], [1e-6]] + 50 * (sites == "old")[:, None]
    np.testing.assert_allclose(CovariateEffect.fit(covariates, features, sites).slopes, [[0.1], [1e-6]], rtol=1e-6)
