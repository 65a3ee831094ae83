"""Measures a piece of work at small sizes, and extends that to its full size."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import psutil

BYTES_A_FEATURE = 4

_ENOUGH_SECONDS = 0.6
_GROWTH = 4
_SECONDS_BETWEEN_READINGS = 0.005


@dataclass(frozen=True)
class Cost:
    """
    Attributes:
        memory: Bytes beyond those that the process holds anyway.
        disk: Bytes in the run folder.
        checkpoints: For a training, its folder.
    """

    stage: str
    seconds: float
    memory: float = 0
    disk: float = 0
    checkpoints: Path | None = None


@dataclass(frozen=True)
class Usage:
    seconds: float
    memory: float


def measure(work: Callable[[], object]) -> Usage:
    """Return the time that `work` takes, and how far it raises the process's memory."""
    process = psutil.Process()
    finished = Event()

    def highest_reading() -> int:
        highest = 0
        while not finished.wait(_SECONDS_BETWEEN_READINGS):
            highest = max(highest, process.memory_info().rss)
        return highest

    before = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(highest_reading)
        started = time.perf_counter()
        try:
            work()
        finally:
            finished.set()
        seconds = time.perf_counter() - started
    return Usage(seconds, max(0, reading.result() - before))


@dataclass(frozen=True)
class Trend:
    """The usage at each size that was tried, smallest first."""

    tried: dict[int, Usage]

    @property
    def largest(self) -> Usage:
        return self.tried[max(self.tried)]

    def seconds(self, size: float) -> float:
        return _extended({tried: usage.seconds for tried, usage in self.tried.items()}, size)

    def memory(self, size: float) -> float:
        return _extended({tried: usage.memory for tried, usage in self.tried.items()}, size)


def grow(trial: Callable[[int], Usage], least: int, full: int) -> Trend:
    """Try ever larger sizes, until one takes long enough to go by or is the full one."""
    size = min(least, full)
    tried = {size: trial(size)}
    # The first trial also pays for whatever is done only once, so it has to be longer to stand alone.
    enough = _GROWTH * _ENOUGH_SECONDS
    while size < full and tried[size].seconds < enough:
        size = min(full, size * _GROWTH)
        tried[size] = trial(size)
        enough = _ENOUGH_SECONDS
    return Trend(tried)


def _extended(values: dict[int, float], size: float) -> float:
    """Follow the line through the last two values. Whatever the noise, half of the last one grows with the size."""
    *earlier, last = values
    proportional = values[last] / last
    if not earlier or size <= last:
        return proportional * size
    slope = (values[last] - values[earlier[-1]]) / (last - earlier[-1])
    return values[last] + min(proportional, max(slope, proportional / 2)) * (size - last)


def scans_holding(values: int, shape: tuple[int, ...]) -> int:
    """Return how many scans have about so many values. It is never fewer than a batch norm needs."""
    return max(2, values // math.prod(shape))


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
