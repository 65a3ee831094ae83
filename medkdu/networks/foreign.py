"""Makes an encoder of somebody else's network: timm's, MONAI's, transformers' or the user's own.

A library's network is built by name, with random weights and no classifier. A saved model carries that name and
`model.options`, and may come from a stranger. So a name must be one that is known to build offline, and an option must
be a plain value for an argument that the network's own constructor names, and that has nothing to do with files,
downloads or devices.
"""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from medkdu import plugins
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.networks.layout import Layout, declare

_NOT_OF_THE_ARCHITECTURE = re.compile(
    r"pretrained|checkpoint|progress|url|cache|device|dtype|cfg|backbone|hyena|^_|^(self|args|kwargs)$"
)


class Foreign(nn.Module):
    """Turns whatever `network` returns into features (n, width).

    Attributes:
        input_shape: One input's, channels first.
        output: "class_token" takes the first token, and "pooler" a transformers model's own pooled output. Otherwise
            maps and tokens are averaged.
    """

    def __init__(self, network: nn.Module, input_shape: Sequence[int], output: str = "mean") -> None:
        super().__init__()
        self.network = network
        self.input_shape = tuple(input_shape)
        self.output = output

    def forward(self, images: Tensor) -> Tensor:
        result = self.network(images)
        if self.output == "pooler":
            return result.pooler_output.flatten(1)
        tensor = _main_tensor(result)
        if self.output == "class_token":
            return tensor[:, 0]
        if tensor.ndim == 2:
            return tensor
        if tensor.ndim == 3:
            return tensor.mean(1)
        if tensor.ndim == images.ndim:
            return tensor.flatten(2).mean(2)
        raise ValueError(f"it returns the shape {list(tensor.shape)}, which is no features, tokens or feature map")


def _main_tensor(result: Any) -> Tensor:
    """Return the tensor that holds the features, among all that a network returns."""
    if isinstance(result, Tensor):
        return result
    if isinstance(result, tuple):  # which starts with the output, as a ViT's does
        return _main_tensor(result[0])
    if isinstance(result, list):  # a feature pyramid, which ends with the deepest map
        return _main_tensor(result[-1])
    if isinstance(result, Mapping) and "last_hidden_state" in result:
        return result["last_hidden_state"]
    if isinstance(result, Mapping) and len(result) == 1:
        return _main_tensor(*result.values())
    raise ValueError(f"it returns a {type(result).__name__}, which does not say what the features are")


def is_foreign(name: str) -> bool:
    """Say whether `model.encoder` names a network that is not medkdu's own."""
    return plugins.is_own(name) or library_of(name) is not None


def library_of(name: str) -> str | None:
    """Return "timm" for "timm/resnet18", and None for a name that starts with no library."""
    library, slash, _ = name.partition("/")
    return library if slash and library in LIBRARIES else None


def unwrapped(encoder: nn.Module) -> nn.Module:
    """Return the network whose layers and tensors have the names that its authors gave them."""
    return encoder.network if isinstance(encoder, Foreign) else encoder


def build_foreign(name: str, options: dict[str, Any], shape: Sequence[int]) -> Foreign:
    """Build the network, and measure its width by a forward pass. `shape` is one input's, channels first."""
    library = library_of(name)
    try:
        if library:
            network, output = LIBRARIES[library](name.partition("/")[2], options, shape)
        else:
            network, output = _users_network(name, options, shape), "mean"
    except InputError:
        raise
    except Exception as error:  # a constructor that is not ours may raise anything
        raise InputError(
            f"model.encoder={name} cannot be built ({describe_error(error)}). Check model.options. "
            "A callable of your own must take spatial_dims, in_channels and those options by name."
        ) from error
    encoder = Foreign(network.to("cpu", torch.float32), shape, output)
    width = _measure_width(encoder, name)
    if not all(isinstance(value, Tensor) for value in encoder.state_dict().values()):
        raise InputError(f"model.encoder={name} has extra state that is no tensor, and cannot be saved. Remove it.")
    declare(encoder, Layout(width, blocks=tuple(_repeating_units(network, "network")), foreign=True))
    return encoder.train()


