"""`model.weights` that are a file or a hub's model. They load whole, or not at all.

A file holds a state dict, a training checkpoint of another program, or an encoder that medkdu wrote.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from medkdu import plugins, upgrade
from medkdu.errors import InputError
from medkdu.files import read_tensors
from medkdu.networks.foreign import unwrapped
from medkdu.networks.hub import HubModel, is_hub_name, open_hub_model
from medkdu.networks.origins import as_overrides, check_architecture, name_resnets, recognise
from medkdu.networks.state_dicts import StateDict, Taken, find_copies, load_tensors, name_like, read_torch_file
from medkdu.recipe.data_keys import Image
from medkdu.recipe.fields import validate
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import Model
from medkdu.seeds import seeded

# Under this key an export describes itself. In a run, the description is in the header that all its files have.
METADATA_KEY = "medkdu_encoder"
_ARCHITECTURE_KEYS = ("encoder", "options", "stem")
_DESCRIBED_KEYS = {*_ARCHITECTURE_KEYS, "head_layer"}
# A network that pools globally takes other sides than it was trained on. One that does not has tensors that say so.
_FREE_IMAGE_KEYS = ("shape", "resize")


class WeightsFile:
    """A single file of weights, in safetensors or from torch.save."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.is_safetensors = file.read(9)[8:] == b"{"  # the header's length, and then JSON
        self.is_safetensors |= path.suffix.lower() == ".safetensors"

    def recipe_defaults(self) -> dict[str, Any]:
        """Return the dotted recipe keys that the file states, or that its tensors imply."""
        described = self.trained_with()
        if described is None:
            return recognise(self._read(shapes_only=True)).settings
        model, image = described
        defaults = {f"image.{key}": value for key, value in image.model_dump(mode="json").items()}
        if not plugins.is_own(model.encoder):  # a file never gets to name code that would be imported
            defaults |= {"model.encoder": model.encoder, "model.stem": model.stem, "model.head_layer": model.head_layer}
            defaults |= {f"model.options.{name}": value for name, value in model.options.items()}
        return defaults

    def load(self, encoder: nn.Module, config: Config) -> Taken:
        """Load the file into the bare encoder, unless the recipe's network would compute something else with it."""
        state = self._read(shapes_only=False)
        network = unwrapped(encoder)
        if described := self.trained_with():
            self._check_description(*described, config)
            remedy = "Unset model.options and image.shape, and the file's own are taken."
        else:
            state = name_like(network, state, name_resnets(state))
            origin = recognise(state, find_copies(state.tensors, network.state_dict(), str(self.path))[0])
            check_architecture(origin, network, config, str(self.path))
            remedy = origin.remedy
        return load_tensors(network, state, str(self.path), remedy)

    def _read(self, shapes_only: bool) -> StateDict:
        state = self._read_safetensors(shapes_only) if self.is_safetensors else read_torch_file(self.path, shapes_only)
        if not state.tensors:
            raise InputError(
                f"{self.path}: it has no state dict. A whole pickled or scripted model cannot be read without running "
                "its code. Save it again, with torch.save(model.state_dict(), path)."
            )
        return state

    def _read_safetensors(self, shapes_only: bool) -> StateDict:
        with self._safetensors() as file:
            names = file.keys()
            if shapes_only:
                return StateDict({name: torch.empty(file.get_slice(name).get_shape(), device="meta") for name in names})
            return StateDict({name: file.get_tensor(name) for name in names})

    def _safetensors(self) -> Any:
        try:
            return safe_open(self.path, framework="pt")
        except SafetensorError as error:
            raise InputError(f"{self.path}: not a whole safetensors file ({error}). Copy it again.") from error

    @cached_property
    def description(self) -> dict[str, Any] | None:
        """What a file that medkdu wrote says of itself, or else the model.json beside it does."""
        if not self.is_safetensors:
            return None
        with self._safetensors() as file:
            metadata = file.metadata() or {}
        header = read_tensors(self.path, mapped=True)[1] if "medkdu" in metadata else {}
        if "state" in header:
            raise InputError(
                f"{self.path}: this is the checkpoint of a training, which does not record whom it has seen. Give the "
                "fit's encoder.safetensors, or finish the training by running its command again."
            )
        if "encoder" in header:
            return header
        text = metadata.get(METADATA_KEY)
        beside = self.path.with_name("model.json")
        if text is None and self.path.name == "encoder.safetensors" and beside.is_file():
            text = beside.read_bytes()
        try:
            return None if text is None else dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path}: its description is damaged ({error!r}). Export it again.")

    def trained_with(self) -> tuple[Model, Image] | None:
        """Return the network and preprocessing of a file that medkdu wrote."""
        about = self.description
        if about is None:
            return None
        try:
            model = {key: value for key, value in about["encoder"].items() if key in _DESCRIBED_KEYS}
            image = {key: value for key, value in about["preprocessing"].items() if key != "version"}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(error) from error
        if about.get("vae"):
            raise InputError(f"{self.path}: it holds a VAE, which is no model.encoder. Give other model.weights.")
        return validate(Model, model, str(self.path)), validate(Image, upgrade.preprocessing(image), str(self.path))

    def _check_description(self, model: Model, image: Image, config: Config) -> None:
        """Refuse a recipe whose network or preprocessing is not the one that the file was trained with."""
        wanted = {f"image.{key}": value for key, value in image if key not in _FREE_IMAGE_KEYS}
        given = {f"image.{key}": value for key, value in config.image}
        # A user's own network may have moved to another module, and only its tensors can be checked.
        if not (plugins.is_own(model.encoder) and plugins.is_own(config.model.encoder)):
            wanted |= {f"model.{key}": getattr(model, key) for key in _ARCHITECTURE_KEYS}
            given |= {f"model.{key}": getattr(config.model, key) for key in _ARCHITECTURE_KEYS}
        if model.head_layer and not config.train.epochs:  # the layers beyond it were never trained
            wanted["model.head_layer"] = model.head_layer
            given["model.head_layer"] = config.model.head_layer
        changes = {key: value for key, value in wanted.items() if given[key] != value}
        if changes:
            raise InputError(
                f"{self.path}: it was trained with another network or preprocessing than the recipe's. "
                f"Set: {as_overrides(changes)}"
            )


