import gc
import os
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import run_tiny, write_cohort

from medkdu.evaluation import probes
from medkdu.study import trials

SAVEFIG = Figure.savefig
FEW_PENALTIES = probes.PENALTIES[::4]


def pytest_collection_finish():
    gc.freeze()  # torch and its kin hold millions of objects, which each collection would walk through


@pytest.fixture(scope="module", autouse=True)
def _figures_only_where_marked(request):
    """Turning a report's figures into pixels takes a quarter of a tiny study's time. They are still built."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("figures"):
            patch.setattr(Figure, "savefig", lambda *args, **kwargs: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def _every_penalty_only_where_marked(request):
    """Trying them all takes half of a tiny study's time."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "evaluation" and not request.node.get_closest_marker("every_penalty"):
            patch.setattr(probes, "PENALTIES", FEW_PENALTIES)
        yield


@pytest.fixture(scope="session", autouse=True)
def _forecasts_from_the_smallest_trials():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "_ENOUGH_SECONDS", 0)
        yield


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", SAVEFIG)
        patch.setattr(probes, "PENALTIES", FEW_PENALTIES)
        run_tiny(clean_root, out)
    return out
