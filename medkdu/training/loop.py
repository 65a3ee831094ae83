"""The training loop of every objective."""

import csv
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from medkdu.config.schema import Train
from medkdu.console import log, progress
from medkdu.core.seeds import seeded
from medkdu.errors import TrainingError
from medkdu.files import write_csv
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import History, load_checkpoint, save_checkpoint
from medkdu.training.gradients import backpropagate
from medkdu.training.hardware import choose_hardware
from medkdu.training.objectives import Objective
from medkdu.training.optimisers import build_optimiser, learning_rate


class _NotFiniteError(Exception):
    pass


def train(
    objective: Objective, batches: Batches, settings: Train, folder: Path, prior: Tensor | None = None
) -> History:
    """Train in place, from the checkpoint in `folder` if there is one. `prior` has a row per scan."""
    hardware = choose_hardware(settings)
    hardware.place(objective.train())
    optimiser = build_optimiser(objective, settings)
    scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
    checkpoint = folder / "checkpoint.safetensors"
    history = load_checkpoint(checkpoint, objective, optimiser, scaler) if checkpoint.exists() else []

    def step(number: int, views: Tensor, rows: list[int]) -> dict[str, float]:
        rate = learning_rate(settings, number, batches.steps)
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.zero_grad()
        with seeded(batches.seed, "step", number):
            batch_prior = None if prior is None else prior[rows]
            losses = backpropagate(objective, views, batch_prior, settings.micro_batch, hardware, scaler)
        if not losses["loss"].isfinite():
            cause = "" if views.isfinite().all() else ", and an augmented view is not finite"
            raise _NotFiniteError(f"the loss is {losses['loss'].item()} at step {number + 1}{cause}")
        # In fp16 an overflow is routine: the scaler skips the step and lowers its scale, down to 1.
        if scaler.get_scale() <= 1:
            gradients = ((name, p.grad) for name, p in objective.named_parameters() if p.grad is not None)
            _require_finite(gradients, f"at step {number + 1} the gradient of")
        scaler.step(optimiser)
        scaler.update()
        objective.after_step(number / (settings.epochs * batches.steps))
        return {name: value.item() for name, value in losses.items()}

    title = f"Training {folder.parent.name}/{folder.name} ({hardware.device}, {hardware.precision})"
    epochs = range(len(history), settings.epochs)
    loader = batches.load(epochs, hardware)
    with progress(title, settings.epochs * batches.steps, len(history) * batches.steps) as advance:
        for epoch in epochs:
            started, logged = time.monotonic(), []
            try:
                for number, batch in enumerate(islice(loader, batches.steps), epoch * batches.steps):
                    logged.append(step(number, *batch))
                    advance(f"epoch {epoch + 1}, loss {logged[-1]['loss']:.4g}")
                _require_finite(objective.state_dict().items(), "after the last step")
            except (_NotFiniteError, torch.OutOfMemoryError) as error:
                raise TrainingError(_explain(error, checkpoint, epoch)) from error
            means = {name: sum(row[name] for row in logged) / len(logged) for name in logged[0]}
            rate, seconds = optimiser.param_groups[0]["lr"], round(time.monotonic() - started, 2)
            history.append({"epoch": epoch + 1, **means, "lr": rate, "seconds": seconds})
            save_checkpoint(checkpoint, objective, optimiser, scaler, history)
            _write_log(folder, history)
            log(f"  epoch {epoch + 1}/{settings.epochs}: loss {means['loss']:.5g}, {seconds:.1f} s")
    if not epochs:  # stopped between the last checkpoint and its log
        _write_log(folder, history)
    return history


def read_log(folder: Path) -> History:
    """A row per epoch, or none where nothing was trained."""
    path = folder / "metrics.csv"
    rows = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    return [{name: float(value) for name, value in row.items()} for row in rows]


def _write_log(folder: Path, history: History) -> None:
    write_csv(folder / "metrics.csv", list(history[0]), [list(row.values()) for row in history])


def _require_finite(tensors: Iterable[tuple[str, Tensor]], what: str) -> None:
    floats = {name: tensor for name, tensor in tensors if tensor.is_floating_point()}
    finite = torch.stack([tensor.isfinite().all() for tensor in floats.values()]).tolist()
    if not all(finite):
        raise _NotFiniteError(f"{what} {list(floats)[finite.index(False)]} is not finite")


def _explain(error: Exception, checkpoint: Path, epoch: int) -> str:
    kept = f"The checkpoint of epoch {epoch} is kept." if epoch else "No epoch had finished."
    if isinstance(error, torch.OutOfMemoryError):
        cause, remedy = "the device ran out of memory", "Set or lower train.micro_batch"
    else:
        cause, remedy = str(error), "Lower the learning rate, or try train.precision=fp32"
    return f"{checkpoint.parent}: stopped in epoch {epoch + 1}: {cause}. {kept} {remedy}, with a new --out."
