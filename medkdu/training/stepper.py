"""One optimisation step."""

import math
from collections.abc import Generator
from dataclasses import replace

import torch
from torch import Tensor

from medkdu.console import say
from medkdu.recipe.sections.training import Train
from medkdu.seeds import seeded_on
from medkdu.training import distributed
from medkdu.training.batches import Batches
from medkdu.training.bf16 import meets_faulty_convolution
from medkdu.training.checkpoints import State
from medkdu.training.gradients import backpropagate, number_of_chunks
from medkdu.training.hardware import choose_hardware
from medkdu.training.memory import bytes_per_sample, choose_micro_batch, free_gpu_memory, recompute_activations
from medkdu.training.monitor import Monitor
from medkdu.training.objectives import Objective
from medkdu.training.optimisers import build_optimiser, learning_rate

# The share of a GPU's free memory that a cohort may take.
_MOST_FOR_A_COHORT = 0.25


class Stepper:
    """Places `objective` on its device. `guidance` has a row per scan: its prior, or its labels."""

    def __init__(self, objective: Objective, batches: Batches, settings: Train, guidance: Tensor | None) -> None:
        self.objective = objective
        self.batches = batches
        self.settings = settings
        self.guidance = guidance
        self.hardware = choose_hardware(settings)
        if settings.checkpointing:
            recompute_activations(objective)
        self.hardware.place(objective.train())
        if self.hardware.device.type == "cuda":
            torch.backends.cudnn.benchmark = True  # every step has the same shapes, so timing the algorithms pays
        if meets_faulty_convolution(objective, batches, self.hardware):
            self.hardware = replace(self.hardware, precision="fp32")
            if settings.precision == "bf16":
                say("Warning: torch gets this network's gradient wrong in bf16, so fp32 is used.", style="yellow")
        self.optimiser = build_optimiser(objective, settings, self.hardware.device)
        self.scaler = torch.GradScaler(self.hardware.device.type, enabled=self.hardware.precision == "fp16")
        self.monitor = Monitor(objective, batches)
        self.total = settings.epochs * batches.steps

    def load(self, steps: range) -> Generator[tuple[Tensor, list[int]], None, None]:
        """Yield each step's views and rows."""
        return self.batches.load(steps, self.hardware, self._spare_bytes())

    def _spare_bytes(self) -> float:
        """Return the memory of the GPU that no step needs."""
        if self.hardware.device.type != "cuda":
            return 0
        batches = self.batches
        free = free_gpu_memory(self.hardware.device)
        if self.settings.micro_batch == "auto":
            return _MOST_FOR_A_COHORT * free
        samples = math.ceil(min(batches.batch_size, len(batches.scans)) / distributed.size())
        samples = min(samples, self.settings.micro_batch or samples)
        with seeded_on(self.hardware.device, "trial"):
            views = batches.draw(0, [0, len(batches.scans) - 1]).to(self.hardware.device)
            needed = 2 * samples * bytes_per_sample(self.objective, views, self.hardware)
        return min(_MOST_FOR_A_COHORT * free, free - needed)

    def __call__(self, state: State, views: Tensor, rows: list[int]) -> None:
        objective = self.objective
        settings = self.settings
        if not state.step:
            state.micro_batch = settings.micro_batch
            if settings.micro_batch == "auto":
                state.micro_batch = choose_micro_batch(objective, views, self.hardware)
        if settings.compile and "encode" not in vars(objective):  # only now, since measuring a chunk copies it
            self._compile(is_chunked=number_of_chunks(len(rows), state.micro_batch) > 1)
        if settings.compile == "cudagraphs":
            torch.compiler.cudagraph_mark_step_begin()
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate(settings, state.step, self.batches.steps)
        self.optimiser.zero_grad()
        guidance = None if self.guidance is None else self.guidance[rows]
        label = "step" + "+" * distributed.rank()  # each process draws noise of its own
        with seeded_on(self.hardware.device, self.batches.seed, label, state.step):
            losses = backpropagate(objective, views, guidance, state.micro_batch, self.hardware, self.scaler, len(rows))
        self.monitor.note(state.step, losses)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        objective.after_step(state.step / self.total)
        state.step += 1

    def _compile(self, is_chunked: bool) -> None:
        as_graphs = self.settings.compile == "cudagraphs" and self.hardware.device.type == "cuda"
        if as_graphs and is_chunked:  # a replay overwrites the outputs and gradients of the chunk before it
            say("Warning: CUDA graphs need the batch in one chunk, so it is compiled without them.", style="yellow")
            as_graphs = False
        compiled = torch.compile(self.objective.encode, mode="reduce-overhead" if as_graphs else None)
        self.objective.encode = compiled  # type: ignore[method-assign]
