"""From `model.encoder` to a network that maps (n, C, ...) in 2D or 3D to (n, width). And the projection head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor, nn

from medkdu.errors import InputError, did_you_mean
from medkdu.networks import architectures
from medkdu.networks.architectures import conv_stack as conv_stack
from medkdu.networks.foreign import build_foreign, is_foreign
from medkdu.networks.layout import layout_of, stage_outputs
from medkdu.recipe.fields import as_list
from medkdu.recipe.sections.training import Model

_Channels = Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list), Field(min_length=1)]


@dataclass(frozen=True)
class Architecture:
    """One of medkdu's own networks.

    Attributes:
        build: Takes the number of axes and of input channels, and the options by name.
        options: The type of each key of `model.options` that it takes.
        has_small_stem: `build` takes `small_stem` too.
        smallest_side, multiple: Sides that `multiple` does not divide lose their far edge to pooling.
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
    """`shape` is one input's, channels first."""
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


def check_shape(model: Model, shape: Sequence[int]) -> list[str]:
    """Refuse settings and a grid that the encoder cannot take, and warn of a grid that it takes badly.

    Nothing is built. `shape` is `image.shape`.
    """
    if is_foreign(model.encoder):
        _check_foreign(model)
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


def _check_foreign(model: Model) -> None:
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


def projection_head(width: int, hidden: int, out: int, dropout: float = 0.0) -> nn.Sequential:
    """The paper's head, two layers with batch norm between them, or without `hidden` only its first half."""
    head = nn.Sequential()
    if dropout:
        head.append(nn.Dropout(dropout))
    head.append(nn.Linear(width, hidden or out, bias=False))
    head.append(nn.BatchNorm1d(hidden or out))
    if hidden:
        head.append(nn.ReLU())
        head.append(nn.Linear(hidden, out))
    return head
