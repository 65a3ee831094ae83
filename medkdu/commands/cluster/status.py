"""`medkdu status`: what a submitted study's jobs have done, and why any has failed."""

from pathlib import Path
from typing import Any

from medkdu.commands.cluster.slurm import Queued
from medkdu.commands.cluster.submission import Submission
from medkdu.errors import InputError, listing
from medkdu.reports.findings import aligned
from medkdu.runs.sweeps import runs_in

_LINES_OF_AN_ERROR = 6
_BYTES_READ = 2**16
_REASONS = {"Dependency": "for the job before it", "None": "for its turn", "BeginTime": "to start again"}


def status(out: Path) -> dict[str, Any]:
    """Return the `state` of a run or sweep, and for each of its `tasks` the job, the work, the state and why."""
    submission = Submission(out.expanduser().resolve())
    runs = runs_in(submission.out)
    if not (submission.record.exists() or runs[0].record.exists()):
        raise InputError(f"{out}: this is no run's folder. Check the path, or start it with medkdu submit.")
    is_complete = all(run.is_complete for run in runs)
    if not submission.record.exists():
        return {"state": "done" if is_complete else "not submitted", "tasks": []}

    queued = {} if is_complete else {(task.array, task.task): task for task in submission.queued()}
    tasks = []
    for job in submission.jobs():
        for index in range(job["size"]):
            is_listed = (submission.folder / f"{job['phase']}.json").exists()
            work = listing(submission.tasks(job["phase"], index, job["size"]), 3) if is_listed else ""
            log = submission.log(job["id"], index)
            state, why = ("done", "") if is_complete else _state(log, queued.get((job["id"], str(index))))
            named = {"job": job["phase"], "id": f"{job['id']}_{index}", "work": work}
            tasks.append(named | {"state": state, "why": why, "log": str(log)})
    states = {task["state"] for task in tasks}
    state = next((each for each in ("failed", "running", "waiting") if each in states), "stopped")
    return {"state": "done" if is_complete else state, "tasks": tasks}


def _state(log: Path, queued: Queued | None) -> tuple[str, str]:
    if queued and queued.state == "PENDING":
        return "waiting", _REASONS.get(queued.reason, f"Slurm says: {queued.reason}")
    if not log.exists():
        return ("running", "") if queued else ("cancelled", "it never started")
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _BYTES_READ))
        lines = [line.rstrip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    if queued:
        return "running", "".join(lines[-1:]).strip()
    ending = log.with_suffix(".status")
    code = ending.read_text().strip() if ending.exists() else None
    if code == "0":
        return "done", ""
    errors = [number for number, line in enumerate(lines) if line.startswith("Error: ")]
    said = lines[errors[-1] :][:_LINES_OF_AN_ERROR] if errors else lines[-_LINES_OF_AN_ERROR:]
    was_killed = code in (None, "137")
    how = (
        "It was killed. If it ran out of memory, raise cluster.memory_gb."
        if was_killed
        else f"Its exit status is {code}."
    )
    return "failed", "\n".join([*said, how])


def as_text(found: dict[str, Any], out: Path) -> str:
    """Return a status for the terminal."""
    tasks = found["tasks"]
    rows = [("Job", "Id", "Work", "State", "")]
    for task in tasks:
        rows.append(
            (task["job"], task["id"], task["work"], task["state"], "" if task["state"] == "failed" else task["why"])
        )
    lines = [aligned(rows), ""] if tasks else []
    for task in tasks:
        if task["state"] == "failed":
            cause = [f"  {line}" for line in task["why"].splitlines()]
            lines += [f"{task['id']} failed. The end of {task['log']}:", *cause, ""]
    endings = {
        "done": f"It is done: {out}",
        "failed": "It has failed. Remove the cause, and submit it again when no job is left. Nothing is done twice.",
        "running": "It is running.",
        "waiting": "It is waiting in the queue.",
        "stopped": "It is unfinished, and has no job in the queue. Submit it again.",
        "not submitted": "It is unfinished, and was not submitted. Run or submit it to go on.",
    }
    return "\n".join([*lines, endings[found["state"]]])
