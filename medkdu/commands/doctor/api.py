"""Runs every check, says what each found, and writes one file."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from medkdu.commands.bench import bench
from medkdu.commands.doctor import gradients, machine
from medkdu.commands.doctor.findings import Finding
from medkdu.console import say
from medkdu.files import FORMAT, require_new, write_json
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.sections.training import Train
from medkdu.training.hardware import choose_hardware

_STYLES = {"warning": "yellow", "failed": "red"}
# Recipes to time, with batches that keep the whole command within minutes.
_TIMED_ON_A_CPU = {"cifar10-cpu": 128, "ixi-best": 32}
_TIMED_ON_A_GPU = {"cifar10": 256, "bipolar": 4}


def doctor(out: Path) -> dict[str, Any]:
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
    report = {"format": FORMAT, "passed": passed, "machine": machine.describe(), "checks": findings}
    write_json(out, report)
    return report


def _checks() -> Iterator[tuple[str, Callable[[], Finding]]]:
    yield "Driver", machine.check_driver
    yield "Shared memory", machine.check_shared_memory

    hardware = choose_hardware(Train())
    device = hardware.device.type
    precisions = ["fp32", "fp16"] if device != "cpu" else ["fp32"]
    if hardware.precision == "bf16":
        precisions.append("bf16")
    for precision in precisions:
        yield f"Gradient on {device} in {precision}", partial(gradients.check_gradients, device, precision)

    if device == "cuda" and torch.cuda.device_count() > 1:
        yield "Gradient on two GPUs", partial(gradients.check_two_processes, device)
    else:
        yield "Gradient on two GPUs", partial(Finding, "skipped", "There are fewer.")

    for recipe, batch_size in (_TIMED_ON_A_CPU if device == "cpu" else _TIMED_ON_A_GPU).items():
        yield f"Speed of {recipe}", partial(_speed, recipe, batch_size)


def _speed(recipe: str, batch_size: int) -> Finding:
    figures = bench(load_recipe(recipe, {"train.batch_size": batch_size}), steps=5, warmup=2)
    message = (
        f"{figures['views_per_second']:,.1f} views a second in {figures['precision']} at a batch of {batch_size}, "
        f"which is {figures['share_of_matmul_rate']:.2f} of the matmul rate."
    )
    return Finding("passed", message, figures)