def _users_network(name: str, options: dict[str, Any], shape: Sequence[int]) -> nn.Module:
    part = plugins.resolve(name, "model.encoder")
    if isinstance(part, nn.Module):
        if options:
            raise InputError(f"model.encoder={name} is built already, and would ignore model.options. Unset them.")
        return copy.deepcopy(part)
    network = part(spatial_dims=len(shape) - 1, in_channels=shape[0], **copy.deepcopy(options))
    if not isinstance(network, nn.Module):
        raise InputError(f"model.encoder={name} returned a {type(network).__name__}. Return a torch.nn.Module.")
    # A callable may hand out the same network every time, and each fold must start from untouched weights.
    return copy.deepcopy(network)


@torch.no_grad()
def _measure_width(encoder: Foreign, name: str) -> int:
    images = torch.zeros(2, *encoder.input_shape)
    try:
        features = encoder.eval()(images)
    except Exception as error:
        raise InputError(
            f"model.encoder={name} fails on images of shape {list(images.shape)} ({describe_error(error)}). "
            "Check image.shape and model.options."
        ) from error
    if features.ndim != 2 or len(features) != len(images) or not features.is_floating_point():
        raise InputError(
            f"model.encoder={name} gives {features.dtype} of shape {list(features.shape)} for {len(images)} images. "
            "Return floats, with the images along the first axis."
        )
    return features.shape[1]


def _repeating_units(module: nn.Module, name: str) -> Iterator[str]:
    """Yield the names of the outermost members of a Sequential or ModuleList that are made of several layers."""
    for child_name, child in module.named_children():
        is_listed = isinstance(module, nn.Sequential | nn.ModuleList)
        is_callable = type(child).forward is not nn.Module.forward
        if is_listed and is_callable and len(list(child.children())) > 1:
            yield f"{name}.{child_name}"
        else:
            yield from _repeating_units(child, f"{name}.{child_name}")


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _arguments(*constructors: Callable[..., Any]) -> list[str]:
    """Return the constructors' arguments that describe the architecture."""
    names = [name for constructor in constructors for name in inspect.signature(constructor).parameters]
    return [name for name in dict.fromkeys(names) if not _NOT_OF_THE_ARCHITECTURE.search(name)]


