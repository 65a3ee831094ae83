"""A prior of measurements gives each column its say, and an embedding keeps its distances."""

import numpy as np
import pandas as pd
import pytest
from support import build_tiny, stored_fit, table_of

from medkdu.study.stages import stages_of

RANDOM = np.random.default_rng(0)
MIXED = np.column_stack([RANDOM.normal(2.5, 0.15, (36, 8)), RANDOM.normal(1.5e6, 1.5e5, (36, 2))])
# As in a VAE's code, most directions are all but unused.
CODE = RANDOM.normal(size=(36, 10)) * [3, 2, 1, *[0.01] * 7]


def plan_with(root, folder, values, names, **keys):
    ids = table_of(root)["participant_id"]
    if names is None:
        np.savez(path := folder / "prior.npz", ids=ids.to_numpy(str), features=values)
    else:
        pd.DataFrame(values, ids, names).to_csv(path := folder / "prior.csv")
    return build_tiny(root, prior__kind="file", prior__path=path, **keys)


def prior_of(plan, folder):
    return stored_fit(plan, folder / "run", fit=-1, step="prior").training_prior().values


@pytest.mark.parametrize("names", [list("abcdefghij"), [f"roi_{number}" for number in range(10)], None])
def test_measurements_are_standardised(clean_root, tmp_path, names):
    plan = plan_with(clean_root, tmp_path, MIXED, names)
    np.testing.assert_allclose(prior_of(plan, tmp_path).std(0), 1, rtol=1e-4)
    assert not any("prior" in warning for warning in plan.warnings)


@pytest.mark.parametrize("names", [[f"z{number}" for number in range(10)], None])
def test_an_embedding_is_left_as_it_is(clean_root, tmp_path, names):
    np.testing.assert_allclose(prior_of(plan_with(clean_root, tmp_path, CODE, names), tmp_path), CODE, rtol=1e-6)


def test_nothing_that_was_made_of_unstandardised_measurements_is_taken(clean_root, tmp_path):
    def identity(plan):
        made_of_the_prior = [stage.key for stage in stages_of(plan) if stage.fit != "random"]
        return {plan.fingerprint, *made_of_the_prior}

    today, earlier = (plan_with(clean_root, tmp_path, MIXED, list("abcdefghij")) for _ in range(2))
    earlier.prior.source.standardise = False
    assert identity(today).isdisjoint(identity(earlier))


def test_real_thicknesses_count_beside_the_volume_of_the_head(real_data, root):
    table = pd.read_csv(real_data / "tables/ixi_thickness.csv")[:36]
    table["participant_id"] = table_of(root)["participant_id"]
    table.to_csv(path := root.parent / "thickness.csv", index=False)
    variances = prior_of(build_tiny(root, prior__kind="file", prior__path=path), root.parent).var(0)
    assert variances.max() / variances.sum() < 0.02
