"""Scores within sites and their intervals: known answers, and coverage in the designs that are hardest."""

import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom, binomtest, norm, pearsonr, zscore
from sklearn.metrics import balanced_accuracy_score, mean_absolute_error, r2_score, roc_auc_score
from support import BIOBD_LABELS, BIOBD_SITES

from medkdu.evaluation import intervals
from medkdu.evaluation.groups import deal_subjects
from medkdu.evaluation.jackknife import Units, score_sites
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import RAW, ModelId
from medkdu.evaluation.scores import Scored, score_mean, score_models, scores_at_thresholds
from medkdu.reports.findings import sentences, verdict

KDU = ModelId("kdu")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def left_out(sites, subjects=None):
    """Each site is a fold."""
    subjects = np.arange(len(sites)) if subjects is None else subjects
    return Units(np.asarray(sites).astype(str), subjects, np.unique(sites, return_inverse=True)[1])


def one_split(count):
    return left_out(np.zeros(count))


def binary(labels, name="y"):
    return Target(name, np.asarray(labels, float), ("a", "b"))


def odds(scores):
    return np.column_stack([-scores, scores])


def estimate(metric, target, predicted, units):
    return Scored.of(metric, target, [predicted], units).mean


def as_results(scores, comparisons, targets):
    about = {"method": "kdu", "headline": "kdu", "method_label": "the encoder"}
    about |= {"modality": "mri", "protocol": "sites", "simulated": False}
    return about | {"scores": [x | {"marks": []} for x in scores], "comparisons": comparisons, "targets": targets}


def test_an_auc_pairs_scans_of_one_site_and_fold_but_of_two_people(random):
    subjects = np.repeat(np.arange(30), random.integers(1, 4, 30))
    units = Units((subjects % 2).astype(str), subjects, subjects % 3)
    labels, scores = random.integers(2, size=len(subjects)), random.normal(size=len(subjects)).round(1)
    wins = {"0": [], "1": []}
    for i, j in product(np.flatnonzero(labels), np.flatnonzero(1 - labels)):
        if subjects[i] != subjects[j] and subjects[i] % 6 == subjects[j] % 6:
            wins[units.sites[i]].append((np.sign(scores[i] - scores[j]) + 1) / 2)
    found = score_sites("auc", labels.astype(float), odds(scores), units).values
    assert found == pytest.approx([np.mean(wins["0"]), np.mean(wins["1"])])


def test_the_variance_of_an_auc_is_delongs(random):
    labels = np.repeat([0, 1], [70, 30])
    scores = random.normal(labels)
    ordered = scores[labels == 1, None] > scores[labels == 0]
    found = estimate("auc", binary(labels), odds(scores), one_split(100))
    assert found.value == pytest.approx(roc_auc_score(labels, scores))
    assert (found.deviations**2).sum() == pytest.approx(
        ordered.mean(1).var(ddof=1) / 30 + ordered.mean(0).var(ddof=1) / 70
    )


def test_a_sites_r_takes_out_each_folds_mean_and_its_variance_is_the_jackknifes(random):
    subjects = np.repeat(np.arange(24), random.integers(1, 3, 24))
    folds, truth = subjects % 3, random.normal(1e6, 1, len(subjects))
    predicted = random.normal(truth) + 5 * folds

    def r(rows):
        centred = [x[rows] - np.array([x[rows & (folds == f)].mean() for f in folds[rows]]) for x in (truth, predicted)]
        return pearsonr(*centred).statistic

    found = estimate("r", Target("y", truth), predicted, Units(np.full(len(truth), "a"), subjects, folds))
    assert found.value == pytest.approx(r(subjects >= 0))
    jackknife = 23 * np.var([r(subjects != subject) for subject in range(24)])
    assert (found.deviations**2).sum() == pytest.approx(jackknife, rel=0.03)


