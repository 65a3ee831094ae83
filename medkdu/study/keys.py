"""What makes two things the same: the key of each stage's output, and the fingerprint of a whole run's data.

A key is a digest of all that decides an output, so that runs, fits and candidates can share it. Runs store their keys
and fingerprint, and a change to how those are made keeps earlier runs from being reused or resumed.
"""

from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from medkdu import plugins
from medkdu.cohort.folds import Design
from medkdu.data.cache import cache_folder, cache_key, digest
from medkdu.data.scans import Scans
from medkdu.evaluation.model_ids import INITIAL, ModelId
from medkdu.evaluation.scores import SCORING
from medkdu.images.mri.regional_volumes import Atlas
from medkdu.priors import Prior
from medkdu.priors.base import LearnedPrior, training_inputs, training_settings
from medkdu.priors.refine import nuisance_variables
from medkdu.recipe.schema import FREE_TRAIN, Config, own_parts
from medkdu.runs.folder import (
    EMBEDDING,
    ENCODER,
    KERNEL,
    PRIOR_OF_SCORED_SCANS,
    PRIOR_OF_TRAINING_SCANS,
    VIEWS,
    Fingerprint,
    RunFolder,
)
from medkdu.runs.store import Output
from medkdu.study.fits import Fit
from medkdu.study.initial_weights import InitialWeights
from medkdu.study.kernel_trials import judges_of_trials
from medkdu.study.pretraining import Pretraining
from medkdu.study.prior import StudyPrior
from medkdu.study.study import Study
from medkdu.training import distributed
from medkdu.training.hardware import choose_hardware


class _PriorKeys(NamedTuple):
    """The keys of what a prior learns, of the values that it gives the training scans, and of the files with those."""

    learned: str
    values: str
    stored: str


class FitOutputs:
    """The outputs of one fit's stages, each with its key."""

    def __init__(self, pretraining: Pretraining, fit: Fit, run: RunFolder) -> None:
        self._pretraining = pretraining
        self._fit = fit
        self._output = partial(Output, run, fit.name)
        self._prior = _prior_keys(pretraining.prior, fit, pretraining.scans) if pretraining.prior else None
        self._used_prior = self._prior if pretraining.uses_prior else None
        config, method = pretraining.config, pretraining.method
        training: dict[str, object] = {
            "recipe": method.training_inputs(config),
            "start": pretraining.start and pretraining.start.digest,
            "images": _images(fit.train),
            "prior": self._used_prior and self._used_prior.values,
            "sites": digest(fit.train.cohort.sites) if config.train.pair_sites else None,
            "labels": [pretraining.classes, digest(fit.labels)] if method.needs_labels else None,
        }
        if judges := judges_of_trials(pretraining, fit):
            labels = digest(*(target.values for target in judges.targets), judges.scans.cohort.sites)
            # The trials are a part of the training's length, and their features are read as the probes' are.
            read_out = config.model.model_dump(include={"layers", "grid", "mirror"})
            training["trials"] = [_images(judges.scans), labels, config.train.epochs, read_out]
        self._checkpoints = cache_key("checkpoints", training)
        # A read-out wraps the encoder, which changes the names of its tensors.
        self._encoder = cache_key("encoder", self._checkpoints, method.epochs(config), config.model.is_plain)
        self._features = cache_key(self._encoder, _features_inputs(pretraining))

    def prior(self) -> list[Output]:
        """Return the prior's checkpoint if it is trained, and then its values."""
        assert self._pretraining.prior is not None
        assert self._prior is not None
        source, keys = self._pretraining.prior.source, self._prior
        outputs = []
        if source.trained:
            cache = _place_in_cache(source, keys.learned)
            outputs.append(self._output("prior", keys.learned, _checkpoint_files(source.folder_name), cache=cache))
        # The files of values name their data folder, which a key leaves out.
        cache = _place_in_cache(source, keys.stored, str(self._pretraining.scans.cohort.data.folder))
        files = (PRIOR_OF_SCORED_SCANS, PRIOR_OF_TRAINING_SCANS)
        return [*outputs, self._output("prior", keys.stored, files, cache=cache)]

    def kernel(self) -> Output:
        """Return the kernel that trials choose."""
        return self._output("kernel", cache_key("kernel", self._checkpoints), (KERNEL,))

    def encoder(self) -> list[Output]:
        """Return the training's checkpoint, and then the finished encoder."""
        config, method = self._pretraining.config, self._pretraining.method
        files = (KERNEL, *_checkpoint_files(method.folder_name(config)))
        return [
            self._output("checkpoint", self._checkpoints, files, method.epochs(config)),
            self._output("encoder", self._encoder, (ENCODER,)),
        ]

    def embedding(self) -> Output:
        pretraining = self._pretraining
        recorded_with_it = {
            "people": _people(self._fit.train),
            "start": _history(pretraining.start),
            "prior": self._used_prior and self._used_prior.stored,
            "targets": [target.name for target in pretraining.targets] if pretraining.method.needs_labels else None,
        }
        return self._output("embedding", cache_key(self._features, recorded_with_it), (EMBEDDING,))

    def fine_tuning(self, design: Design) -> Output:
        config, targets = self._pretraining.config, self._pretraining.targets
        inputs = {
            "labels": digest(*(each.values for each in targets), [(each.classes, each.metrics) for each in targets]),
            "folds": [design.protocol, digest(design.folds), _people(self._pretraining.scans)],
            "seed": config.seed,
            "scoring": SCORING,  # it starts from the probes
            "augment": _augmentation(config),
            "freeze": config.model.freeze,
            "train": config.train.model_dump(exclude=FREE_TRAIN, exclude_defaults=True),
            "eval": config.eval.model_dump(include={"finetune_epochs", "finetune_lr", "standardise"}),
        }
        if config.eval.probe_views:
            inputs["views"] = config.eval.probe_views
        key = cache_key("finetuned", self._features, inputs)
        return self._output("fine-tuning", key, _checkpoint_files("finetune*"))


