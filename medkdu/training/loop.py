"""The training loop of every objective."""

import time
from contextlib import closing
from enum import IntEnum
from pathlib import Path

import torch
from torch import Tensor

from medkdu.console import duration, log, progress
from medkdu.errors import InputError, TrainingError
from medkdu.recipe.sections.training import Train
from medkdu.training import agenda, distributed
from medkdu.training.allocator import reusing_memory
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import Checkpoints, History, State
from medkdu.training.monitor import NotFiniteError
from medkdu.training.objectives import Objective
from medkdu.training.optimisers import learning_rate
from medkdu.training.signals import stop_signals
from medkdu.training.stepper import Stepper
from medkdu.training.tensorboard import tensorboard_log

_SECONDS_BETWEEN_READINGS = 2


class StoppedError(TrainingError):
    """By a signal."""


class _Due(IntEnum):
    """What follows a step. Each includes those before it."""

    NOTHING = 0
    READING = 1
    CHECKPOINT = 2
    STOP = 3


def train(
    objective: Objective, batches: Batches, settings: Train, folder: Path, guidance: Tensor | None = None
) -> History:
    """Train in place, from the checkpoint in `folder` if there is one. `guidance` has each scan's prior or labels.

    A finished checkpoint is continued if `settings.epochs` is now higher. That equals one longer training, unless the
    schedule or the objective follows the number of epochs.
    """
    stepper = Stepper(objective, batches, settings, guidance)
    checkpoints = Checkpoints(folder, objective, stepper.optimiser, stepper.scaler)
    state = checkpoints.load()
    if state.step > stepper.total:
        raise InputError(
            f"{folder}: its checkpoint is past epoch {settings.epochs}, and training cannot be undone. "
            "Raise the number of epochs again, or give a new --out."
        )
    if state.step < stepper.total:
        try:
            with checkpoints.writing():
                _take_steps(stepper, checkpoints, state)
        except (NotFiniteError, torch.OutOfMemoryError) as error:
            raise TrainingError(_explain(error, folder, len(state.history), checkpoints.step)) from error
        distributed.barrier()
    distributed.adopt_buffers(objective)
    return state.history


def _take_steps(stepper: Stepper, checkpoints: Checkpoints, state: State) -> None:
    batches = stepper.batches
    settings = stepper.settings
    hardware = stepper.hardware
    folder = checkpoints.folder
    title = f"Training {folder.parent.name}/{folder.name} ({hardware.device}, {hardware.precision})"
    with (
        progress(title, stepper.total, state.step) as advance,
        stop_signals() as signals,
        reusing_memory(),
        tensorboard_log(folder, settings.tensorboard and distributed.leads(), state.step) as plot,
        closing(stepper.load(range(state.step, stepper.total))) as steps,
    ):
        started_at = read_at = saved_at = time.monotonic()
        first_step = state.step
        for views, rows in steps:
            stepper(state, views, rows)
            ends_epoch = state.step % batches.steps == 0
            now = time.monotonic()
            if signals:
                due = _Due.STOP
            elif ends_epoch or now - saved_at > 60 * settings.save_minutes:
                due = _Due.CHECKPOINT
            elif now - read_at > _SECONDS_BETWEEN_READINGS:
                due = _Due.READING
            else:
                due = _Due.NOTHING
            due = _Due(distributed.all_reduce_max(due))

            if due >= _Due.READING:
                readings = stepper.monitor.read(stepper.scaler)  # which waits for the device
                seconds_a_step = (time.monotonic() - started_at) / (state.step - first_step)
                left = agenda.seconds_left(folder, state.step, stepper.total, seconds_a_step)
                outlook = "" if left is None else f", about {duration(left)} left in all"
                for losses in readings:
                    state.losses.append(losses)
                    done = len(state.history) * batches.steps + len(state.losses)
                    plot(done, losses | {"lr": learning_rate(settings, done - 1, batches.steps)})
                    advance(f"epoch {len(state.history) + 1}, loss {losses['loss']:.4g}{outlook}")
                state.seconds += time.monotonic() - read_at
                read_at = time.monotonic()
            if due >= _Due.CHECKPOINT:
                stepper.monitor.require_finite_weights()
                if ends_epoch:
                    row = state.end_epoch(stepper.optimiser.param_groups[0]["lr"])
                    epoch = f"epoch {row['epoch']}/{settings.epochs}"
                    log(f"  {epoch}: loss {row['loss']:.5g}, {row['seconds']:.1f} s{outlook}")
                checkpoints.save(state, can_wait=ends_epoch and settings.save_minutes > 0)
                saved_at = time.monotonic()
            if due == _Due.STOP:
                checkpoints.flush()  # while the signals are still caught
                distributed.barrier()
                raise StoppedError(
                    f"{folder}: stopped by a signal, and saved at step {state.step}. Run it again to go on."
                )


def _explain(error: Exception, folder: Path, epochs: int, saved: int) -> str:
    kept = f"The checkpoint of step {saved} is kept." if saved else "No checkpoint had been written."
    if isinstance(error, torch.OutOfMemoryError):
        cause = "the device ran out of memory"
        remedy = "Set train.micro_batch to auto, or lower it"
    else:
        cause = str(error)
        remedy = "Lower the learning rate, or try train.precision=fp32"
    return f"{folder}: stopped in epoch {epochs + 1}: {cause}. {kept} {remedy}, with a new --out."
