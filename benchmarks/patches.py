"""Measures what each speed patch gains by itself on a CPU: the same work with all patches, and with all but that one.

python benchmarks/patches.py [CASE ...] [--rounds N] [--samples N] [--compile]
"""

import argparse
import copy
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medkdu import KernelDecoupledUniformity
from medkdu.methods.contrastive import Contrastive
from medkdu.networks.encoders import build_encoder
from medkdu.networks.heads import projection_head
from medkdu.networks.layout import layout_of
from medkdu.recipe.training_keys import Model, Train
from medkdu.training.activations import bytes_per_sample
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware, cpu_has_bf16
from medkdu.training.memory import reusing_memory
from medkdu.training.stepper import build_optimiser
from medkdu.training.tuning import compile_encoder


class Case(NamedTuple):
    model: Model
    shape: tuple[int, ...]
    samples: int


CASES = {
    "convnet-32": Case(Model(encoder="convnet"), (3, 32, 32), 256),
    "convnet-3d": Case(Model(encoder="convnet"), (1, 40, 48, 40), 16),
    "resnet18-32": Case(Model(encoder="resnet18", stem="small"), (3, 32, 32), 32),
    "resnet18-224": Case(Model(encoder="resnet18"), (1, 224, 224), 8),
    "densenet-64": Case(Model(), (1, 64, 64, 64), 4),
}
STEPS_FOR_THE_HEAP_TO_SETTLE = 4


class Side:
    """A copy of an objective with every patch but those left out. Calling it does a training step."""

    def __init__(self, left_out: tuple[str, ...], plain: Contrastive, views: Tensor, precision: str) -> None:
        self.views = views
        self.objective = copy.deepcopy(plain)
        settings = Train(device="cpu", precision=precision)
        self.hardware = replace(choose_hardware(settings), slow_patches=left_out)
        self.patches = self.hardware.place(self.objective)
        self.optimiser = build_optimiser(self.objective, settings, self.hardware.device)
        self.scaler = torch.GradScaler("cpu", enabled=False)

    def __call__(self) -> None:
        self.optimiser.zero_grad()
        backpropagate(self.objective, self.views, None, None, self.hardware, self.scaler)
        self.optimiser.step()

    def activation_mib(self) -> float:
        return bytes_per_sample(self.objective, self.views, self.hardware) / 2**20


def seconds(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def print_gain(patch: str, without: list[float], with_all: list[float]) -> None:
    """Each time is held against that of its own round, so that a slow moment of the machine cancels."""
    low, median, high = np.percentile(np.divide(without, with_all), [25, 50, 75])
    print(f"  {patch}: {median:.2f} ({low:.2f} to {high:.2f}), {np.median(with_all):.3f} s with all", flush=True)


def measure(case: Case, precision: str, rounds: int, compiles: bool) -> None:
    encoder = build_encoder(case.model, case.shape)
    plain = Contrastive(encoder, projection_head(layout_of(encoder).width, 512, 128), KernelDecoupledUniformity())
    views = torch.randn(case.samples, 2, *case.shape)
    with_all = Side((), plain, views, precision)
    without = {name: Side((name,), plain, views, precision) for name in with_all.patches}

    with reusing_memory():
        _warm_up, *timed = [{side: seconds(side) for side in (with_all, *without.values())} for _ in range(1 + rounds)]
    for name, side in without.items():
        print_gain(name, [row[side] for row in timed], [row[with_all] for row in timed])
    if compiles:
        compiled = Side((), plain, views, precision)
        compile_encoder(compiled.objective)
        with reusing_memory():
            first, *later = [(seconds(with_all), seconds(compiled)) for _ in range(1 + rounds)]
        print_gain(f"torch.compile, after {first[1]:.0f} s", *zip(*later, strict=True))
    if "dense block" in without:
        plain_mib = without["dense block"].activation_mib()
        print(
            f"  dense block: {with_all.activation_mib():.0f} MiB of activations a sample, and {plain_mib:.0f} without"
        )

    # The allocator's setting holds for the whole process, so its sides take longer turns.
    times = {reusing_memory: [], nullcontext: []}
    for _ in range(max(1, rounds // 2)):
        for setting in times:
            with setting():
                for _ in range(STEPS_FOR_THE_HEAP_TO_SETTLE):
                    with_all()
                times[setting].append(seconds(with_all))
    print_gain("allocator", times[nullcontext], times[reusing_memory])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--samples", type=int)
    parser.add_argument("--compile", action="store_true")
    given = parser.parse_args()
    # Where bf16 is only emulated, its timings would say nothing.
    precisions = ["fp32", "bf16"] if cpu_has_bf16() else ["fp32"]
    torch.manual_seed(0)
    for name in given.cases:
        case = CASES[name]._replace(samples=given.samples or CASES[name].samples)
        for precision in precisions:
            print(f"{name} in {precision}")
            measure(case, precision, given.rounds, given.compile)


if __name__ == "__main__":
    main()
