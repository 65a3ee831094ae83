"""A learned prior is computed once, and then serves every run with the same images and settings."""

import shutil
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from medkdu.console import say
from medkdu.data.cache import cache_folder, digest, if_writable
from medkdu.data.scans import Scans
from medkdu.files import atomic_folder, is_whole, read_tensors, write_bytes, write_tensors
from medkdu.priors import Prior
from medkdu.priors.base import LearnedPrior, training_inputs, training_settings
from medkdu.study.plan import PriorPlan
from medkdu.training import distributed
from medkdu.training.hardware import choose_hardware

_VALUES = "values.safetensors"


def prior_values(
    prior: PriorPlan, train: Scans, scored: Scans, folder: Path
) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Return the unrefined values of `train`, and those of `scored` if the prior covers it. For the leader alone."""
    source = prior.source
    home = _home(source, train, scored) if isinstance(source, LearnedPrior) else None
    is_cached = home is not None and distributed.agree(distributed.leads() and _is_kept(home))
    if not distributed.leads() and (is_cached or not source.trained):
        return None
    if home and is_cached:
        say(f"Reusing the {source.folder_name} prior for {folder.parent.name}, from an earlier run.")
        for path in set(home.iterdir()) - {home / _VALUES}:
            write_bytes(folder / path.name, path.read_bytes())
        values = read_tensors(home / _VALUES)[0]
        return values["train"], values["scored"]

    with nullcontext() if source.trained else distributed.alone():
        transform = source.fit(train, folder, prior.modality)
        of_train = transform(train)
        of_scored = None if source.lacks(scored.cohort) else transform(scored)
    if not distributed.leads():
        return None
    if home and of_scored is not None:
        with if_writable(cache_folder(source.config)), atomic_folder(home) as scratch:
            if folder.exists():
                shutil.copytree(folder, scratch, dirs_exist_ok=True)
            write_tensors(scratch / _VALUES, {"train": of_train, "scored": of_scored}, {})
    return of_train, of_scored


def _is_kept(home: Path) -> bool:
    """Return whether the cache holds a prior whole. A damaged one is deleted, to be computed again."""
    if not home.exists():
        return False
    if all(map(is_whole, {home / _VALUES, *home.iterdir()})):
        return True
    say(f"{home} is damaged, so the prior is computed again.", style="yellow")
    shutil.rmtree(home, ignore_errors=True)
    return False


def _home(prior: Prior, train: Scans, scored: Scans) -> Path:
    """The cache serves runs that did not ask for it, so it gives only what this machine would compute."""
    config = prior.config
    parts: list[object] = [version("medkdu"), torch.__version__, training_inputs(config, prior.trained)]
    if prior.trained:
        hardware = choose_hardware(training_settings(config, lr=1))
        parts += [distributed.size(), hardware.device.type, hardware.precision]
    for scans in (train, scored):
        parts += [scans.keys, scans.digests]
    return cache_folder(config) / "priors" / digest(*parts)[:32]
