"""Calls Slurm's commands. None goes through a shell, and none needs Slurm's accounting."""

import getpass
import math
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from medkdu.errors import InputError

_SECONDS_TO_ANSWER = 120


class Partition(NamedTuple):
    """What a job can get on a partition's largest nodes."""

    name: str
    is_default: bool = False
    minutes: float = math.inf
    cpus: float = math.inf
    memory_mb: float = math.inf
    has_gpus: bool = False


class Queued(NamedTuple):
    """A task of an array that Slurm still holds. `reason` is why it waits."""

    name: str
    array: str
    task: str
    state: str
    reason: str


def _call(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS_TO_ANSWER)
    except FileNotFoundError:
        raise InputError(f"{command[0]} was not found. Give this command on a login node of a Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{command[0]} did not answer. Try again when Slurm does.") from None
    if done.returncode:
        raise InputError(f"Slurm refused: {' '.join(done.stderr.split())}")
    return done.stdout


def partitions() -> list[Partition]:
    """Return those that take jobs."""
    found: dict[str, list[Partition]] = {}
    for line in _call("sinfo", "--noheader", "--exact", "--format=%P|%a|%l|%c|%m|%G").splitlines():
        name, availability, limit, cpus, memory, resources = line.split("|", 5)
        if availability == "up":
            own = Partition(name.rstrip("*"), name.endswith("*"), _minutes(limit), int(cpus), int(memory))
            found.setdefault(own.name, []).append(own._replace(has_gpus="gpu" in resources))
    return [max(kinds, key=lambda kind: (kind.has_gpus, kind.memory_mb)) for kinds in found.values()]


def _minutes(limit: str) -> float:
    """Read [[DAYS-]HOURS:]MINUTES:SECONDS, or a word such as infinite."""
    if ":" not in limit:
        return math.inf
    days, _, clock = limit.rpartition("-")
    hours, minutes, _ = ["0", *clock.split(":")][-3:]
    return 1440 * int(days or 0) + 60 * int(hours) + int(minutes)


def queue() -> list[Queued]:
    """Return the user's tasks that are waiting or running."""
    listed = _call("squeue", "--noheader", "--array", "--all", f"--user={getpass.getuser()}", "--format=%j|%F|%K|%T|%r")
    return [Queued(*line.rsplit("|", 4)) for line in listed.splitlines()]


def sbatch(arguments: Sequence[str]) -> str:
    """Queue a job, and return its id."""
    return _call("sbatch", "--parsable", *arguments).strip().splitlines()[-1].partition(";")[0]


def cancel(jobs: Sequence[str]) -> None:
    _call("scancel", *jobs)
