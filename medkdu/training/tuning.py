"""Before a long training: which patches lose on this machine, and whether `torch.compile` pays.

The timings are kept beside the prepared scans. So every fold, and every repeat of a run, makes the same choices, and
rounds alike.
"""

import copy
import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from medkdu.console import log, say
from medkdu.data.cache import cache_key, cached_arrays
from medkdu.networks.patches import PATCHES
from medkdu.recipe.training_keys import Train
from medkdu.seeds import seeded_on
from medkdu.training import distributed
from medkdu.training.batches import Batches
from medkdu.training.hardware import Hardware, device_name
from medkdu.training.memory import activation_budget, bytes_per_sample, reusing_memory
from medkdu.training.objectives import Objective

# A training is long if it takes so many values, and so many passes of a trial's size. Trials take 48 passes at most.
_VALUES_IN_A_LONG_TRAINING = 10**8
_PASSES_IN_A_LONG_TRAINING = 1000
# Compiling can take several minutes, once for the trial and once for each fold.
_SECONDS_WORTH_COMPILING = 2 * 3600
_ROUNDS = 3
# A smaller gain cannot be told from the noise of a shared machine.
_CLEAR_GAIN = 1.03
# A trial that grew with the free memory would not find its timings again.
_MOST_BYTES_IN_A_TRIAL = {"cpu": 2**31, "cuda": 2**33}


def tune(objective: Objective, batches: Batches, settings: Train, hardware: Hardware) -> tuple[Hardware, bool]:
    """Return the hardware without the patches that lose on it, and whether to compile. Every process calls this."""
    compiles = settings.compile not in (False, "auto")
    batch_size = min(batches.batch_size, len(batches.scans))
    share = math.ceil(batch_size / distributed.world_size())
    samples = settings.epochs * batches.steps * share
    values = samples * batches.views * math.prod(batches.scans.shape)
    is_short = values < _VALUES_IN_A_LONG_TRAINING or samples < 2 * _PASSES_IN_A_LONG_TRAINING
    if is_short or hardware.device.type not in _MOST_BYTES_IN_A_TRIAL:
        return hardware, compiles

    slow_patches: tuple[str, ...] = ()
    if distributed.is_main_process():
        # A trial is of one process, and so says nothing of a compiled SyncBatchNorm.
        may_compile = settings.compile == "auto" and distributed.world_size() == 1
        chunk = min(share, settings.micro_batch) if isinstance(settings.micro_batch, int) else share
        with distributed.single_process(), reusing_memory(), seeded_on(hardware.device, "tuning"):
            trials = _Trials(objective, batches, chunk, hardware)
            passes = samples / len(trials.views)
            if passes >= _PASSES_IN_A_LONG_TRAINING:
                slow_patches = trials.slow_patches()
                compiles = compiles or (may_compile and trials.compiling_pays(passes, slow_patches))
    slow_patches = tuple(name for name in PATCHES if distributed.broadcast(name in slow_patches))
    return replace(hardware, slow_patches=slow_patches), compiles


def compile_encoder(objective: Objective, mode: str | None = None) -> None:
    """Compile the costly half of an objective, once for each size of chunk. torch can fail on sizes left open."""
    torch.compiler.reset()  # or after a few folds it would stop compiling, and say nothing
    objective.encode = torch.compile(objective.encode, mode=mode, dynamic=False)  # type: ignore[method-assign]


