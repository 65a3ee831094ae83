"""The device, precision and memory format that a recipe resolves to on this machine, and why a GPU may be unusable."""

import platform
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from medkdu.console import warn_once
from medkdu.errors import InputError
from medkdu.networks.folding import with_norms_folded
from medkdu.networks.patches import PATCHES, speed_up
from medkdu.recipe.training_keys import Train
from medkdu.training import distributed

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# The builds for CUDA 13 begin at compute capability 7.5. A V100 has 7.0.
_OLDEST_IN_CUDA_13 = (7, 5)
_BUILDS = "pytorch.org/get-started/locally lists the builds"


@dataclass(frozen=True)
class Hardware:
    """Where and how a network computes.

    Attributes:
        workers: The number of loader processes.
        slow_patches: The patches that were found to lose here, and are left out.
    """

    device: torch.device
    precision: str
    workers: int
    cpu_patches: bool = True
    slow_patches: tuple[str, ...] = ()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, _DTYPES.get(self.precision), enabled=self.precision != "fp32")

    def place(self, module: nn.Module) -> list[str]:
        """Move a module here, and patch those of its layers that are medkdu's own. Return the patches' names."""
        if self.device.type == "cuda" and distributed.world_size() > 1:
            use_sync_batch_norm(module)
        module.to(self.device)
        if self.cpu_patches:
            return speed_up(module, self.device, self.precision, without=self.slow_patches)
        if self.device.type == "cpu":
            return []
        all_but_channels_last = [name for name in PATCHES if name != "channels-last"]
        return speed_up(module, self.device, self.precision, without=all_but_channels_last)

    def inference(self, module: nn.Module) -> AbstractContextManager[None]:
        """Return a context in which a placed module embeds faster. It must not train there, nor take gradients."""
        if self.device.type == "cpu" and self.cpu_patches and self.precision == "fp32":
            return with_norms_folded(module)
        return nullcontext()


def choose_hardware(train: Train) -> Hardware:
    """Resolve the recipe's `auto` settings, and refuse a device that cannot be used."""
    device = _choose_device(train.device)
    if device.type == "cuda":
        # Left on, cuDNN rounds the inputs of every fp32 convolution to 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    precision = _best_precision(device) if train.precision == "auto" else train.precision
    workers = _default_workers(device) if train.workers is None else train.workers
    return Hardware(device, precision, workers, train.cpu_patches)


def device_name(device: torch.device) -> str:
    """Return the name of a GPU, or of this machine's CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if "model name" in line:
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    has_mps = torch.backends.mps.is_available()
    if name != "auto":
        device = torch.device(name)
    elif gpus:
        device = torch.device("cuda")
    else:
        device = torch.device("mps" if has_mps else "cpu")
    if device.type == "cuda" and device.index is None and distributed.world_size() > 1:
        device = torch.device("cuda", distributed.local_rank())
    if (device.type == "cuda" and (device.index or 0) >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f"train.device is {name}, which torch does not find here. Try train.device=auto.")
    if device.type != "cuda":
        return device

    problem = why_unusable(device)
    if problem and (name != "auto" or distributed.world_size() > 1):
        raise InputError(f"{problem} Or set train.device=cpu.")
    if problem:
        warn_once(f"{problem} Until then the CPU is used, which is far slower.")
        return torch.device("cpu")
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def why_unusable(device: torch.device) -> str | None:
    """Return the cause and the remedy if no kernel runs on this CUDA device."""
    build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            said = f" ({_first_sentence(caught[0].message)})" if caught else ""
            return (
                f"{build} cannot use this machine's NVIDIA driver{said}. Update the driver, or install torch and "
                f"torchvision built for a CUDA version no higher than the one that nvidia-smi shows ({_BUILDS})."
            )
        try:
            torch.ones(1, device=device).add(1).item()
        except RuntimeError as error:
            return _explain_failed_kernel(device, build, error)
    return None


def _explain_failed_kernel(device: torch.device, build: str, error: RuntimeError) -> str:
    if "no kernel image" not in str(error):
        return f"{device} does not compute ({_first_sentence(error)}). See in nvidia-smi whether another job holds it."
    major, minor = torch.cuda.get_device_capability(device)
    is_old = (major, minor) < _OLDEST_IN_CUDA_13
    wanted = "CUDA 12.6 (cu126), of which torch 2.14 is the last" if is_old else "a newer CUDA version"
    return (
        f"{build} has no kernels for the {torch.cuda.get_device_name(device)} (compute capability {major}.{minor}). "
        f"Install torch and torchvision built for {wanted} ({_BUILDS})."
    )


def warn_of_slow_3d_convolutions(hardware: Hardware) -> None:
    """Warn where torch keeps 3D convolutions in half precision away from a cuDNN that gets some of them wrong."""
    if hardware.precision != "fp32" and torch.__version__.startswith("2.9."):
        warn_once(
            "torch 2.9 runs 3D convolutions in half precision without cuDNN, which takes several times the memory and "
            "time. Install torch 2.10 or later, or set train.precision=fp32."
        )


def _first_sentence(message: object) -> str:
    return str(message).partition("\n")[0].partition(". ")[0].rstrip(".")


def _best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    """Say whether the CPU computes in bf16. Elsewhere it is emulated, and slower than fp32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def _default_workers(device: torch.device) -> int:
    """Return the number of loader processes. They pay only where the cores are not busy with the network."""
    if device.type != "cuda":
        return 0
    return min(8, max(0, distributed.available_cores() // distributed.local_world_size() - 1))


def use_sync_batch_norm(module: nn.Module) -> None:
    """Convert to SyncBatchNorm each trained layer that sees only this process's shard of the batch.

    Heads see the whole batch, and slow or frozen layers keep their own statistics. A subclass of batch norm may do
    more, which torch's conversion would drop: timm's applies its activation too.
    """
    for name, child in module.named_children():
        is_trained = any(parameter.requires_grad for parameter in child.parameters())
        if is_trained and type(child) in (nn.BatchNorm2d, nn.BatchNorm3d):
            setattr(module, name, nn.SyncBatchNorm.convert_sync_batchnorm(child))
        elif is_trained and isinstance(child, nn.BatchNorm2d) and type(child).__module__.startswith("timm."):
            from timm.layers import convert_sync_batchnorm

            setattr(module, name, convert_sync_batchnorm(child))
        else:
            use_sync_batch_norm(child)
