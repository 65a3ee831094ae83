"""Fine-tunes a pretrained encoder on the labels, starting from its linear probes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from medkdu.evaluation.probes import Probe
from medkdu.methods.supervised import FineTuned
from medkdu.models.heads import Head
from medkdu.study.plan import Plan
from medkdu.training import loop
from medkdu.training.batches import Batches


def head_of(probe: Probe) -> Head:
    return Head(probe.mean, probe.scale, probe.weight, probe.bias)


def fine_tune(plan: Plan, network: nn.Module, probes: list[Probe], rows: np.ndarray, folder: Path) -> list[Probe]:
    """Changes `network` in place, on the scans in the mask `rows`, and returns the probes that go with it."""
    config, rows = plan.config, rows & np.any([target.known for target in plan.targets], axis=0)
    labels = np.column_stack([target.values[rows] for target in plan.targets])
    heads = list(map(head_of, probes))
    changes = {"epochs": config.eval.finetune_epochs, "lr": config.eval.finetune_lr, "optimizer": "adamw"}
    changes |= {"schedule": "cosine", "warmup_epochs": min(1, config.eval.finetune_epochs - 1)}
    settings = config.train.model_copy(update=changes)
    batches = Batches(plan.scans.take(rows), settings.batch_size, config.seed, 1, plan.augmentation)
    objective = FineTuned(network, heads, np.nanstd(labels, axis=0).tolist())
    loop.train(objective, batches, settings, folder, torch.from_numpy(labels))
    return [
        replace(probe, weight=head.weight.numpy(force=True), bias=head.bias.numpy(force=True))
        for probe, head in zip(probes, heads, strict=True)
    ]