class _Trials:
    """Times forward and backward passes of copies of an objective, on part of a chunk."""

    def __init__(self, objective: Objective, batches: Batches, chunk: int, hardware: Hardware) -> None:
        self.objective = objective
        self.chunk = chunk
        self.hardware = hardware
        patched = copy.deepcopy(objective)
        self.patches = hardware.place(patched)
        two_samples = batches.draw(0, [0, len(batches.scans) - 1]).to(hardware.device)
        room = min(_MOST_BYTES_IN_A_TRIAL[hardware.device.type], activation_budget(hardware.device))
        fitting = room / bytes_per_sample(patched, two_samples, hardware)
        self.views = batches.draw(0, list(range(min(chunk, max(2, int(fitting)))))).to(hardware.device)

        machine = [device_name(hardware.device), torch.get_num_threads(), torch.__version__, hardware.precision]
        weights = [(name, each.shape, each.requires_grad) for name, each in objective.named_parameters()]
        self.key = cache_key(machine, type(objective).__name__, weights, self.patches, self.views.shape)
        self.cache = Path(batches.scans.files[0]).parent / "timings"

    def slow_patches(self) -> tuple[str, ...]:
        """Return the patches without which a pass is clearly faster, each timed without those before it."""
        slow: tuple[str, ...] = ()
        for name in self.patches:
            timings = cached_arrays(self.cache, cache_key(self.key, slow, name), partial(self._without, name, slow))
            has_room = timings["more_memory"] < _CLEAR_GAIN or self._fits(float(timings["sample_bytes"]))
            if has_room and _is_clearly_faster(timings["seconds"]):
                log(f"  The patch {name} is slower than torch's own layers here, and is left out")
                slow = (*slow, name)
        return slow

    def compiling_pays(self, passes: float, slow: tuple[str, ...]) -> bool:
        """Say whether a training of so many passes is long enough to try compiling, and is clearly faster with it."""
        key = cache_key(self.key, slow)
        seconds = cached_arrays(self.cache, key, lambda: {"seconds": self._race(self._copy(slow))})["seconds"]
        if passes * np.median(seconds) < _SECONDS_WORTH_COMPILING:
            return False
        timings = cached_arrays(self.cache, cache_key(key, "compiled"), partial(self._compiled, slow))
        pays = _is_clearly_faster(timings["seconds"])
        log(f"  torch.compile {'is used' if pays else 'is not used'}")
        return pays

    def _fits(self, sample_bytes: float) -> bool:
        return self.chunk * sample_bytes <= activation_budget(self.hardware.device)

    def _without(self, name: str, slow: tuple[str, ...]) -> dict[str, np.ndarray]:
        sides = self._copy(slow), self._copy((*slow, name))
        patched_bytes, plain_bytes = (bytes_per_sample(side, self.views, self.hardware) for side in sides)
        return {
            "seconds": self._race(*sides),
            "sample_bytes": np.array(plain_bytes),
            "more_memory": np.array(plain_bytes / patched_bytes),
        }

    def _compiled(self, slow: tuple[str, ...]) -> dict[str, np.ndarray]:
        say("Trying torch.compile, which can take a few minutes")
        eager, compiled = self._copy(slow), self._copy(slow)
        try:
            compile_encoder(compiled)
            return {"seconds": self._race(eager, compiled)}
        except Exception as error:  # there is no compiler, or it cannot take this network
            log(f"  torch.compile fails here: {error}")
            return {"seconds": np.array([[1.0, np.inf]])}

    def _copy(self, without: tuple[str, ...]) -> Objective:
        objective = copy.deepcopy(self.objective)
        replace(self.hardware, slow_patches=without).place(objective)
        return objective

    def _race(self, *sides: Objective) -> np.ndarray:
        """Return (rounds, sides) seconds. The sides take turns, so that a slow moment of the machine falls on all."""
        rounds = [[self._seconds(side) for side in sides] for _ in range(1 + _ROUNDS)]
        return np.array(rounds[1:])

    def _seconds(self, objective: Objective) -> float:
        started = time.perf_counter()
        with self.hardware.autocast():
            loss = objective.encode(self.views).float().square().mean()
        if loss.requires_grad:  # not so where the whole encoder is frozen
            loss.backward()
        loss.item()  # which waits for the device
        return time.perf_counter() - started


def _is_clearly_faster(seconds: np.ndarray) -> bool:
    """Say whether the second side won every round, and by a clear margin in the median."""
    gains = seconds[:, 0] / seconds[:, 1]
    return bool(gains.min() > 1 and np.median(gains) > _CLEAR_GAIN)
