"""`model.weights` that are a hub's model or a weights file. They load whole, or not at all."""

from pathlib import Path
from typing import Any

from torch import nn

from medkdu.errors import InputError
from medkdu.networks.hub_models import HubModel, is_hub_name, open_hub_model
from medkdu.networks.weight_files import WeightsFile
from medkdu.recipe.schema import Config
from medkdu.seeds import seeded


def recipe_defaults(weights: str) -> dict[str, Any]:
    """Return the dotted recipe keys that the weights imply. Only names, shapes and settings are read."""
    return open_weights(weights).recipe_defaults()


def load_foreign(encoder: nn.Module, config: Config) -> None:
    """Load `config.model.weights` into the bare encoder, or raise an InputError that says what to set."""
    assert config.model.weights is not None
    with seeded("weights"):  # a network that is built for comparison draws nothing from the caller's generator
        open_weights(config.model.weights).load(encoder, config)


def open_weights(weights: str) -> WeightsFile | HubModel:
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
