"""Makes an encoder of somebody else's network: timm's, MONAI's, transformers' or the user's own."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from medkdu import plugins
from medkdu.errors import InputError
from medkdu.networks.layout import Layout, declare
from medkdu.networks.libraries import LIBRARIES, describe_error, library_of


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
    """A tuple starts with the output, as a ViT's does. A list is a feature pyramid, and ends with the deepest map."""
    if isinstance(result, Tensor):
        return result
    if isinstance(result, tuple):
        return _main_tensor(result[0])
    if isinstance(result, list):
        return _main_tensor(result[-1])
    if isinstance(result, Mapping) and "last_hidden_state" in result:
        return result["last_hidden_state"]
    if isinstance(result, Mapping) and len(result) == 1:
        return _main_tensor(*result.values())
    raise ValueError(f"it returns a {type(result).__name__}, which does not say what the features are")


def is_foreign(name: str) -> bool:
    return plugins.is_own(name) or library_of(name) is not None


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
