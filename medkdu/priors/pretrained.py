"""Priors that are somebody else's network, run once on the original files."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.console import progress
from medkdu.data.cache import READERS_VERSION, cache_folder, cache_key, if_writable, source_keys
from medkdu.data.channels import Files
from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import Features
from medkdu.data.preprocessing import Modality, read_each
from medkdu.errors import InputError
from medkdu.files import is_whole
from medkdu.priors.base import Prior, Transform, require_pictures
from medkdu.recipe.schema import Config
from medkdu.training.hardware import choose_hardware

_AT_ONCE = 32


class PretrainedPrior(Prior):
    """A subclass sets `network`, and `preprocess`, which takes a file's picture (C, H, W) in 0..1."""

    network: nn.Module
    preprocess: Callable[[np.ndarray], Tensor]

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        require_pictures(config)
        self._cohorts = {cohort.section: cohort for cohort in cohorts}
        self._encoded: dict[Path, Features] = {}  # what the cache would not take

    def identity(self) -> object:
        """The weights' sums, which tell a changed model from the same one in a new place."""
        # In one order of memory, since placing the network changes it, and with it the rounding of a sum.
        arrays = (tensor.contiguous().numpy(force=True) for tensor in self.network.state_dict().values())
        return [float(array.sum(dtype=float)) for array in arrays]

    def fit(self, train: object, folder: Path, modality: Modality) -> Transform:
        return lambda scans: self._features(self._cohorts[scans.cohort.section], modality).rows(scans.cohort.ids)

    def is_cached(self, cohort: Cohort, modality: Modality) -> bool:
        return is_whole(self._cache_file(self._cohorts[cohort.section], modality))

    def _cache_file(self, cohort: Cohort, modality: Modality) -> Path:
        sample = self.preprocess(np.linspace(0, 1, 40 * 56, dtype=np.float32).reshape(1, 40, 56))
        key = cache_key(
            sample[:, ::16, ::16].tolist(),
            self.config.prior.kind,
            self.identity(),
            self.config.modality,
            modality.version,
            READERS_VERSION,
            cohort.ids.tolist(),
            source_keys(cohort),
        )
        return cache_folder(self.config) / "priors" / f"{key}.safetensors"

    def _features(self, cohort: Cohort, modality: Modality) -> Features:
        """Nothing is fitted, so every fold and run shares them."""
        path = self._cache_file(cohort, modality)
        if is_whole(path):
            return Features.load(path)
        if path not in self._encoded:
            self._encoded[path] = Features(cohort.ids.tolist(), self.encode(cohort, modality))
        features = self._encoded[path]
        with if_writable(cache_folder(self.config)):
            features.save(path)
            del self._encoded[path]
        return features

    @torch.no_grad()
    def encode(self, cohort: Cohort, modality: Modality) -> np.ndarray:
        def read(source: tuple[Files, int]) -> Tensor:
            return self.preprocess(modality.load(*source, cohort.data, self.config.image).stacked())

        hardware = choose_hardware(self.config.train.model_copy(update={"precision": "fp32"}))
        hardware.place(self.network.eval())
        batch = []
        parts = []
        with progress(f"Encoding {len(cohort)} scans with the {self.config.prior.kind} model", len(cohort)) as advance:
            for count, image in enumerate(read_each(read, cohort.sources()), start=1):
                if isinstance(image, InputError):
                    raise image
                batch.append(image)
                if len(batch) == _AT_ONCE or count == len(cohort):
                    parts.append(self.network(torch.stack(batch).to(hardware.device)).float().cpu().numpy())
                    batch = []
                advance("")
        self.network.cpu()
        return np.concatenate(parts)
