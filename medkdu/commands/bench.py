"""`medkdu bench`: times full training steps of a recipe, reading and augmenting included."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from medkdu.data.cache import prepare
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import NO_FACTS, Modality
from medkdu.data.scans import Scans
from medkdu.images.modalities import modality_named
from medkdu.methods import method_of
from medkdu.networks.encoders import check_network, random_network
from medkdu.recipe.data_keys import Data
from medkdu.recipe.schema import Config
from medkdu.runs.folder import check_cache
from medkdu.study.initial_weights import initial_network
from medkdu.study.recipe_checks import require_images
from medkdu.training import distributed
from medkdu.training.checkpoints import TrainState
from medkdu.training.hardware import Hardware, device_name
from medkdu.training.memory import reusing_memory
from medkdu.training.stepper import Stepper


def bench(config: Config, steps: int, warmup: int, after_step: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """Return the speed of training on the recipe's images, or on noise if it names none. The prior is always noise."""
    require_images(config, "bench")
    method = method_of(config)
    method.check_recipe(config)
    check_network(config)
    modality = modality_named(config.modality)
    with tempfile.TemporaryDirectory() as scratch, reusing_memory():
        with distributed.main_process_first():
            scans = _images(config, modality) if config.data.given else _noise(config, Path(scratch))
        batches = method.batches(scans, config, modality.augmentation(config))
        guidance = None
        if method.needs_prior or method.needs_labels:
            guidance = torch.randn(len(scans), 1 if method.needs_labels else 64, generator=torch.Generator())
        parts = method.parts(config, initial_network(config, None), sigma=8.0, classes=(0,))
        objective = method.build(replace(parts, prior=guidance))
        step = Stepper(objective, batches, config.train, guidance)
        state = TrainState()
        hardware = step.hardware
        if hardware.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(hardware.device)  # which the trials of the patches have raised
        seconds = []
        started = time.perf_counter()
        for views, rows in step.load(range(warmup + steps)):
            step(state, views, rows)
            step.monitor.read(step.scaler)  # which waits for the device
            seconds.append(time.perf_counter() - started)
            after_step()
            started = time.perf_counter()
    found = summarise(seconds[warmup:], len(rows) * batches.views)
    peak = peak_memory(hardware.device)  # before the large matrices below
    rate = matmul_rate(hardware)
    work = _encoder_flops(config) / 1e9
    return found | {
        "encoder": config.model.encoder,
        "input": list(config.input_shape),
        "batch_size": len(rows),
        "micro_batch": state.micro_batch,
        "simulated": not config.data.given or config.data.simulated,
        "peak_memory_gib": peak,
        "gflop_per_view": work,
        "matmul_gflop_per_second": rate,
        "share_of_matmul_rate": found["views_per_second"] * work / rate / distributed.world_size(),
        "precision": hardware.precision,
        "device": device_name(hardware.device),
        "patches_left_out": list(hardware.slow_patches),
        "compiled": bool(step.compile),
        "processes": distributed.world_size(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def summarise(seconds: Sequence[float], views: int) -> dict[str, Any]:
    median = statistics.median(seconds)
    spread = [views / max(seconds), views / min(seconds)]
    return {"views_per_second": views / median, "spread": spread, "seconds_per_step": list(seconds)}


def peak_memory(device: torch.device) -> float:
    """Return the most memory that this process has held on a GPU, or else on the host, in GiB."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**30
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def _encoder_flops(config: Config) -> int:
    """Count the plain encoder's operations for one view, forward and backward. Repeated passes earn nothing."""
    encoder = random_network(config).eval().to("meta")
    with FlopCounterMode(display=False) as counter:
        encoder(torch.empty(1, *config.input_shape, device="meta")).sum().backward()
    return counter.get_total_flops()


def matmul_rate(hardware: Hardware) -> float:
    """Return the best rate of several large matrix products, in GFLOP/s."""
    side, times = 2048 if hardware.device.type == "cpu" else 8192, []
    with hardware.autocast():
        matrix = torch.rand(side, side, device=hardware.device) @ torch.eye(side, device=hardware.device)
    other = matrix.clone()
    for _ in range(6):
        started = time.perf_counter()
        (matrix @ other)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times) / 1e9


def _images(config: Config, modality: Modality) -> Scans:
    check_cache(config)
    return prepare(modality.load_cohort("data", config), modality, config)


def _noise(config: Config, folder: Path) -> Scans:
    """Return one batch of random images, which lie on disk as a cache's do."""
    count, shape = config.train.batch_size, (config.colours, *config.image.stored)
    random = np.random.default_rng(0)
    path = folder / "noise"
    with path.open("wb") as file:
        for _ in range(count):
            if config.traits.is_volume:
                image = random.standard_normal(shape, np.float32)
            else:
                image = random.integers(0, 256, shape, np.uint8)
            file.write(image.data)
    cohort = Cohort("data", Data(), "noise", pd.DataFrame({"id": np.arange(count).astype(str)}), pd.DataFrame())
    offsets = np.arange(count) * image.nbytes
    facts = np.fromiter([NO_FACTS] * count, object, count)
    return Scans(cohort, np.full(count, path), offsets, offsets, shape, image.dtype.name, config.image, facts)
