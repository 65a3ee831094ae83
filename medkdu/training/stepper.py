"""One optimisation step, with its optimiser, its learning rate, and the checks that its numbers are sound."""

import copy
import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medkdu.console import say
from medkdu.networks.layout import own_layers
from medkdu.networks.patches import is_faulty_in_bf16
from medkdu.recipe.training_keys import Train
from medkdu.seeds import seeded, seeded_on
from medkdu.training import distributed
from medkdu.training.activations import (
    MOST_FOR_ACTIVATIONS,
    bytes_per_sample,
    choose_micro_batch,
    recompute_activations,
    recomputing_pays,
)
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import TrainState
from medkdu.training.gradients import backpropagate, number_of_chunks
from medkdu.training.hardware import Hardware, choose_hardware, warn_of_slow_3d_convolutions
from medkdu.training.memory import free_gpu_memory
from medkdu.training.objectives import Objective
from medkdu.training.tuning import compile_encoder, tune

# The share of a GPU's free memory that a cohort may take.
_MOST_FOR_A_COHORT = 0.25


class Stepper:
    """Takes one optimisation step each time that it is called.

    It places `objective` on its device. `guidance` has a row for each scan: its prior, or its labels.
    `resumed` is how far the training had come. If that is its end, nothing is measured or timed.
    """

    def __init__(
        self,
        objective: Objective,
        batches: Batches,
        settings: Train,
        guidance: Tensor | None,
        resumed: TrainState | None = None,
    ) -> None:
        self.objective = objective
        self.batches = batches
        self.settings = settings
        self.guidance = guidance
        self.hardware = choose_hardware(settings)
        if self.hardware.device.type == "cuda":
            torch.backends.cudnn.benchmark = True  # every step has the same shapes, so timing the algorithms pays
            if len(batches.scans.image.shape) == 3:
                warn_of_slow_3d_convolutions(self.hardware)
        objective.train()
        self.total = settings.epochs * batches.steps
        resumed = resumed or TrainState()
        is_finished = resumed.step >= self.total
        # A resumed training keeps its chunk size, which may fit only with checkpointing.
        self.checkpointing = settings.checkpointing or resumed.checkpointing
        if settings.micro_batch == "auto" and not self.checkpointing and not is_finished:
            self.checkpointing = self._recomputing_pays()
        if self.checkpointing:
            recompute_activations(objective)
        self.compile = False
        if not is_finished:
            self.hardware, self.compile = tune(objective, batches, settings, self.hardware, self.checkpointing)
        self.hardware.place(objective)
        if _has_faulty_bf16_convolution(objective, batches, self.hardware):
            self.hardware = replace(self.hardware, precision="fp32")
            if settings.precision == "bf16":
                say("Warning: torch gets this network's gradient wrong in bf16, so fp32 is used.", style="yellow")
        self.optimiser = build_optimiser(objective, settings, self.hardware.device)
        self.scaler = torch.GradScaler(self.hardware.device.type, enabled=self.hardware.precision == "fp16")
        self.monitor = LossMonitor(objective, batches)
        self.has_measured = False

    def _recomputing_pays(self) -> bool:
        with seeded_on(self.hardware.device, "trial"):
            views = self.batches.two_samples().to(self.hardware.device)
            return recomputing_pays(self.objective, views, self.batches.shard_size, self.hardware)

    def load(self, steps: range) -> Generator[tuple[Tensor, list[int]], None, None]:
        """Yield each step's views and rows."""
        return self.batches.load(steps, self.hardware, self._spare_bytes())

    def _spare_bytes(self) -> float:
        """Return the memory of the GPU that no step needs."""
        if self.hardware.device.type != "cuda":
            return 0
        free = free_gpu_memory(self.hardware.device)
        samples = self.batches.shard_size
        if isinstance(self.settings.micro_batch, int):
            samples = min(samples, self.settings.micro_batch)
        with seeded_on(self.hardware.device, "trial"):
            views = self.batches.two_samples().to(self.hardware.device)
            activations = samples * bytes_per_sample(self.objective, views, self.hardware)
        will_be_split = self.settings.micro_batch == "auto" and activations > MOST_FOR_ACTIVATIONS * free
        return _MOST_FOR_A_COHORT * free if will_be_split else min(_MOST_FOR_A_COHORT * free, free - 2 * activations)

    def __call__(self, state: TrainState, views: Tensor, rows: list[int]) -> None:
        objective = self.objective
        settings = self.settings
        state.checkpointing = self.checkpointing
        if settings.micro_batch != "auto":
            state.micro_batch = settings.micro_batch
        elif not self.has_measured:
            sample_bytes = bytes_per_sample(objective, views, self.hardware)
            device = self.hardware.device
            state.micro_batch = choose_micro_batch(sample_bytes, self.batches.shard_size, device, state.micro_batch)
            self.has_measured = True
        if self.compile and "encode" not in vars(objective):  # only now, since measuring a chunk copies it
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
        self.monitor.record(state.step, losses)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        objective.after_step(state.step / self.total)
        state.step += 1

    def _compile(self, is_chunked: bool) -> None:
        as_graphs = self.settings.compile == "cudagraphs" and self.hardware.device.type == "cuda"
        if as_graphs and is_chunked:  # a replay overwrites the outputs and gradients of the chunk before it
            say("Warning: CUDA graphs need the batch in one chunk, so it is compiled without them.", style="yellow")
            as_graphs = False
        compile_encoder(self.objective, mode="reduce-overhead" if as_graphs else None)


