import numpy as np
import pytest
from scipy.stats import norm
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge

from medkdu.evaluation import voxels
from medkdu.evaluation.folds import assign_folds
from medkdu.evaluation.metrics import METRICS
from medkdu.evaluation.probes import fit_probe
from medkdu.evaluation.scores import Units, score_models
from medkdu.evaluation.targets import Target
from medkdu.report.findings import verdict

BIOBD = {
    "sandiego": (74, 43),
    "mannheim": (38, 41),
    "creteil": (39, 34),
    "udine": (90, 36),
    "galway": (41, 28),
    "pittsburgh": (37, 77),
    "grenoble": (9, 23),
    "geneve": (28, 24),
}
SITES = np.array([site for site, counts in BIOBD.items() for _ in range(sum(counts))])
LABELS = np.concatenate([np.repeat([0.0, 1.0], counts) for counts in BIOBD.values()])
SUBJECTS = np.arange(len(SITES)).astype(str)


def two_columns(score):
    return np.column_stack([-score, score])


def scored(scores, labels=LABELS, sites=SITES, subjects=SUBJECTS, resamples=400):
    predictions = {model: two_columns(values) for model, values in scores.items()}
    folds = np.unique(sites, return_inverse=True)[1]
    return score_models(Target("y", labels, ("a", "b")), predictions, Units(sites, subjects, folds, resamples, 0))


def test_biobd_falls_into_five_even_folds_of_whole_sites():
    folds = assign_folds(SITES, 5)
    assert folds == assign_folds(SITES[::-1], 5)
    assert np.bincount([folds[site] for site in SITES]).tolist() == [126, 117, 146, 131, 142]
    assert sorted(assign_folds(SITES, None).values()) == list(range(8))


def test_weighted_metrics_equal_plain_ones_on_repeated_rows():
    random = np.random.default_rng(0)
    counts, classes = random.integers(0, 4, 60), random.integers(0, 3, 60)
    shares, a, b = random.dirichlet(np.ones(3), 60), random.normal(1e6, 1, 60), random.normal(size=60)
    rows, tied = np.repeat(np.arange(60), counts), b.round()
    for name, truth, predicted, expected in [
        ("auc", classes % 2, two_columns(tied), metrics.roc_auc_score(classes[rows] % 2, tied[rows])),
        ("auc", classes, shares, metrics.roc_auc_score(classes[rows], shares[rows], multi_class="ovr")),
        ("accuracy", classes, shares, metrics.accuracy_score(classes[rows], shares[rows].argmax(1))),
        ("mae", a, b, metrics.mean_absolute_error(a[rows], b[rows])),
        ("r", a, b, np.corrcoef(a[rows], b[rows])[0, 1]),
    ]:
        assert METRICS[name](truth, predicted, counts[None])[0] == pytest.approx(expected)


def test_knowing_only_the_site_earns_nothing():
    prevalence = np.array([LABELS[site == SITES].mean() for site in SITES])
    assert metrics.roc_auc_score(LABELS, prevalence) == pytest.approx(0.655, abs=1e-3)
    (score,), _ = scored({"site": prevalence})
    assert (score["value"], score["ci95"]) == (0.5, [0.5, 0.5])


def test_a_site_with_one_class_is_named_and_left_out():
    labels = np.where(SITES == "galway", 1, LABELS)
    (score,), _ = scored({"m": np.random.default_rng(0).normal(labels)}, labels)
    assert score["unscored_sites"] == ["galway"]
    assert len(score["by_site"]) == 7
    assert score["value"] == pytest.approx(np.mean(list(score["by_site"].values())))


def test_intervals_cover_and_equal_models_rarely_differ():
    random, truth, covered, differing = np.random.default_rng(0), norm.cdf(0.6 / 2**0.5), [], []
    for _ in range(300):
        shared = random.normal(0.6 * LABELS, 0.8)
        scores, (paired,) = scored({name: random.normal(shared, 0.6) for name in "ab"})
        covered.append(scores[0]["ci95"][0] <= truth <= scores[0]["ci95"][1])
        differing.append(verdict(paired) != "not clearly different from")
    assert 0.92 <= np.mean(covered) <= 0.98
    assert 0.02 <= np.mean(differing) <= 0.08


def test_scanning_everyone_four_times_does_not_narrow_the_interval():
    values, rows = np.random.default_rng(0).normal(LABELS), np.tile(np.arange(len(SITES)), 4)
    once = scored({"m": values})[0][0]["ci95"]
    assert scored({"m": values[rows]}, LABELS[rows], SITES[rows], SUBJECTS[rows])[0][0]["ci95"] == pytest.approx(once)


@pytest.mark.parametrize(
    ("metric", "interval", "words"),
    [("auc", [0.1, 0.2], "better"), ("mae", [0.1, 0.2], "worse"), ("mae", [-2, -1], "better"), ("r", [-1, 1], "not")],
)
def test_verdicts_know_which_way_is_better(metric, interval, words):
    assert verdict({"metric": metric, "ci95": interval}).startswith(words)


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
def test_the_gram_route_equals_a_probe_on_the_voxels(monkeypatch, classes):
    monkeypatch.setattr(voxels, "_VALUES_AT_ONCE", 50 * 37)
    images = np.random.default_rng(0).normal(3, 1, (50, 6, 6, 6))
    flat, train = images.reshape(50, -1), np.arange(50) % 5 > 0
    truth = flat[:, :9].sum(1) if not classes else (flat[:, :9].sum(1) > 27) * 1.0
    direct, short = (
        fit_probe(x[train], truth[train], classes, SITES[:40], SUBJECTS[:40], standardise=False).predict(x[~train])
        for x in (flat, voxels.coordinates(voxels.gram_matrix(images.__getitem__, 50), train))
    )
    np.testing.assert_allclose(short, direct, atol=1e-3)


def test_a_large_cohorts_probe_is_the_same_model():
    random = np.random.default_rng(0)
    features = (random.normal(size=(2600, 20)) @ random.normal(size=(20, 20))).astype(np.float32)
    truth = np.digitize(features[:, 0] + random.normal(0, 2, 2600), [-1, 1]).astype(float)
    probe = fit_probe(features, truth, 3, np.full(2600, "all"), np.arange(2600).astype(str), metric="accuracy")
    standard = (features - features.mean(0, dtype=float)) / features.std(0) / 20**0.5
    expected = LogisticRegression(C=1 / (2600 * probe.penalty), tol=1e-9, max_iter=5000).fit(standard, truth)
    np.testing.assert_allclose(probe.predict(features), expected.predict_proba(standard), atol=5e-3)


def test_folds_of_one_site_are_not_pooled_for_an_auc():
    folds = np.random.default_rng(0).integers(0, 5, len(LABELS))
    others = np.array([LABELS[folds != fold].mean() for fold in folds])
    assert metrics.roc_auc_score(LABELS, others) < 0.49
    scores, _ = score_models(
        Target("y", LABELS, ("a", "b")), {"m": two_columns(others)}, Units(SITES, SUBJECTS, folds, 100, 0)
    )
    assert scores[0]["value"] == 0.5