def _check_options(encoder: str, options: dict[str, Any], arguments: Sequence[str], fixed: Collection[str]) -> None:
    """Refuse options that are not among `arguments`, or not plain values. `fixed` are those that medkdu sets."""
    allowed = [name for name in arguments if name not in fixed]
    for name, value in options.items():
        if name not in allowed:
            raise InputError(
                f"{encoder} does not take model.options.{name}.{did_you_mean(name, allowed)} Its options are: "
                f"{listing(allowed, 60)}. Weights come from model.weights. For any other argument, build the network "
                "in a function of your own, and name that as package.module:callable."
            )
        if not _is_plain(value):
            raise InputError(f"model.options.{name} holds a Python object. Give numbers, text, lists or mappings.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def timm_arguments(name: str, options: dict[str, Any], shape: Sequence[int]) -> dict[str, Any]:
    """Return the arguments of `timm.create_model`."""
    import timm

    known = timm.list_models()
    if name.partition(".")[0] not in known:
        raise InputError(f'timm has no network "{name}".{did_you_mean(name, known)} See timm.list_models().')
    if "." in name:
        raise InputError(
            f"model.encoder=timm/{name} names weights, and would not load them. Set model.weights=timm/{name}, or "
            f"for random weights model.encoder=timm/{name.partition('.')[0]}."
        )
    if len(shape) != 3:
        raise InputError(f"timm/{name} takes 2D images. For volumes, choose one of medkdu's or MONAI's networks.")
    with torch.device("meta"):
        network_class = type(timm.create_model(name))
    parents = [parent for parent in network_class.__mro__ if parent.__module__.startswith("timm.")]
    arguments = _arguments(*(parent.__init__ for parent in parents))  # type: ignore[misc]
    fixed = {"in_chans": shape[0], "num_classes": 0}
    _check_options(f"timm/{name}", options, arguments, fixed)
    if not options.get("global_pool", "default"):
        raise InputError("model.options.global_pool is empty, and timm's network must do its own pooling. Unset it.")
    defaults = timm.get_pretrained_cfg(name)
    has_fixed_size = defaults is not None and defaults.fixed_input_size
    size = {"img_size": tuple(shape[1:])} if has_fixed_size else {}
    return size | options | fixed


def _timm(name: str, options: dict[str, Any], shape: Sequence[int]) -> tuple[nn.Module, str]:
    import timm

    return timm.create_model(name, pretrained=False, **timm_arguments(name, options, shape)), "mean"


@dataclass(frozen=True)
class MonaiFamily:
    """The networks of one module of `monai.networks.nets`, and how to build them.

    Attributes:
        names: A pattern for their names.
        base: The class to which they pass their other arguments.
        channels: The argument that takes the number of input channels.
        fixed: Arguments that no option may change.
        defaults: Arguments that the constructor needs, where `model.options` has none.
        classifier: The layer that is replaced by an identity.
    """

    module: str
    names: str
    base: str
    channels: str = "in_channels"
    fixed: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    classifier: str = ""


_SWIN_UNETRS_ENCODER = {
    "embed_dim": 48,
    "window_size": 7,
    "patch_size": 2,
    "depths": [2] * 4,
    "num_heads": [3, 6, 12, 24],
}
_MONAI = (
    MonaiFamily("densenet", r"DenseNet\d*", "DenseNet", fixed={"out_channels": 1}, classifier="class_layers.out"),
    MonaiFamily("convnext", r"ConvNeXt\w*", "ConvNeXt", fixed={"out_channels": 1}, classifier="class_layers.out"),
    MonaiFamily("resnet", r"ResNet|resnet\d+", "ResNet", "n_input_channels", fixed={"feed_forward": False}),
    MonaiFamily("senet", r"SENet\d*|SEResNe[tx]t?\d+", "SENet", classifier="last_linear"),
    MonaiFamily("efficientnet", "EfficientNetBN", "EfficientNetBN", fixed={"pretrained": False}, classifier="_fc"),
    MonaiFamily("vit", "ViT", "ViT", defaults={"patch_size": 16}, classifier="classification_head"),
    MonaiFamily("swin_unetr", "SwinTransformer", "SwinTransformer", "in_chans", defaults=_SWIN_UNETRS_ENCODER),
)


def _monai_networks() -> dict[str, tuple[Any, MonaiFamily]]:
    networks = {}
    for family in _MONAI:
        try:
            module = import_module(f"monai.networks.nets.{family.module}")
        except ModuleNotFoundError:  # it came with a later MONAI
            continue
        for name, constructor in vars(module).items():
            if re.fullmatch(family.names, name) and getattr(constructor, "__name__", "") == name:
                networks[name] = (constructor, family)
    return networks


def monai_call(name: str, options: dict[str, Any], shape: Sequence[int]) -> tuple[Any, dict[str, Any], MonaiFamily]:
    """Return the network's constructor, its arguments and its family."""
    networks = _monai_networks()
    spellings = {known.casefold(): known for known in networks}
    if name.casefold() not in spellings:
        raise InputError(
            f'model.encoder is "monai/{name}".{did_you_mean(name, networks)} Choose from: {listing(networks, 60)}. '
            "Any other can be built in a function of your own, named as package.module:callable."
        )
    constructor, family = networks[spellings[name.casefold()]]
    accepted = _arguments(constructor, getattr(inspect.getmodule(constructor), family.base))
    axes = len(shape) - 1
    fixed = {"spatial_dims": axes, family.channels: shape[0], **family.fixed}
    if "img_size" in accepted:
        fixed["img_size"] = tuple(shape[1:])
    _check_options(f"monai/{name}", options, accepted, fixed)
    arguments = family.defaults | options | fixed
    if family.module == "swin_unetr":  # alone among them, it does not repeat one number for each axis
        for key in ("window_size", "patch_size"):
            if isinstance(arguments[key], int):
                arguments[key] = (arguments[key],) * axes
    return constructor, arguments, family


def _monai(name: str, options: dict[str, Any], shape: Sequence[int]) -> tuple[nn.Module, str]:
    constructor, arguments, family = monai_call(name, options, shape)
    network = constructor(**arguments)
    if family.classifier and family.classifier in dict(network.named_modules()):
        network.set_submodule(family.classifier, nn.Identity())
    return network, "mean"


@dataclass(frozen=True)
class TransformersType:
    """How to build one `model_type` of transformers.

    Attributes:
        prefix: The start of the names of its classes.
        output: How `Foreign` reads its output.
        arguments: What the model takes beside its config.
    """

    prefix: str
    output: str
    arguments: dict[str, Any] = field(default_factory=dict)


# A ViT's own pooler is often absent from the weights, and would then be random.
TRANSFORMERS_TYPES = {
    "vit": TransformersType("ViT", "class_token", {"add_pooling_layer": False}),
    "deit": TransformersType("DeiT", "class_token", {"add_pooling_layer": False}),
    "dinov2": TransformersType("Dinov2", "class_token"),
    "dinov2_with_registers": TransformersType("Dinov2WithRegisters", "class_token"),
    "swin": TransformersType("Swin", "mean", {"add_pooling_layer": False}),
    "convnext": TransformersType("ConvNext", "pooler"),
    "convnextv2": TransformersType("ConvNextV2", "pooler"),
    "resnet": TransformersType("ResNet", "pooler"),
    "clip_vision_model": TransformersType("CLIPVision", "pooler"),
    "siglip_vision_model": TransformersType("SiglipVision", "pooler"),
}


def import_transformers(model: str) -> Any:
    """Return the package, which is optional, or say that `model` needs it."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{model} needs a package. Install it with: pip install transformers") from error
    return transformers


def transformers_classes(name: str) -> tuple[Any, Any]:
    """Return the classes of the config and of the model."""
    if name not in TRANSFORMERS_TYPES:
        raise InputError(
            f'transformers\' model type "{name}" is not one that medkdu builds. Choose from: '
            f"{', '.join(TRANSFORMERS_TYPES)}. Any other can be built in a function of your own, named as "
            "model.encoder=package.module:callable."
        )
    transformers = import_transformers(f"transformers/{name}")
    prefix = TRANSFORMERS_TYPES[name].prefix
    return getattr(transformers, f"{prefix}Config"), getattr(transformers, f"{prefix}Model")


def transformers_options(name: str) -> list[str]:
    """Return the keys of this type's config alone. Those that every config has can name code to fetch."""
    config_class, _ = transformers_classes(name)
    general = _arguments(import_module("transformers").PretrainedConfig.__init__)
    return [key for key in _arguments(config_class.__init__) if key not in general]


def transformers_arguments(name: str, options: dict[str, Any], shape: Sequence[int]) -> dict[str, Any]:
    """Return the arguments of the config."""
    accepted = transformers_options(name)
    if len(shape) != 3:
        raise InputError(f"transformers/{name} takes 2D images. For volumes, choose a network of medkdu or MONAI.")
    fixed = {"num_channels": shape[0]}
    _check_options(f"transformers/{name}", options, accepted, fixed)
    size = {"image_size": max(shape[1:])} if "image_size" in accepted else {}
    return size | options | fixed


def _transformers(name: str, options: dict[str, Any], shape: Sequence[int]) -> tuple[nn.Module, str]:
    config_class, model_class = transformers_classes(name)
    config = config_class(**transformers_arguments(name, options, shape))
    return model_class(config, **TRANSFORMERS_TYPES[name].arguments), TRANSFORMERS_TYPES[name].output


# Each returns the network, and how `Foreign` reads its output.
LIBRARIES = {"timm": _timm, "monai": _monai, "transformers": _transformers}
