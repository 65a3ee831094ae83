"""`model.weights`: the encoder that every fit starts from, or that is scored as it is."""

import hashlib
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medkdu import plugins
from medkdu.console import say
from medkdu.data.preprocessing import Appearance
from medkdu.data.seen import SeenHashes
from medkdu.errors import InputError, listing
from medkdu.model.encoder import Encoder, folder_of_encoder
from medkdu.model.history import history_of_weights
from medkdu.model.info import read_info
from medkdu.networks.encoders import encoder_of, random_network
from medkdu.networks.foreign import unwrapped
from medkdu.networks.freezing import freeze
from medkdu.networks.state_dicts import Taken
from medkdu.networks.weights import WeightsFile, load_pretrained, open_weights, recipe_defaults
from medkdu.recipe.data_keys import Image
from medkdu.recipe.schema import Config

# What a recipe takes from an encoder of medkdu's where it is silent, and may set otherwise.
_READ_OUT = {"layers", "grid", "mirror", "head_layer", "head_grid"}
_NETWORK = {"encoder", "stem", "options"}


@dataclass(frozen=True)
class InitialWeights:
    """The weights that a training begins with, and what is known of their own training.

    Attributes:
        name: What a report calls it. It says where the encoder lay in a file that holds more, such as another copy.
        state: The bare encoder's, without any read-out.
        image: The preprocessing of the images that `seen` records, where the recipe's may differ from it.
    """

    name: str
    state: dict[str, Tensor]
    seen: SeenHashes
    simulated: bool = False
    image_kind: str = ""
    appearance: Appearance | None = None
    image: Image | None = None

    @cached_property
    def digest(self) -> str:
        hashed = hashlib.sha256()
        for name, tensor in self.state.items():
            hashed.update(name.encode())
            hashed.update(tensor.to(torch.float32).contiguous().numpy().tobytes())
        return hashed.hexdigest()


def initial_network(config: Config, start: InitialWeights | None) -> nn.Module:
    """Return the network that a training begins with."""
    network = random_network(config)
    if start:
        encoder_of(network).load_state_dict(start.state)
    freeze_early_layers(network, config)
    return network


def freeze_early_layers(network: nn.Module, config: Config) -> None:
    if config.model.freeze:
        freeze(encoder_of(network), config.model.freeze)


def defaults_of_weights(weights: str) -> dict[str, Any]:
    """Return the keys that these weights were trained with, for a recipe that leaves them out."""
    folder = _own_folder(weights)
    if folder is None:
        return recipe_defaults(weights)
    stored = read_info(folder).recipe(folder)
    # An import path runs code, so only the user's own recipe may name one.
    adopted = _READ_OUT if plugins.is_own(stored.model.encoder) else _READ_OUT | _NETWORK
    return {
        "modality": stored.modality,
        "image": stored.image.model_dump(mode="json"),
        "model": stored.model.model_dump(mode="json", include=adopted),
    }


def load_initial_weights(config: Config) -> InitialWeights | None:
    """Read `model.weights`, and refuse them unless every tensor and the preprocessing fit the recipe.

    A `model.encoder` that is already built brings its own.
    """
    weights = config.model.weights
    if not weights and not plugins.is_built_network(config.model.encoder):
        return None
    folder = _own_folder(weights) if weights else None
    if folder is not None:
        return _own_start(config, folder)
    encoder = encoder_of(random_network(config))
    taken = Taken()
    if weights:
        taken = load_pretrained(encoder, config)
        name = Path(weights).name if Path(weights).exists() else weights
        source = open_weights(weights)
        if isinstance(source, WeightsFile) and (seen := history_of_weights(source)) is not None:
            described = source.trained_with()
            return InitialWeights(name, encoder.state_dict(), seen, image=described[1] if described else None)
    else:
        name = f"the given {type(unwrapped(encoder)).__name__}"
    gap = (
        f"The weights of {name} do not record whom they have seen, so the leak audit cannot cover them. If they were "
        "trained on any of the scored scans, people or sites, the scores are too good."
    )
    if taken.copies or taken.left_out:
        instead = f", and not its copy under {listing(taken.copies)}" if taken.copies else ""
        left_out = f" Left out: {listing(taken.left_out)}." if taken.left_out else ""
        say(f"{name}: took the encoder under {taken.place}{instead}.{left_out}")
        name = f"{name} ({taken.place})"
    return InitialWeights(name, encoder.state_dict(), SeenHashes(gaps=(gap,)))


def _own_folder(weights: str) -> Path | None:
    """Return the model folder, if `weights` are medkdu's."""
    path = Path(weights)
    if path.name == "encoder.safetensors" and (path.parent / "reference.safetensors").is_file():
        return folder_of_encoder(path.parent)
    if (path / "sweep.json").is_file():
        raise InputError(f"model.weights: {path} is a sweep. Give one of its runs.")
    # What `medkdu export` writes has a model.json too, but is only a file of weights.
    if any((path / name).is_file() for name in ("run.json", "reference.safetensors", "model/model.json")):
        return folder_of_encoder(path)
    return None


def _own_start(config: Config, folder: Path) -> InitialWeights:
    info = read_info(folder)
    if info.vae:
        raise InputError(f"model.weights: {folder} holds a VAE, which is no model.encoder. Use medkdu features on it.")
    stored = info.recipe(folder)
    mismatches = dict(_mismatches(stored, config))
    if mismatches:
        words = shlex.join(f"{key}={_as_override(value)}" for key, value in mismatches.items())
        runs_code = plugins.is_own(mismatches.get("model.encoder", ""))
        caution = " Its network is an import path, so name that only if you trust its code." if runs_code else ""
        raise InputError(
            f"model.weights: the encoder in {folder} was trained with other values of {', '.join(mismatches)}, and "
            f"its features would be wrong.{caution} Set: {words}"
        )
    # Where the network is a user's own, the recipe has just been seen to name it.
    encoder = Encoder.load(folder, trust_code=True)
    name = folder.parent.name if folder.name == "model" else folder.name
    state = encoder_of(encoder.network).state_dict()
    return InitialWeights(name, state, encoder.seen.by_the_encoder(), info.simulated, info.image_kind, info.appearance)


def _mismatches(stored: Config, config: Config) -> Iterator[tuple[str, Any]]:
    """Yield each key that must be as the encoder was trained and is not, with the encoder's value."""
    if stored.modality != config.modality:
        yield "modality", stored.modality
        return
    network = set(_NETWORK)
    if stored.model.head_layer and not config.train.epochs:  # the layers beyond it were never trained
        network.add("head_layer")
    for section, keys in (("image", None), ("model", network)):
        theirs = getattr(stored, section).model_dump(mode="json", include=keys)
        ours = getattr(config, section).model_dump(mode="json", include=keys)
        for key, value in theirs.items():
            if ours[key] != value:
                yield f"{section}.{key}", value


def _as_override(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
