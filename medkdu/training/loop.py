"""The training loop of every objective. It resumes, logs, tells the time left, and saves when a job is stopped."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from medkdu.console import duration, log, progress
from medkdu.errors import InputError, TrainingError
from medkdu.recipe.training_keys import Train
from medkdu.training import distributed
from medkdu.training.batches import STOP_SIGNALS, Batches
from medkdu.training.checkpoints import Checkpoints, History, TrainState, load_state
from medkdu.training.hardware import Hardware
from medkdu.training.memory import reusing_memory
from medkdu.training.objectives import Objective
from medkdu.training.stepper import NotFiniteError, Stepper, learning_rate

_SECONDS_BETWEEN_READINGS = 2

# Takes a finished epoch's number and where it was trained, and returns figures to log. It may raise `CollapsedError`.
AfterEpoch = Callable[[int, Hardware], dict[str, float]]


class StoppedError(TrainingError):
    """A signal stopped the training, after a checkpoint was written."""


class _Due(IntEnum):
    """What follows a step. Each includes those before it."""

    NOTHING = 0
    READING = 1
    CHECKPOINT = 2
    STOP = 3


class CollapsedError(Exception):
    """The encoder gives all scans nearly the same features."""


def train(
    objective: Objective,
    batches: Batches,
    settings: Train,
    folder: Path,
    guidance: Tensor | None = None,
    after_epoch: AfterEpoch | None = None,
) -> History:
    """Train in place, from the checkpoint in `folder` if there is one. `guidance` has each scan's prior or labels.

    A finished checkpoint is continued if `settings.epochs` is now higher. That equals one longer training, unless the
    schedule or the objective follows the number of epochs.
    """
    state = load_state(folder)
    stepper = Stepper(objective, batches, settings, guidance, state)
    checkpoints = Checkpoints(folder, objective, stepper.optimiser, stepper.scaler)
    checkpoints.restore(state)
    if state.step > stepper.total:
        raise InputError(
            f"{folder}: its checkpoint is past epoch {settings.epochs}, and training cannot be undone. "
            "Raise the number of epochs again, or give a new --out."
        )
    if state.step < stepper.total:
        try:
            with checkpoints.writing():
                _take_steps(stepper, checkpoints, state, after_epoch)
        except (NotFiniteError, CollapsedError, torch.OutOfMemoryError) as error:
            raise TrainingError(_explain(error, folder, len(state.history), checkpoints.step)) from error
        distributed.barrier()
    distributed.broadcast_buffers(objective)
    return state.history


def _take_steps(stepper: Stepper, checkpoints: Checkpoints, state: TrainState, after_epoch: AfterEpoch | None) -> None:
    """Train to the end. Losses are read only every few seconds, since a reading waits for the device."""
    batches = stepper.batches
    settings = stepper.settings
    hardware = stepper.hardware
    folder = checkpoints.folder
    title = f"Training {folder.parent.name}/{folder.name} ({hardware.device}, {hardware.precision})"
    with (
        progress(title, stepper.total, state.step) as advance,
        _catching_stop_signals() as signals,
        reusing_memory(),
        _tensorboard_log(folder, settings.tensorboard and distributed.is_main_process(), state.step) as plot,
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
                left = seconds_left(folder, state.step, stepper.total, seconds_a_step)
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
                    figures = after_epoch(len(state.history) + 1, hardware) if after_epoch else {}
                    stepper.objective.train()
                    plot(state.step, figures)
                    row = state.end_epoch(stepper.optimiser.param_groups[0]["lr"], figures)
                    shown = "".join(f", {name} {value:.3g}" for name, value in figures.items())
                    epoch = f"epoch {row['epoch']}/{settings.epochs}"
                    log(f"  {epoch}: loss {row['loss']:.5g}{shown}, {row['seconds']:.1f} s{outlook}")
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
    elif isinstance(error, CollapsedError):
        cause = str(error)
        remedy = "Lower the learning rate or the weight decay"
    else:
        cause = str(error)
        remedy = "Lower the learning rate, or try train.precision=fp32"
    return f"{folder}: stopped in epoch {epochs + 1}: {cause}. {kept} {remedy}, with a new --out."


@contextmanager
def _catching_stop_signals() -> Iterator[list[int]]:
    """Yield a list that collects a scheduler's warnings. If the block ends as usual, the first is raised again."""
    received: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _tensorboard_log(folder: Path, wanted: bool, done: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yield a function that logs one step. Steps after `done` that a stopped run logged are hidden."""
    if not wanted:
        yield lambda step, values: None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1, flush_secs=30) as writer:

        def write(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield write


class UpcomingTask(NamedTuple):
    """Work that a study still has to do, with its forecast `seconds`. A training has the folder of its checkpoints."""

    stage: str
    seconds: float
    checkpoints: Path | None


_UPCOMING: ContextVar[Sequence[UpcomingTask]] = ContextVar("tasks", default=())


@contextmanager
def estimating_time_left(tasks: Sequence[UpcomingTask]) -> Iterator[None]:
    """Within this block, each training among `tasks` shows the time that is left for all of them."""
    token = _UPCOMING.set(tasks)
    try:
        yield
    finally:
        _UPCOMING.reset(token)


def seconds_left(checkpoints: Path, step: int, steps: int, seconds_a_step: float) -> float | None:
    """Return the time for the rest of this training and all after it, or None if it is not among the upcoming tasks.

    The later trainings of its stage are taken to miss their forecast by as much as it does.
    """
    tasks = _UPCOMING.get()
    for position, current in enumerate(tasks):
        if current.checkpoints == checkpoints and current.seconds:
            left = (steps - step) * seconds_a_step
            correction = steps * seconds_a_step / current.seconds
            for task in tasks[position + 1 :]:
                is_alike = task.stage == current.stage and task.checkpoints is not None
                left += task.seconds * correction if is_alike else task.seconds
            return left
    return None
