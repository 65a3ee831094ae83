"""Copies from the host to a device."""

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Return `values` on `device`. On CUDA the host does not wait for the work that is already queued there.

    That takes pinned memory, which torch keeps until the copy is done. On MPS the copy blocks, since one that does
    not may read a temporary after it has been freed.
    """
    if values.is_cpu and device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)
