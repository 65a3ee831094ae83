"""Opens a stored encoder, and takes a file through it exactly as in training."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from medkdu import plugins
from medkdu.data.channels import Files, each_file
from medkdu.data.preprocessing import ANATOMY_VERSION, Appearance, Facts, Modality, Prepared, Scan, unfamiliar
from medkdu.data.scans import as_float, model_input, pooled
from medkdu.data.seen import SeenCohort, SeenHashes
from medkdu.errors import InputError, listing
from medkdu.evaluation.failures import unlikeness
from medkdu.files import read_json, read_tensors
from medkdu.images.modalities import modality_named
from medkdu.networks.foreign import is_foreign
from medkdu.recipe.documents import validate
from medkdu.recipe.schema import Config
from medkdu.study.history import history_of_model
from medkdu.study.input_bounds import out_of_bounds, suffixes_of
from medkdu.study.networks import empty_network
from medkdu.training.checkpoints import load_weights

COARSE = 2048
_TOLERANCE = 1e-3
_FILES = ("model.json", "encoder.safetensors", "reference.safetensors")


def feature_distance(features: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return the mean squared z-score. A unit that was nearly silent in training does not get to decide alone."""
    return np.square((features - mean) / (spread + 0.1 * spread.mean() + 1e-12)).mean(1)


@torch.no_grad()
def template_features(network: nn.Module, template: np.ndarray) -> np.ndarray:
    """Return the features of the mean training image, by which a changed network is noticed."""
    return network.cpu().eval()(torch.tensor(template)[None])[0].numpy()


def model_folder(path: str | Path) -> Path:
    """Return the folder of the model, given that or the run that holds it."""
    path = Path(path).expanduser()
    folder = path / "model" if (path / "model").is_dir() else path
    absent = [name for name in _FILES if not (folder / name).is_file()]
    if absent and (folder / "model.json").is_file() and "inputs" in read_json(folder / "model.json"):
        raise InputError(f"{folder}: it has no encoder. Either its study had no images, or {listing(absent)} was lost.")
    if absent:
        raise InputError(
            f"{folder}: {listing(absent)} not found. Give a finished run, a pretraining with eval.targets=null, or "
            "the whole model/ folder of either."
        )
    return folder


def stored_recipe(folder: Path, about: dict[str, Any]) -> Config:
    """Return the keys of a recipe that model.json holds. Nothing is imported."""
    try:
        image = dict(about["preprocessing"])
        version = image.pop("version")
        if about.get("anatomy_version"):  # a model from before this key kept a stripped brain's halo
            image.setdefault("trim_halo", False)
        keys = {"modality": about["modality"], "image": image, "model": about["encoder"], "data": about["data"]}
    except (KeyError, TypeError, ValueError) as error:
        raise does_not_fit(folder, error) from error
    config = validate(Config, keys, str(folder))
    if version != modality_named(config.modality).version:
        raise InputError(f"{folder}: its preprocessing is version {version}, from a newer medkdu. Upgrade.")
    if about.get("anatomy_version") not in (None, ANATOMY_VERSION):
        raise InputError(f"{folder}: its brain masks and registration are those of a newer medkdu. Upgrade.")
    return config


def require_trust(folder: Path, what: str, name: str, trust_code: bool) -> None:
    if plugins.needs_import(name) and not trust_code:
        raise InputError(
            f"{folder}: its {what} is {name}, and importing that runs code. If you trust it, add --trust-code, or in "
            "Python trust_code=True."
        )


