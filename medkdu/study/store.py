"""Where each stage's output lies in a run folder. Reading never computes anything."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from medkdu.data.feature_matrix import Features
from medkdu.files import read_json
from medkdu.training import distributed
from medkdu.training.checkpoints import load_weights

PRIOR_OF_TRAINING_SCANS = "prior-train.safetensors"
PRIOR_OF_SCORED_SCANS = "prior.safetensors"
KERNEL = "kernel.json"
ENCODER = "encoder.safetensors"
EMBEDDING = "embedding.safetensors"
VIEWS = "views.safetensors"


@dataclass(frozen=True)
class Store:
    """The outputs of one fit, or of a baseline's encoder, in a folder of the run's `fits`."""

    folder: Path

    def has(self, name: str) -> bool:
        """All processes get the leader's answer, so that they take the same branch."""
        return distributed.agree((self.folder / name).exists())

    def training_prior(self) -> Features:
        return Features.load(self.folder / PRIOR_OF_TRAINING_SCANS)

    def scored_prior(self) -> Features | None:
        """Return None where the prior does not cover the scored cohort."""
        path = self.folder / PRIOR_OF_SCORED_SCANS
        return Features.load(path) if path.exists() else None

    def kernel(self) -> dict[str, Any] | None:
        """Return σ and the share that it keeps, if the method has a kernel."""
        path = self.folder / KERNEL
        if not path.exists():
            return None
        return {key: value for key, value in read_json(path).items() if key != "format"}

    def load_encoder(self, network: nn.Module) -> nn.Module:
        """Fill `network` with the trained weights, and return it."""
        load_weights(self.folder / ENCODER, network)
        return network

    def views(self) -> Features:
        """Its values are (scans, views, features)."""
        return Features.load(self.folder / VIEWS)

    def embedding(self) -> Features:
        return Features.load(self.folder / EMBEDDING)
