"""Lets processes take one step each in turn. The others are stopped meanwhile, and so are their loaders."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

STEP_ENDED = "step\n"


def take_turns(commands: dict[str, list[str]], steps: int, folder: Path) -> dict[str, tuple[list[float], Any]]:
    """Return the seconds of each command's steps, and the facts that it gave. Each must use `taking_turns`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = {
        name: subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes)
        for name, command in commands.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    try:
        for _ in range(steps):
            for name, process in processes.items():
                started = time.perf_counter()
                if _go_on(process) != STEP_ENDED:
                    sys.exit(f"{name} ended early.")
                seconds[name].append(time.perf_counter() - started)
                os.killpg(process.pid, signal.SIGSTOP)
        results = {}
        for name, process in processes.items():
            results[name] = seconds[name], json.loads(_go_on(process))
            process.wait()
        return results
    finally:
        for process in processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _go_on(process: subprocess.Popen) -> str:
    os.killpg(process.pid, signal.SIGCONT)
    print(file=process.stdin, flush=True)
    return process.stdout.readline()


@contextmanager
def taking_turns() -> Iterator[tuple[Callable[[], None], dict[str, Any]]]:
    """Yield the function to call after each step, and a dict for facts to hand back."""
    to_parent = sys.stdout

    def end_turn() -> None:
        print(STEP_ENDED, end="", file=to_parent, flush=True)
        sys.stdin.readline()

    facts: dict[str, Any] = {}
    sys.stdin.readline()
    with redirect_stdout(sys.stderr):
        yield end_turn, facts
    print(json.dumps(facts), flush=True)
