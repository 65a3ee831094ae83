import gc
import os
import shutil
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support import run_tiny, with_figures, write_cohort

from medkdu.commands.init import sizing, write
from medkdu.evaluation import probes
from medkdu.reports.figures import gallery
from medkdu.study import data_check, timings

FEW_PENALTIES = probes.PENALTIES[2:11:4]


def pytest_collection_finish():
    gc.freeze()  # torch and its kin hold millions of objects, which each collection would walk through


@pytest.fixture(scope="session", autouse=True)
def _shortcuts(tmp_path_factory):
    """Leaves out what takes half of a tiny study's time, and changes none of its results."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDKDU_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(timings, "_ENOUGH_SECONDS", 0)
        # To `init`, this is a slow machine without a network.
        patch.setattr(sizing, "forecast", lambda config, timings: sizing.Forecast(fixed=60, an_epoch=840))
        patch.setattr(write, "first_available", lambda models: None)
        patch.setattr(gallery, "draw_all", lambda content: defaultdict(lambda: gallery.Drawing("", "", b"", b"")))
        patch.setattr(data_check, "_picture_of_views", lambda pretraining: None)
        patch.setattr(Figure, "savefig", lambda *args, **kwargs: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def _figures_where_marked(request, _shortcuts):
    with with_figures(rendered=True) if request.node.get_closest_marker("figures") else nullcontext():
        yield


@pytest.fixture(scope="module", autouse=True)
def _every_penalty_only_where_marked(request):
    """Trying them all takes half of a tiny study's time. Looking for thread pools takes longer than a tiny fit."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "evaluation" and not request.node.get_closest_marker("every_penalty"):
            patch.setattr(probes, "PENALTIES", FEW_PENALTIES)
            patch.setattr(probes, "threadpool_limits", nullcontext)
        yield


@pytest.fixture(autouse=True)
def _no_prior_from_another_test(_shortcuts):
    shutil.rmtree(Path(os.environ["MEDKDU_CACHE"], "priors"), ignore_errors=True)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MEDKDU_TEST_DATA"):
        pytest.skip("MEDKDU_TEST_DATA does not point at the real development data")
    return Path(os.environ["MEDKDU_TEST_DATA"])


@pytest.fixture(scope="session")
def clean_root(tmp_path_factory):
    """A cohort that is to be left as it is."""
    return write_cohort(tmp_path_factory.mktemp("clean"))


@pytest.fixture
def root(clean_root, tmp_path):
    """The same cohort, for the test to change."""
    return shutil.copytree(clean_root, tmp_path / "data")


@pytest.fixture(scope="session")
def finished(clean_root, tmp_path_factory, _shortcuts):
    """The tiny recipe's run on that cohort, with its figures."""
    out = tmp_path_factory.mktemp("finished") / "run"
    with pytest.MonkeyPatch.context() as patch, with_figures(rendered=True):
        patch.setattr(probes, "PENALTIES", FEW_PENALTIES)
        run_tiny(clean_root, out)
    return out


@pytest.fixture
def no_forecast(monkeypatch):
    """Makes `check` end before its timings, which take longer than a tiny study."""
    monkeypatch.setattr("medkdu.commands.check.forecast_table", lambda study: None)
