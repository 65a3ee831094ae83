import layouts
import pytest
from support import BARE, run_tiny, small, with_figures


@pytest.fixture(scope="session")
def of_radiographs(tmp_path_factory, _shortcuts):
    """A folder of radiographs, and their run."""
    home = tmp_path_factory.mktemp("radiographs")
    root = layouts.write_radiographs(home / "data")
    with with_figures():
        run_tiny(
            out=home / "run",
            **BARE | small("xray", root, eval__targets="Edema,age", eval__maps=4, model__options__width=32),
        )
    return root, home / "run"
