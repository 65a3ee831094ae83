"""Every prior and every command on the pretend GPU."""

import json

import layouts
import numpy as np
import pandas as pd
import pytest
from pretend_gpu import pretending
from support import TINY, command, small, write_cohort
from tiny_training import prior_values, set_up

from medkdu.commands import bench
from medkdu.priors import PRIORS
from medkdu.priors.pretrained import FrozenPrior, PretrainedPrior

KINDS = ["cuda", "mps"]
ON_THE_DEVICE = {"train__device": "auto", "train__workers": 0}
WITH_A_NETWORK = ["vae", "dcgan", "gloria", "hub", "frozen"]
ON_THE_HOST = ["pca", "columns", "attributes", "atlas", "file", "run"]


def test_no_prior_is_left_out():
    assert sorted(PRIORS) == sorted(WITH_A_NETWORK + ON_THE_HOST)


@pytest.fixture(scope="module")
def prior_options(tmp_path_factory):
    from transformers import ConvNextImageProcessor, ResNetConfig, ResNetModel

    folder = tmp_path_factory.mktemp("priors")
    layouts.write_gloria(folder / "gloria.ckpt")
    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).save_pretrained(folder / "hub")
    ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(folder / "hub")
    xrays = layouts.write_chexpert(folder / "data", patients=(4, 4))
    options = small("xray", xrays, eval__targets="Age", image__shape=32, prior__epochs=1, prior__optimizer="sgd")
    paths = {"gloria": folder / "gloria.ckpt", "hub": folder / "hub"}
    paths["frozen"] = layouts.write_timm_model(folder / "frozen")
    return lambda kind: options | ON_THE_DEVICE | {"prior__kind": kind, "prior__path": paths.get(kind)}


@pytest.mark.parametrize("prior", WITH_A_NETWORK)
def test_a_priors_network_runs_on_the_device(prior_options, tmp_path, monkeypatch, prior):
    def values(name):
        setup = set_up(**prior_options(prior), cache=tmp_path / f"cache-{name}")
        return prior_values(setup, np.arange(4), tmp_path / name)

    encoding = FrozenPrior if prior == "frozen" else PretrainedPrior
    encodings, encode = [], encoding.encode
    monkeypatch.setattr(encoding, "encode", lambda *given: encodings.append(1) or encode(*given))
    expected = values("cpu")
    for kind in KINDS:
        with pretending(kind) as gpu:
            found = values(kind)
        assert gpu.launches["convolution.default"]
        assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
    assert len(encodings) == (0 if PRIORS[prior].trained else 3)


@pytest.mark.parametrize("kind", KINDS)
def test_every_command_gives_what_it_gives_on_the_cpu(clean_root, finished, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(bench, "matmul_rate", lambda hardware: 1.0)  # a GPU's matrices would take minutes
    new = write_cohort(tmp_path / "new", {"north": (4, 4)}, prefix="n", seed=1)
    scan = new / "scans/n000.nii.gz"
    study = [TINY, f"data.root={clean_root}", "train.device=auto", "train.workers=0", "train.epochs=1"]
    study += ["prior.kind=pca", "eval.folds=2", "eval.targets=diagnosis", "eval.maps=1", "eval.finetune_epochs=1"]
    study += ["eval.save=null", "model.encoder=sfcn", "model.options.channels=8,8,16"]
    few_views = ["--scans", 8, "--views", 2]
    commands = {
        "run": [*study, "--out", tmp_path / "run"],
        "diagnose": [*study, *few_views, "--fold", 0, "--out", tmp_path / "run"],
        "bench": [*study, "--steps", 1, "--warmup", 0, "--out", tmp_path / "bench.json"],
        "predict": [finished, scan, "--out", tmp_path / "predicted.csv"],
        "features": [finished, scan, "--out", tmp_path / "features.csv"],
        "validate": [finished, new / "participants.tsv", "--out", tmp_path / "validation"],
        "explain": [finished, scan, "--target", "age", "--out", tmp_path / "maps"],
    }
    for name, words in commands.items():
        with pretending(kind) as gpu:
            assert command(name, *words) == 0, name
        assert gpu.launches["convolution.default"], name
    with pretending(kind):
        assert command("export", tmp_path / "run", "--out", tmp_path / "exported") == 0

    assert json.loads((tmp_path / "bench.json").read_text())["views_per_second"] > 0
    assert command("predict", finished, scan, "--out", tmp_path / "on-cpu.csv") == 0
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / name) for name in ("predicted.csv", "on-cpu.csv")), atol=1e-3
    )
