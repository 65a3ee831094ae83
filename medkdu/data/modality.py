"""What the rest of medkdu needs to know about one kind of image."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from medkdu.config.schema import Config, Data, Image
from medkdu.data.cohort import Cohort

Augmentation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Prepared:
    """An image as the encoder takes it. `grid` describes the file's own.

    `notes` maps each warning to a detail such as a count, so that scans can be grouped by warning.
    """

    image: np.ndarray
    grid: str
    notes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Modality:
    """
    Attributes:
        load_cohort: (section, data) -> samples, each with a file that exists.
        prepare: (path, item, data, image) -> one sample. It must depend on that sample alone.
        version: Part of the cache key. Raise it whenever `prepare` changes its output.
        augmentation: A function that draws one view with torch's global generator.
        picture: (view, original) -> the view as a 2D array, for the report.
    """

    load_cohort: Callable[[str, Data], Cohort]
    prepare: Callable[[Path, int, Data, Image], Prepared]
    version: int
    augmentation: Callable[[Config], Augmentation]
    picture: Callable[[np.ndarray, np.ndarray], np.ndarray]
