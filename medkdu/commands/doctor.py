"""`medkdu doctor`: whether this machine trains correctly, and how fast.

It checks the driver and shared memory, holds one training step's gradient against that of the plain network on the CPU,
and times a few recipes. For the check of two GPUs, torchrun starts this module.
"""

import copy
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from medkdu.commands.bench import bench
from medkdu.console import say
from medkdu.files import FORMAT, read_tensors, require_new, write_json, write_tensors
from medkdu.losses.uniformity import KernelDecoupledUniformity
from medkdu.methods.contrastive import Contrastive
from medkdu.networks.encoders import build_encoder
from medkdu.networks.layout import layout_of
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.training_keys import Model, Train
from medkdu.seeds import seeded
from medkdu.training import distributed, memory
from medkdu.training import distributed as cores
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware, device_name, why_unusable
from medkdu.training.memory import free_memory

_STYLES = {"warning": "yellow", "failed": "red"}
# Recipes to time, each with its batch. On a GPU they are the paper's own steps.
_TIMED_ON_A_CPU = {"cifar10-cpu": 128, "ixi-best": 32}
_TIMED_ON_A_GPU = {"cifar10": 256, "bipolar": 64, "chexpert": 1024}

_LIBRARIES = ("torch", "torchvision", "monai", "torchio", "numpy", "scikit-learn")
# Eight loaders hold two batches each, of 256 pictures of 3 × 256 × 256 bytes.
_ENOUGH_SHARED_MEMORY = 2**30

SHAPES = {"2D": (3, 32, 32), "3D": (1, 48, 48, 48)}
_DENSENET_SHAPES = {"2D": (1, 64, 64), "3D": (1, 32, 32, 32)}
# Relative to the length of a layer's gradient. Rounding flips some ReLUs, so they lie far above a type's precision.
_MOST_ERROR = {"fp32": 0.02, "fp16": 0.2, "bf16": 0.5}
_SAMPLES = 8
_LOSS_SCALE = 2.0**10
_SECONDS_FOR_TWO_GPUS = 120


@dataclass(frozen=True)
class Finding:
    """What one check found."""

    status: Literal["passed", "warning", "failed", "skipped"]
    message: str
    figures: dict[str, Any] = field(default_factory=dict)


def doctor(out: Path) -> dict[str, Any]:
    """Run every check, say what each found, and return what is written into the new file `out`."""
    require_new(out, folder=False)
    findings = {}
    for name, check in _checks():
        try:
            finding = check()
        except Exception as error:  # a broken driver raises anything, and the other checks may still tell why
            finding = Finding("failed", f"{type(error).__name__}: {error}")
        say(f"{finding.status:8}{name}: {finding.message}", _STYLES.get(finding.status))
        findings[name] = asdict(finding)
    passed = all(finding["status"] != "failed" for finding in findings.values())
    report = {"format": FORMAT, "passed": passed, "machine": _describe_machine(), "checks": findings}
    write_json(out, report)
    return report


def _checks() -> Iterator[tuple[str, Callable[[], Finding]]]:
    yield "Driver", check_driver
    yield "Shared memory", check_shared_memory

    hardware = choose_hardware(Train())
    device = hardware.device.type
    precisions = ["fp32", "fp16"] if device != "cpu" else ["fp32"]
    if hardware.precision == "bf16":
        precisions.append("bf16")
    for precision in precisions:
        yield f"Gradient on {device} in {precision}", partial(check_gradients, device, precision)
    yield "Faster layers", partial(check_patches, device)

    if device == "cuda" and torch.cuda.device_count() > 1:
        yield "Gradient on two GPUs", partial(check_two_processes, device)
    else:
        yield "Gradient on two GPUs", partial(Finding, "skipped", "There are fewer.")

    for recipe, batch_size in (_TIMED_ON_A_CPU if device == "cpu" else _TIMED_ON_A_GPU).items():
        yield f"Speed of {recipe}", partial(_check_speed, recipe, batch_size)


def _check_speed(recipe: str, batch_size: int) -> Finding:
    keys = {"train.batch_size": batch_size, "train.compile": False}
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        keys["train.epochs"] = 10**4  # a long training, so that each patch is timed first
    figures = bench(load_recipe(recipe, keys), steps=5, warmup=2)
    message = (
        f"{figures['views_per_second']:,.1f} views a second in {figures['precision']} at a batch of {batch_size}, "
        f"which is {figures['share_of_matmul_rate']:.2f} of the matmul rate, in {figures['peak_memory_gib']:.1f} GiB."
    )
    return Finding("passed", message, figures)


