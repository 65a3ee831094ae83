"""A user's own prior: a function of images, or an object that is first fitted on the training images."""

import copy
import inspect
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from medkdu import plugins
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.errors import InputError
from medkdu.priors.base import Prior, Transform
from medkdu.recipe.schema import Config
from medkdu.seeds import seeded

_VOXELS_AT_ONCE = 2**22


class _Images(Dataset[Tensor]):
    """The prepared images alone. The table is kept from a user's code, whose use of it could not be audited."""

    def __init__(self, scans: Scans) -> None:
        self._scans = scans

    def __len__(self) -> int:
        return len(self._scans)

    def __getitem__(self, row: int) -> Tensor:
        return self._scans[range(len(self))[row]]  # a row out of range is an IndexError, which ends a loop


class OwnPrior(Prior):
    """Runs the function or class that `prior.kind` names by its import path."""

    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        self._part = plugins.resolve(config.prior.kind, "prior.kind")
        made = self._make()
        if not callable(getattr(made, "transform", made)):
            raise InputError(f"prior.kind={config.prior.kind} is neither a function nor has it a transform(images).")
        if not hasattr(made, "fit"):
            self.warnings.append(
                f"The prior {config.prior.kind} is not fitted here. If it was fitted on the scored scans, the scores "
                "are too good."
            )

    def _make(self) -> Any:
        """Return a fresh one, so that no fold's prior has learned from another fold's scans."""
        name = self.config.prior.kind
        options = self.config.prior.options
        if not inspect.isclass(self._part):
            part = copy.deepcopy(self._part)
            return partial(part, **options) if options else part
        try:
            return self._part(**options)
        except TypeError as error:
            raise InputError(f"prior.kind={name} cannot be made ({error}). Correct prior.options.") from error

    def identity(self) -> object:
        return plugins.code_digest(self.config.prior.kind)

    def saw_bits(self) -> bool:
        return self.config.prior.sees_bits

    def fit(self, train: Scans, folder: Path, modality: Modality) -> Transform:
        with seeded(self.config.seed, "own prior"):
            prior = self._make()
            if hasattr(prior, "fit"):
                prior.fit(_Images(self.shown(train)))
        if isinstance(prior, nn.Module):
            prior.eval()
        return lambda scans: self._transform(getattr(prior, "transform", prior), self.shown(scans))

    @torch.no_grad()
    def _transform(self, function: Any, scans: Scans) -> np.ndarray:
        parts = []
        batch_size = max(1, _VOXELS_AT_ONCE // scans[0].numel())
        for rows in torch.arange(len(scans)).split(batch_size):
            values = torch.as_tensor(function(scans.plain(rows.numpy()))).float().cpu()
            if values.shape[:1] != rows.shape or not values.isfinite().all():
                raise InputError(
                    f"prior.kind={self.config.prior.kind} gave shape {tuple(values.shape)} for {len(rows)} images. "
                    "It must give a row of finite numbers for each."
                )
            parts.append(values.reshape(len(rows), -1))
        return torch.cat(parts).numpy()
