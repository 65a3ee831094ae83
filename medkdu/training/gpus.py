"""Whether torch can compute on an NVIDIA GPU that it lists, and what to install if not."""

import warnings

import torch

# The builds for CUDA 13 begin at compute capability 7.5. A V100 has 7.0.
_OLDEST_IN_CUDA_13 = (7, 5)
_BUILDS = "pytorch.org/get-started/locally lists the builds"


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
    wanted = "CUDA 12.6 (cu126)" if (major, minor) < _OLDEST_IN_CUDA_13 else "a newer CUDA version"
    return (
        f"{build} has no kernels for the {torch.cuda.get_device_name(device)} (compute capability {major}.{minor}). "
        f"Install torch and torchvision built for {wanted} ({_BUILDS})."
    )


def _first_sentence(message: object) -> str:
    return str(message).partition("\n")[0].partition(". ")[0].rstrip(".")
