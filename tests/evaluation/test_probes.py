"""Folds, metrics and probes, against scikit-learn's."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC, SVR
from support import BIOBD_SITES as SITES

from medkdu.evaluation import linear_models, probes
from medkdu.evaluation.groups import assign_folds
from medkdu.evaluation.metrics import measure
from medkdu.evaluation.nonlinear_probes import SVM, estimator_learner
from medkdu.evaluation.probes import fit_probe

SUBJECTS = np.arange(len(SITES)).astype(str)


@pytest.fixture
def _uncalibrated(monkeypatch):
    monkeypatch.setattr(probes, "calibrate", lambda probe, *_: probe)


def test_biobd_falls_into_five_even_folds_of_whole_sites():
    folds = assign_folds(SITES, 5)
    assert folds == assign_folds(SITES[::-1], 5)
    assert np.bincount([folds[site] for site in SITES]).tolist() == [126, 117, 146, 131, 142]
    assert sorted(assign_folds(SITES, None).values()) == list(range(8))


def test_the_metrics_are_scikit_learns():
    random = np.random.default_rng(0)
    classes, shares = random.integers(0, 3, 60), random.dirichlet(np.ones(3), 60)
    a, b = random.normal(1e6, 1, 60), random.normal(size=60)
    for name, truth, predicted, expected in [
        ("auc", classes % 2, np.outer(b.round(), [-1, 1]), metrics.roc_auc_score(classes % 2, b.round())),
        ("auc", classes, shares, metrics.roc_auc_score(classes, shares, multi_class="ovr")),
        ("accuracy", classes, shares, metrics.accuracy_score(classes, shares.argmax(1))),
        ("mae", a, b, metrics.mean_absolute_error(a, b)),
        ("r", a, b, np.corrcoef(a, b)[0, 1]),
    ]:
        assert measure(name, truth, predicted) == pytest.approx(expected)


@pytest.mark.usefixtures("_uncalibrated")
@pytest.mark.parametrize("width", [5, 150])
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_probe_is_scikit_learns_model_at_its_penalty(classes, width):
    random = np.random.default_rng(0)
    features = random.normal(5, random.uniform(0.1, 9, width), (120, width))
    standard = (features - features[:90].mean(0)) / features[:90].std(0) / width**0.5
    truth = standard[:, 0] * width**0.5 + random.normal(0, 0.5, 120)
    truth = np.digitize(truth, [0, 1][: classes - 1]).astype(float) if classes else truth
    probe = fit_probe(features[:90], truth[:90], classes, SITES[::7][:90], SUBJECTS[:90])
    if classes:
        model = LogisticRegression(C=1 / (90 * probe.penalty), tol=1e-10, max_iter=5000)
        expected = model.fit(standard[:90], truth[:90]).predict_proba(standard[90:])
    else:
        expected = Ridge(90 * probe.penalty).fit(standard[:90], truth[:90]).predict(standard[90:])
    np.testing.assert_allclose(probe.predict(features[90:]), expected, atol=5e-3)


def test_the_penalty_is_light_for_signal_and_heavy_for_noise():
    random = np.random.default_rng(0)
    features, sites = random.normal(size=(90, 30)), np.repeat(["a", "b"], 45)
    assert fit_probe(features, features.sum(1), 0, sites, SUBJECTS[:90]).penalty <= 1e-4
    chosen = [fit_probe(features, random.normal(size=90), 0, sites, SUBJECTS[:90]).penalty for _ in range(15)]
    assert np.median(chosen) >= 0.1


def test_a_class_missing_from_training_is_never_predicted():
    features = np.repeat([-1.0, 1.0], 20)[:, None]
    probe = fit_probe(features, np.repeat([0.0, 2.0], 20), 3, SITES[:40], SUBJECTS[:40])
    predicted = probe.predict(np.array([[-1.0], [1.0]]))
    assert (predicted.argmax(1).tolist(), predicted[:, 1].tolist()) == ([0, 2], [0, 0])


@pytest.mark.parametrize("classes", [0, 2])
def test_the_gram_route_equals_a_probe_on_the_voxels(classes):
    images = np.random.default_rng(0).normal(3, 1, (50, 6, 6, 6))
    flat, train = images.reshape(50, -1), np.arange(50) % 5 > 0
    truth = flat[:, :9].sum(1) if not classes else (flat[:, :9].sum(1) > 27) * 1.0
    direct, short = (
        fit_probe(x[train], truth[train], classes, SITES[:40], SUBJECTS[:40], standardise=False).predict(x[~train])
        for x in (flat, linear_models.coordinates(flat @ flat.T, train))
    )
    np.testing.assert_allclose(short, direct, atol=1e-3)


@pytest.mark.usefixtures("_uncalibrated")
def test_a_large_cohorts_probe_is_the_same_model():
    random = np.random.default_rng(0)
    features = (random.normal(size=(2600, 20)) @ random.normal(size=(20, 20))).astype(np.float32)
    truth = np.digitize(features[:, 0] + random.normal(0, 2, 2600), [-1, 1]).astype(float)
    probe = fit_probe(features, truth, 3, np.full(2600, "all"), np.arange(2600).astype(str), metric="accuracy")
    standard = (features - features.mean(0, dtype=float)) / features.std(0) / 20**0.5
    expected = LogisticRegression(C=1 / (2600 * probe.penalty), tol=1e-9, max_iter=5000).fit(standard, truth)
    np.testing.assert_allclose(probe.predict(features), expected.predict_proba(standard), atol=5e-3)


@pytest.mark.parametrize("classes", [0, 2])
def test_the_svm_is_scikit_learns(classes):
    random = np.random.default_rng(0)
    features = random.normal(size=(80, 3)) * [1, 10, 100]
    truth = (features[:, 0] ** 2 > 0.5).astype(float) if classes else features[:, 0] ** 2
    probe = next(SVM.path(features[:60], truth[:60], classes, True, [0.1]))
    scaled = (features - features[:60].mean(0)) / features[:60].std(0)
    if classes:
        expected = SVC(C=10).fit(scaled[:60], truth[:60]).decision_function(scaled[60:])
        np.testing.assert_allclose(probe.decide(features[60:])[:, 1], expected, atol=5e-3)
    else:
        mean, spread = truth[:60].mean(), truth[:60].std()
        expected = SVR(C=10).fit(scaled[:60], (truth[:60] - mean) / spread).predict(scaled[60:]) * spread + mean
        np.testing.assert_allclose(probe.decide(features[60:]), expected, atol=5e-3)


@pytest.mark.parametrize("learner", [SVM, estimator_learner(RandomForestClassifier(30))])
def test_a_non_linear_probe_finds_a_ring_and_gives_an_absent_class_no_probability(learner):
    features = np.random.default_rng(0).normal(size=(400, 2))
    truth = 2.0 * (np.linalg.norm(features, axis=1) > 1.2)
    linear, other = (
        fit_probe(features[:200], truth[:200], 3, np.full(200, "a"), SUBJECTS[:200], learner=each)
        for each in (None, learner)
    )
    assert roc_auc_score(truth[200:], linear.decide(features[200:])[:, 2]) < 0.7
    assert roc_auc_score(truth[200:], other.decide(features[200:])[:, 2]) > 0.95
    assert other.predict(features[200:])[:, 1].max() == 0
