"""The device, precision and memory format that a recipe resolves to on this machine."""

import ctypes
import os
import platform
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from medkdu.config.schema import Train
from medkdu.errors import InputError
from medkdu.training import world

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    workers: int

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, _DTYPES.get(self.precision), enabled=self.precision != "fp32")

    def place(self, module: nn.Module) -> None:
        """Move a module here. Channels-last weights make every activation channels-last too."""
        if self.device.type == "cuda" and world.size() > 1:
            _share_statistics(module)
        module.to(self.device)
        for layer in module.modules():
            if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d) and self.device.type != "mps":
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last_3d)
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and self.device.type != "mps":
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
            if isinstance(layer, nn.Conv3d) and (self.device.type, self.precision) == ("cpu", "bf16"):
                layer.forward = partial(_guarded_convolution, layer)  # type: ignore[method-assign]


def choose_hardware(train: Train) -> Hardware:
    cuda, mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    device = torch.device(train.device if train.device != "auto" else "cuda" if cuda else "mps" if mps else "cpu")
    if device.type == "cuda" and device.index is None and world.size() > 1:
        device = torch.device("cuda", world.local_rank())
    if (device.type == "cuda" and (device.index or 0) >= cuda) or (device.type == "mps" and not mps):
        raise InputError(f"train.device is {train.device}, which torch does not find here. Try train.device=auto.")
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    precision: str = train.precision
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    elif precision == "auto":
        precision = "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(8, max(0, cores // world.local_size() - 1)) if device.type == "cuda" else 0
    return Hardware(device, precision, workers if train.workers is None else train.workers)


def cpu_has_bf16() -> bool:
    """Elsewhere bf16 is emulated, and slower than fp32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def reuse_large_buffers() -> None:
    """Stop glibc from returning each large activation to the kernel, to be zeroed again next step.

    It changes the whole process, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**28)


def _share_statistics(module: nn.Module) -> None:
    """SyncBatchNorm where a layer sees a share of the batch. Heads see it all, and slow networks keep their own."""
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d | nn.BatchNorm3d) and child.weight.requires_grad:
            setattr(module, name, nn.SyncBatchNorm.convert_sync_batchnorm(child))
        else:
            _share_statistics(child)


def _guarded_convolution(layer: nn.Conv3d, images: Tensor) -> Tensor:
    """On CPUs with AVX-512 BF16, torch 2.14 returns garbage weight gradients for an input of depth 2."""
    if images.shape[2] != 2 or layer.kernel_size[0] == 1:
        return nn.Conv3d.forward(layer, images)
    with torch.autocast("cpu", enabled=False):
        return nn.Conv3d.forward(layer, images.float())
