"""A scan's way from its file to the cache: a `Modality` reads it as a `Scan`, and ordered steps make it `Prepared`."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch

from medkdu.data.augmentation import Augmentation
from medkdu.data.channels import Files
from medkdu.data.cohort import Cohort
from medkdu.errors import InputError
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.schema import Config

# The version of the steps that find, register and segment a brain. Caches and saved models record it.
ANATOMY_VERSION = 1

# A shape, and the affine that goes with it.
Grid = tuple[tuple[int, ...], np.ndarray]

# The column that a cohort gains, for a recipe that names it.
TIV = "tiv_ml"

# For each trait and value: the flag of a scan that has it, when no training scan had.
_UNFAMILIAR = {
    ("has_skull", True): "has a skull, and the training scans had none",
    ("has_skull", False): "has no skull, and the training scans had one",
    ("in_template", False): "not in MNI space, as the training scans were",
    ("in_template", True): "in MNI space already, and the training scans were not",
    ("is_our_map", True): "medkdu's tissue map, and the training scans were not",
    ("is_our_map", False): "not medkdu's tissue map, as the training scans were",
}
_TRAITS = ("has_skull", "in_template", "is_our_map")

# The values of each trait among a model's training scans.
Appearance = Mapping[str, list[bool]]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# How many files `read_each` reads at once, and how far ahead of its caller.
_MOST_THREADS = 16
_AHEAD_PER_THREAD = 4


class Facts(NamedTuple):
    """What was measured in one volume while it was prepared. A fact is None where it was not, or could not be.

    Attributes:
        has_skull: Whether the file shows more of the head than the brain.
        in_template: Whether the brain lay in MNI152's space as it came.
        is_our_map: Whether the file is a tissue map that `medkdu prepare` wrote.
        fit: The correlation of the masked and aligned brain with the template's.
        tiv_ml: The volume of the brain mask.
        voxel_mm: The sizes of the file's voxels, such as "1.0×1.0×1.2".
    """

    has_skull: bool | None = None
    in_template: bool | None = None
    is_our_map: bool | None = None
    fit: float | None = None
    tiv_ml: float | None = None
    voxel_mm: str | None = None


NO_FACTS = Facts()


def appearance(facts: Iterable[Facts]) -> Appearance:
    """Return the values that each trait has among some scans."""
    distinct = set(facts)
    return {trait: sorted({getattr(each, trait) for each in distinct} - {None}) for trait in _TRAITS}


def unfamiliar(facts: Facts, trained_on: Appearance) -> list[str]:
    """Return a flag for each trait in which a scan differs from all the training scans."""
    flags = []
    for (trait, value), flag in _UNFAMILIAR.items():
        if getattr(facts, trait) == value and trained_on.get(trait) == [not value]:
            flags.append(flag)
    return flags


@dataclass(frozen=True)
class Channel:
    """One 2D or 3D array, and where it lies.

    Attributes:
        source: Where it was read from, for messages.
        affine: From its indices to mm in the world, or for a picture to the row and column in its file.
        name: Its name in image.channels, if the recipe gives any.
    """

    source: str
    values: np.ndarray
    affine: np.ndarray
    name: str = ""


@dataclass(frozen=True)
class Warp:
    """A registration. It leads from the template's millimetres to a scan's: by `shifts`, then the 4×4 `matrix`."""

    matrix: np.ndarray
    shifts: np.ndarray | None = None


@dataclass(frozen=True)
class Scan:
    """What a step takes and returns. Each channel, and the mask, may have a grid of its own until the last step.

    Attributes:
        mask: True in the region of interest, once a step has found one.
        notes: Each warning, with a detail such as a count, so that scans can be grouped by warning.
        own_grid: The first channel's grid as its file has it, to carry maps back to.
        has_position: False if the file does not say where in the world its voxels lie.
        pose: The 4×4 matrix from the template's millimetres to the brain's, once a step has found it.
        warp: Set by a registration. The recipe's grid then lies in the template's space.
        cache: Where slow steps may keep their results.
    """

    channels: tuple[Channel, ...]
    mask: Channel | None = None
    notes: dict[str, str] = field(default_factory=dict)
    own_grid: Grid | None = None
    has_position: bool = True
    facts: Facts = NO_FACTS
    pose: np.ndarray | None = None
    warp: Warp | None = None
    cache: Path | None = None

    def stacked(self) -> np.ndarray:
        """Return the channels as one (C, ...) array. They must share a grid."""
        return np.stack([channel.values for channel in self.channels])

    def map_channels(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return the scan with `change` applied to the values of each channel by itself."""
        channels = tuple(replace(channel, values=change(channel.values)) for channel in self.channels)
        return replace(self, channels=channels)

    def with_note(self, note: str, detail: str = "", channel: Channel | None = None) -> Self:
        if channel is not None:
            detail = f"{channel.name} {detail}".strip()
        details = filter(None, [self.notes.get(note), detail])
        return replace(self, notes=self.notes | {note: ", ".join(details)})


