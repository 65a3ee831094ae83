"""Holds the scans that `explain` has checked until their maps are made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medkdu.data.preprocessing import Prepared, Warp
from medkdu.errors import InputError
from medkdu.inference.map_files import OverlayWriter, VolumeWriter, Writer, backdrop
from medkdu.inference.sources import Source
from medkdu.study.saved import SavedModel


class ScanStore:
    """Reads each scan once, and holds all that its maps need on disk, since the scans may be many."""

    def __init__(self, model: SavedModel, sources: Sequence[Source], folder: Path) -> None:
        self.model = model
        self.sources = sources
        self.folder = folder

    def prepare(self, position: int) -> Prepared:
        """Read, prepare and store one of the sources."""
        source = self.sources[position]
        if source.fault:
            raise InputError(source.fault)
        config = self.model.config
        scan = self.model.read(source.path, source.item)
        prepared = self.model.preprocess(scan, source.path, source.item)
        path = self.folder / f"{position}.npz"
        if config.traits.is_volume:
            assert prepared.affine is not None
            assert prepared.own_grid is not None
            own_shape, own_affine = prepared.own_grid
            arrays: dict[str, Any] = {"affine": prepared.affine, "own_shape": own_shape, "own_affine": own_affine}
            if prepared.warp:
                arrays["matrix"] = prepared.warp.matrix
                if prepared.warp.shifts is not None:
                    arrays["shifts"] = prepared.warp.shifts
            np.savez(path, image=prepared.image, **arrays)
        else:
            np.savez(path, image=prepared.image, backdrop=backdrop(scan.stacked()))
        return prepared

    def load(self, position: int) -> tuple[Prepared, Writer]:
        """Return a stored scan, and the writer of its maps."""
        config = self.model.config
        with np.load(self.folder / f"{position}.npz") as stored:
            if not config.traits.is_volume:
                return Prepared(stored["image"]), OverlayWriter(stored["backdrop"], config)
            own_grid = (tuple(stored["own_shape"].tolist()), stored["own_affine"])
            warp = Warp(stored["matrix"], stored.get("shifts")) if "matrix" in stored else None
            scan = Prepared(stored["image"], affine=stored["affine"], own_grid=own_grid, warp=warp)
            return scan, VolumeWriter(scan)
