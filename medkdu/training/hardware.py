"""The device, precision and memory format that a recipe resolves to on this machine."""

from dataclasses import dataclass

import torch
from torch import nn

from medkdu.console import warn_once
from medkdu.errors import InputError
from medkdu.networks.fast import speed_up
from medkdu.recipe.sections.training import Train
from medkdu.training import cores, distributed
from medkdu.training.gpus import why_unusable

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    workers: int
    cpu_patches: bool = True

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, _DTYPES.get(self.precision), enabled=self.precision != "fp32")

    def place(self, module: nn.Module) -> None:
        """Move a module here, and tune those of its layers that are medkdu's own."""
        if self.device.type == "cuda" and distributed.size() > 1:
            share_statistics(module)
        module.to(self.device)
        if self.cpu_patches or self.device.type != "cpu":
            speed_up(module, self.device, self.precision)


def choose_hardware(train: Train) -> Hardware:
    device = _choose_device(train.device)
    if device.type == "cuda":
        # Left on, cuDNN rounds the inputs of every fp32 convolution to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    precision = _best_precision(device) if train.precision == "auto" else train.precision
    workers = _default_workers(device) if train.workers is None else train.workers
    return Hardware(device, precision, workers, train.cpu_patches)


def _choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    has_mps = torch.backends.mps.is_available()
    if name != "auto":
        device = torch.device(name)
    elif gpus:
        device = torch.device("cuda")
    else:
        device = torch.device("mps" if has_mps else "cpu")
    if device.type == "cuda" and device.index is None and distributed.size() > 1:
        device = torch.device("cuda", distributed.local_rank())
    if (device.type == "cuda" and (device.index or 0) >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f"train.device is {name}, which torch does not find here. Try train.device=auto.")
    if device.type != "cuda":
        return device

    problem = why_unusable(device)
    if problem and (name != "auto" or distributed.size() > 1):
        raise InputError(f"{problem} Or set train.device=cpu.")
    if problem:
        warn_once(f"{problem} Until then the CPU is used, which is far slower.")
        return torch.device("cpu")
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def _best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"


def _default_workers(device: torch.device) -> int:
    """Loader processes pay only where the cores are not busy with the network."""
    if device.type != "cuda":
        return 0
    return min(8, max(0, cores.available() // distributed.local_size() - 1))


def cpu_has_bf16() -> bool:
    """Elsewhere bf16 is emulated, and slower than fp32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def share_statistics(module: nn.Module) -> None:
    """SyncBatchNorm where a layer sees a share of the batch. Heads see it all, and slow or frozen layers keep theirs.

    A subclass of batch norm may do more, which the conversion would drop: timm's applies its activation too.
    """
    for name, child in module.named_children():
        is_trained = any(parameter.requires_grad for parameter in child.parameters())
        if is_trained and type(child) in (nn.BatchNorm2d, nn.BatchNorm3d):
            setattr(module, name, nn.SyncBatchNorm.convert_sync_batchnorm(child))
        elif is_trained and isinstance(child, nn.BatchNorm2d) and type(child).__module__.startswith("timm."):
            from timm.layers import convert_sync_batchnorm

            setattr(module, name, convert_sync_batchnorm(child))
        else:
            share_statistics(child)
