"""A scan on its way from its file to the cache, through its modality's ordered steps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from medkdu.data.facts import NO_FACTS, Facts
from medkdu.recipe.sections.image import Image

# The version of the steps that find, register and segment a brain. Caches and saved models record it.
ANATOMY_VERSION = 1

# A shape, and the affine that goes with it.
Grid = tuple[tuple[int, ...], np.ndarray]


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
