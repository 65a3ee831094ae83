"""What a study still has to do, so that a training can show the time left for all of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple


class Task(NamedTuple):
    """`seconds` are forecast. A training has the folder of its `checkpoints`."""

    stage: str
    seconds: float
    checkpoints: Path | None


_TASKS: ContextVar[Sequence[Task]] = ContextVar("tasks", default=())


@contextmanager
def following(tasks: Sequence[Task]) -> Iterator[None]:
    token = _TASKS.set(tasks)
    try:
        yield
    finally:
        _TASKS.reset(token)


def seconds_left(checkpoints: Path, step: int, steps: int, seconds_a_step: float) -> float | None:
    """Return the time for the rest of this training and all after it, or None if it is not on the agenda.

    The later trainings of its stage are taken to miss their forecast by as much as it does.
    """
    tasks = _TASKS.get()
    for position, current in enumerate(tasks):
        if current.checkpoints == checkpoints and current.seconds:
            left = (steps - step) * seconds_a_step
            correction = steps * seconds_a_step / current.seconds
            for task in tasks[position + 1 :]:
                is_alike = task.stage == current.stage and task.checkpoints is not None
                left += task.seconds * correction if is_alike else task.seconds
            return left
    return None
