"""The costs of a study's probes, saved model and report."""

from collections.abc import Iterator

import numpy as np

from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import (
    BEST,
    DEMOGRAPHICS,
    FEATURES,
    INITIAL,
    PRIOR,
    RANDOM,
    RAW,
    REGIONS,
    SELECTED,
    ModelId,
    Variant,
)
from medkdu.networks.maps import occlusion_passes
from medkdu.study.evaluate import fine_tuning_name
from medkdu.study.folder import RunFolder
from medkdu.study.forecast import probes
from medkdu.study.forecast.networks import NetworkTrials
from medkdu.study.forecast.trials import BYTES_A_FEATURE, Cost, Usage
from medkdu.study.labels import ALL_LABELS, Draw, label_draws
from medkdu.study.lineup import lineup_of, single_models
from medkdu.study.mean_maps import scans_to_map
from medkdu.study.plan import Plan
from medkdu.study.probing import learner_of
from medkdu.study.raw import Pixels
from medkdu.study.robustness import rows_for_site_probes
from medkdu.study.splits import Split

_STAGE = "Probes"
_PANELS_OF_A_REPORT = 8
_PANELS_OF_A_TARGET = 9
_BYTES_A_PANEL = 100_000


class EvaluationCosts:
    """`trials` is None for a study without images."""

    def __init__(self, plan: Plan, run: RunFolder, trials: NetworkTrials | None) -> None:
        self.plan = plan
        self.run = run
        self.trials = trials
        self.lineup = lineup_of(plan)
        self.splits = [plan.split(fold) for fold in np.unique(plan.units.folds).tolist()]
        self.usual_rows = int(np.mean([split.train.sum() for split in self.splits]))
        self._probes: dict[tuple[object, ...], Usage] = {}

    def __iter__(self) -> Iterator[Cost]:
        plan, lineup = self.plan, self.lineup
        models = single_models(plan)
        draws = label_draws(plan.config.eval)
        if RAW in models and plan.config.traits.is_volume:
            yield self._voxels()
        for split in self.splits:
            for model in models:
                for draw in draws:
                    yield from self._probing(model, split, draw, is_judged=model in lineup.judged)
            yield from self._fine_tunings(split, draws)
        yield from self._site_probes([model for model in models if model in (plan.model, INITIAL, RANDOM)])
        if lineup.contenders and plan.design.protocol != "split":
            for model in lineup.leaves(BEST):
                yield from self._probing(model, plan.final_split(), ALL_LABELS, is_judged=model in lineup.judged)
        # Which contender wins is not known yet.
        leaves = lineup.leaves(plan.model if lineup.contenders else lineup.saved.with_variant(None))
        for model in leaves:
            yield from self._probing(model, plan.final_split(), ALL_LABELS, is_judged=len(leaves) > 1)
        if lineup.saved.variant == Variant.FINETUNED:
            yield from self._fine_tunings(plan.final_split(), [ALL_LABELS])
        yield from self._report(leaves)

    def _probing(self, model: ModelId, split: Split, draw: Draw, is_judged: bool) -> Iterator[Cost]:
        plan = self.plan
        # In units of a usual fold's probe.
        fits = split.train.sum() / self.usual_rows
        if is_judged or model == SELECTED:
            fits += sum(inner.train.sum() for inner in split.for_weighing()) / self.usual_rows
        if model == SELECTED:
            settings = plan.config.eval
            fits *= len(plan.candidates) + (settings.finalists if settings.trial_epochs else 0)
        rows = min(self.usual_rows, _labelled_rows(draw, self.usual_rows))
        width = self._width(model)
        features = len(plan.scans) * width * BYTES_A_FEATURE
        for target in plan.targets:
            if model == PRIOR and target.name in plan.supervised:
                continue
            usage = self._probe(max(rows, 10), width, target, is_linear=model in (RAW, DEMOGRAPHICS))
            stored = (2 + max(1, len(target.classes))) * width * np.float64().nbytes if draw.number == 0 else 0
            yield Cost(_STAGE, fits * usage.seconds, features + usage.memory, stored)

    def _probe(self, rows: int, width: int, target: Target, is_linear: bool) -> Usage:
        learner = None if is_linear else learner_of(self.plan.config.eval)
        key = (rows, width, len(target.classes), learner is None)
        if key not in self._probes:
            sites = len(np.unique(self.plan.cohort.sites[self.splits[0].train]))
            self._probes[key] = probes.probe_usage(rows, width, sites, target, learner)
        return self._probes[key]

    def _width(self, model: ModelId) -> int:
        plan, trials = self.plan, self.trials
        if model == DEMOGRAPHICS:
            return max(1, len(plan.covariates.columns))
        if model == FEATURES or trials is None:
            return len(plan.columns.features.columns)
        if model == REGIONS and plan.regions is not None:
            return plan.regions.shape[1]
        if model == RAW:
            first = plan.scans.take(np.arange(1))
            return self.usual_rows if plan.config.traits.is_volume else Pixels(first).features(self.splits[0]).shape[1]
        if model == PRIOR and plan.prior:
            encoding = trials.prior_encoding
            width = encoding.width if encoding else len(plan.prior.source.given(plan.cohort).columns)
            dim = plan.config.prior.dim
            return min(width or dim, dim) if plan.config.prior.whiten else width or dim
        return (trials.untrained_embedding if model in (RANDOM, INITIAL) else trials.embedding).width

    def _voxels(self) -> Cost:
        """Standardised voxels need a Gram matrix for each split, and two or three for the saved model."""
        usage = probes.voxels_usage(self.plan)
        saves_them = RAW in self.lineup.leaves(self.lineup.saved)
        count = len(self.splits) + 2 * saves_them if self.plan.config.eval.standardise_raw else 1
        return Cost(_STAGE, count * usage.seconds, usage.memory)

    def _fine_tunings(self, split: Split, draws: list[Draw]) -> Iterator[Cost]:
        """With classes, a training on most of the scans comes first, to calibrate by."""
        plan, settings = self.plan, self.plan.config.eval
        if not (self.trials and settings.finetune_epochs):
            return
        pace = self.trials.fine_tuning
        for draw in draws:
            rows = _labelled_rows(draw, split.train.sum())
            name = "finetune-all" if split.fold < 0 else fine_tuning_name(split, draw)
            trainings = {f"{name}-calibration": round(0.8 * rows)} if any(x.classes for x in plan.targets) else {}
            for folder, count in (trainings | {name: rows}).items():
                checkpoints = self.run.fit(plan.fit_of(split.fold).name) / folder
                seconds = pace.seconds(count, settings.finetune_epochs)
                yield Cost("Fine-tuning", seconds, pace.memory, pace.disk, checkpoints)

    def _site_probes(self, models: list[ModelId]) -> Iterator[Cost]:
        plan = self.plan
        sites = len(np.unique(plan.cohort.sites))
        if sites < 2:
            return
        usage = probes.site_probe_usage(len(rows_for_site_probes(plan)), self._width(plan.model), sites)
        count = max(1, sum(bool(fit.folds) for fit in plan.fits)) + len(models) - 1
        if plan.config.eval.harmonise != "none":
            count = len(self.splits) * len(models) * (1 + plan.config.eval.adapt)
        yield Cost(_STAGE, count * usage.seconds, usage.memory)

    def _report(self, leaves: list[ModelId]) -> Iterator[Cost]:
        plan = self.plan
        panels = _PANELS_OF_A_REPORT + _PANELS_OF_A_TARGET * len(plan.targets)
        yield Cost("Report", panels * probes.seconds_a_panel(), disk=panels * _BYTES_A_PANEL)
        if self.trials:
            networks = sum(model in (plan.model, SELECTED, INITIAL, RANDOM) for model in leaves)
            passes = networks * scans_to_map(plan) * occlusion_passes(plan.config.image.shape)
            trend = self.trials.embedding.trend
            yield Cost("Report", trend.seconds(passes), trend.largest.memory)


def _labelled_rows(draw: Draw, training_rows: int) -> int:
    is_count = draw.budget > 1
    return round(draw.budget if is_count else draw.budget * training_rows)
