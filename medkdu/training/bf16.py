"""On CPUs with AVX-512 BF16, torch 2.14 can return garbage weight gradients for a 3D convolution on a thin input.

The CPU patches run such a layer in fp32. A network without them is tried first, and then trains in fp32 as a whole.
"""

import copy
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from medkdu.networks.fast import is_faulty_in_bf16
from medkdu.networks.layout import own_layers
from medkdu.seeds import seeded
from medkdu.training.batches import Batches
from medkdu.training.hardware import Hardware
from medkdu.training.objectives import Objective


class _Lookout(TorchFunctionMode):
    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv3d and torch.is_autocast_enabled("cpu"):
            given = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            self.found |= is_faulty_in_bf16(given["input"], given["weight"])
        return function(*args, **(kwargs or {}))


def meets_faulty_convolution(objective: Objective, batches: Batches, hardware: Hardware) -> bool:
    """`objective` is already placed."""
    if hardware.device.type != "cpu" or hardware.precision != "bf16" or len(batches.scans.image.shape) != 3:
        return False
    if hardware.cpu_patches and set(own_layers(objective)) == set(objective.modules()):
        return False
    trial = copy.deepcopy(objective)
    views = batches.draw(0, [0, len(batches.scans) - 1])
    lookout = _Lookout()
    with seeded("trial"), torch.no_grad(), hardware.autocast(), lookout:
        trial.encode(views)
    return lookout.found
