"""Measures what each speed patch gains by itself on a CPU: the same work with all patches, and with all but that one.

python benchmarks/patches.py [CASE ...] [--rounds N] [--samples N]
"""

import argparse
import copy
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d

from medkdu import KernelDecoupledUniformity
from medkdu.methods.contrastive import Contrastive
from medkdu.networks import cpu_patches
from medkdu.networks.encoders import build_encoder
from medkdu.networks.heads import projection_head
from medkdu.networks.layout import layout_of
from medkdu.recipe.training_keys import Model, Train
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware, cpu_has_bf16
from medkdu.training.memory import bytes_per_sample, reusing_memory
from medkdu.training.stepper import build_optimiser


class Case(NamedTuple):
    """`patches` are those that may apply to it, beside channels-last and the allocator."""

    model: Model
    shape: tuple[int, ...]
    samples: int
    patches: tuple[str, ...] = ()


# The part of "pooling first" that torch's own pooling could stand in for.
OWN_POOLING = "own pooling"
OF_A_DENSENET = ("Winograd", "folded stem", "dense block", "pooling first", OWN_POOLING)
CASES = {
    "convnet-32": Case(Model(encoder="convnet"), (3, 32, 32), 256),
    "convnet-3d": Case(Model(encoder="convnet"), (1, 40, 48, 40), 16, ("Winograd",)),
    "resnet18-32": Case(Model(encoder="resnet18", stem="small"), (3, 32, 32), 32, ("Winograd",)),
    "resnet18-224": Case(Model(encoder="resnet18"), (1, 224, 224), 4, ("Winograd", "folded stem")),
    "densenet-64": Case(Model(), (1, 64, 64, 64), 2, OF_A_DENSENET),
}
IN_TRAINING_ONLY = ("Winograd", "dense block")
STEPS_FOR_THE_HEAP_TO_SETTLE = 4


class Side:
    """A copy of an objective with every patch but one. Calling it does a training step or an embedding."""

    def __init__(self, left_out: str | None, plain: Contrastive, views: Tensor, task: str, precision: str) -> None:
        self.left_out = left_out
        self.views = views
        self.objective = copy.deepcopy(plain).train(task == "training")
        settings = Train(device="cpu", precision=precision)
        self.hardware = choose_hardware(settings)
        others = {name: patch for name, patch in cpu_patches.PATCHES.items() if name != left_out}
        with mock.patch.object(cpu_patches, "PATCHES", others):
            self.hardware.place(self.objective)
        self.optimiser = build_optimiser(self.objective, settings, self.hardware.device)
        self.scaler = torch.GradScaler("cpu", enabled=False)

    def __call__(self) -> None:
        torchs_pooling = mock.patch.object(cpu_patches._Halve, "apply", partial(avg_pool3d, kernel_size=2))
        with torchs_pooling if self.left_out == OWN_POOLING else nullcontext():
            if self.objective.training:
                self.optimiser.zero_grad()
                backpropagate(self.objective, self.views, None, None, self.hardware, self.scaler)
                self.optimiser.step()
            else:
                with torch.no_grad():
                    self.objective.encoder(self.views.flatten(0, 1))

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


def measure(case: Case, task: str, precision: str, rounds: int) -> None:
    patches = [name for name in ("channels-last", *case.patches) if task == "training" or name not in IN_TRAINING_ONLY]
    if precision != "fp32" and "Winograd" in patches:
        patches.remove("Winograd")
    encoder = build_encoder(case.model, case.shape)
    plain = Contrastive(encoder, projection_head(layout_of(encoder).width, 512, 128), KernelDecoupledUniformity())
    views = torch.randn(case.samples, 2, *case.shape)
    with_all = Side(None, plain, views, task, precision)
    without = {name: Side(name, plain, views, task, precision) for name in patches}

    with reusing_memory():
        _warm_up, *timed = [{side: seconds(side) for side in (with_all, *without.values())} for _ in range(1 + rounds)]
    for name, side in without.items():
        print_gain(name, [row[side] for row in timed], [row[with_all] for row in timed])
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
    given = parser.parse_args()
    works = [("training", "fp32"), ("embedding", "fp32")]
    if cpu_has_bf16():  # where it is only emulated, its timings would say nothing
        works.append(("training", "bf16"))
    torch.manual_seed(0)
    for name in given.cases:
        case = CASES[name]._replace(samples=given.samples or CASES[name].samples)
        for task, precision in works:
            print(f"{name}, {task} in {precision}")
            measure(case, task, precision, given.rounds)


if __name__ == "__main__":
    main()
