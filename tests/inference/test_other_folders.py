"""Inference from a pretraining folder, and from a model whose encoder is the user's own code."""

import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from support import TINY, build_tiny, command, run_bare, write_cohort

from medkdu import Embedder, InputError
from medkdu.data.feature_matrix import Features
from medkdu.files import read_json

pytestmark = pytest.mark.filterwarnings("ignore:.*Flagged")

OWN_ENCODER = """
from torch import nn

def build(spatial_dims, in_channels):
    return nn.Sequential(nn.Conv3d(in_channels, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten())
"""


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A folder of scans with no table, and an encoder that was pretrained on it."""
    home = tmp_path_factory.mktemp("pretrained")
    scans = write_cohort(home / "data", {"far": (12, 12)}, prefix="u", seed=7) / "scans"
    keys = [f"data.root={scans}", "eval.targets=null", "prior.kind=pca", "train.epochs=1"]
    assert command("pretrain", TINY, *keys, "--out", home / "encoder") == 0
    return scans, home / "encoder"


def test_a_pretraining_folder_gives_the_features_that_a_frozen_run_scores(pretrained, clean_root, tmp_path, capsys):
    scans, encoder = pretrained
    run_bare(clean_root, tmp_path / "frozen", model__weights=str(encoder), train__epochs=0)
    embedding = tmp_path / "frozen/fits/initial/embedding.safetensors"
    expected = Features.load(embedding).values

    files = [clean_root / "participants.tsv", scans / "u000.nii.gz"]
    assert command("features", encoder, *files, "--out", tmp_path / "features.csv") == 0
    table = pd.read_csv(tmp_path / "features.csv", keep_default_na=False)
    np.testing.assert_allclose(table.filter(like="feature_")[:36], expected, atol=1e-5)
    assert table["flag"].str.contains("a training scan").tolist() == [False] * 36 + [True]
    paths = [clean_root / path for path in table["path"][:36]]
    np.testing.assert_allclose(Embedder(encoder).fit_transform(paths), expected, atol=1e-5)

    capsys.readouterr()
    assert command("predict", encoder, *files, "--out", tmp_path / "predictions.csv") == 2
    assert "medkdu features" in capsys.readouterr().err


def test_the_table_with_its_ids_is_a_prior(pretrained, clean_root, tmp_path):
    out = tmp_path / "features.csv"
    assert command("features", pretrained[1], clean_root / "participants.tsv", "--keep", "id,site", "--out", out) == 0
    results = run_bare(clean_root, tmp_path / "run", prior__kind="file", prior__path=out)
    assert any("does not record all that it was fitted on" in warning for warning in results["warnings"])

    table = pd.read_csv(out).set_index("id").filter(like="feature_")
    given = build_tiny(clean_root, prior__kind="file", prior__path=out)
    np.testing.assert_allclose(given.prior.source.given(given.data.cohort), table.loc[given.data.cohort.ids], rtol=1e-6)


def test_an_encoder_of_ones_own_is_imported_only_when_trusted(clean_root, tmp_path, monkeypatch, capsys):
    (tmp_path / "inference_lab.py").write_text(OWN_ENCODER)
    monkeypatch.syspath_prepend(tmp_path)
    run = tmp_path / "run"
    run_bare(clean_root, run, model__encoder="inference_lab:build")
    del sys.modules["inference_lab"]

    scan = clean_root / "scans/p000.nii.gz"
    commands = ("predict", "features", "explain")
    for name in commands:
        assert command(name, run, scan, "--out", tmp_path / name) == 2
        assert "--trust-code" in capsys.readouterr().err
    with pytest.raises(InputError, match="trust_code=True"):
        Embedder(run).fit([scan])
    with pytest.raises(InputError, match="trust_code=True"):
        Embedder(run).get_feature_names_out()
    assert "inference_lab" not in sys.modules

    for name in commands:
        assert command(name, run, scan, "--out", tmp_path / name, "--trust-code") == 0
    assert "Grad-CAM cannot follow this model's encoder" in capsys.readouterr().out
    assert {record["method"] for record in read_json(tmp_path / "explain/maps.json")["maps"]} == {"occlusion"}
    assert clone(Embedder(run, trust_code=True)).fit_transform([scan]).shape == (1, 6)
