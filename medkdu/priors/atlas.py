"""Regional volumes of a cohort, as a prior and as a baseline."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.console import progress
from medkdu.data.cache import READERS_VERSION, cache_folder, cached_arrays, digest, settings_key, source_keys
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import Modality, read_each
from medkdu.data.scans import Scans
from medkdu.errors import InputError, refuse_rows
from medkdu.images.mri.regional_volumes import Atlas, regional_features
from medkdu.priors.base import Prior, Transform
from medkdu.recipe.schema import Config


def regional_volumes(config: Config, cohort: Cohort, path: Path | None) -> np.ndarray:
    """Return each scan's volume in each region of the atlas at `path`, in one unit for the whole cohort."""
    return regional_features(measure_regions(config, cohort, path))


def measure_regions(config: Config, cohort: Cohort, path: Path | None) -> np.ndarray:
    """Return `Atlas.volumes` of the scans' own files, since the cache holds them normalised. They are cached."""
    if not config.traits.is_volume:
        raise InputError("An atlas is for brain MRI. Choose another prior.kind.")
    atlas = Atlas(path)
    key = digest(atlas.labels, atlas.affine, READERS_VERSION, source_keys(cohort), settings_key(config, cohort))
    name = f"region-measures/{key[:32]}"
    return cached_arrays(cache_folder(config), name, lambda: {"values": _measure(atlas, cohort, config)})["values"]


def _measure(atlas: Atlas, cohort: Cohort, config: Config) -> np.ndarray:
    results = read_each(
        lambda source: atlas.volumes(*source, cohort.data, config.image, cache_folder(config)), cohort.sources()
    )
    rows = []
    problems = []
    with progress("Measuring regions", len(cohort)) as advance:
        for where, result in zip(cohort.samples["where"], results, strict=True):
            if isinstance(result, InputError):
                problems.append(([where], str(result)))
            else:
                rows.append(result)
            advance("")
    refuse_rows("Scans that the atlas cannot measure", problems)
    return np.array(rows, np.float32)


class AtlasPrior(Prior):
    """The volume of each region of an atlas."""

    standardise = True

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        self._tables = {
            cohort.section: pd.DataFrame(regional_volumes(config, cohort, config.prior.path), cohort.ids)
            for cohort in cohorts
        }

    def identity(self) -> object:
        return digest(Atlas(self.config.prior.path).labels)

    def fit(self, train: Scans, folder: Path, modality: Modality) -> Transform:
        return lambda scans: self._tables[scans.cohort.section].loc[scans.cohort.ids].to_numpy()
