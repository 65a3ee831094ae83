"""Keeps an encoder's early layers as they are while the rest is trained."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from medkdu.errors import InputError, did_you_mean, listing
from medkdu.networks.foreign import Foreign, unwrapped


def freeze(encoder: nn.Module, layer: str) -> None:
    """Freeze everything up to and including `layer`, a name as in the network's `named_modules()`.

    Frozen batch norm stays in evaluation mode, also in copies of the encoder, so its statistics do not move.
    """
    network = unwrapped(encoder)
    layers = {name: module for name, module in network.named_modules() if name}
    if layer not in layers:
        raise InputError(
            f'model.freeze is "{layer}", which is no layer of this encoder.{did_you_mean(layer, layers)} '
            f"Choose from: {listing(_main_layers(network), 60)}. A layer inside one of these may be named too."
        )
    if isinstance(encoder, Foreign):
        earlier, frozen, used = _trace(encoder, layers[layer])
    else:
        earlier = _listed_up_to(network, layers[layer])
        frozen = {parameter for module in earlier for parameter in module.parameters(recurse=False)}
        used = set(network.parameters())
    if not used - frozen:
        raise InputError(
            f"model.freeze={layer} leaves nothing of the encoder to train. Name an earlier layer. To score given "
            "weights as they are, unset it and set train.epochs=0."
        )
    for parameter in frozen:
        parameter.requires_grad_(False)
    for module in earlier:
        has_statistics = getattr(module, "track_running_stats", False)
        if has_statistics and not any(parameter.requires_grad for parameter in module.parameters()):
            module.train = partial(_stay_in_evaluation_mode, module)  # type: ignore[method-assign]
            module.eval()


def _stay_in_evaluation_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(module, False)


def _main_layers(network: nn.Module) -> list[str]:
    """Return the names of the layers with weights, down to the second level."""
    with_weights = [name for name, module in network.named_modules() if name and list(module.parameters())]
    return [name for name in with_weights if name.count(".") < 2]


def _listed_up_to(network: nn.Module, layer: nn.Module) -> list[nn.Module]:
    """Return the modules up to the end of `layer`. medkdu's own networks list them in the order in which they run."""
    modules = list(network.modules())
    last_inside = list(layer.modules())[-1]
    return modules[: modules.index(last_inside) + 1]


def _trace(encoder: Foreign, layer: nn.Module) -> tuple[list[nn.Module], set[Tensor], set[Tensor]]:
    """Run a foreign network once, since it may list its layers in any order, and hold a class token outside them all.

    Return the modules that have run when `layer` ends, the parameters that `layer` has or depends on, and the
    parameters that the features depend on.
    """
    inside = set(layer.modules())
    finished: list[nn.Module] = []
    earlier: list[nn.Module] = []
    graph: list[Any] = []

    def note(module: nn.Module, _inputs: object, output: Any) -> None:
        finished.append(module)
        if module in inside:
            earlier[:] = finished
            graph.extend(leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, Tensor))

    device = next(encoder.parameters(), torch.empty(0)).device
    was_training = encoder.training
    with ExitStack() as hooks, torch.enable_grad():
        for module in encoder.modules():
            hooks.enter_context(module.register_forward_hook(note))
        features = encoder.eval()(torch.zeros(2, *encoder.input_shape, device=device))
    encoder.train(was_training)
    if not earlier:
        raise InputError("model.freeze names a layer that the encoder never calls. Name the layer that holds it.")
    return earlier, _parameters_behind(graph) | set(layer.parameters()), _parameters_behind([features.grad_fn])


def _parameters_behind(nodes: Iterable[Any]) -> set[Tensor]:
    """Return the leaves of the autograd graph that ends in `nodes`."""
    pending = list(nodes)
    visited = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending.extend(before for before, _ in node.next_functions)
    return {node.variable for node in visited if hasattr(node, "variable")}