def baseline_embedding(pretraining: Pretraining, baseline: ModelId, run: RunFolder) -> Output:
    """Return the embedding by the network of `random` or `initial`."""
    features, start = _features_inputs(pretraining), pretraining.start
    if baseline == INITIAL and start:
        key = cache_key("initial", start.digest, features, _history(start))
    else:
        key = cache_key("random", pretraining.config.seed, features)
    return Output(run, baseline.base, "embedding", key, (EMBEDDING,))


def views_of(embedding: Output, config: Config) -> Output:
    """Return the embedding of augmented views by the same network."""
    key = cache_key(embedding.key, [config.eval.probe_views, config.seed, _augmentation(config)])
    return replace(embedding, kind="views", key=key, files=(VIEWS,))


def fingerprint(study: Study) -> Fingerprint:
    """Return digests of the values that a run reads beside its recipe, whatever the paths and the order of rows."""
    studies, atlas = study.with_candidates, study.config.eval.atlas
    prior_columns = [each.prior.column_names(each.data.cohort) for each in studies if each.prior]
    code = [plugins.code_digest(name) for each in studies for name in own_parts(each.config)]
    details = {
        "the names of the features": digest(list(study.data.columns.features)),
        "the names of the prior's columns": digest(prior_columns),
        "the positions of the atlas's voxels": digest(Atlas(atlas).affine if atlas else None),
        "the modules that your own code imports": digest(code),
    }
    return Fingerprint(_data_digest(study), details)


def _data_digest(study: Study) -> str:
    config, data, prior = study.config, study.data, study.prior
    kind = config.prior.kind
    source = prior and (plugins.module_digest(kind) if plugins.is_own(kind) else prior.source.identity())
    parts: list[object] = [data.design.folds, data.covariates, source]
    for target in (*data.targets, *data.tested_targets):
        parts += [target.classes, target.values]
    who = ["id", "subject", "site"]
    if study.pretraining is None:
        parts += [data.cohort.samples[who], data.digests]
    else:
        for scans in study.pretraining.all_scans:
            parts += [scans.cohort.samples[who], scans.digests]
            if prior:
                values, *columns = prior.given(scans.cohort)
                parts += [values, nuisance_variables(scans, config.prior.remove), *columns]
    if config.eval.atlas:
        parts.append(Atlas(config.eval.atlas).labels)
    if study.start:
        parts.append(study.start.digest)
    parts += map(plugins.module_digest, own_parts(config))
    parts += [table for table in (data.columns.features, data.columns.removed, data.columns.kept) if len(table.columns)]
    if data.columns.groups is not None:
        parts += [data.columns.groups.to_frame(), data.columns.ages]
    parts += [_data_digest(candidate.study) for candidate in study.candidates]
    return digest(*parts)


def _prior_keys(prior: StudyPrior, fit: Fit, scored: Scans) -> _PriorKeys:
    source, config = prior.source, prior.source.config
    learned = cache_key("learned", training_inputs(config, source.trained), _images(fit.train))
    settings = config.prior.model_dump(exclude={"path", "supervised", "epochs", "batch_size"}, exclude_defaults=True)
    outside = sorted(source.seen(fit.train.cohort).subjects)
    values = cache_key(learned, settings, source.identity(), outside, _prior_inputs(prior, fit.train))
    stored = cache_key(values, prior.supervised, _people(fit.train), _images(scored), _prior_inputs(prior, scored))
    return _PriorKeys(learned, values, stored)


def _prior_inputs(prior: StudyPrior, scans: Scans) -> str:
    tables = [*prior.given(scans.cohort), nuisance_variables(scans, prior.source.config.prior.remove)]
    return digest(*tables, [list(map(str, table.columns)) for table in tables])


def _place_in_cache(prior: Prior, *inputs: str) -> Path | None:
    """Return where a learned prior is kept. Runs take it unasked, so it must be what this machine would compute."""
    if not isinstance(prior, LearnedPrior):
        return None
    parts: list[object] = [*inputs, version("medkdu"), torch.__version__]
    if prior.trained:
        hardware = choose_hardware(training_settings(prior.config, lr=1))
        parts += [distributed.world_size(), hardware.device.type, hardware.precision]
    return cache_folder(prior.config) / "priors" / digest(*parts)[:32]


def _features_inputs(pretraining: Pretraining) -> list[object]:
    """Return what decides the features beside a network's weights."""
    config = pretraining.config
    network = config.model.model_dump(exclude={"weights", "freeze"}, exclude_defaults=True)
    image = config.image.model_dump(exclude_defaults=True)
    return [network, plugins.code_digest(config.model.encoder), image, _images(pretraining.scans)]


def _augmentation(config: Config) -> list[object]:
    return [config.augment, [plugins.code_digest(name) for entry in config.augment for name in entry]]


def _images(scans: Scans) -> str:
    """Digest the images and their ids, which seed each scan's views."""
    return digest(scans.keys, scans.digests)


def _people(scans: Scans) -> str:
    """Digest what stored features record of whom their model has seen."""
    return digest(scans.cohort.samples[["subject", "site"]])


def _history(start: InitialWeights | None) -> str | None:
    """Digest whom weights have seen, since the same ones may come with or without that record."""
    return digest(start.seen.images, start.seen.gaps) if start else None


def _checkpoint_files(folder: str) -> tuple[str, str]:
    return f"{folder}/checkpoint.safetensors", f"{folder}/metrics.csv"