def describe_encoder(config: Config, vae: dict[str, Any] | None, seen: str) -> dict[str, Any]:
    """Return what a file of weights says of itself, in the terms of model.json. `seen` is whom they have seen."""
    return {
        "encoder": config.model.model_dump(mode="json", include=_DESCRIBED_KEYS),
        "preprocessing": config.image.model_dump(mode="json"),
        "vae": vae,
        "seen": seen,
    }


def open_weights(weights: str) -> WeightsFile | HubModel:
    """Return what `model.weights` names: a file, an export's folder, or a hub's model by its folder or name."""
    path = Path(weights).expanduser()
    if path.is_file():
        is_of_a_hub_model = path.name == "model.safetensors" and path.with_name("config.json").is_file()
        return open_hub_model(str(path.parent)) if is_of_a_hub_model else WeightsFile(path)
    if (path / "encoder.safetensors").is_file():  # what `medkdu export` wrote
        return WeightsFile(path / "encoder.safetensors")
    if path.is_dir():
        return open_hub_model(str(path))
    if is_hub_name(weights):
        return open_hub_model(weights)
    raise InputError(
        f"{weights}: no such file or folder (model.weights). Check the path, or name a model such as "
        "timm/resnet18.a1_in1k."
    )


def recipe_defaults(weights: str) -> dict[str, Any]:
    """Return the dotted recipe keys that the weights imply. Only names, shapes and settings are read."""
    return open_weights(weights).recipe_defaults()


def load_pretrained(encoder: nn.Module, config: Config) -> Taken:
    """Load `config.model.weights` into the bare encoder, or raise an InputError that says what to set."""
    assert config.model.weights is not None
    with seeded("weights"):  # a network that is built for comparison draws nothing from the caller's generator
        return open_weights(config.model.weights).load(encoder, config)
