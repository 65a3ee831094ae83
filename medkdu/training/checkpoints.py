"""Weights and training state as safetensors, so that nothing is ever unpickled."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from medkdu.files import read_tensors, write_tensors

History = list[dict[str, float]]


def save_weights(path: Path, module: nn.Module, header: Mapping[str, Any]) -> None:
    _save(path, module.state_dict(), header)


def load_weights(path: Path, module: nn.Module) -> dict[str, Any]:
    tensors, header = _load(path)
    module.load_state_dict(tensors)
    return header


def save_checkpoint(
    path: Path,
    module: nn.Module,
    optimiser: torch.optim.Optimizer,
    scaler: torch.GradScaler,
    history: History,
) -> None:
    tensors = {f"model.{name}": value for name, value in module.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser.{index}.{name}": value for name, value in state.items() if value is not None}
    _save(path, tensors, {"history": history, "scaler": scaler.state_dict()})


def load_checkpoint(
    path: Path, module: nn.Module, optimiser: torch.optim.Optimizer, scaler: torch.GradScaler
) -> History:
    tensors, header = _load(path)
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    weights = {}
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        part, _, name = key.partition(".")
        if part == "model":
            weights[name] = value
            continue
        index, _, name = name.partition(".")
        like = parameters[int(index)]
        # Moments take their parameter's memory format again, as they had before the stop.
        state[int(index)][name] = torch.empty_like(like).copy_(value) if value.shape == like.shape else value
    module.load_state_dict(weights)
    optimiser.load_state_dict({**optimiser.state_dict(), "state": dict(state)})
    if header["scaler"]:
        scaler.load_state_dict(header["scaler"])
    return header["history"]


def _save(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    write_tensors(path, {name: value.detach().cpu().numpy() for name, value in tensors.items()}, header)


def _load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    arrays, header = read_tensors(path)
    return {name: torch.tensor(array) for name, array in arrays.items()}, header
