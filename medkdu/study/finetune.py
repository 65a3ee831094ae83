"""Fine-tunes a pretrained encoder on the labels, starting from its linear probes."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from medkdu.evaluation.probes import Probe, Trial, calibrate
from medkdu.methods.supervised import FineTuned
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.training import Train
from medkdu.study.plan import LabelledScans, TrainingPlan
from medkdu.study.probing import fit_on, head_of
from medkdu.study.splits import Split
from medkdu.study.start import freeze_early_layers
from medkdu.training import embedding, loop
from medkdu.training.batches import Batches


def fine_tune(
    labelled: LabelledScans,
    training: TrainingPlan,
    network: nn.Module,
    features: np.ndarray,
    probes: list[Probe],
    split: Split,
    folder: Path,
) -> list[Probe]:
    """Change `network` in place, on the split's training rows, and return the calibrated probes that go with it.

    Args:
        features: What `network` gives every scan of the cohort before it is changed.
        probes: Each target's probe on those features.
    """
    split = split.only(labelled.has_a_label)
    freeze_early_layers(network, training.config)
    trial_folder = folder.with_name(f"{folder.name}-calibration")
    trials = _trials(labelled, training, deepcopy(network), features, split, trial_folder)
    tuned = _train(labelled, training, network, probes, split.train, folder)
    for number, trial in trials.items():
        target = labelled.targets[number]
        known = split.train & target.known
        tuned[number] = calibrate(tuned[number], [trial], target.values[known], split.sites[known], target.metrics[0])
    return tuned


def _trials(
    labelled: LabelledScans,
    training: TrainingPlan,
    network: nn.Module,
    features: np.ndarray,
    split: Split,
    folder: Path,
) -> dict[int, Trial]:
    """Fine-tune once without an inner fold, since a network is too sure of the scans that it was trained on.

    Return a trial for each target with classes, by its number. Where too few labels would be left, there is none.
    """
    config, targets = training.config, labelled.targets
    inner = split.inner()[0]
    can_be_fitted = all(len(np.unique(target.values[inner.train & target.known])) > 1 for target in targets)
    if not can_be_fitted or not any(target.classes for target in targets):
        return {}
    first = [fit_on(inner, target, features, config.eval.standardise) for target in targets]
    probes = _train(labelled, training, network, first, inner.train, folder)
    held = inner.held_out
    embedded = embedding.embed(network, labelled.scans.take(held), config.train, f"Embedding with {folder.name}")
    return {
        number: Trial(probes[number], held[split.train & target.known], embedded[target.known[held]])
        for number, target in enumerate(targets)
        if target.classes
    }


def _train(
    labelled: LabelledScans,
    training: TrainingPlan,
    network: nn.Module,
    probes: list[Probe],
    rows: np.ndarray,
    folder: Path,
) -> list[Probe]:
    settings = _settings(training.config)
    labels = np.column_stack([target.values[rows] for target in labelled.targets])
    heads = [head_of(probe) for probe in probes]
    batches = Batches(labelled.scans.take(rows), settings.batch_size, training.config.seed, 1, training.augmentation)
    objective = FineTuned(network, heads, np.nanstd(labels, axis=0).tolist())
    loop.train(objective, batches, settings, folder, torch.from_numpy(labels))
    return [
        replace(probe, weight=head.weight.numpy(force=True), bias=head.bias.numpy(force=True))
        for probe, head in zip(probes, heads, strict=True)
    ]


def _settings(config: Config) -> Train:
    epochs = config.eval.finetune_epochs
    changes = {
        "epochs": epochs,
        "lr": config.eval.finetune_lr,
        "optimizer": "adamw",
        "schedule": "cosine",
        "warmup_epochs": min(1, epochs - 1),
        "momentum": config.train.momentum or 0.9,  # plain SGD's 0 would become AdamW's β₁
    }
    return config.train.model_copy(update=changes)