@dataclass(frozen=True)
class Encoder:
    """A trained network with its preprocessing, and whom it has seen.

    Attributes:
        about: What model.json holds.
        config: The recipe's keys that still matter.
        network: From prepared images to features.
        reference: What the training scans are like.
    """

    folder: Path
    about: dict[str, Any]
    config: Config
    modality: Modality
    network: nn.Module
    reference: dict[str, np.ndarray]

    @classmethod
    def load(cls, path: str | Path, trust_code: bool = False) -> Self:
        """`path` is a model folder, or the run that holds one. Only with `trust_code` is a user's network imported."""
        folder = model_folder(path)
        about = read_json(folder / "model.json")
        config = stored_recipe(folder, about)
        require_trust(folder, "network", config.model.encoder, trust_code)
        try:
            network = empty_network(config, about["vae"])
            load_weights(folder / "encoder.safetensors", network)
            reference = read_tensors(folder / "reference.safetensors")[0]
            parts = cls._more_parts(folder, about, config, trust_code)
        except (KeyError, TypeError, RuntimeError) as error:
            raise does_not_fit(folder, error) from error
        if is_foreign(config.model.encoder):
            _require_same_features(folder, config, network, reference)
        return cls(folder, about, config, modality_named(config.modality), network.eval(), reference, **parts)

    @classmethod
    def _more_parts(cls, folder: Path, about: dict[str, Any], config: Config, trust_code: bool) -> dict[str, Any]:
        """Return the fields that a subclass adds."""
        return {}

    @cached_property
    def seen(self) -> SeenHashes:
        if "start" in self.about:
            return history_of_model(self.folder)
        # The first release recorded only the images' hashes, and the names of the probes' sites.
        cohort = SeenCohort.of_names("encoder", (), self.about["sites"])
        cohort = replace(cohort, images=self.reference["seen"], lacks_people=True, lacks_sites=True)
        gap = (
            "The encoder was saved by an earlier medkdu, which did not record its people, or the sites of a separate "
            "pretraining cohort. The leak audit finds its very images, and neither near-copies nor other scans of the "
            "same people."
        )
        return SeenHashes((cohort,), (gap,))

    @property
    def appearance(self) -> Appearance:
        return self.about.get("appearance", {})

    def read(self, path: Files, item: int = -1) -> Scan:
        """Return a sample as its file holds it, or the file of each of its channels."""
        if self.config.image.bits:
            raise InputError(f"{self.folder}: a RandBits model takes only its own benchmark's images. Use another.")
        for file in each_file(path):
            if not os.path.exists(file):  # noqa: PTH110, since Path's raises for a name that is too long
                raise InputError(f"{file}: no such file. Check the path.")
        data = self.config.data
        is_array = all(Path(file).suffix.lower() == ".npy" for file in each_file(path))
        if not (is_array or self.about.get("orients_headers")):  # it was stated for the training arrays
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
        """Above 1, a scan's picture or features lie further out than the training scans' do."""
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
        for flag in unfamiliar(lasting, self.appearance):
            return f"{flag}. Process it as they were."
        return out_of_bounds(image.numpy(), self.reference, self.config)

    def misnamed(self, path: Files) -> str:
        """Return a sentence if a file's name shows another modality than the training scans' did, or ""."""
        trained_on, own = self.about.get("suffixes", []), suffixes_of(each_file(path)[:1])
        if trained_on and own and own[0] not in trained_on:
            return f"it is named as a {own[0]} scan, and the training scans were {listing(trained_on)}. Give those."
        return ""


def _require_same_features(folder: Path, config: Config, network: nn.Module, reference: dict[str, np.ndarray]) -> None:
    """Code that is not medkdu's can change, and still take the same tensors."""
    stored = reference["template_features"]
    now = template_features(network, reference["template"])
    if now.shape != stored.shape or not np.linalg.norm(now - stored) <= _TOLERANCE * np.linalg.norm(stored):
        raise InputError(
            f"{folder}: the network {config.model.encoder} no longer gives the features that it gave in training. "
            "Restore the code, or the version of its library, that the model was made with."
        )


def does_not_fit(folder: Path, error: Exception) -> InputError:
    cause = " ".join(repr(error).split())[:200]
    return InputError(f"{folder}: its files do not fit together ({cause}). Copy the folder again.")