def build_optimiser(module: nn.Module, train: Train, device: torch.device) -> torch.optim.Optimizer:
    """Return the recipe's optimiser.

    Adam and SGD decay every parameter. AdamW and LARS spare biases and norms, as is their custom.
    """
    parameters = [p for p in module.parameters() if p.requires_grad]
    fused = device.type != "mps"  # on CUDA this also lets loss scaling skip a step without asking the host
    if train.optimizer == "adam":
        return torch.optim.Adam(
            parameters, train.lr, (train.momentum, 0.999), weight_decay=train.weight_decay, fused=fused
        )
    if train.optimizer == "sgd":
        return _sgd(parameters, train, fused)
    weights = {"params": [p for p in parameters if p.ndim > 1], "weight_decay": train.weight_decay}
    others = {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0}
    if train.optimizer == "adamw":
        return torch.optim.AdamW([weights, others], train.lr, (train.momentum, 0.999), fused=fused)
    from timm.optim import Lars

    return Lars([{**weights, "always_adapt": True}, others], train.lr, train.momentum)


def _sgd(parameters: list[nn.Parameter], train: Train, fused: bool) -> torch.optim.SGD:
    optimiser = torch.optim.SGD(parameters, train.lr, train.momentum, weight_decay=train.weight_decay, fused=fused)
    # The fused step leaves its momentum uninitialised if loss scaling skips the first step, as it usually does.
    if train.momentum:
        for parameter in parameters:
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


def learning_rate(train: Train, step: int, steps_per_epoch: int) -> float:
    """Return the rate of a step. It depends on nothing else, so a resumed run needs no scheduler state."""
    total = train.epochs * steps_per_epoch
    warmup = min(train.warmup_epochs * steps_per_epoch, total)
    if step < warmup:
        return train.lr * (step + 1) / warmup
    if train.schedule == "step":
        return train.lr * train.step_factor ** (step // steps_per_epoch // train.step_epochs)
    if train.schedule == "cosine":
        return train.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    return train.lr


class NotFiniteError(Exception):
    """A loss, a gradient or a weight is not finite."""


class LossMonitor:
    """Collects each step's losses and gradient sizes on the device, and reads them later, so no step waits for it."""

    def __init__(self, module: nn.Module, batches: Batches) -> None:
        self.module = module
        self.batches = batches
        self.names: list[str] = []
        self.pending: list[tuple[int, dict[str, Tensor], Tensor]] = []

    def record(self, step: int, losses: dict[str, Tensor]) -> None:
        gradients = {name: p.grad for name, p in self.module.named_parameters() if p.grad is not None}
        self.names = list(gradients)
        self.pending.append((step, losses, torch.stack(torch._foreach_norm(list(gradients.values())))))

    def read(self, scaler: torch.GradScaler) -> list[dict[str, float]]:
        """Return the losses since the last reading. The first step that was not finite is an error."""
        # In fp16 an overflow is routine: the scaler skips the step and lowers its scale, down to 1.
        can_lower_scale = scaler.get_scale() > 1
        readings = []
        for step, tensors, norms in self.pending:
            losses = {name: value.item() for name, value in tensors.items()}
            if not math.isfinite(losses["loss"]):
                cause = "" if self._views(step).isfinite().all() else ", and an augmented view is not finite"
                raise NotFiniteError(f"the loss is {losses['loss']} at step {step + 1}{cause}")
            is_finite = [] if can_lower_scale else norms.isfinite().tolist()
            if not all(is_finite):
                name = self.names[is_finite.index(False)]
                raise NotFiniteError(f"at step {step + 1} the gradient of {name} is not finite")
            readings.append(losses)
        self.pending = []
        return readings

    def _views(self, step: int) -> Tensor:
        epoch, batch = divmod(step, self.batches.steps)
        return self.batches.draw(epoch, self.batches.rows(epoch)[batch])

    def require_finite_weights(self) -> None:
        floats = {name: tensor for name, tensor in self.module.state_dict().items() if tensor.is_floating_point()}
        is_finite = torch.stack([tensor.isfinite().all() for tensor in floats.values()]).tolist()
        if not all(is_finite):
            raise NotFiniteError(f"after the last step {list(floats)[is_finite.index(False)]} is not finite")


def _has_faulty_bf16_convolution(objective: Objective, batches: Batches, hardware: Hardware) -> bool:
    """Say whether a placed objective runs a 3D convolution whose gradient torch may get wrong in bf16 on a CPU.

    The CPU patches run such a layer in fp32. So only a network without them is tried, and it trains in fp32 as a whole.
    """
    if hardware.device.type != "cpu" or hardware.precision != "bf16" or len(batches.scans.image.shape) != 3:
        return False
    if hardware.cpu_patches and set(own_layers(objective)) == set(objective.modules()):
        return False
    trial = copy.deepcopy(objective)
    views = batches.two_samples()
    finder = _FaultyConvolutionFinder()
    with seeded("trial"), torch.no_grad(), hardware.autocast(), finder:
        trial.encode(views)
    return finder.found


class _FaultyConvolutionFinder(TorchFunctionMode):
    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv3d and torch.is_autocast_enabled("cpu"):
            given = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            self.found |= is_faulty_in_bf16(given["input"], given["weight"])
        return function(*args, **(kwargs or {}))
