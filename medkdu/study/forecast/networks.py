"""Trials of the stages that run a network: priors, pretraining and embedding."""

import copy
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.data.scans import Scans
from medkdu.priors.base import LearnedPrior, Transform
from medkdu.priors.pretrained import PretrainedPrior
from medkdu.recipe.schema import Config
from medkdu.study.forecast.trials import BYTES_A_FEATURE, Trend, Usage, bytes_in, grow, measure, scans_holding
from medkdu.study.plan import Fit, Plan
from medkdu.study.start import initial_network
from medkdu.training import loop
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import read_log
from medkdu.training.embedding import embed
from medkdu.training.objectives import Objective

_VALUES_IN_A_FIRST_TRIAL = 2**17
_VALUES_IN_A_LARGE_SCAN = 2**19
# A batch in several chunks takes a second forward pass, beside a forward and a backward one that costs two.
_COST_OF_CHUNKS = 4 / 3
_PRIOR_WIDTH = 64
_SHORTEST_LOGGED = 0.005


@dataclass(frozen=True)
class Pace:
    """Of a training. `disk` is that of its checkpoints, and `trained` what its last trial returned."""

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
class Encoding:
    """Of a pass that gives each scan `width` features."""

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


class NetworkTrials:
    """Each trial is run when its result is first needed, on the scans of the plan's last fit."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.fit: Fit = plan.fits[-1]

    @cached_property
    def pretraining(self) -> Pace:
        training = self.plan.training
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
        prior = self.plan.prior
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
        training = self.plan.training

        def train(config: Config, scans: Scans, folder: Path) -> None:
            batches = Batches(scans, config.train.batch_size, config.seed, 1, training.augmentation)
            loop.train(_ShrinkFeatures(initial_network(config, training.start)), batches, config.train, folder)

        return self._pace(train, self.plan.scans, training.config.train.batch_size, is_separable=True)

    @cached_property
    def prior_encoding(self) -> Encoding | None:
        """Return None for a prior that is only read from a table or a file, or is the user's own."""
        prior = self.plan.prior
        assert prior is not None
        source = prior.source
        if isinstance(source, PretrainedPrior):
            return self._encoding(lambda scans: source.encode(scans.cohort, prior.modality), least=8)
        if not isinstance(source, LearnedPrior):
            return None
        if source.trained:
            return self._encoding(self.prior_training.trained)
        # Learning takes a sample of the scans, and so costs little beside encoding them all.
        return self._encoding(source.learn(self.fit.train.sample(2 * source.config.prior.dim), Path()))

    @cached_property
    def embedding(self) -> Encoding:
        """With the method's own network."""
        if not self.plan.training.method.vae(self.plan.config):
            return self.untrained_embedding
        return self._encoding(partial(embed, self.pretraining.trained, settings=self.plan.config.train, title=""))

    @cached_property
    def untrained_embedding(self) -> Encoding:
        network = initial_network(self.plan.config, self.plan.training.start)
        return self._encoding(partial(embed, network, settings=self.plan.config.train, title=""))

    def _encoding(self, encode: Callable[[Scans], np.ndarray], least: int | None = None) -> Encoding:
        scans = self.plan.scans
        widths = []

        def trial(count: int) -> Usage:
            some = scans.take(np.arange(count))
            return measure(lambda: widths.append(encode(some).shape[1]))

        trend = grow(trial, least or scans_holding(_VALUES_IN_A_FIRST_TRIAL, scans.shape), len(scans))
        return Encoding(trend, widths[-1])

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
                config = _for_one_batch(self.plan.config, count)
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
        views = (batch_size - max(trend.tried)) * (1 + self.plan.config.train.views) * scans.image_bytes
        return Pace(batch_size, seconds, memory + views, disks[-1], results[-1])


def _for_one_batch(config: Config, batch_size: int) -> Config:
    """Return the recipe for a trial, with a learning rate at which nothing can diverge."""
    epochs = 2 if math.prod(config.input_shape) >= _VALUES_IN_A_LARGE_SCAN else 4
    changes = {"epochs": epochs, "batch_size": batch_size, "lr": 1e-8}
    only_in_a_run = {"compile": False, "tensorboard": False, "workers": 0}
    train = config.train.model_copy(update=changes | only_in_a_run)
    return config.model_copy(update={"train": train, "prior": config.prior.model_copy(update=changes)})