def _describe_machine() -> dict[str, Any]:
    """Return the software's versions and the hardware. Nothing in it names the user, the host or a folder."""
    return {
        "medkdu": version("medkdu"),
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
        "built_for_cuda": torch.version.cuda,
        "system": platform.platform(),
        "processor": device_name(torch.device("cpu")),
        "cores": cores.available_cores(),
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


def gradient(shape: tuple[int, ...], settings: Train) -> dict[str, Tensor]:
    """Return the kernel loss's gradient by layer, for a small CNN and a batch that are the same on every machine."""
    with seeded(0):
        encoder = build_encoder(Model(encoder="convnet"), shape)
        head = torch.nn.Linear(layout_of(encoder).width, 32)
        views = torch.randn(_SAMPLES, 1, *shape) + 0.5 * torch.randn(_SAMPLES, 2, *shape)
        prior = torch.randn(_SAMPLES, 2)
    objective = Contrastive(encoder, head, KernelDecoupledUniformity(sigma=1.0))
    hardware = choose_hardware(settings)
    hardware.place(objective.train())
    scaler = torch.GradScaler(hardware.device.type, _LOSS_SCALE, enabled=hardware.precision == "fp16")
    backpropagate(objective, views[distributed.local_shard(_SAMPLES)], prior, None, hardware, scaler, _SAMPLES)
    return {name: values / scaler.get_scale() for name, values in _gradients(objective).items()}


def _gradients(module: torch.nn.Module) -> dict[str, Tensor]:
    weights = module.named_parameters()
    return {name: weight.grad.cpu() for name, weight in weights if weight.grad is not None and weight.ndim > 1}


def check_gradients(device: str, precision: str) -> Finding:
    settings = Train.model_validate({"device": device, "precision": precision})
    errors = {name: _relative_error(gradient(shape, settings), shape) for name, shape in SHAPES.items()}
    remedy = "Try another build of torch." if precision == "fp32" else "Set train.precision=fp32."
    return _judge_errors(errors, precision, remedy)


def check_patches(device: str) -> Finding:
    """Check the layers that medkdu rewrites in a DenseNet, against torch's own on the same device.

    It is in eval mode, since batch norm over a few samples amplifies rounding until it would hide a fault.
    """
    hardware = choose_hardware(Train(device=device))
    errors = {}
    for name, shape in _DENSENET_SHAPES.items():
        with seeded(0):
            plain = build_encoder(Model(encoder="densenet121"), shape).eval().to(hardware.device)
            images = torch.randn(2, *shape).to(hardware.device)
        patched = copy.deepcopy(plain)
        hardware.place(patched)
        with hardware.autocast():
            features = patched(images).float()
        for found in (plain(images), features):
            (_LOSS_SCALE * found.square().mean()).backward()
        errors[name] = _worst_layer(_gradients(patched), _gradients(plain))
    return _judge_errors(errors, hardware.precision, "Set train.cpu_patches=false.")


def check_two_processes(device: str) -> Finding:
    """Check that two processes give the gradient of one, as they do if batch norms and gradients are shared."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "gradient.safetensors")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, "--nproc-per-node=2", "-m", __name__, device, str(path)]
        log = Path(scratch, "log")
        with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as launcher:
            try:
                launcher.wait(_SECONDS_FOR_TWO_GPUS)
            except subprocess.TimeoutExpired:
                launcher.terminate()  # which it passes on to its processes
                return Finding("failed", "The two processes hung. Run again with NCCL_P2P_DISABLE=1 set.")
        if launcher.returncode:
            output = log.read_text(errors="replace").splitlines()[-60:]
            return Finding("failed", "The two processes ended in an error, which the file holds.", {"output": output})
        found = {name: torch.tensor(values) for name, values in read_tensors(path)[0].items()}
    return _judge_errors(
        {"2D": _relative_error(found, SHAPES["2D"])}, "fp32", "Train on one GPU until the cause is known."
    )


def _relative_error(found: dict[str, Tensor], shape: tuple[int, ...]) -> float:
    return _worst_layer(found, gradient(shape, Train(device="cpu", precision="fp32", cpu_patches=False)))


def _worst_layer(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Return the largest relative error of a layer. That of the whole gradient would hide a small layer's."""
    errors = [(found[name] - right).norm() / right.norm() for name, right in expected.items()]
    return float(torch.stack(errors).max())


def _judge_errors(errors: dict[str, float], precision: str, remedy: str) -> Finding:
    limit = _MOST_ERROR[precision]
    listed = " and ".join(f"{error:.2g} in {name}" for name, error in errors.items())
    message = f"It differs from plain fp32 by {listed}, where {limit} is allowed."
    figures = {"relative_error": {name: f"{error:.3g}" for name, error in errors.items()}}  # as text, for NaN's sake
    if all(error <= limit for error in errors.values()):
        return Finding("passed", message, figures)
    return Finding("failed", f"{message} {remedy}", figures)


if __name__ == "__main__":
    with distributed.process_group():
        shared = gradient(SHAPES["2D"], Train(device=sys.argv[1], precision="fp32"))
        if distributed.is_main_process():
            write_tensors(Path(sys.argv[2]), {name: values.contiguous().numpy() for name, values in shared.items()}, {})
