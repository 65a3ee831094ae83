"""One training step's gradient on the device, against that of the plain network on the CPU.

torchrun starts this module for the check of two GPUs.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from medkdu.commands.doctor.findings import Finding
from medkdu.files import read_tensors, write_tensors
from medkdu.losses.uniformity import KernelDecoupledUniformity
from medkdu.methods.contrastive import Contrastive
from medkdu.networks.encoders import build_encoder
from medkdu.networks.layout import layout_of
from medkdu.recipe.sections.training import Model, Train
from medkdu.seeds import seeded
from medkdu.training import distributed
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware

SHAPES = {"2D": (3, 32, 32), "3D": (1, 48, 48, 48)}
# Relative to the length of a layer's gradient. Rounding flips some ReLUs, so they lie far above a type's precision.
_MOST_ERROR = {"fp32": 0.02, "fp16": 0.2, "bf16": 0.5}
_SAMPLES = 8
_LOSS_SCALE = 2.0**10
_SECONDS_FOR_TWO_GPUS = 120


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
    return {
        name: weight.grad.cpu() / scaler.get_scale()
        for name, weight in objective.named_parameters()
        if weight.grad is not None and weight.ndim > 1
    }


def check_gradients(device: str, precision: str) -> Finding:
    settings = Train.model_validate({"device": device, "precision": precision})
    errors = {name: _error(gradient(shape, settings), shape) for name, shape in SHAPES.items()}
    remedy = "Try another build of torch." if precision == "fp32" else "Set train.precision=fp32."
    return _judged(errors, precision, remedy)


def check_two_processes(device: str) -> Finding:
    """They have the gradient of one only if their batch norms and their gradients are shared correctly."""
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
    return _judged({"2D": _error(found, SHAPES["2D"])}, "fp32", "Train on one GPU until the cause is known.")


def _error(found: dict[str, Tensor], shape: tuple[int, ...]) -> float:
    """Return the error of the worst layer. That of the whole gradient would hide a small layer's."""
    expected = gradient(shape, Train(device="cpu", precision="fp32", cpu_patches=False))
    errors = [(found[name] - right).norm() / right.norm() for name, right in expected.items()]
    return float(torch.stack(errors).max())


def _judged(errors: dict[str, float], precision: str, remedy: str) -> Finding:
    limit = _MOST_ERROR[precision]
    listed = " and ".join(f"{error:.2g} in {name}" for name, error in errors.items())
    message = f"It differs from the CPU's in fp32 by {listed}, where {limit} is allowed."
    figures = {"relative_error": {name: f"{error:.3g}" for name, error in errors.items()}}  # as text, for NaN's sake
    if all(error <= limit for error in errors.values()):
        return Finding("passed", message, figures)
    return Finding("failed", f"{message} {remedy}", figures)


if __name__ == "__main__":
    with distributed.process_group():
        shared = gradient(SHAPES["2D"], Train(device=sys.argv[1], precision="fp32"))
        if distributed.is_main_process():
            write_tensors(Path(sys.argv[2]), {name: values.contiguous().numpy() for name, values in shared.items()}, {})
