"""Runs a network over a cohort's scans, to get their features."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.console import progress
from medkdu.data.scans import Scans
from medkdu.errors import TrainingError
from medkdu.recipe.training_keys import Train
from medkdu.training import distributed
from medkdu.training.hardware import Hardware, choose_hardware
from medkdu.training.memory import reusing_memory

_VOXELS_AT_ONCE = 2**22


def embed(
    module: nn.Module,
    scans: Scans,
    settings: Train,
    title: str,
    view: Callable[[list[int]], Tensor] | None = None,
    is_a_prior: bool = False,
) -> np.ndarray:
    """Return one row for each scan, in eval mode and fp32, so that a row depends on its own scan alone.

    `view` gives the images of some rows, if they are to be augmented. A prior's batch norm is not folded: a training
    would grow the change in its rounding into another encoder, and a stored run would no longer resume to its own.
    """
    hardware = choose_hardware(settings.model_copy(update={"precision": "fp32"}))
    hardware.place(module.eval())
    faster = nullcontext() if is_a_prior else hardware.inference(module)
    with progress(title, len(_own_batches(scans))) as advance, reusing_memory(), faster:
        features = features_of(module, scans, hardware, view, partial(advance, ""))
    if not np.isfinite(features).all():
        raise TrainingError(f"{title}: the features are not finite. Lower the learning rate, with a new --out.")
    return features


@torch.no_grad()
def features_of(
    module: nn.Module,
    scans: Scans,
    hardware: Hardware,
    view: Callable[[list[int]], Tensor] | None = None,
    after_batch: Callable[[], object] = lambda: None,
) -> np.ndarray:
    """Return what a module that lies on this hardware already gives for each scan. Every process calls this."""
    parts = []
    for rows in _own_batches(scans):
        images = view(rows.tolist()).to(hardware.device) if view else scans.plain(rows.numpy(), hardware.device)
        with hardware.autocast():
            parts.append(module(images).float().cpu())
        after_batch()
    return distributed.all_gather_batches(parts).numpy()


def _own_batches(scans: Scans) -> tuple[Tensor, ...]:
    batch_size = min(256, max(1, _VOXELS_AT_ONCE // scans[0].numel()))
    batches = torch.arange(len(scans)).split(batch_size)
    return batches[distributed.local_shard(len(batches))]
