"""What each stage will cost on this machine, from trials of its work at a small size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medkdu.cohort.label_draws import label_draws
from medkdu.evaluation.model_ids import INITIAL, RANDOM, RAW, REGIONS, SELECTED
from medkdu.evaluation.splits import ALL_LABELS, Draw, Split
from medkdu.model.saved import MOST_PIXELS
from medkdu.networks.saliency import occlusion_passes
from medkdu.priors.pretrained import PretrainedPrior
from medkdu.runs.folder import FitFolder, RunFolder
from medkdu.study.finetune import fine_tuning_name
from medkdu.study.fits import Fit
from medkdu.study.kernel_trials import TRIAL_LENGTH, TRIAL_SHARES, TRIALS
from medkdu.study.mean_maps import scans_to_map
from medkdu.study.pretraining import Pretraining
from medkdu.study.results import rows_for_site_probes
from medkdu.study.sources import EncoderSource, PriorSource, StudySource, TableSource, VoxelSource, sources_of
from medkdu.study.study import Study, model_choices
from medkdu.study.timings import BYTES_A_FEATURE, Timings, seconds_a_panel, site_probe_usage, voxels_usage

# Two checkpoints hold the weights and about two moments of each. The stored encoder holds the weights once more.
_WITH_THE_ENCODER = 7 / 6
_PANELS_OF_A_REPORT = 8
_PANELS_OF_A_TARGET = 9
_BYTES_A_PANEL = 100_000
_FEWEST_ROWS = 10


@dataclass(frozen=True)
class Cost:
    """The forecast of some work.

    Attributes:
        stage: Its row in the forecast's table.
        memory: Bytes beyond those that the process holds anyway.
        disk: Bytes in the run folder.
        checkpoints: For a training, its folder.
    """

    stage: str
    seconds: float
    memory: float = 0
    disk: float = 0
    checkpoints: Path | None = None


def prior_costs(pretraining: Pretraining, fit: Fit, folder: FitFolder, timings: Timings) -> Iterator[Cost]:
    assert pretraining.prior is not None
    source, config, timed = pretraining.prior.source, pretraining.config, timings.of(pretraining)
    if source.trained:
        pace = timed.prior_training
        seconds = pace.seconds(len(fit.train), config.prior.epochs or config.train.epochs)
        yield Cost("Prior", seconds, pace.memory, pace.disk, folder.path / source.folder_name)
    if timed.prior_encoding is None:
        return
    rows = encoded = len(fit.train) + len(pretraining.scans)
    if isinstance(source, PretrainedPrior):  # which encodes each cohort once, for all fits
        cohorts = [scans.cohort for scans in pretraining.all_scans] if fit is pretraining.fits[0] else []
        encoded = sum(len(cohort) for cohort in cohorts if not source.is_cached(cohort, pretraining.modality))
    usage = timed.prior_encoding.usage(encoded)
    yield Cost("Prior", usage.seconds, usage.memory, rows * timed.prior_encoding.width * BYTES_A_FEATURE)


def trial_costs(pretraining: Pretraining, fit: Fit, folder: FitFolder, judges: int, timings: Timings) -> Iterator[Cost]:
    timed = timings.of(pretraining)
    training = TRIAL_LENGTH * timed.training.seconds(len(fit.train), pretraining.config.train.epochs)
    seconds = len(TRIAL_SHARES) * (training + timed.embedding.usage(judges).seconds)
    yield Cost("Trials", seconds, timed.training.memory, checkpoints=folder.path / TRIALS)


def pretraining_costs(pretraining: Pretraining, fit: Fit, folder: FitFolder, timings: Timings) -> Iterator[Cost]:
    config, method = pretraining.config, pretraining.method
    if config.train.epochs:
        pace = timings.of(pretraining).training
        seconds = pace.seconds(len(fit.train), method.epochs(config))
        checkpoints = folder.path / method.folder_name(config)
        yield Cost("Pretraining", seconds, pace.memory, pace.disk * _WITH_THE_ENCODER, checkpoints)


def embedding_costs(pretraining: Pretraining, is_trained: bool, views: int, timings: Timings) -> Iterator[Cost]:
    timed = timings.of(pretraining)
    encoding = timed.embedding if is_trained else timed.untrained_embedding
    rows = len(pretraining.scans) * views
    usage = encoding.usage(rows)
    yield Cost("Embedding", usage.seconds, usage.memory, rows * encoding.width * BYTES_A_FEATURE)


def evaluation_costs(study: Study, run: RunFolder, timings: Timings) -> Iterator[Cost]:
    """Follow `evaluate_study`: every source in every fold, the saved model's once more, and the report."""
    data, settings, choices = study.data, study.config.eval, model_choices(study)
    sources = sources_of(study, run)
    splits = [data.split(fold) for fold in data.tested_folds]
    rows = int(np.mean([split.train.sum() for split in splits]))
    sites = len(np.unique(data.cohort.sites[splits[0].train]))
    leaves = choices.leaves(choices.saved_probes)

    def probing(source: StudySource, split: Split, draw: Draw, times: int = 1) -> Iterator[Cost]:
        fitted_rows = split.train.sum()
        if source.model in choices.judged or source.model == SELECTED:
            fitted_rows += sum(inner.train.sum() for inner in split.for_weighing())
        width = _width(source, rows, timings)
        labelled = max(min(rows, _labelled_rows(draw, rows)), _FEWEST_ROWS)
        for target in source.targets:
            usage = timings.probe(labelled, width, sites, target, source.learner)
            memory = usage.memory + len(data.cohort) * width * BYTES_A_FEATURE
            stored = (2 + max(1, len(target.classes))) * width * np.float64().nbytes if draw.number == 0 else 0
            yield Cost("Probes", times * fitted_rows / rows * usage.seconds, memory, stored)

    for split in [*splits, data.final_split()]:
        is_final = split.fold < 0
        fits_probes = not (is_final and study.saves_the_fold)
        draws = [ALL_LABELS] if is_final else label_draws(settings)
        for draw in draws:
            for source in sources:
                if fits_probes and (not is_final or source.model in leaves):
                    yield from probing(source, split, draw)
            if fits_probes and study.candidates:
                times = len(study.candidates) + (settings.finalists if settings.trial_epochs else 0)
                yield from probing(replace(sources[0], model=SELECTED), split, draw, times)
            if study.pretraining and settings.finetune_epochs and (choices.saves_fine_tuned or not is_final):
                yield from _fine_tuning_costs(study.pretraining, split, draw, run, timings)

    for source in sources:
        if isinstance(source, VoxelSource):  # standardised voxels need a Gram matrix for each split
            usage = voxels_usage(source.voxels.scans, study.config)
            count = len(splits) + 2 * (RAW in leaves) if settings.standardise_raw else 1
            yield Cost("Probes", count * usage.seconds, usage.memory)
    yield from _site_probe_costs(study, sources, _width(sources[0], rows, timings))

    if not settings.report:
        return
    panels = _PANELS_OF_A_REPORT + _PANELS_OF_A_TARGET * len(data.targets)
    yield Cost("Report", panels * seconds_a_panel(), disk=panels * _BYTES_A_PANEL)
    if study.pretraining:  # which contender wins is not known yet
        networks = 1 if choices.contenders else sum(each in (study.model, SELECTED, INITIAL, RANDOM) for each in leaves)
        passes = networks * scans_to_map(study.config) * occlusion_passes(study.config.image.shape)
        trend = timings.of(study.pretraining).embedding.trend
        yield Cost("Report", trend.seconds(passes), trend.largest.memory)


