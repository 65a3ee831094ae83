"""What is measured of the features while an encoder trains, and the stop of one that collapses."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import QUICK, TINY, build_tiny, editing, run_tiny, same_tensors, stored_fit, with_figures

import medkdu
from medkdu.errors import TrainingError
from medkdu.evaluation.metrics import Target
from medkdu.recipe.training_keys import Model
from medkdu.reports.content import _curves
from medkdu.runs.folder import RunFolder
from medkdu.study.fits import Sample
from medkdu.study.monitor import FeatureMonitor, affordable_scans, scans_to_measure
from medkdu.training.checkpoints import read_log
from medkdu.training.hardware import Hardware

CPU = Hardware(torch.device("cpu"), "fp32", 0)


class Given(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = torch.tensor(features)

    def forward(self, images):
        return self.features


@pytest.fixture(scope="module")
def scans(clean_root):
    return build_tiny(clean_root).data.scans


def measured(scans, features, targets=(), prior=None):
    return FeatureMonitor(Sample(scans, list(targets)), prior, 1, 10**6)(Given(features), 1, CPU)


def test_the_rank_counts_dimensions_and_neighbours_find_only_what_the_features_hold(scans):
    random = np.random.default_rng(0)
    labels = np.arange(36.0) % 2
    targets = [Target("held", labels, ("no", "yes")), Target("other", random.normal(size=36))]
    features = np.column_stack([10 * labels, random.normal(size=(36, 3))])
    found = measured(scans, features, targets)
    assert found["knn_auc_held"] == 1
    assert abs(found["knn_r_other"]) < 0.5
    orthogonal = np.linalg.qr(features - features.mean(0))[0]
    assert measured(scans, np.tile(orthogonal, 5))["effective_rank"] == pytest.approx(4, abs=0.01)


def test_without_labels_the_neighbours_are_held_against_the_priors(scans):
    angles = np.linspace(0, 2 * np.pi, 36, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    assert measured(scans, circle, prior=circle)["knn_overlap_prior"] == 1
    assert measured(scans, np.random.default_rng(0).permutation(circle), prior=circle)["knn_overlap_prior"] < 0.4


@pytest.mark.parametrize("scans_trained_on", [300, 3000, 50_000, 200_000])
@pytest.mark.parametrize(("model", "views_a_scan"), [(Model(), 20), (Model(freeze="layer2", mirror=True), 60)])
def test_it_measures_one_scan_for_many_views(scans, scans_trained_on, model, views_a_scan, monkeypatch):
    views = 2 * scans_trained_on
    affordable = affordable_scans(views, model)
    sample = Sample(scans.take(np.arange(scans_to_measure(affordable, 100)) % 36), [])
    noise = np.random.default_rng(0).normal(size=(len(sample.scans), 4))
    monkeypatch.setattr("medkdu.study.monitor.features_of", lambda *_: noise)
    monitor = FeatureMonitor(sample, None, 100, affordable)
    epochs = [epoch for epoch in range(1, 101) if monitor(Given(noise), epoch, CPU)]
    assert epochs[-1] == 100
    assert 10 <= len(epochs) <= 100 * views / views_a_scan / len(noise)


def test_it_changes_no_training_and_reads_no_held_out_label(root, tmp_path, monkeypatch):
    watched = stored_fit(build_tiny(root, prior__kind="pca"), tmp_path / "watched", step="pretrain").path
    with editing(root) as table:
        held_out = table["site"] == "alpha"
        table.loc[held_out, ["age", "diagnosis"]] = table.loc[held_out, ["age", "diagnosis"]].to_numpy()[::-1]
    relabelled = stored_fit(build_tiny(root, prior__kind="pca"), tmp_path / "relabelled", step="pretrain").path
    logs = [pd.read_csv(fit / "kdu/metrics.csv").drop(columns="seconds") for fit in (watched, relabelled)]
    assert list(logs[0].columns[-3:]) == ["effective_rank", "knn_auc_diagnosis", "knn_r_age"]
    pd.testing.assert_frame_equal(*logs)

    monkeypatch.setattr("medkdu.study.monitor._SHARE_OF_THE_WORK", 1)
    often = stored_fit(build_tiny(root, prior__kind="pca"), tmp_path / "often", step="pretrain").path
    assert all("effective_rank" in row for row in read_log(often / "kdu"))
    assert same_tensors(watched / "encoder.safetensors", often / "encoder.safetensors")


@with_figures()
def test_the_figures_reach_tensorboard_and_the_report(clean_root, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = run_tiny(clean_root, tmp_path, **QUICK, train__tensorboard=True)
    (row,) = read_log(tmp_path / "fits/all-sites/kdu")
    events = EventAccumulator(str(tmp_path / "fits/all-sites/kdu/tensorboard")).Reload()
    assert events.Scalars("effective_rank")[0].value == pytest.approx(row["effective_rank"])
    assert _curves(RunFolder(tmp_path), results)["Nearest neighbours: age", "correlation"]["all-sites"] == {
        1: row["knn_r_age"]
    }


def test_a_pretraining_without_targets_is_watched_too(clean_root, tmp_path):
    keys = {"data.root": clean_root, "eval.targets": None, "prior.kind": "pca"}
    medkdu.pretrain(TINY, tmp_path, keys)
    assert 0 < read_log(tmp_path / "fits/pretrain/kdu")[-1]["knn_overlap_prior"] <= 1


def test_a_collapsed_training_stops_and_does_so_again_when_it_is_resumed(clean_root, tmp_path):
    # Each step's decay takes the weights to zero.
    study = build_tiny(clean_root, prior__kind="pca", train__optimizer="adamw", train__lr=1e-9, train__weight_decay=1e9)
    for _ in range(2):
        with pytest.raises(TrainingError, match=r"stopped in epoch 2: the encoder has collapsed.*weight decay"):
            stored_fit(study, tmp_path, step="pretrain")
    assert not list(tmp_path.rglob("encoder.safetensors"))
