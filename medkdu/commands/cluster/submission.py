"""What a submitted study keeps in its folder `.jobs`: its recipes, its jobs, their tasks and their logs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from medkdu.commands.cluster import slurm
from medkdu.files import read_json, write_json
from medkdu.recipe.fields import validate
from medkdu.recipe.loading import Point
from medkdu.recipe.schema import Config
from medkdu.runs.folder import RunFolder


class Task(NamedTuple):
    """A piece of a job's work. `run` is the name in a sweep, and `fit` a folder in that run. Either may be ""."""

    run: str = ""
    fit: str = ""

    def __str__(self) -> str:
        fit = self.fit.replace("candidates/", "candidate ").replace("/fits/", ", ").removeprefix("fits/")
        return ", ".join(filter(None, [self.run, fit]))


@dataclass(frozen=True)
class Submission:
    """The jobs of the run or sweep in `out`. A single run is a sweep of one point that has no name."""

    out: Path

    @property
    def folder(self) -> Path:
        return self.out / ".jobs"

    @property
    def record(self) -> Path:
        return self.folder / "submission.json"

    @property
    def name(self) -> str:
        """How the names of its jobs begin. Slurm uses an id again after a while, so they are known by this."""
        return f"medkdu-{hashlib.sha256(bytes(self.out)).hexdigest()[:8]}"

    def run(self, point: Point) -> RunFolder:
        return RunFolder(self.out / point.name)

    def log(self, array: str, task: int | str) -> Path:
        return self.folder / f"{array}_{task}.log"

    def queued(self) -> list[slurm.Queued]:
        return [task for task in slurm.queue() if task.name.startswith(self.name)]

    def write(self, points: list[Point], reused: list[Path], jobs: list[dict[str, Any]]) -> None:
        """Store the recipes, so that an edit of their file changes no job. Each job has its phase, id and size."""
        runs = [
            {"name": point.name, "values": point.values, "recipe": point.config.model_dump(mode="json")}
            for point in points
        ]
        write_json(self.record, {"runs": runs, "reuse": list(map(str, reused)), "jobs": jobs})

    def points(self) -> list[Point]:
        runs = read_json(self.record)["runs"]
        return [Point(run["name"], run["values"], validate(Config, run["recipe"], str(self.record))) for run in runs]

    def reused(self) -> list[Path]:
        return list(map(Path, read_json(self.record)["reuse"]))

    def jobs(self) -> list[dict[str, Any]]:
        return read_json(self.record)["jobs"]

    def write_tasks(self, tasks: dict[str, list[Task]]) -> None:
        for phase, own in tasks.items():
            write_json(self.folder / f"{phase}.json", {"tasks": own})

    def tasks(self, phase: str, index: int, size: int) -> list[Task]:
        """Return the work of one element of an array. The array's size was an estimate, so it may have several."""
        return [Task(*task) for task in read_json(self.folder / f"{phase}.json")["tasks"][index::size]]
