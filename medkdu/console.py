"""Messages and progress bars. They go to standard error, apart from the conclusion of a command in a shell."""

import errno
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from medkdu.errors import InputError, TrainingError

# Markup is off because messages quote users' text.
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_CONCLUDES_ON_STDOUT = ContextVar("concludes on stdout", default=False)


def say(message: str, style: str | None = None) -> None:
    _console.print(message, style=style)


def conclude(message: str) -> None:
    """Say what a command has found or written. On the command line, that is its standard output."""
    if _CONCLUDES_ON_STDOUT.get():
        print(message)
    else:
        say(message)


@contextmanager
def concluding_on_stdout() -> Iterator[None]:
    token = _CONCLUDES_ON_STDOUT.set(True)
    try:
        yield
    finally:
        _CONCLUDES_ON_STDOUT.reset(token)


@cache
def warn_once(message: str) -> None:
    """Warn of something that is wrong with the machine, which every stage would otherwise repeat."""
    say(f"Warning: {message}", style="yellow")


@contextmanager
def quiet(wanted: bool) -> Iterator[None]:
    before = _console.quiet
    _console.quiet = before or wanted
    try:
        yield
    finally:
        _console.quiet = before


@cache
def _spare_stream() -> TextIO:
    """Return the stream for a copy of stderr. It is never closed, since another thread may be writing to it."""
    return os.fdopen(os.dup(2), "w", encoding=getattr(sys.__stderr__, "encoding", None), errors="backslashreplace")


@contextmanager
def on_a_copy_of_stderr() -> Iterator[int]:
    """Yield a copy of file descriptor 2. Messages and bars go there, so that the original can be silenced."""
    copy = _spare_stream()
    os.dup2(2, copy.fileno(), inheritable=False)
    if _console.file is sys.__stderr__:
        _console.file = copy
    try:
        yield copy.fileno()
    finally:
        _console.file = None  # type: ignore[assignment]  # which follows sys.stderr again


def log(message: str) -> None:
    """Print only where no bar can be drawn, as in a batch job's log."""
    if not _console.is_terminal:
        say(message)


@contextmanager
def exiting_on_errors() -> Iterator[None]:
    """End the program with a message: with the status 2 for bad input, and 1 for a failed training or a full disk."""
    try:
        yield
    except (InputError, TrainingError) as error:
        say(f"Error: {error}", style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = f"a file could not be written ({error.strerror})"
        say(f"Error: {cause}. Nothing is lost: make room, and run it again.", style="red")
        sys.exit(1)


def byte_size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**29 else f"{math.ceil(count / 2**20)} MiB"


def duration(seconds: float) -> str:
    """Return a span of time, no more exactly than a forecast knows it."""
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:,.1f} days"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Show a bar, and yield a function that advances it by one and sets its trailing note."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    log(title)
    with Progress(*columns, console=_console, disable=not _console.is_terminal) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda note: bar.update(task, advance=1, note=note)