# A step looks at one scan alone, leaves its input as it is, and raises InputError for a scan that it cannot use.
Step = Callable[[Scan, Image], Scan]


@dataclass(frozen=True)
class Prepared:
    """A scan after its last step.

    Attributes:
        image: (C, ...) as it is cached: float32, or uint8 that stands for 0..1.
        affine: That of every channel of `image`.
        notes, own_grid, facts, warp: As in `Scan`.
        regions: Its regional volumes, for a saved model that takes those.
    """

    image: np.ndarray
    notes: dict[str, str] = field(default_factory=dict)
    affine: np.ndarray | None = None
    own_grid: Grid | None = None
    facts: Facts = NO_FACTS
    warp: Warp | None = None
    regions: np.ndarray | None = None


def apply_steps(steps: Sequence[Step], scan: Scan, image: Image) -> Scan:
    """Return the scan after the steps, in order."""
    for step in steps:
        scan = step(scan, image)
    return scan


def run_steps(steps: Sequence[Step], scan: Scan, image: Image) -> Prepared:
    """Apply the steps, and return the scan as it is cached."""
    scan = apply_steps(steps, scan, image)
    affine = scan.channels[0].affine
    return Prepared(scan.stacked(), scan.notes, affine, scan.own_grid, scan.facts, scan.warp)


@dataclass(frozen=True)
class Modality:
    """What the rest of medkdu needs to know about one kind of image.

    Attributes:
        load_cohort: (section, recipe) -> samples, each with files that exist.
        load: (path, item, data, image) -> one sample as its files hold it.
        steps: The recipe's `image` section -> the preprocessing steps, in order.
        version: Part of the cache key. Raise it whenever `prepare` changes its output.
        picture: (view, original) -> the view as a 2D array, for the report.
        finder: A table's folder -> a function that finds the file of a listed path that does not exist as it is.
    """

    load_cohort: Callable[[str, Config], Cohort]
    load: Callable[[Files, int, Data, Image], Scan]
    steps: Callable[[Image], Sequence[Step]]
    version: int
    augmentation: Callable[[Config], Augmentation]
    picture: Callable[[np.ndarray, np.ndarray], np.ndarray]
    finder: Callable[[Path], Callable[[str], Path | None]] | None = None

    def prepare(self, path: Files, item: int, data: Data, image: Image, cache: Path | None = None) -> Prepared:
        """Read and preprocess one sample, as `Cohort.sources` names it. The result depends on that sample alone."""
        return self.preprocess(replace(self.load(path, item, data, image), cache=cache), image)

    def preprocess(self, scan: Scan, image: Image) -> Prepared:
        return run_steps(self.steps(image), scan, image)


def read_each(read: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result | InputError, None, None]:
    """Yield `read(item)` for each item in order, or the InputError that it raised, so no bad file hides the next.

    Items are read in threads, and only a few ahead of the caller, so memory does not grow with their number.
    """

    def attempt(item: _Item) -> _Result | InputError:
        try:
            return read(item)
        except InputError as error:
            # Its traceback and its cause would keep the arrays of every failed file alive.
            error.__cause__ = None
            error.__context__ = None
            return error.with_traceback(None)

    cores = torch.get_num_threads()
    threads = min(_MOST_THREADS, cores)
    pending: deque[Future[_Result | InputError]] = deque()
    # Each item gets one core, so that its result does not depend on how many there are.
    pool = ThreadPoolExecutor(threads, initializer=_use_one_core)
    try:
        for item in items:
            pending.append(pool.submit(attempt, item))
            if len(pending) >= _AHEAD_PER_THREAD * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)  # which is also what later threads start with


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first call sets its count to the default
    torch.set_num_threads(1)
