"""Measures each kind of a study's work at small sizes, and extends that to its full size."""

import copy
import math
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from medkdu.data.scans import Scans
from medkdu.evaluation.confounds import site_accuracy
from medkdu.evaluation.feature_source import fit_on
from medkdu.evaluation.linear_models import LARGE
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.probes import Learner
from medkdu.evaluation.splits import Split
from medkdu.priors.base import LearnedPrior, Transform
from medkdu.priors.pretrained import PretrainedPrior
from medkdu.recipe.schema import Config
from medkdu.study.fits import Fit
from medkdu.study.initial_weights import initial_network
from medkdu.study.pretraining import Pretraining
from medkdu.study.voxels import Voxels
from medkdu.training import loop
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import read_log
from medkdu.training.embedding import embed
from medkdu.training.objectives import Objective

BYTES_A_FEATURE = 4

_ENOUGH_SECONDS = 0.6
_GROWTH = 4
_SECONDS_BETWEEN_READINGS = 0.005

_VALUES_IN_A_FIRST_TRIAL = 2**17
_VALUES_IN_A_LARGE_SCAN = 2**19
# A batch in several chunks takes a second forward pass, beside a forward and a backward one that costs two.
_COST_OF_CHUNKS = 4 / 3
_PRIOR_WIDTH = 64
_SHORTEST_LOGGED = 0.005

_FEWEST_ROWS = 400
_FEWEST_COLUMNS = 256
_SOURCES_OF_VARIANCE = 128
# Past this, a probe reads its features a block at a time.
_MOST_BYTES_FOR_A_PROBE = 2**31


@dataclass(frozen=True)
class Usage:
    seconds: float
    memory: float


def measure(work: Callable[[], object]) -> Usage:
    """Return the time that `work` takes, and how far it raises the process's memory."""
    process = psutil.Process()
    finished = Event()

    def highest_reading() -> int:
        highest = 0
        while not finished.wait(_SECONDS_BETWEEN_READINGS):
            highest = max(highest, process.memory_info().rss)
        return highest

    before = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(highest_reading)
        started = time.perf_counter()
        try:
            work()
        finally:
            finished.set()
        seconds = time.perf_counter() - started
    return Usage(seconds, max(0, reading.result() - before))


@dataclass(frozen=True)
class Trend:
    """The usage at each size that was tried, smallest first."""

    tried: dict[int, Usage]

    @property
    def largest(self) -> Usage:
        return self.tried[max(self.tried)]

    def seconds(self, size: float) -> float:
        return _extended({tried: usage.seconds for tried, usage in self.tried.items()}, size)

    def memory(self, size: float) -> float:
        return _extended({tried: usage.memory for tried, usage in self.tried.items()}, size)


def grow(trial: Callable[[int], Usage], least: int, full: int) -> Trend:
    """Try ever larger sizes, until one takes long enough to go by or is the full one."""
    size = min(least, full)
    tried = {size: trial(size)}
    # The first trial also pays for whatever is done only once, so it has to be longer to stand alone.
    enough = _GROWTH * _ENOUGH_SECONDS
    while size < full and tried[size].seconds < enough:
        size = min(full, size * _GROWTH)
        tried[size] = trial(size)
        enough = _ENOUGH_SECONDS
    return Trend(tried)


def _extended(values: dict[int, float], size: float) -> float:
    """Follow the line through the last two values. Whatever the noise, half of the last one grows with the size."""
    *earlier, last = values
    proportional = values[last] / last
    if not earlier or size <= last:
        return proportional * size
    slope = (values[last] - values[earlier[-1]]) / (last - earlier[-1])
    return values[last] + min(proportional, max(slope, proportional / 2)) * (size - last)