def _width(source: StudySource, rows: int, timings: Timings) -> int:
    """Return about how many features a source will give, when it is fitted on so many rows."""
    study = source.study
    if isinstance(source, TableSource):
        return max(1, len(source.table.columns))
    if isinstance(source, EncoderSource):
        timed = timings.of(source.pretraining)
        return (timed.untrained_embedding if source.baseline else timed.embedding).width
    if isinstance(source, PriorSource) and study.prior:
        encoding, settings = timings.of(source.pretraining).prior_encoding, study.config.prior
        width = encoding.width if encoding else len(study.prior.source.given(study.data.cohort).columns)
        width = width or settings.dim
        return min(width, settings.dim) if settings.whiten else width
    if source.model == REGIONS and study.regions is not None:
        return study.regions.shape[1]
    if isinstance(source, VoxelSource) or study.data.scans is None:
        return rows
    return study.data.scans.take(np.arange(1)).coarse(MOST_PIXELS).shape[1]


def _labelled_rows(draw: Draw, training_rows: int) -> int:
    is_count = draw.budget > 1
    return round(draw.budget if is_count else draw.budget * training_rows)


def _fine_tuning_costs(
    pretraining: Pretraining, split: Split, draw: Draw, run: RunFolder, timings: Timings
) -> Iterator[Cost]:
    """Yield a cost for each training. With classes, one on most of the scans comes first, to calibrate by."""
    pace = timings.of(pretraining).fine_tuning
    name, rows = fine_tuning_name(split, draw), _labelled_rows(draw, split.train.sum())
    trainings = {f"{name}-calibration": round(0.8 * rows)} if any(pretraining.classes) else {}
    for folder, count in (trainings | {name: rows}).items():
        checkpoints = run.fit(pretraining.fit_of(split.fold).name).path / folder
        seconds = pace.seconds(count, pretraining.config.eval.finetune_epochs)
        yield Cost("Fine-tuning", seconds, pace.memory, pace.disk, checkpoints)


def _site_probe_costs(study: Study, sources: Sequence[StudySource], width: int) -> Iterator[Cost]:
    cohort, settings = study.data.cohort, study.config.eval
    sites = len(np.unique(cohort.sites))
    if sites < 2:
        return
    baselines = sum(isinstance(source, EncoderSource) for source in sources[1:])
    count = max(1, sum(bool(fit.folds) for fit in study.fits)) + baselines
    if settings.harmonise != "none":
        count = len(study.data.tested_folds) * (1 + baselines) * (1 + settings.adapt)
    usage = site_probe_usage(len(rows_for_site_probes(cohort)), width, sites)
    yield Cost("Probes", count * usage.seconds, usage.memory)
