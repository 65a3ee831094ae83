"""Trials of the evaluation's parts. All but the baseline of voxels run on simulated features and labels."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from medkdu.evaluation.confounds import site_accuracy
from medkdu.evaluation.linear_models import LARGE
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.probes import Learner
from medkdu.reports import canvas
from medkdu.reports.figures import training
from medkdu.study.forecast.trials import Usage, grow, measure
from medkdu.study.plan import Plan
from medkdu.study.probing import fit_on
from medkdu.study.raw import raw_of
from medkdu.study.splits import Split

_FEWEST_ROWS = 400
_FEWEST_COLUMNS = 256
_SOURCES_OF_VARIANCE = 128
# Past this, a probe reads its features a block at a time.
_MOST_BYTES_FOR_A_PROBE = 2**31


def simulated_features(rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return features whose spectrum falls as an encoder's does, and a few signals that they half explain."""
    random = np.random.default_rng(0)
    sources = random.standard_normal((rows, _SOURCES_OF_VARIANCE), np.float32)
    strengths = np.arange(1, _SOURCES_OF_VARIANCE + 1, dtype=np.float32) ** -0.5
    mixing = random.standard_normal((_SOURCES_OF_VARIANCE, width), np.float32)
    features = sources * strengths @ mixing + random.random((rows, width), np.float32)
    return features, sources + random.standard_normal(sources.shape)


def probe_usage(rows: int, width: int, sites: int, target: Target, learner: Learner | None) -> Usage:
    """Of one probe, with the search for its penalty."""
    least_rows = LARGE + 1 if rows > LARGE else min(rows, _FEWEST_ROWS)  # a large cohort is fitted in another way
    least_width = min(width, 2 * least_rows if width > rows else _FEWEST_COLUMNS)

    def trial(cells: int) -> Usage:
        own_width = min(width, cells // least_rows)
        features, signals = simulated_features(cells // own_width, own_width)
        split = _training_on_all(len(features), sites)
        return measure(partial(fit_on, split, _simulated_target(target, signals), features, learner=learner))

    trend = grow(trial, least_rows * least_width, rows * width)
    return Usage(trend.seconds(rows * width), min(trend.memory(rows * width), _MOST_BYTES_FOR_A_PROBE))


def _training_on_all(rows: int, sites: int) -> Split:
    """Return a split that holds nothing out, with a subject for each row and the sites in turn."""
    subjects = np.arange(rows)
    train = np.ones(rows, bool)
    return Split(0, train, ~train, (subjects % sites).astype(str), subjects.astype(str))


def _simulated_classes(signals: np.ndarray, count: int) -> np.ndarray:
    """Return for each row which of the first `count` signals is strongest. They repeat if there are fewer."""
    return np.resize(signals.T, (count, len(signals))).argmax(0)


def _simulated_target(target: Target, signals: np.ndarray) -> Target:
    values = signals[:, 0]
    if target.classes:
        count = len(target.classes)
        values = _simulated_classes(signals, count)
        values[:count] = np.arange(count)[: len(values)]
    return replace(target, values=values.astype(float))


def site_probe_usage(rows: int, width: int, sites: int) -> Usage:
    def trial(pairs: int) -> Usage:
        everyone = np.arange(math.isqrt(pairs))
        features, signals = simulated_features(len(everyone), min(width, 4 * len(everyone)))
        own_sites = _simulated_classes(signals, sites).astype(str)
        return measure(partial(site_accuracy, features, own_sites, everyone.astype(str)))

    trend = grow(trial, _FEWEST_ROWS**2, rows**2)
    return Usage(trend.seconds(rows**2), trend.largest.memory)


def voxels_usage(plan: Plan) -> Usage:
    """Of the features of `raw` for one split, with the Gram matrix."""
    scans = plan.scans

    def trial(count: int) -> Usage:
        raw = raw_of(scans.take(np.arange(count)), plan.config)
        assert raw is not None
        return measure(partial(raw.features, _training_on_all(count, sites=1)))

    trend = grow(trial, 8, len(scans))
    unmeasured_products = len(scans) * (len(scans) - max(trend.tried)) * math.prod(scans.shape)
    square = np.ones((1000, 1000))
    seconds_a_product = min(measure(lambda: square @ square.T).seconds for _ in range(3)) / 1000**3
    matrices = (scans.shape[0] + 4) * len(scans) ** 2 * square.itemsize
    seconds = trend.seconds(len(scans)) + unmeasured_products * seconds_a_product
    return Usage(seconds, trend.largest.memory + matrices)


def seconds_a_panel() -> float:
    """Of a figure in the report."""
    losses = {"first": {"fit": [2.0, 1.0]}, "second": {"fit": [2.0, 1.0]}}

    def draw() -> None:
        with canvas.styled(canvas.FOR_A_COLUMN):
            figure = training.losses(losses)
            for kind in ("svg", "pdf"):
                canvas.saved(figure, kind, dpi=100)

    return min(measure(draw).seconds for _ in range(2)) / len(losses)
