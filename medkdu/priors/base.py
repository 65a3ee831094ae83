"""What every prior provides."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from medkdu.config.schema import Config
from medkdu.data.cache import Scans
from medkdu.data.cohort import Cohort

Transform = Callable[[Scans], np.ndarray]


class Prior:
    """Made before any training, so the constructor is where bad input is refused.

    Attributes:
        seen: The subjects that an outside model behind the prior was fitted on. None means unknown.
    """

    # What prior.standardise defaults to.
    standardise: ClassVar[bool] = False

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        self.config = config
        self.seen: frozenset[str] | None = frozenset()
        self.warnings: list[str] = []

    def given(self, cohort: Cohort) -> pd.DataFrame:
        """The values that the user brought, a row per sample. They are audited for the target."""
        return pd.DataFrame()

    def fit(self, train: Scans, folder: Path) -> Transform:
        """Learn from `train` alone. `folder` is for checkpoints."""
        raise NotImplementedError