def test_an_accuracys_interval_is_the_exact_binomial_one():
    right = np.arange(2000) < 1900
    found = estimate("accuracy", binary(np.ones(2000)), odds(right - 0.5), one_split(2000))
    assert intervals.interval(found) == pytest.approx(binomtest(1900, 2000).proportion_ci(), abs=2e-5)


def test_knowing_only_the_site_earns_nothing():
    prevalence = np.array([BIOBD_LABELS[site == BIOBD_SITES].mean() for site in BIOBD_SITES])
    assert roc_auc_score(BIOBD_LABELS, prevalence) == pytest.approx(0.655, abs=1e-3)
    assert estimate("auc", binary(BIOBD_LABELS), odds(prevalence), left_out(BIOBD_SITES)).value == 0.5


def test_folds_of_one_site_are_not_pooled_for_an_auc(random):
    folds = random.integers(0, 5, len(BIOBD_LABELS))
    others = np.array([BIOBD_LABELS[folds != fold].mean() for fold in folds])
    assert roc_auc_score(BIOBD_LABELS, others) < 0.49
    units = Units(BIOBD_SITES, np.arange(len(folds)), folds)
    assert estimate("auc", binary(BIOBD_LABELS), odds(others), units).value == 0.5


def test_a_site_with_one_class_is_named_and_left_out(random):
    labels = np.where(BIOBD_SITES == "galway", 1, BIOBD_LABELS)
    (score,), _ = score_models(binary(labels), {KDU: [odds(random.normal(labels))]}, left_out(BIOBD_SITES))
    assert score["unscored_sites"] == ["galway"]
    assert len(score["by_site"]) == 7
    assert score["site_mean"] == pytest.approx(np.mean(list(score["by_site"].values())))
    assert score["site_weights"].keys() == score["by_site"].keys()


def test_scanning_everyone_four_times_does_not_narrow_the_interval(random):
    scores, rows = odds(random.normal(BIOBD_LABELS)), np.tile(np.arange(len(BIOBD_SITES)), 4)
    once = estimate("auc", binary(BIOBD_LABELS), scores, left_out(BIOBD_SITES))
    four = estimate("auc", binary(BIOBD_LABELS[rows]), scores[rows], left_out(BIOBD_SITES[rows], rows))
    assert intervals.interval(four) == pytest.approx(intervals.interval(once))


def test_the_studies_that_medkdu_is_for_get_intervals_of_a_useful_width(random):
    (biobd,), _ = score_models(
        binary(BIOBD_LABELS), {KDU: [odds(random.normal(0.6 * BIOBD_LABELS))]}, left_out(BIOBD_SITES)
    )
    assert 0.11 < np.ptp(biobd["ci95"]) < 0.13
    assert all(biobd["by_site_ci95"].values())
    assert biobd["ci95_over_sites"][0] <= biobd["ci95"][0] < biobd["ci95"][1] <= biobd["ci95_over_sites"][1]

    # About the size of CheXpert's validation set, and of its rarest scored finding.
    findings = np.arange(200) < 32
    (chexpert,), _ = score_models(binary(findings), {KDU: [odds(random.normal(1.8 * findings))]}, one_split(200))
    assert 0.08 < np.ptp(chexpert["ci95"]) < 0.18

    age = random.normal(48, 16, 454)
    ixi, _ = score_models(
        Target("age", age), {KDU: [random.normal(age, 9)]}, left_out(np.repeat([0, 1, 2], [249, 145, 60]))
    )
    assert [np.ptp(score["ci95"]) for score in ixi] == pytest.approx([0.06, 1.3], rel=0.25)
    assert ixi[0]["ci95_over_sites"] is None


def test_the_second_interval_grows_with_the_differences_between_sites(random):
    sites, labels = np.repeat(np.arange(8), 400), np.arange(3200) % 2
    alike, unlike = (
        score_models(binary(labels), {KDU: [odds(random.normal(signal * labels))]}, left_out(sites))[0][0]
        for signal in (1.0, sites / 3.5)
    )
    assert np.ptp(unlike["ci95_over_sites"]) > 1.5 * np.ptp(alike["ci95_over_sites"])
    assert np.ptp(unlike["ci95_over_sites"]) > 4 * np.ptp(unlike["ci95"])


