"""Probabilities mean what they say, and scores are ranked where probabilities have no digits left."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import log_loss, roc_auc_score
from support import command, run_tiny, save, score, table_of, write_cohort

from medkdu.evaluation import log_odds
from medkdu.evaluation.neighbours import nearest_neighbours
from medkdu.evaluation.platt import fit_platt
from medkdu.evaluation.probes import fit_probe


@pytest.fixture
def random():
    return np.random.default_rng(0)


def draw(random, count, prevalence, width=60):
    """Classes whose means are 1.8 apart, and each scan's true probabilities."""
    means = 1.8 / 2**0.5 * np.eye(len(prevalence), width)
    labels = random.choice(len(prevalence), count, p=prevalence)
    features = random.normal(means[labels])
    return features, labels.astype(float), softmax(features @ means.T + np.log(prevalence), axis=1)


def names(count):
    return np.arange(count).astype(str)


def test_log_odds_are_the_softmaxs_and_outlast_it(random):
    logits = random.normal(size=(50, 4))
    np.testing.assert_allclose(expit(log_odds.from_logits(logits)), softmax(logits, axis=1))
    np.testing.assert_allclose(log_odds.from_logits(np.array([[0, 900.0], [0, 901]]))[:, 1], [900, 901])
    members = [log_odds.from_logits(logits), log_odds.from_logits(-logits)]
    np.testing.assert_allclose(expit(log_odds.of_mean_probability(members)), np.mean(expit(members), axis=0))


def test_two_classes_get_scikit_learns_platt_scaling(random):
    labels = (random.random(2000) < 0.2) * 1.0
    margins = 0.01 * random.normal(1.5 * labels - 0.3)
    slope, offsets = fit_platt(np.outer(margins, [0, 1]), labels, np.zeros(2000), np.log([0.8, 0.2]))
    expected = _sigmoid_calibration(margins, labels)
    assert [slope, offsets[1] - offsets[0]] == pytest.approx(-np.array(expected), rel=2e-3)


@pytest.mark.parametrize("sites", [1, 5])
@pytest.mark.parametrize("prevalence", [[0.5, 0.5], [0.9, 0.1], [0.6, 0.3, 0.1]])
def test_a_probes_probabilities_come_true(random, prevalence, sites):
    features, labels, _ = draw(random, 600, prevalence)
    probe = fit_probe(features, labels, len(prevalence), (np.arange(600) % sites).astype(str), names(600))
    features, labels, _ = draw(random, 20000, prevalence)
    predicted = probe.predict(features)
    assert np.ptp(np.quantile(predicted[:, 1], [0.02, 0.98])) > 0.5
    bins = pd.qcut(predicted[:, 1], 10)
    gaps = pd.Series(predicted[:, 1] - (labels == 1)).groupby(bins, observed=True).mean()
    assert gaps.abs().mean() < 0.035


def test_random_labels_get_probabilities_near_their_prevalence(random):
    spreads = []
    for _ in range(5):
        labels = (random.random(200) < 0.3) * 1.0
        probe = fit_probe(random.normal(size=(200, 100)), labels, 2, np.full(200, "a"), names(200))
        spreads.append(np.abs(probe.predict(random.normal(size=(500, 100)))[:, 1] - labels.mean()).mean())
    assert np.mean(spreads) < 0.08


def test_one_wild_training_site_does_not_flatten_the_probabilities(random):
    features, labels, _ = draw(random, 400, [0.5, 0.5], width=10)
    sites = (np.arange(400) % 4).astype(str)
    features[sites == "0"] += 40 * random.normal(size=10)
    probe = fit_probe(features, labels, 2, sites, names(400), standardise=False)
    features, labels, _ = draw(random, 5000, [0.5, 0.5], width=10)
    assert log_loss(labels, probe.predict(features)) < 0.55


def test_one_large_training_site_beside_two_tiny_ones_does_not_flatten_the_probabilities(random):
    features, labels, _ = draw(random, 306, [0.5, 0.5])
    probe = fit_probe(features, labels, 2, np.repeat(["a", "b", "c"], [300, 3, 3]), names(306))
    features, labels, _ = draw(random, 5000, [0.5, 0.5])
    predicted = probe.predict(features)
    assert predicted.max(1).mean() == pytest.approx((predicted.argmax(1) == labels).mean(), abs=0.05)


def test_the_neighbours_votes_are_calibrated(random):
    features, labels, _ = draw(random, 3000, [0.5, 0.5], width=10)
    predicted = nearest_neighbours(features[:1000], labels[:1000], 2, features[1000:], np.arange(1000) < 300)
    confidence = expit(predicted.max(1)).mean()
    assert confidence == pytest.approx((predicted.argmax(1) == labels[1000:]).mean(), abs=0.035)


@pytest.mark.parametrize("order", [["control", "patient"], ["patient", "control"]])
def test_a_site_ten_times_brighter_is_ranked_whichever_class_is_first(root, tmp_path, capsys, order):
    for path in table_of(root).query("site == 'gamma'")["path"]:
        save(root / path, 10 * nib.load(root / path).get_fdata())
    target = [{"column": "diagnosis", "classes": {name: [name] for name in order}}]
    keys = {"image__normalise": "none", "prior__kind": "pca", "eval__targets": target}
    results = run_tiny(root, tmp_path / "run", **keys)
    found = score(results, "raw", "diagnosis", "auc")
    assert found["by_site"]["gamma"] == 1
    (alert,) = [alert for alert in results["alerts"] if alert["model"] == "raw"]
    assert ("saturated" in alert["kinds"], alert["sites"]) == (True, ["gamma"])

    assert command("compare", tmp_path / "run", "--out", tmp_path / "compared") == 0
    rows = json.loads((tmp_path / "compared/comparison.json").read_text())["rows"]
    assert next(row["value"] for row in rows if row["model"] == "raw") == found["value"]
    assert alert["text"] in capsys.readouterr().out


@pytest.mark.parametrize("epochs", [0, 3])
def test_the_saved_models_probabilities_come_true_for_new_people(tmp_path, epochs):
    root = write_cohort(tmp_path / "data", {"a": (150, 150), "b": (150, 150)}, effect=2.0)
    table = table_of(root)
    table[::2].to_csv(root / "participants.tsv", sep="\t", index=False)
    table[1::2].to_csv(root / "new.tsv", sep="\t", index=False)
    keys = {"prior__kind": "pca", "eval__targets": "diagnosis", "train__batch_size": 50}
    save_as = "encoder-finetuned" if epochs else "encoder"
    run_tiny(root, tmp_path / "run", eval__finetune_epochs=epochs, eval__finetune_lr=3e-3, eval__save=save_as, **keys)
    assert command("predict", tmp_path / "run", root / "new.tsv", "--out", tmp_path / "new.csv") == 0
    predicted, ill = pd.read_csv(tmp_path / "new.csv")["diagnosis"], table["diagnosis"][1::2].to_numpy() == "patient"
    assert roc_auc_score(ill, predicted) > 0.65
    confidence = np.maximum(predicted, 1 - predicted).mean()
    assert confidence == pytest.approx(((predicted > 0.5) == ill).mean(), abs=0.06)
