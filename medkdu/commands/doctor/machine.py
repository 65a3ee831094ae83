"""Checks of the software, the driver and shared memory."""

import platform
import shutil
import subprocess
from importlib.metadata import version
from typing import Any

import torch

from medkdu.commands.bench import processor
from medkdu.commands.doctor.findings import Finding
from medkdu.training import distributed, memory
from medkdu.training.hardware import why_unusable
from medkdu.training.memory import free_memory

_LIBRARIES = ("torch", "torchvision", "monai", "torchio", "numpy", "scikit-learn")
# Eight loaders hold two batches each, of 256 pictures of 3 × 256 × 256 bytes.
_ENOUGH_SHARED_MEMORY = 2**30


def describe() -> dict[str, Any]:
    """Nothing in it names the user, the host or a folder."""
    return {
        "medkdu": version("medkdu"),
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
        "built_for_cuda": torch.version.cuda,
        "system": platform.platform(),
        "processor": processor(),
        "cores": distributed.available_cores(),
        "threads": torch.get_num_threads(),
        "free_memory_gib": round(free_memory() / 2**30, 1),
    }


def check_driver() -> Finding:
    installed = _nvidia_gpus()
    figures = {"nvidia_smi": installed}
    count = torch.cuda.device_count()
    if not count and not installed:
        return Finding("skipped", "There is no NVIDIA GPU.")
    if torch.version.cuda is None and not count:
        message = f"torch {torch.__version__} is a build for CPUs. Install one for CUDA to use this machine's GPU."
        return Finding("failed", message, figures)
    if not count:
        message = "nvidia-smi lists a GPU, and torch none. See that CUDA_VISIBLE_DEVICES does not hide it."
        return Finding("failed", message, figures)
    for index in range(count):
        problem = why_unusable(torch.device("cuda", index))
        if problem:
            return Finding("failed", problem, figures)
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(count))
    return Finding("passed", f"torch computes on: {names}.", figures)


def _nvidia_gpus() -> list[str]:
    """Return each GPU's name, driver and memory, as the driver gives them."""
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    query = [program, "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=False)
    return answer.stdout.splitlines() if answer.returncode == 0 else []


def check_shared_memory() -> Finding:
    free = memory.shared_memory_bytes()
    if free == float("inf"):
        return Finding("skipped", "This system does not limit it.")
    message = f"{free / 2**20:,.0f} MiB are free."
    if free >= _ENOUGH_SHARED_MEMORY:
        return Finding("passed", message, {"free_bytes": free})
    remedy = "Fewer loader processes will be used. Give it several GiB, as Docker's --shm-size does."
    return Finding("warning", f"{message} {remedy}", {"free_bytes": free})
