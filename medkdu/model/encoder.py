"""Opens a stored encoder, and takes a file through it exactly as in training."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.data.channels import Files, each_file
from medkdu.data.preprocessing import Facts, Modality, Prepared, Scan, unfamiliar
from medkdu.data.scans import as_float, model_input, pooled
from medkdu.data.seen import SeenHashes
from medkdu.errors import InputError, listing
from medkdu.evaluation.failures import unlikeness
from medkdu.files import read_json
from medkdu.images.modalities import modality_named
from medkdu.model.history import history_of_model
from medkdu.model.info import EncoderInfo, does_not_fit, read_info, require_trust
from medkdu.model.reference import (
    COARSE,
    feature_distance,
    out_of_bounds,
    read_reference,
    suffixes_of,
    template_features,
)
from medkdu.networks.encoders import empty_network
from medkdu.networks.foreign import is_foreign
from medkdu.recipe.schema import Config
from medkdu.training.checkpoints import load_weights

_TOLERANCE = 1e-3
_FILES = ("model.json", "encoder.safetensors", "reference.safetensors")


def folder_of_model(path: str | Path) -> Path:
    """Return the folder of the model, given that or the run that holds it."""
    path = Path(path).expanduser()
    return path / "model" if (path / "model").is_dir() else path


def folder_of_encoder(path: str | Path) -> Path:
    """Return the folder of the model, given that or its run, and refuse it unless it holds an encoder."""
    folder = folder_of_model(path)
    absent = [name for name in _FILES if not (folder / name).is_file()]
    if absent and (folder / "model.json").is_file() and "inputs" in read_json(folder / "model.json"):
        raise InputError(f"{folder}: it has no encoder. Either its study had no images, or {listing(absent)} was lost.")
    if absent:
        raise InputError(
            f"{folder}: {listing(absent)} not found. Give a finished run, a pretraining with eval.targets=null, or "
            "the whole model/ folder of either."
        )
    return folder


@dataclass(frozen=True)
class Encoder:
    """A trained network with its preprocessing, and whom it has seen.

    Attributes:
        config: The recipe's keys that still matter.
        network: From prepared images to features.
        reference: What the training scans are like.
    """

    folder: Path
    info: EncoderInfo
    config: Config
    modality: Modality
    network: nn.Module
    reference: dict[str, np.ndarray]

    @staticmethod
    def load(path: str | Path, trust_code: bool = False) -> "Encoder":
        """Open a model folder, or the run that holds one. Only with `trust_code` is a user's network imported."""
        folder = folder_of_encoder(path)
        info = read_info(folder)
        config = info.recipe(folder)
        require_trust(folder, "network", config.model.encoder, trust_code)
        try:
            network = empty_network(config, info.vae)
            load_weights(folder / "encoder.safetensors", network)
            reference = read_reference(folder, config)
        except (KeyError, TypeError, RuntimeError) as error:
            raise does_not_fit(folder, error) from error
        if is_foreign(config.model.encoder):
            _require_same_features(folder, config, network, reference)
        return Encoder(folder, info, config, modality_named(config.modality), network.eval(), reference)

    @cached_property
    def seen(self) -> SeenHashes:
        return history_of_model(self.folder)

    def read(self, path: Files, item: int = -1) -> Scan:
        """Return a sample as its file holds it, or the file of each of its channels."""
        if self.config.image.bits:
            raise InputError(f"{self.folder}: a RandBits model takes only its own benchmark's images. Use another.")
        for file in each_file(path):
            if not os.path.exists(file):  # noqa: PTH110, since Path's raises for a name that is too long
                raise InputError(f"{file}: no such file. Check the path.")
        data = self.config.data
        is_array = all(Path(file).suffix.lower() == ".npy" for file in each_file(path))
        if not (is_array or self.info.orients_headers):  # it was stated for the training arrays
            data = data.model_copy(update={"orientation": None})
        return self.modality.load(path, item, data, self.config.image)

    def prepare(self, path: Files, item: int = -1) -> Prepared:
        return self.preprocess(self.read(path, item), path, item)

    def preprocess(self, scan: Scan, path: Files, item: int) -> Prepared:
        """Take what `read` gave for a file through the steps."""
        return self.modality.preprocess(scan, self.config.image)

    @property
    def readers(self) -> dict[str, nn.Module]:
        """The modules that turn prepared images into the inputs of probes. Without probes there are none."""
        return {}

    def inputs(self, prepared: Iterable[Prepared]) -> Tensor:
        images = torch.from_numpy(np.stack([scan.image for scan in prepared]))
        return model_input(as_float(images), self.config.image)

    @cached_property
    def seen_by_outputs(self) -> SeenHashes:
        """Whom all that it gives for a scan has been shaped by. Probes leave an encoder's features as they are."""
        return self.seen.by_the_encoder()

    def has_seen(self, scans: Sequence[Prepared]) -> np.ndarray:
        return self.seen_by_outputs.copies_among([scan.image for scan in scans])

    def strangeness(self, images: Tensor, features: np.ndarray) -> np.ndarray:
        """Return how far out each scan's picture or features lie. Above 1 it is further than the training scans'."""
        known = self.reference
        distances = (self._unlikeness(images), feature_distance(features, known["mean"], known["spread"]))
        return (np.column_stack(distances) / known["limits"]).max(1)

    def _unlikeness(self, images: Tensor) -> np.ndarray:
        colours = self.config.colours
        typical = pooled(torch.tensor(self.reference["template"])[None, :colours], COARSE)[0]
        return unlikeness(pooled(images[:, :colours], COARSE), typical)

    def unusable(self, image: Tensor, facts: Facts) -> str:
        """Return why no prediction can be made of one of `inputs`, or ""."""
        steps = self.config.image
        # Only what the preprocessing leaves as it is. A scan just outside the template's space may still do.
        is_odd = self._unlikeness(image[None])[0] > self.reference["limits"][0]
        is_misplaced = facts.in_template is False and not steps.is_registered and is_odd
        lasting = Facts(
            has_skull=None if steps.brain_mask or steps.tissues else facts.has_skull,
            in_template=False if is_misplaced else None,
        )
        for flag in unfamiliar(lasting, self.info.appearance):
            return f"{flag}. Process it as they were."
        return out_of_bounds(image.numpy(), self.reference, self.config.colours)

    def misnamed(self, path: Files) -> str:
        """Return a sentence if a file's name shows another modality than the training scans' did, or ""."""
        trained_on, own = self.info.suffixes, suffixes_of(each_file(path)[:1])
        if trained_on and own and own[0] not in trained_on:
            return f"it is named as a {own[0]} scan, and the training scans were {listing(trained_on)}. Give those."
        return ""


def _require_same_features(folder: Path, config: Config, network: nn.Module, reference: dict[str, np.ndarray]) -> None:
    """Refuse a network that has changed. Code that is not medkdu's can do so, and still take the same tensors."""
    stored = reference["template_features"]
    now = template_features(network, reference["template"])
    if now.shape != stored.shape or not np.linalg.norm(now - stored) <= _TOLERANCE * np.linalg.norm(stored):
        raise InputError(
            f"{folder}: the network {config.model.encoder} no longer gives the features that it gave in training. "
            "Restore the code, or the version of its library, that the model was made with."
        )
