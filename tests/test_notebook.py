"""The example notebook runs from top to bottom, in a kernel of its own."""

from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

# As conftest.py sets them in its own process.
FEW_PENALTIES = "from medkdu.evaluation import probes; probes.PENALTIES = probes.PENALTIES[::4]"


@pytest.mark.slow
def test_the_notebook_finds_the_simulated_effect_and_shows_a_figure(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/notebook.ipynb", as_version=4)
    (cell,) = [cell for cell in notebook.cells if '"convnet"' in cell.source]
    cell.source = cell.source.replace('"convnet"', '"convnet", "options": {"width": 4}')
    notebook.cells.insert(0, nbformat.v4.new_code_cell(FEW_PENALTIES))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output["data"] for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    assert any("image/svg+xml" in data for data in shown)
    assert shown[-1]["text/plain"].startswith("(72, ")
    scores = pd.read_csv(tmp_path / "runs/notebook/scores.csv", index_col=["metric", "model"])
    assert scores["value"]["r", "stack"] > 0.8
