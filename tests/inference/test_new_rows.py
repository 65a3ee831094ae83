"""A saved model holds a new table to the rules that its own was held to."""

import numpy as np
import pandas as pd
import pytest

import medkdu
from medkdu import InputError
from medkdu.data.seen import SEEN_ID


def people(prefix, sites, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(40, 12)).round(3)).add_prefix("measure_")
    table["mmse"] = random.integers(15, 31, 40)
    table["outcome"] = (2 * table["mmse"] + random.normal(0, 4, 40)).round(2)
    return table.assign(participant_id=[f"{prefix}{row:03d}" for row in range(40)], site=np.resize(sites, 40))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    keys = {"data.table": people("s", ["Paris", "UM_1"], 0), "eval.targets": "outcome", "eval.with_covariates": False}
    medkdu.run("table", out, keys)
    return out


def test_a_code_is_no_measurement(run):
    new = people("t", ["Oslo"], 1)
    new.loc[:4, "mmse"] = 88
    predicted = medkdu.predict(run, new)
    assert predicted["outcome"].between(15, 75).all()
    assert predicted["flag"].str.contains("mmse is 0, a code").tolist() == [True] * 5 + [False] * 35
    with pytest.raises(InputError, match=r"mmse .* holds a code"):
        medkdu.predict(run, new[:1])


@pytest.mark.parametrize("ending", ["", "b", "_ses-2"])
def test_a_training_participants_other_visit_is_flagged_and_not_validated_on(run, tmp_path, ending):
    again = people("s", ["Oslo"], 1)
    again["participant_id"] += ending
    assert medkdu.predict(run, again)["flag"].str.contains(SEEN_ID).all()
    with pytest.raises(InputError, match="have the ids of people"):
        medkdu.validate(run, again, tmp_path / "validation")


def test_another_sample_of_a_training_hospital_is_no_unseen_site(run, tmp_path):
    results = medkdu.validate(run, people("t", ["Paris_2", "UM_2", "Oslo"], 1), tmp_path / "validation")
    assert results["shared_sites"] == ["Paris_2", "UM_2"]
