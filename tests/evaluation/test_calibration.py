"""Probabilities mean what they say, and scores are ranked where probabilities have no digits left."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import log_loss, roc_auc_score
from support import NO_BASELINES, command, run_tiny, save, score, table_of, write_cohort

from medkdu.evaluation import log_odds, probes
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.nonlinear_probes import knn_probe
from medkdu.evaluation.probes import fit_platt, fit_probe, youden_cut
from medkdu.evaluation.scores import calibration_curve, scores_at_thresholds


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
    predicted = knn_probe(features[:1000], labels[:1000], 2, np.arange(1000) < 300).decide(features[1000:])
    confidence = expit(predicted.max(1)).mean()
    assert confidence == pytest.approx((predicted.argmax(1) == labels[1000:]).mean(), abs=0.035)


@pytest.fixture
def _few_penalties(monkeypatch):
    monkeypatch.setattr(probes, "PENALTIES", probes.PENALTIES[::4])


@pytest.mark.usefixtures("_few_penalties")
@pytest.mark.parametrize("order", [["control", "patient"], ["patient", "control"]])
def test_a_site_ten_times_brighter_is_ranked_whichever_class_is_first(root, tmp_path, capsys, order):
    for path in table_of(root).query("site == 'gamma'")["path"]:
        save(root / path, 10 * nib.load(root / path).get_fdata())
    target = [{"column": "diagnosis", "classes": {name: [name] for name in order}}]
    keys = {"image__normalise": "none", "prior__kind": "pca", "train__epochs": 1, "eval__targets": target}
    keys["eval__skip"] = "random,prior,demographics"
    results = run_tiny(root, tmp_path / "run", **keys)
    found = score(results, "raw", "diagnosis", "auc")
    assert found["by_site"]["gamma"] == 1
    (alert,) = [alert for alert in results["alerts"] if alert["model"] == "raw"]
    assert ("saturated" in alert["kinds"], alert["sites"]) == (True, ["gamma"])

    assert command("compare", tmp_path / "run", "--out", tmp_path / "compared") == 0
    rows = json.loads((tmp_path / "compared/comparison.json").read_text())["rows"]
    assert next(row["value"] for row in rows if row["model"] == "raw") == found["value"]
    assert alert["text"] in capsys.readouterr().out


@pytest.fixture(scope="module")
def large_root(tmp_path_factory):
    """A cohort whose every other person is listed in new.tsv, and not trained on."""
    root = write_cohort(tmp_path_factory.mktemp("large"), {"a": (150, 150), "b": (150, 150)}, effect=2.0)
    table = table_of(root)
    table[::2].to_csv(root / "participants.tsv", sep="\t", index=False)
    table[1::2].to_csv(root / "new.tsv", sep="\t", index=False)
    return root


@pytest.mark.usefixtures("_few_penalties")
@pytest.mark.parametrize("epochs", [0, 3])
def test_the_saved_models_probabilities_come_true_for_new_people(large_root, tmp_path, epochs):
    root = large_root
    keys = {"prior__kind": "pca", "eval__targets": "diagnosis", "train__batch_size": 50, **NO_BASELINES}
    keys |= {"model__options__width": 16, "eval__covariates": []}
    save_as = "encoder-finetuned" if epochs else "encoder"
    run_tiny(root, tmp_path / "run", eval__finetune_epochs=epochs, eval__finetune_lr=3e-3, eval__save=save_as, **keys)
    assert command("predict", tmp_path / "run", root / "new.tsv", "--out", tmp_path / "new.csv") == 0
    written = pd.read_csv(tmp_path / "new.csv")
    # Whether a held-out site was off, so that they are written as log odds, depends on the CPU's rounding.
    predicted = written["diagnosis"] if "diagnosis" in written else expit(written["diagnosis_score"])
    ill = pd.read_csv(root / "new.tsv", sep="\t")["diagnosis"] == "patient"
    assert roc_auc_score(ill, predicted) > 0.65
    confidence = np.maximum(predicted, 1 - predicted).mean()
    assert confidence == pytest.approx(((predicted > 0.5) == ill).mean(), abs=0.06)


def test_calibration_sees_overconfidence(random):
    chances = random.random(20000)
    target = Target("y", (random.random(20000) < chances) * 1.0, ("a", "b"))
    true, bold = (calibration_curve(target, np.outer(logit(x), [-1, 1])) for x in (chances, chances.round()))
    assert (true["error"], true["brier"]) == pytest.approx((0, 1 / 6), abs=0.012)
    assert bold["brier"] == pytest.approx(0.25, abs=0.01)
    assert calibration_curve(target, np.outer(logit(chances**2), [-1, 1]))["error"] == pytest.approx(1 / 6, abs=0.012)


def test_the_threshold_comes_from_training_rows_and_suits_a_rare_class(random):
    assert youden_cut(np.array([0, 0, 1, 1]), np.array([0.1, 0.2, 0.4, 0.9])) == pytest.approx(0.3)
    truth = (random.random(3000) < 0.1) * 1.0
    features, names = (2 * truth + random.normal(size=3000))[:, None], np.arange(3000)
    probe = fit_probe(features[:1500], truth[:1500], 2, names[:1500].astype(str), names[:1500].astype(str))
    units = Units(np.full(1500, "a"), names[1500:], np.zeros(1500, int))
    target, predicted = Target("y", truth[1500:], ("a", "b")), probe.predict(features[1500:])
    found = scores_at_thresholds(target, probe.decide(features[1500:]), {0: probe.threshold}, units)
    assert found["sensitivity"]["value"] == pytest.approx((predicted[truth[1500:] == 1, 1] >= probe.threshold).mean())
    assert [found[x]["value"] for x in ("sensitivity", "specificity")] == pytest.approx([0.84, 0.84], abs=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_the_threshold_survives_sites_that_differ_in_prevalence(seed):
    random = np.random.default_rng(seed)
    truth = (random.random(750) < np.repeat([0.2, 0.35, 0.5, 0.6, 0.7, 0.5], [50] * 5 + [500])) * 1.0
    features, sites = random.normal(size=(750, 100)) + 0.17 * truth[:, None], np.repeat(list("abcde"), 50)
    probe = fit_probe(features[:250], truth[:250], 2, sites, np.arange(250).astype(str))
    right = (probe.predict(features[250:])[:, 1] >= probe.threshold) == truth[250:]
    assert min(right[truth[250:] == label].mean() for label in (0, 1)) > 0.45


def test_outputs_and_log_odds_undo_each_other():
    decided = log_odds.from_outputs(np.random.default_rng(0).normal(0, 30, (20, 3)))
    np.testing.assert_allclose(log_odds.from_outputs(log_odds.to_outputs(decided)), decided, atol=1e-8)
