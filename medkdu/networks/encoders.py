"""Builds the network that a recipe's `model` section describes, and checks it before any training.

An encoder maps images (n, C, ...) in 2D or 3D to features (n, width). A `shape` is one input's, channels first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor, nn

from medkdu.errors import InputError, did_you_mean
from medkdu.networks import architectures
from medkdu.networks.autoencoder import VAE
from medkdu.networks.foreign import build_foreign, is_foreign
from medkdu.networks.freezing import freeze
from medkdu.networks.heads import Readout
from medkdu.networks.layout import layout_of, stage_outputs, stages
from medkdu.recipe.fields import as_list
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import Model
from medkdu.seeds import seeded

_Channels = Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list), Field(min_length=1)]


@dataclass(frozen=True)
class Architecture:
    """One of medkdu's own networks.

    Attributes:
        build: Takes the number of axes and of input channels, and the options by name.
        options: The type of each key of `model.options` that it takes.
        has_small_stem: `build` takes `small_stem` too.
        smallest_side: The fewest voxels a side that it takes.
        multiple: Sides that this does not divide lose their far edge to pooling.
    """

    build: Callable[..., nn.Module]
    options: dict[str, Any] = field(default_factory=dict)
    has_small_stem: bool = False
    smallest_side: int = 1
    multiple: int = 1


ENCODERS = {
    "densenet121": Architecture(architectures.densenet121, {"final_norm": bool}, smallest_side=29, multiple=32),
    "convnet": Architecture(architectures.convnet, {"width": PositiveInt}, has_small_stem=True),
    "resnet18": Architecture(partial(architectures.resnet, depth=18), has_small_stem=True),
    "resnet50": Architecture(partial(architectures.resnet, depth=50), has_small_stem=True),
    "sfcn": Architecture(architectures.sfcn, {"channels": _Channels}, smallest_side=32, multiple=32),
    "medicalnet": Architecture(
        architectures.medicalnet, {"depth": Literal[10, 18, 34, 50, 101, 152, 200], "shortcut": Literal["A", "B"]}
    ),
}


def build_encoder(model: Model, shape: Sequence[int]) -> nn.Module:
    """Return `model.encoder` with random weights, and without any read-out."""
    if is_foreign(model.encoder):
        return build_foreign(model.encoder, model.options, shape)
    architecture = _architecture(model)
    options = checked_options(model)
    if architecture.has_small_stem:
        options["small_stem"] = model.stem == "small"
    return architecture.build(len(shape) - 1, shape[0], **options)


def _architecture(model: Model) -> Architecture:
    if model.encoder not in ENCODERS:
        raise InputError(
            f'model.encoder is "{model.encoder}".{did_you_mean(model.encoder, ENCODERS)} '
            f"Choose from: {', '.join(ENCODERS)}. Or name timm/NAME, monai/NAME or package.module:callable."
        )
    return ENCODERS[model.encoder]


def checked_options(model: Model) -> dict[str, Any]:
    """Return `model.options` as one of medkdu's own networks takes them."""
    types = _architecture(model).options
    options = {}
    for name, value in model.options.items():
        if name not in types:
            known = f"Its options are: {', '.join(types)}." if types else "It has none."
            raise InputError(f"model.encoder={model.encoder} has no option model.options.{name}. {known}")
        try:
            options[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise InputError(f"model.options.{name} is {value!r}. {error.errors()[0]['msg']}.") from error
    return options


def build_network(model: Model, shape: Sequence[int]) -> nn.Module:
    """Return the encoder with the read-out that the probes get."""
    encoder = build_encoder(model, shape)
    if model.is_plain:
        return encoder
    only_mirrored = model.model_copy(update={"mirror": False}).is_plain
    taps = {} if is_foreign(model.encoder) and only_mirrored else _taps(model, shape, model.layers)
    return Readout(encoder, taps, _cells(model.grid, shape), model.mirror)


def pretraining_encoder(network: nn.Module, model: Model, shape: Sequence[int]) -> tuple[nn.Module, int]:
    """Return the network's encoder with the read-out that the projection head gets, and that read-out's width."""
    encoder = encoder_of(network)
    if not model.head_layer and math.prod(model.head_grid) == 1:
        return encoder, layout_of(encoder).width
    taps = _taps(model, shape)
    cells = _cells(model.head_grid, shape)
    ((channels, *sides),) = taps.values()
    width = channels * math.prod(map(min, sides, cells))
    return Readout(encoder, taps, cells, mirror=False), width


def encoder_of(network: nn.Module) -> nn.Module:
    """Return the encoder without its read-out."""
    return network.encoder if isinstance(network, Readout) else network


def _cells(grid: tuple[int, ...], shape: Sequence[int]) -> tuple[int, ...]:
    """Return the number of cells on each axis. One number stands for every axis."""
    return grid * ((len(shape) - 1) // len(grid))


def _taps(model: Model, shape: Sequence[int], layers: Sequence[int] = ()) -> dict[int, torch.Size]:
    """Return the stage of each of `layers`, with the shape of its map.

    Layer n is the last stage at the nth resolution. Without `layers`, it is the deepest one that is trained.
    """
    require_inner_maps(model, "A grid read-out")
    with torch.device("meta"):
        outputs = stage_outputs(build_encoder(model, shape).eval(), torch.empty(1, *shape))
        by_resolution = {maps.shape[2:]: (stage, maps.shape[1:]) for stage, maps in enumerate(outputs)}
    trained = list(by_resolution.values())[: model.head_layer]
    if max([*layers, model.head_layer or 0]) > len(trained):
        raise InputError(
            f"{model.encoder} has {len(by_resolution)} resolutions on this grid, and none beyond model.head_layer is "
            "trained. Lower model.layers or model.head_layer."
        )
    return dict(trained[layer - 1] for layer in layers or [len(trained)])


def feature_maps(encoder: nn.Module, images: Tensor) -> list[Tensor]:
    """Return the last map at each resolution, finest first."""
    if layout_of(encoder).foreign:
        raise InputError(_no_inner_maps("This method", "the encoder"))
    by_resolution = {maps.shape[2:]: maps for maps in stage_outputs(encoder, images)}
    return list(by_resolution.values())


def require_inner_maps(model: Model, reader: str) -> None:
    """Refuse a foreign network. `reader` is the setting that needs its feature maps, as in "method=genesis"."""
    if is_foreign(model.encoder):
        raise InputError(_no_inner_maps(reader, model.encoder))


def _no_inner_maps(reader: str, encoder: str) -> str:
    return (
        f"{reader} reads the encoder's inner feature maps, and of {encoder} medkdu knows only the output. "
        f"Do without it, or choose a model.encoder from: {', '.join(ENCODERS)}."
    )


def check_network(config: Config) -> None:
    """Refuse a recipe whose encoder cannot be built, take its images, be read out or be frozen as it says."""
    model = config.model
    check_shape(model, config.image.shape)
    if model.layers or model.head_layer:
        _taps(model, config.input_shape, model.layers)
    if not is_foreign(model.encoder) and not model.freeze:
        return
    with seeded("trial"):
        encoder = build_encoder(model, config.input_shape)
        if is_foreign(model.encoder):
            _require_independent_rows(encoder, config)
        if model.freeze:
            freeze(encoder, model.freeze)
    if config.train.epochs or config.eval.finetune_epochs:
        _require_something_to_train(encoder, config)


def check_shape(model: Model, shape: Sequence[int]) -> list[str]:
    """Refuse settings and a grid that the encoder cannot take, and warn of a grid that it takes badly.

    Nothing is built. Here `shape` is `image.shape`, without the channels.
    """
    if is_foreign(model.encoder):
        _check_foreign_settings(model)
        return []
    name = model.encoder
    architecture = _architecture(model)
    smallest_side = architecture.smallest_side
    multiple = architecture.multiple
    if channels := checked_options(model).get("channels"):  # every block but the last halves the map
        smallest_side = multiple = 2 ** (len(channels) - 1)
    if model.stem == "small" and not architecture.has_small_stem:
        raise InputError(f"{name} has no small stem. Set model.stem=large.")
    if min(shape) < smallest_side:
        raise InputError(
            f"{name} needs at least {smallest_side} voxels a side, and image.shape is {list(shape)}. "
            "Raise it, or set model.encoder=convnet."
        )
    if any(side % multiple for side in shape):
        return [f"{name} loses the far edge of a {list(shape)} grid. Use multiples of {multiple}."]
    return []


def _check_foreign_settings(model: Model) -> None:
    if model.stem == "small":
        raise InputError(f"model.stem=small would be ignored by {model.encoder}. Set model.stem=large.")
    is_set = {
        "model.layers": bool(model.layers),
        "model.grid": math.prod(model.grid) > 1,
        "model.head_layer": bool(model.head_layer),
        "model.head_grid": math.prod(model.head_grid) > 1,
    }
    for key, given in is_set.items():
        if given:
            require_inner_maps(model, key)


@torch.no_grad()
def _require_independent_rows(encoder: nn.Module, config: Config) -> None:
    """Refuse features that depend on the other scans of a batch. They would carry those scans' site, for one."""
    scan, other, another = torch.randn(3, *config.input_shape)
    first = encoder.eval()(torch.stack([scan, other]))[0]
    second = encoder(torch.stack([scan, 3 * another + 1]))[0]
    if not (first - second).norm() <= 1e-3 * first.norm():
        raise InputError(
            f"model.encoder={config.model.encoder} gives one image different or non-finite features, in evaluation "
            "mode. Remove what is random there, or what mixes the images of a batch, as batch norm does without "
            "running statistics."
        )


def _require_something_to_train(encoder: nn.Module, config: Config) -> None:
    trained = [encoder]
    if config.model.head_layer:
        (last_stage,) = _taps(config.model, config.input_shape)
        trained = stages(encoder)[: last_stage + 1]
    if not any(parameter.requires_grad for module in trained for parameter in module.parameters()):
        raise InputError(
            f"model.encoder={config.model.encoder} has no weights that the loss could change. Freeze less, or raise "
            "model.head_layer if it is set."
        )


def random_network(config: Config) -> nn.Module:
    """Return the encoder with its read-out, as the seed draws it. It is the `random` baseline."""
    with seeded(config.seed, "encoder"):
        return build_network(config.model, config.input_shape)


def empty_network(config: Config, vae: Mapping[str, Any] | None) -> nn.Module:
    """Return the network that trained weights are loaded into. `vae` is what `Method.vae` gives."""
    if vae is None:
        return random_network(config)
    return VAE(torch.zeros(config.input_shape), torch.ones(()), vae["dim"], vae["network"])