def test_a_perfect_score_of_a_few_subjects_is_not_certain():
    labels = np.arange(20) % 2
    low, high = intervals.interval(estimate("auc", binary(labels), odds(labels - 0.5), one_split(20)))
    assert (0.7 < low < 0.9, high) == (True, pytest.approx(1))


def test_too_few_subjects_get_no_interval_and_no_verdict(random):
    labels = np.arange(80) % 40 == 0
    models = {KDU: [odds(labels - 0.5)], RAW: [odds(0.5 - labels)]}
    scores, (comparison,) = score_models(binary(labels), models, left_out(np.arange(80) // 40))
    assert (scores[0]["value"], scores[0]["ci95"], scores[0]["by_site_ci95"]) == (1, None, {"0": None, "1": None})
    assert (comparison["difference"], comparison["ci95"], verdict(comparison)) == (1, None, None)
    (sentence,) = sentences(as_results(scores, [comparison], ["y"]))
    assert "too few to tell" in sentence
    assert "better" not in sentence


def test_a_site_of_two_people_hardly_moves_the_headline_or_its_interval(random):
    labels, sites = np.arange(402) % 2, np.repeat(["a", "b", "tiny"], [200, 200, 2])
    models = {
        model: [odds(np.r_[random.normal(signal * labels[:400]), 1, 0])] for model, signal in ((KDU, 2), (RAW, 1))
    }
    (score, raw), (comparison,) = score_models(binary(labels), models, left_out(sites))
    without = estimate("auc", binary(labels[:400]), models[KDU][0][:400], left_out(sites[:400]))
    assert (score["by_site"]["tiny"], score["site_mean"]) == (0, pytest.approx(0.61, abs=0.02))
    assert score["value"] == pytest.approx(without.value * 100 / 100.5)
    assert score["ci95"] == pytest.approx(intervals.interval(without), abs=0.015)
    assert comparison["difference"] == pytest.approx(score["value"] - raw["value"])
    assert verdict(comparison) == "better than"


def test_an_auc_weights_a_site_by_the_people_of_its_two_classes_and_not_by_their_scans(random):
    labels = np.repeat([1, 0, 1, 0], [2, 198, 20, 20])
    rows = np.r_[:240, 200:240]
    units = left_out(np.repeat(["rare", "even"], [200, 40])[rows], rows)
    (score,), _ = score_models(binary(labels[rows]), {KDU: [odds(random.normal(labels[rows]))]}, units)
    assert score["site_weights"] == pytest.approx({"rare": 1.98 / 11.98, "even": 10 / 11.98})
    assert score["value"] == pytest.approx(sum(score["by_site"][x] * w for x, w in score["site_weights"].items()))


def test_a_value_weights_sites_by_size_and_has_scikit_learns_pooled_scores(random):
    sites, truth = np.repeat([0, 1, 2], [100, 30, 5]), random.normal(size=135)
    predicted = random.normal(truth + sites, 1 + sites)
    (r, mae), _ = score_models(Target("y", truth), {KDU: [predicted]}, left_out(sites))
    by_site = [pearsonr(truth[sites == site], predicted[sites == site]).statistic for site in range(3)]
    assert [r["value"], r["site_mean"]] == pytest.approx([np.average(by_site, weights=[100, 30, 5]), np.mean(by_site)])
    assert r["pooled"] == pytest.approx({"r2": r2_score(truth, predicted)})
    assert [mae["value"], mae["pooled"]["mae"]] == pytest.approx([mean_absolute_error(truth, predicted)] * 2)


@pytest.mark.parametrize("classes", [2, 4])
def test_balanced_accuracy_is_scikit_learns(random, classes):
    labels = np.floor(classes * random.random(300) ** 2)
    predicted = random.normal(np.eye(classes)[labels.astype(int)])
    scores, _ = score_models(Target("y", labels, tuple("abcd"[:classes])), {KDU: [predicted]}, one_split(300))
    expected = balanced_accuracy_score(labels, predicted.argmax(1))
    assert scores[-1]["pooled"] == pytest.approx({"balanced_accuracy": expected})


def test_knowing_only_the_site_earns_nothing_at_a_threshold():
    sites, labels = np.repeat([0, 0, 1, 1, 2], [90, 10, 5, 45, 30]), np.repeat([0, 1, 0, 1, 0], [90, 10, 5, 45, 30])
    found = scores_at_thresholds(
        binary(labels), odds((sites == 1) - 0.5), dict.fromkeys(range(3), 0.5), left_out(sites)
    )
    assert [found[key]["value"] for key in ("sensitivity", "specificity")] == pytest.approx([1 / 3, 2 / 3])
    assert [found[key]["value"] for key in ("ppv", "npv", "prevalence")] == pytest.approx([0.9, 120 / 130, 55 / 180])


def test_an_offset_does_not_widen_the_interval_of_an_mae(random):
    errors = 38.6 + 4.0 * zscore(random.normal(size=15), ddof=1)
    low, high = intervals.interval(estimate("mae", Target("age", np.zeros(15)), errors, one_split(15)))
    students = 2.145 * 4.0 / 15**0.5
    assert students < 38.6 - low < high - 38.6 < 1.5 * students


def test_equal_errors_of_a_few_people_do_not_make_an_mae_certain():
    low, high = intervals.interval(estimate("mae", Target("y", np.zeros(8)), np.full(8, 0.3), one_split(8)))
    assert low < 0.25 < 0.35 < high


def test_two_large_sites_among_tiny_ones_say_nothing_of_hospitals(random):
    sites = np.repeat(np.arange(6), [200, 200, 4, 4, 4, 4])
    labels = np.arange(len(sites)) % 2
    (score,), _ = score_models(binary(labels), {KDU: [odds(random.normal(labels))]}, left_out(sites))
    assert score["ci95"] is not None
    assert score["ci95_over_sites"] is None


def test_a_class_that_few_sites_hold_counts_as_much_as_the_others():
    labels = np.array([0, 1, 2, 0, 1, 2] + [0, 1] * 9, float)
    predicted = np.eye(3)[labels.astype(int)] * [1, 1, 0]
    found = estimate("auc", Target("y", labels, ("a", "b", "c")), predicted, left_out(np.arange(24) // 6))
    assert found.value == pytest.approx((1 + 1 + 0.5) / 3)


def test_the_mean_of_rare_findings_is_that_of_the_targets_and_counts_their_sites(random):
    units = left_out(np.arange(400) // 40)
    targets = [binary(random.random(400) < 0.05, name) for name in "abcde"]
    predictions = {x.name: {model: [odds(random.normal(size=400))] for model in (KDU, RAW)} for x in targets}
    each = [score_models(target, predictions[target.name], units)[0][0] for target in targets]
    (mean, _), (comparison,) = score_mean(targets, predictions, units)
    assert mean["value"] == pytest.approx(np.mean([score["value"] for score in each]))
    assert mean["ci95"][0] < 0.5 < mean["ci95"][1] < mean["ci95"][0] + 0.3
    assert verdict(comparison) == "not clearly different from"
    counts = [len(score["by_site"]) for score in each]
    expected = f"On 10 held-out sites (each target can be scored at {min(counts)} to {max(counts)} of them)"
    assert sentences(as_results([*each, mean], [comparison], list("abcde")))[0].startswith(expected)


def test_r_over_folds_of_three_scans_lies_inside_its_interval(random):
    sites, subjects = np.repeat(np.arange(12), 15).astype(str), np.arange(180).astype(str)
    dealt, truth = deal_subjects(subjects, sites, 5), random.normal(size=180)
    units = Units(sites, subjects, np.array([dealt[subject] for subject in subjects]))
    found = estimate("r", Target("age", truth), random.normal(truth, 0.75), units)
    low, high = intervals.interval(found)
    assert 0.6 < low < min(found.value, 0.8) <= max(found.value, 0.8) < high < 0.95


def test_draws_of_labels_are_averaged_and_widen_the_interval(random):
    labels = np.arange(4000) % 2
    noise = random.normal(size=4000)

    def scored(signals):
        draws = [odds(signal * labels + noise) for signal in signals]
        (score,), _ = score_models(binary(labels), {KDU: draws}, one_split(4000))
        return score

    steady, varied = scored([1.0] * 5), scored([0.2, 0.6, 1.0, 1.4, 1.8])
    assert varied["by_draw"] == pytest.approx(norm.cdf(np.array([0.2, 0.6, 1.0, 1.4, 1.8]) / 2**0.5), abs=0.02)
    assert varied["value"] == pytest.approx(np.mean(varied["by_draw"]))
    assert np.ptp(varied["ci95"]) > 5 * np.ptp(steady["ci95"])


@pytest.mark.parametrize("metric", ["auc", "accuracy", "r", "mae"])
def test_p_is_the_level_at_which_the_differences_interval_reaches_zero(random, metric):
    truth = np.arange(200) % 2.0
    target = binary(truth) if metric in ("auc", "accuracy") else Target("y", truth)
    predictions = [random.normal(truth, spread) for spread in (0.6, 0.9)]
    first, second = (
        estimate(metric, target, odds(x - 0.5) if target.classes else x, one_split(200)) for x in predictions
    )
    p = intervals.p_value(first, second)
    assert 1e-12 < p < 0.5
    assert np.abs(intervals.difference_interval(first, second, p / 2)).min() == pytest.approx(0, abs=1e-6)
    assert intervals.p_value(first, first) == 1


def test_holm_is_by_hand():
    assert intervals.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(
    ("metric", "interval", "words"),
    [("auc", [0.1, 0.2], "better"), ("mae", [0.1, 0.2], "worse"), ("mae", [-2, -1], "better"), ("r", [-1, 1], "not")],
)
def test_verdicts_know_which_way_is_better(metric, interval, words):
    assert verdict({"metric": metric, "ci95": interval}).startswith(words)


@pytest.fixture
def measure_cell(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("simulated_studies._POPULATION", 100_000)  # whose error is still far below an interval's width
    return runpy.run_path(str(BENCHMARKS / "coverage.py"))["measure_cell"]


@pytest.mark.parametrize(
    "cell",
    [
        ("mean of 5 findings at 5%, no signal", "10 × 40", "sites"),
        ("a value, r 0.8", "12 × 15", "subjects"),
        ("a value, r 0.8", "70 × 6", "split"),
        ("two classes, AUC 0.8", "70 × 6", "split"),
        ("class changes between visits", "12 × 15", "split"),
        ("one patient a site", "10 × 40", "split"),
        ("a value, 2% of scans failed", "70 × 6", "sites"),
        ("four classes, one rare and hard", "70 × 6", "split"),
        ("a value, repeated scans", "60, 40, 20", "split"),
        ("a value, an offset and long-tailed errors", "300, 40, 6", "split"),
    ],
    ids=", ".join,
)
def test_simulated_intervals_cover_and_false_findings_are_rare(measure_cell, cell):
    rows = measure_cell(*cell, studies=200, seed=0)
    assert all(row["shown"] == 200 for row in rows if row["check"] in ("score", "difference"))
    assert [row for row in rows if binom.cdf(row["right"], row["shown"], 0.93) < 0.1] == []


@pytest.mark.slow
def test_cross_validation_needs_its_wider_interval(measure_cell):
    rows = measure_cell("fitted probes, a random value", "2 × 300", "sites", studies=400, seed=0)
    rates = {row["check"]: row["right"] / row["shown"] for row in rows if row["metric"] == "r"}
    assert rates["uncorrected"] < 0.89
    assert rates["score"] >= 0.93
