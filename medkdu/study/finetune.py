"""Fine-tunes a pretrained encoder on the labels, starting from its linear probes."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from medkdu.evaluation.feature_source import fit_on
from medkdu.evaluation.model_ids import budget_suffix
from medkdu.evaluation.probes import Probe, Trial, calibrate
from medkdu.evaluation.splits import Draw, Split
from medkdu.methods.supervised import FineTuned
from medkdu.model.predictor import head_of
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import Train
from medkdu.study.initial_weights import freeze_early_layers
from medkdu.study.pretraining import Pretraining
from medkdu.training import embedding, loop
from medkdu.training.batches import Batches


def fine_tuning_name(split: Split, draw: Draw) -> str:
    """Return the name of the folder that holds a fine-tuning's checkpoints."""
    if split.fold < 0:
        return f"finetune-all{budget_suffix(draw.budget)}"
    return f"finetune-fold-{split.fold}{budget_suffix(draw.budget)}-draw-{draw.number}"


def fine_tune(
    pretraining: Pretraining,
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
    split = split.only(np.any([target.known for target in pretraining.targets], axis=0))
    freeze_early_layers(network, pretraining.config)
    trial_folder = folder.with_name(f"{folder.name}-calibration")
    trials = _trials(pretraining, deepcopy(network), features, split, trial_folder)
    tuned = _train(pretraining, network, probes, split.train, folder)
    for number, trial in trials.items():
        target = pretraining.targets[number]
        known = split.train & target.known
        tuned[number] = calibrate(tuned[number], [trial], target.values[known], split.sites[known], target.metrics[0])
    return tuned


def _trials(
    pretraining: Pretraining,
    network: nn.Module,
    features: np.ndarray,
    split: Split,
    folder: Path,
) -> dict[int, Trial]:
    """Fine-tune once without an inner fold, since a network is too sure of the scans that it was trained on.

    Return a trial for each target with classes, by its number. Where too few labels would be left, there is none.
    """
    config, targets = pretraining.config, pretraining.targets
    inner = split.inner()[0]
    can_be_fitted = all(map(inner.can_fit, targets))
    if not can_be_fitted or not any(target.classes for target in targets):
        return {}
    first = [fit_on(inner, target, features, config.eval.standardise) for target in targets]
    probes = _train(pretraining, network, first, inner.train, folder)
    held = inner.held_out
    embedded = embedding.embed(network, pretraining.scans.take(held), config.train, f"Embedding with {folder.name}")
    return {
        number: Trial(probes[number], held[split.train & target.known], embedded[target.known[held]])
        for number, target in enumerate(targets)
        if target.classes
    }


def _train(
    pretraining: Pretraining,
    network: nn.Module,
    probes: list[Probe],
    rows: np.ndarray,
    folder: Path,
) -> list[Probe]:
    settings = _settings(pretraining.config)
    labels = np.column_stack([target.values[rows] for target in pretraining.targets])
    heads = [head_of(probe) for probe in probes]
    batches = Batches(
        pretraining.scans.take(rows), settings.batch_size, pretraining.config.seed, 1, pretraining.augmentation
    )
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
