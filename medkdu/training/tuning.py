"""Before a long training: which patches lose on this machine, and whether `torch.compile` pays.

The timings are kept beside the prepared scans. So every fold, and every repeat of a run, makes the same choices, and
rounds alike.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from medkdu.console import log, say
from medkdu.data.cache import cache_key, cached_arrays, if_writable
from medkdu.networks.patches import PATCHES, SAVES_MEMORY
from medkdu.recipe.training_keys import Train
from medkdu.seeds import seeded_on
from medkdu.training import distributed
from medkdu.training.activations import activation_budget, bytes_per_sample
from medkdu.training.batches import Batches
from medkdu.training.hardware import Hardware, device_name
from medkdu.training.memory import reusing_memory
from medkdu.training.objectives import Objective

# A training is long if it takes so many values, and so many passes of a trial's size. Trials take 48 passes at most.
_VALUES_IN_A_LONG_TRAINING = 10**8
_PASSES_IN_A_LONG_TRAINING = 1000
# Compiling can take several minutes, once for the trial and once for each fold.
_SECONDS_WORTH_COMPILING = 2 * 3600
_ROUNDS = 3
_FEWEST_SAMPLES_IN_A_TRIAL = 2
# A smaller gain cannot be told from the noise of a shared machine.
_CLEAR_GAIN = 1.03
# A trial that grew with the free memory would not find its timings again.
_MOST_BYTES_IN_A_TRIAL = {"cpu": 2**31, "cuda": 2**33}


def tune(
    objective: Objective, batches: Batches, settings: Train, hardware: Hardware, checkpointing: bool
) -> tuple[Hardware, bool]:
    """Return the hardware without the patches that lose on it, and whether to compile. Every process calls this."""
    compiles = settings.compile not in (False, "auto")
    shard_size = batches.shard_size
    samples = settings.epochs * batches.steps * shard_size
    values = samples * batches.views * math.prod(batches.scans.shape)
    most_passes = samples / _FEWEST_SAMPLES_IN_A_TRIAL
    is_short = values < _VALUES_IN_A_LONG_TRAINING or most_passes < _PASSES_IN_A_LONG_TRAINING
    can_be_tuned = hardware.device.type in _MOST_BYTES_IN_A_TRIAL  # not MPS
    if is_short or not can_be_tuned:
        return hardware, compiles

    slow_patches: tuple[str, ...] = ()
    if distributed.is_main_process():
        # A trial is of one process, and so says nothing of a compiled SyncBatchNorm.
        may_compile = settings.compile == "auto" and distributed.world_size() == 1
        chunk = min(shard_size, settings.micro_batch) if isinstance(settings.micro_batch, int) else shard_size
        with distributed.single_process(), reusing_memory(), seeded_on(hardware.device, "tuning"):
            trials = _Trials(objective, batches, chunk, hardware, checkpointing)
            passes = samples / len(trials.views)
            if passes >= _PASSES_IN_A_LONG_TRAINING:
                with trials.locked():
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

    def __init__(
        self, objective: Objective, batches: Batches, chunk: int, hardware: Hardware, checkpointing: bool
    ) -> None:
        self.objective = objective
        self.chunk = chunk
        self.hardware = hardware
        patched = copy.deepcopy(objective)
        self.patches = hardware.place(patched)
        two_samples = batches.two_samples().to(hardware.device)
        room = min(_MOST_BYTES_IN_A_TRIAL[hardware.device.type], activation_budget(hardware.device))
        fitting = room / bytes_per_sample(patched, two_samples, hardware)
        samples = min(chunk, max(_FEWEST_SAMPLES_IN_A_TRIAL, int(fitting)))
        self.views = batches.draw(0, list(range(samples))).to(hardware.device)

        machine = [device_name(hardware.device), torch.get_num_threads(), torch.__version__, hardware.precision]
        weights = [(name, each.shape, each.requires_grad) for name, each in objective.named_parameters()]
        work = [type(objective).__name__, weights, self.patches, self.views.shape, checkpointing]
        self.key = cache_key(version("medkdu"), machine, work)
        self.cache = Path(batches.scans.files[0]).parent / "timings"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Let only one job of a cluster make these trials. The others wait, and take its timings."""
        with ExitStack() as held:
            with if_writable(self.cache):
                self.cache.mkdir(exist_ok=True)
                held.enter_context(FileLock(self.cache / f"{self.key}.lock"))
            yield

    def slow_patches(self) -> tuple[str, ...]:
        """Return the patches without which a pass is clearly faster, each timed without those before it."""
        slow: tuple[str, ...] = ()
        for name in self.patches:
            if name == SAVES_MEMORY and not self._fits_without(name):
                continue
            if _is_clearly_faster(self._timings(slow, name, partial(self._without, slow, name))):
                log(f"  The patch {name} is slower than torch's own layers here, and is left out")
                slow = (*slow, name)
        return slow

    def compiling_pays(self, passes: float, slow: tuple[str, ...]) -> bool:
        """Say whether a training of so many passes is long enough to try compiling, and is clearly faster with it."""
        seconds = self._timings(slow, "alone", lambda: [self._copy(slow)])
        if passes * np.median(seconds) < _SECONDS_WORTH_COMPILING:
            return False
        if SAVES_MEMORY in self.patches and not self._fits_without(SAVES_MEMORY):  # as a compiled network runs
            return False
        try:
            pays = _is_clearly_faster(self._timings(slow, "compiled", partial(self._compiled, slow)))
        except Exception as error:  # there is no compiler, or it cannot take this network
            say(f"Warning: torch.compile fails here, so training goes without it: {error}", style="yellow")
            return False
        log(f"  torch.compile {'is used' if pays else 'gains nothing here'}")
        return pays

    def _fits_without(self, patch: str) -> bool:
        sample_bytes = bytes_per_sample(self._copy((patch,)), self.views, self.hardware)
        return self.chunk * sample_bytes <= activation_budget(self.hardware.device)

    def _timings(self, slow: tuple[str, ...], name: str, sides: Callable[[], list[Objective]]) -> np.ndarray:
        """Return (rounds, sides) seconds, from the cache if they have been taken before."""
        key = cache_key(self.key, slow, name)
        return cached_arrays(self.cache, key, lambda: {"seconds": self._race(sides())})["seconds"]

    def _without(self, slow: tuple[str, ...], patch: str) -> list[Objective]:
        return [self._copy(slow), self._copy((*slow, patch))]

    def _compiled(self, slow: tuple[str, ...]) -> list[Objective]:
        say("Trying torch.compile, which can take a few minutes")
        compiled = self._copy(slow)
        compile_encoder(compiled)
        return [self._copy(slow), compiled]

    def _copy(self, without: tuple[str, ...]) -> Objective:
        objective = copy.deepcopy(self.objective)
        replace(self.hardware, slow_patches=without).place(objective)
        return objective

    def _race(self, sides: list[Objective]) -> np.ndarray:
        """Time the sides in turns, so that a slow moment of the machine falls on all."""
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