def scans_holding(values: int, shape: tuple[int, ...]) -> int:
    """Return how many scans have about so many values. It is never fewer than a batch norm needs."""
    return max(2, values // math.prod(shape))


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@dataclass(frozen=True)
class Pace:
    """The speed of a training. `disk` is that of its checkpoints, and `trained` what its last trial returned."""

    batch_size: int
    seconds_a_step: float
    memory: float
    disk: int
    trained: Any

    def seconds(self, scans: int, epochs: int) -> float:
        if scans < self.batch_size:  # an epoch is then one smaller batch
            return epochs * scans / self.batch_size * self.seconds_a_step
        return epochs * (scans // self.batch_size) * self.seconds_a_step


@dataclass(frozen=True)
class PassRate:
    """The speed of a pass that gives each scan `width` features."""

    trend: Trend
    width: int

    def usage(self, scans: int) -> Usage:
        features = 2 * scans * self.width * BYTES_A_FEATURE  # as parts, and joined
        return Usage(self.trend.seconds(scans), self.trend.largest.memory + features)


class _ShrinkFeatures(Objective):
    """It costs what fine-tuning does, and needs no labels."""

    separable = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def encode(self, views: Tensor) -> Tensor:
        return self.network(views[:, 0])

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        return {"loss": rows.square().mean()}


class NetworkTimings:
    """Trials of the work that runs a network. Each is run when it is first needed, on the last fit's scans."""

    def __init__(self, pretraining: Pretraining) -> None:
        self.pretraining = pretraining
        self.fit: Fit = pretraining.fits[-1]

    @cached_property
    def training(self) -> Pace:
        training = self.pretraining
        method = training.method

        def train(config: Config, scans: Scans, folder: Path) -> nn.Module:
            guidance = None
            if method.needs_prior:
                guidance = torch.randn(len(scans), _PRIOR_WIDTH, generator=torch.Generator())
            elif self.fit.labels is not None:
                guidance = torch.from_numpy(self.fit.labels[: len(scans)])
            parts = method.parts(config, initial_network(config, training.start), _PRIOR_WIDTH**0.5, training.classes)
            return method.train(parts, method.batches(scans, config, training.augmentation), guidance, folder)

        config = training.config
        batch_size = (config.prior.batch_size if method.vae(config) else None) or config.train.batch_size
        return self._pace(train, self.fit.train, batch_size, is_separable=bool(method.vae(config)))

    @cached_property
    def prior_training(self) -> Pace:
        prior = self.pretraining.prior
        assert prior is not None

        def train(config: Config, scans: Scans, folder: Path) -> Transform:
            source = copy.copy(prior.source)
            source.config = config
            return source.fit(scans, folder, prior.modality)

        config = prior.source.config
        batch_size = config.prior.batch_size or config.train.batch_size
        return self._pace(train, self.fit.train, batch_size, is_separable=True)

    @cached_property
    def fine_tuning(self) -> Pace:
        training = self.pretraining

        def train(config: Config, scans: Scans, folder: Path) -> None:
            batches = Batches(scans, config.train.batch_size, config.seed, 1, training.augmentation)
            loop.train(_ShrinkFeatures(initial_network(config, training.start)), batches, config.train, folder)

        return self._pace(train, self.pretraining.scans, training.config.train.batch_size, is_separable=True)

    @cached_property
    def prior_encoding(self) -> PassRate | None:
        """Return None for a prior that is only read from a table or a file, or is the user's own."""
        prior = self.pretraining.prior
        assert prior is not None
        source = prior.source
        if isinstance(source, PretrainedPrior):
            return self._pass_rate(lambda scans: source.encode(scans.cohort, prior.modality), least=8)
        if not isinstance(source, LearnedPrior):
            return None
        if source.trained:
            return self._pass_rate(self.prior_training.trained)
        # Learning takes a sample of the scans, and so costs little beside encoding them all.
        return self._pass_rate(source.learn(self.fit.train.sample(2 * source.config.prior.dim), Path()))

    @cached_property
    def embedding(self) -> PassRate:
        """The speed of the method's own network."""
        if not self.pretraining.method.vae(self.pretraining.config):
            return self.untrained_embedding
        return self._pass_rate(partial(embed, self.training.trained, settings=self.pretraining.config.train, title=""))

    @cached_property
    def untrained_embedding(self) -> PassRate:
        network = initial_network(self.pretraining.config, self.pretraining.start)
        return self._pass_rate(partial(embed, network, settings=self.pretraining.config.train, title=""))

    def _pass_rate(self, encode: Callable[[Scans], np.ndarray], least: int | None = None) -> PassRate:
        scans = self.pretraining.scans
        widths = []

        def trial(count: int) -> Usage:
            some = scans.take(np.arange(count))
            return measure(lambda: widths.append(encode(some).shape[1]))

        trend = grow(trial, least or scans_holding(_VALUES_IN_A_FIRST_TRIAL, scans.shape), len(scans))
        return PassRate(trend, widths[-1])

    def _pace(
        self, train: Callable[[Config, Scans, Path], object], scans: Scans, batch_size: int, is_separable: bool
    ) -> Pace:
        """Train on one batch for a few epochs. The first warms up, and the log has the others' times."""
        batch_size = min(batch_size, len(scans))
        chunks = []
        disks = []
        results: list[object] = []

        def trial(count: int) -> Usage:
            results.clear()
            with tempfile.TemporaryDirectory() as scratch:
                config = _for_one_batch(self.pretraining.config, count)
                some = scans.take(np.arange(count))
                usage = measure(lambda: results.append(train(config, some, Path(scratch))))
                log = read_log(Path(scratch))
                disks.append(bytes_in(Path(scratch)))
            chunks.append(int(log[-1]["micro_batch"]) or batch_size)
            seconds = float(np.median([epoch["seconds"] for epoch in log[1:]]))
            return Usage(max(seconds, _SHORTEST_LOGGED), usage.memory)

        trend = grow(trial, scans_holding(_VALUES_IN_A_FIRST_TRIAL, scans.shape), batch_size)
        seconds = trend.seconds(batch_size)
        if max(trend.tried) <= chunks[-1] < batch_size and not is_separable:
            seconds *= _COST_OF_CHUNKS
        memory = trend.memory(max(*trend.tried, min(batch_size, chunks[-1])))
        views = (batch_size - max(trend.tried)) * (1 + self.pretraining.config.train.views) * scans.image_bytes
        return Pace(batch_size, seconds, memory + views, disks[-1], results[-1])


def _for_one_batch(config: Config, batch_size: int) -> Config:
    """Return the recipe for a trial, with a learning rate at which nothing can diverge."""
    epochs = 2 if math.prod(config.input_shape) >= _VALUES_IN_A_LARGE_SCAN else 4
    changes = {"epochs": epochs, "batch_size": batch_size, "lr": 1e-8}
    only_in_a_run = {"compile": False, "tensorboard": False, "workers": 0}
    train = config.train.model_copy(update=changes | only_in_a_run)
    return config.model_copy(update={"train": train, "prior": config.prior.model_copy(update=changes)})


def simulated_features(rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return features whose spectrum falls as an encoder's does, and a few signals that they half explain."""
    random = np.random.default_rng(0)
    sources = random.standard_normal((rows, _SOURCES_OF_VARIANCE), np.float32)
    strengths = np.arange(1, _SOURCES_OF_VARIANCE + 1, dtype=np.float32) ** -0.5
    mixing = random.standard_normal((_SOURCES_OF_VARIANCE, width), np.float32)
    features = sources * strengths @ mixing + random.random((rows, width), np.float32)
    return features, sources + random.standard_normal(sources.shape)


def _probe_usage(rows: int, width: int, sites: int, target: Target, learner: Learner | None) -> Usage:
    """Measure one probe, with the search for its penalty, on simulated features and labels."""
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


def voxels_usage(scans: Scans, config: Config) -> Usage:
    """Measure the features of `raw` for one split, with the Gram matrix."""

    def trial(count: int) -> Usage:
        voxels = Voxels(scans.take(np.arange(count)), config)
        return measure(partial(voxels.features, _training_on_all(count, sites=1)))

    trend = grow(trial, 8, len(scans))
    unmeasured_products = len(scans) * (len(scans) - max(trend.tried)) * math.prod(scans.shape)
    square = np.ones((1000, 1000))
    seconds_a_product = min(measure(lambda: square @ square.T).seconds for _ in range(3)) / 1000**3
    matrices = (scans.shape[0] + 4) * len(scans) ** 2 * square.itemsize
    seconds = trend.seconds(len(scans)) + unmeasured_products * seconds_a_product
    return Usage(seconds, trend.largest.memory + matrices)


def seconds_a_panel() -> float:
    """Time one panel of a figure in the report."""
    from medkdu.reports.figures import canvas, encoder_plots

    losses = {(title, "loss"): {"fit": {1.0: 2.0, 2.0: 1.0}} for title in ("first", "second")}

    def draw() -> None:
        with canvas.styled(canvas.FOR_A_COLUMN):
            figure = encoder_plots.training(losses)
            for kind in ("svg", "pdf"):
                canvas.saved(figure, kind, dpi=100)

    return min(measure(draw).seconds for _ in range(2)) / len(losses)


class Timings:
    """Runs each trial once, for all the stages whose work is of one kind."""

    def __init__(self) -> None:
        self._networks: dict[str, NetworkTimings] = {}
        self._probes: dict[tuple[object, ...], Usage] = {}

    def of(self, pretraining: Pretraining) -> NetworkTimings:
        """Return the trials of these networks. Candidates that differ only in their numbers, such as σ, share them."""
        config = pretraining.config
        work = [config.method, config.model, config.image, config.augment, config.prior.kind]
        work += [config.prior.model, config.prior.size]
        work += [config.train.batch_size, config.train.views, bool(config.train.epochs)]
        return self._networks.setdefault(repr(work), NetworkTimings(pretraining))

    def probe(self, rows: int, width: int, sites: int, target: Target, learner: Learner | None) -> Usage:
        key = (rows, width, len(target.classes), learner is None)
        if key not in self._probes:
            self._probes[key] = _probe_usage(rows, width, sites, target, learner)
        return self._probes[key]
