"""Another run's embedding. Each fold takes one whose encoder has not seen its held-out subjects."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import Features
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.data.seen import Seen
from medkdu.errors import InputError, listing
from medkdu.evaluation.model_ids import INITIAL, RANDOM
from medkdu.priors.base import Prior, Transform
from medkdu.recipe.schema import Config


class RunPrior(Prior):
    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        paths = sorted(config.prior.path.glob("fits/*/embedding.safetensors")) if config.prior.path else []
        trained = [path for path in paths if path.parent.name not in (RANDOM.base, INITIAL.base)]
        frozen = [path for path in paths if path.parent.name == INITIAL.base]
        self._embeddings = [Features.load(path) for path in trained or frozen]
        if not self._embeddings:
            raise InputError(
                f"prior.path is {config.prior.path}, and must be the folder of a run that has an embedding."
            )
        self._subjects = set(cohorts[0].subjects.tolist())
        self.warnings += self._embeddings[0].doubts(cohorts[0])

    def _chosen(self, train: Cohort) -> Features:
        held_out = self._subjects - set(train.subjects.tolist())
        return min(self._embeddings, key=lambda x: (len(held_out.intersection(x.seen.subjects)), -len(x.seen.subjects)))

    def seen(self, train: Cohort) -> Seen:
        return self._chosen(train).seen

    def saw_bits(self) -> None:
        return None

    def lacks(self, cohort: Cohort) -> str | None:
        absent = np.setdiff1d(cohort.ids, self._embeddings[0].ids)
        return f"{self.config.prior.path}: that run did not embed {listing(absent)}." if absent.size else None

    def identity(self) -> object:
        return [float(features.values.sum(dtype=float)) for features in self._embeddings]

    def fit(self, train: Scans, folder: Path, modality: Modality) -> Transform:
        features = self._chosen(train.cohort)
        return lambda scans: features.rows(scans.cohort.ids)
