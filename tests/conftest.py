import os
import shutil
from pathlib import Path

import pytest
from support import run_tiny, write_cohort


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDKDU_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_prior_from_another_test(_private_cache):
    shutil.rmtree(Path(os.environ["MEDKDU_CACHE"], "priors"), ignore_errors=True)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MEDKDU_TEST_DATA"):
        pytest.skip("MEDKDU_TEST_DATA does not point at the real development data")
    return Path(os.environ["MEDKDU_TEST_DATA"])


@pytest.fixture
def root(tmp_path):
    """A cohort that the test may change."""
    return write_cohort(tmp_path / "data")


@pytest.fixture(scope="session")
def clean_root(tmp_path_factory):
    """The same cohort, to be left as it is."""
    return write_cohort(tmp_path_factory.mktemp("clean"))


@pytest.fixture(scope="session")
def finished(clean_root, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    run_tiny(clean_root, out)
    return out
