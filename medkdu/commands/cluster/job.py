"""What one element of a job's array does: python -m medkdu.commands.cluster.job OUT PHASE INDEX SIZE"""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from medkdu.commands.cluster.submission import Submission, Task
from medkdu.console import exiting_on_errors, say
from medkdu.recipe.loading import Point, Sweep
from medkdu.runs.folder import RunFolder
from medkdu.runs.store import runs_to_reuse
from medkdu.study.run import run_part, run_study
from medkdu.study.stages import Stage
from medkdu.study.sweep_summary import write_summary
from medkdu.training import distributed

# The jobs, in the order in which they run. All but the first are phases of the stages.
PHASES = ("prepare", "priors", "trials", "choice", "trainings", "evaluation")
TRAINING_PHASES = ("priors", "trials", "trainings")


def tasks_of(stages: Mapping[str, Sequence[Stage]]) -> dict[str, dict[Task, list[Stage]]]:
    """Return for each phase its tasks, with the stages that they still have to do. `stages` are by the run's name.

    Of fits that give the same, only one is a task, and the others copy from it. A prior that one fit alone needs is
    left to that fit's task.
    """
    left = [(run, stage) for run, own in stages.items() for stage in own if not stage.is_done()]
    folders_of_priors = {(stage.key, run, stage.fit) for run, stage in left if stage.phase == "priors"}
    uses = Counter(key for key, _, _ in folders_of_priors)
    phase_of_fit = {(run, stage.fit): stage.phase for run, stage in left if stage.phase != "priors"}

    tasks: dict[str, dict[Task, list[Stage]]] = {phase: {} for phase in PHASES}
    tasks["prepare"][Task()] = []
    for run, stage in left:
        phase: str = stage.phase
        if phase == "priors" and uses[stage.key] == 1:
            phase = phase_of_fit.get((run, stage.fit), "trainings")
        task = Task() if phase == "choice" else Task(run, stage.fit)
        tasks[phase].setdefault(task, []).append(stage)
    for phase in TRAINING_PHASES:
        first_by_key: dict[str, Task] = {}
        for task, own in tasks[phase].items():
            first_by_key.setdefault(own[-1].key, task)
        tasks[phase] = {task: tasks[phase][task] for task in first_by_key.values()}
    return tasks


def work(submission: Submission, phase: str, index: int, size: int) -> None:
    """Do one element's share of a phase. Every process of the element calls this."""
    points = {point.name: point for point in submission.points()}
    reused = runs_to_reuse(submission.reused())

    def siblings(point: Point) -> list[RunFolder]:
        return [submission.run(other) for other in points.values() if other is not point]

    if phase in ("prepare", "choice"):
        phases = ("priors", "trials", "choice") if phase == "choice" else ()
        stages = {}
        for name, point in points.items():
            if not submission.run(point).is_complete:
                stages[name] = run_part(point.config, submission.out / name, phases, None, reused, siblings(point))
        # Only now is it known which rows are usable, and after the choice which candidates go on.
        found = tasks_of(stages)
        later = PHASES[PHASES.index(phase) + 1 :]
        submission.write_tasks({each: list(found[each]) for each in later})
        return

    for task in submission.tasks(phase, index, size):
        point = points[task.run]
        say(f"{phase.capitalize()}: {task}" if str(task) else phase.capitalize())
        if phase != "evaluation":
            config = point.config
            if config.cluster.gpus != "0":  # or an unusable GPU would silently leave it to the CPU
                config = config.model_copy(update={"train": config.train.model_copy(update={"device": "cuda"})})
            run_part(config, submission.out / task.run, ("priors", phase), task.fit, reused, siblings(point))
            continue
        run_study(point.config, submission.out / task.run, reused=reused, siblings=siblings(point))
        if point.values:
            with FileLock(submission.folder / "summary.lock"):
                write_summary(Sweep(list(points.values())), submission.out)


if __name__ == "__main__":
    with exiting_on_errors(), distributed.process_group():
        work(Submission(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
