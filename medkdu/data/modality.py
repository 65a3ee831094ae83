"""What the rest of medkdu needs to know about one kind of image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from medkdu.data.augmentation import Augmentation
from medkdu.data.channels import Files
from medkdu.data.cohort import Cohort
from medkdu.data.facts import NO_FACTS, Facts
from medkdu.data.preprocessing import Grid, Scan, Step, Warp
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.data import Data
from medkdu.recipe.sections.image import Image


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


@dataclass(frozen=True)
class Modality:
    """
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


def through(steps: Sequence[Step], scan: Scan, image: Image) -> Scan:
    for step in steps:
        scan = step(scan, image)
    return scan


def run_steps(steps: Sequence[Step], scan: Scan, image: Image) -> Prepared:
    scan = through(steps, scan, image)
    affine = scan.channels[0].affine
    return Prepared(scan.stacked(), scan.notes, affine, scan.own_grid, scan.facts, scan.warp)
