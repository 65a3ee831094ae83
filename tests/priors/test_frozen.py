"""A frozen model of timm's as the prior, and as a member of the saved stack."""

import layouts
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from support import run_tiny, small
from tiny_training import prior_values, set_up
from torch.nn.functional import interpolate

import medkdu


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    root, model = layouts.write_radiographs(folder / "data"), layouts.write_timm_model(folder / "vit")
    return small("xray", root, prior__kind="frozen", prior__path=model, prior__size=32, train__epochs=1)


@torch.no_grad()
def test_it_gets_the_prepared_picture_at_its_own_size_and_normalisation(keys, tmp_path):
    setup, rows = set_up(**keys), np.arange(3)
    network = timm.create_model(f"local-dir:{keys['prior__path']}", pretrained=True, num_classes=0, img_size=32).eval()
    pictures = interpolate(setup.scans.stored(rows) / 255, 32, mode="bicubic").expand(-1, 3, -1, -1)
    np.testing.assert_allclose(prior_values(setup, rows, tmp_path), network((pictures - 0.5) / 0.5), atol=1e-4)


@pytest.mark.parametrize(("saved", "whiten"), [("prior", True), ("stack", False)])
def test_the_saved_model_predicts_what_the_run_did(keys, tmp_path, saved, whiten):
    results = run_tiny(out=tmp_path / "run", eval__save=saved, eval__folds=None, prior__whiten=whiten, **keys)
    assert results["headline"] == saved
    assert (tmp_path / "run/model/input-prior.safetensors").is_file()
    scored = pd.read_csv(tmp_path / "run/predictions.csv").query("model == @saved")
    predicted = medkdu.predict(tmp_path / "run", [keys["root"] / name for name in scored["id"]])
    column = predicted["Edema"] if "Edema" in predicted else 1 / (1 + np.exp(-predicted["Edema_score"]))
    np.testing.assert_allclose(column, scored["prediction"], atol=1e-3)
    if saved == "stack":
        medkdu.export(tmp_path / "run", tmp_path / "exported")
        assert (tmp_path / "exported/model.onnx").is_file()
