"""`medkdu submit`: forecasts a study's jobs, and queues them so that each waits for the one before."""

import math
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import psutil
import torch
from filelock import FileLock
from jinja2 import Environment, StrictUndefined
from platformdirs import user_config_path

from medkdu.commands.cluster import slurm
from medkdu.commands.cluster.job import TRAINING_PHASES, tasks_of
from medkdu.commands.cluster.slurm import Partition
from medkdu.commands.cluster.submission import Submission
from medkdu.commands.init.measure import seconds_to_prepare
from medkdu.console import byte_size, duration, say
from medkdu.data.scans import Scans
from medkdu.errors import InputError, listing
from medkdu.files import require_writable, write_text
from medkdu.recipe.cluster_keys import Cluster
from medkdu.recipe.fields import Section, validate
from medkdu.recipe.loading import Point, Sweep
from medkdu.recipe.schema import Config, differences
from medkdu.recipe.yaml_files import read_yaml
from medkdu.reports.findings import aligned
from medkdu.runs import sweeps
from medkdu.runs.folder import RunFolder, check_cache
from medkdu.runs.store import runs_to_reuse
from medkdu.study.build import STAND_INS, build_for_forecast
from medkdu.study.stages import costs_of, stages_to_the_end
from medkdu.study.study import Study
from medkdu.study.sweep_summary import write_summary
from medkdu.study.timings import Timings
from medkdu.training.hardware import choose_hardware

_CPUS = 8
_LARGEST_ARRAY = 1000
_MOST_RESTARTS = 50
_SECONDS_OF_WARNING = 300
# Where the forecast is made without a GPU, one is guessed to do the work of so many cores. That is not measured.
_CORES_TO_A_GPU = 200
# A job asks for this multiple of its forecast, and for these on top.
_MARGIN = 2
_MINUTES_TO_START = 30
_GIB_FOR_A_PROCESS = 2


class _ClusterFile(Section):
    cluster: Cluster = Cluster()
    cache: Path | None = None


@dataclass(frozen=True)
class Job:
    """An array of `size` tasks. `seconds` are the forecast of all together, and None stands for Slurm's default."""

    phase: str
    size: int
    partition: str
    nodes: int
    gpus: str
    cpus: int
    seconds: float | None
    minutes: int | None
    memory_mb: int | None

    @property
    def gpus_a_node(self) -> int:
        return _count(self.gpus)


def submit(loaded: Config | Sweep, out: Path, cluster_file: Path | None, reuse: Sequence[Path], dry_run: bool) -> str:
    """Queue what is missing in `out`, or with `dry_run` only plan it. Return what there is to say."""
    submission = Submission(out.expanduser().resolve())
    points = loaded.points if isinstance(loaded, Sweep) else [Point("", {}, loaded)]
    reused = [run.path for run in runs_to_reuse(reuse)]
    require_writable(submission.out)
    if isinstance(loaded, Sweep):
        sweeps.check_folder(loaded, submission.out)
    else:
        submission.run(points[0]).check(loaded)
    if all(submission.run(point).is_complete for point in points):
        return f"Nothing is left to do: {submission.out}"
    if not dry_run and (under_way := _under_way(submission, points)):
        return under_way

    partitions = _partitions(dry_run)
    points = [
        replace(point, config=_for_cluster(point.config, cluster_file, partitions, submission)) for point in points
    ]
    say("Timing a few steps, to estimate what the jobs need")
    with tempfile.TemporaryDirectory() as cache:
        studies = {
            point.name: build_for_forecast(_in_cache(point.config, Path(cache)))
            for point in points
            if not submission.run(point).is_complete
        }
        if isinstance(loaded, Sweep):
            sweeps.check_earlier_runs(loaded, next(iter(studies.values())).config, submission.out)
        jobs = _plan(studies, submission, partitions)
    lines = _describe(jobs, studies, points[0].config)
    if dry_run:
        return "\n".join([*lines, "Nothing was submitted."])

    submission.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(submission.folder / "submit.lock"):
        if under_way := _under_way(submission, points):
            return under_way
        if isinstance(loaded, Sweep):
            write_summary(loaded, submission.out)
        ids = _queue(submission, jobs, points, reused)
    follow = shlex.join(["medkdu", "status", str(out)])
    return "\n".join([*lines, f"Queued as the jobs {listing(ids)}. To follow them: {follow}"])


def _under_way(submission: Submission, points: Sequence[Point]) -> str | None:
    """Return what to say if earlier jobs are still in the queue, and refuse them if they are another study's."""
    queued = list(dict.fromkeys(task.array for task in submission.queued()))
    if not queued:
        return None
    earlier = {point.name: point.config for point in submission.points()}
    if any(point.name not in earlier or differences(earlier[point.name], point.config) for point in points):
        raise InputError(
            f"{submission.out}: the jobs {listing(queued)} are working on another recipe here. Choose another --out, "
            "or wait for them."
        )
    return f"The jobs {listing(queued)} are still queued or running, so nothing was submitted."


def _partitions(dry_run: bool) -> list[Partition]:
    try:
        return slurm.partitions()
    except InputError as error:
        if not dry_run:
            raise
        say(f"Warning: {error} This plan knows no partition, and only the GPUs that cluster.gpus names.", "yellow")
        return []


def _for_cluster(config: Config, file: Path | None, partitions: list[Partition], submission: Submission) -> Config:
    """Return the recipe with its cache and `cluster` settled: by itself, then by the file, and then by Slurm."""
    usual = user_config_path("medkdu") / "cluster.yaml"
    file = file or (usual if usual.is_file() else None)
    stated = validate(_ClusterFile, read_yaml(file), str(file)) if file else _ClusterFile()
    cluster = stated.cluster.model_copy(update=config.cluster.model_dump(exclude_unset=True))

    default = next((each for each in partitions if each.is_default), None)
    wants_gpus = config.train.device != "cpu" and (cluster.gpus is None or _count(cluster.gpus) > 0)
    with_gpus = [each for each in (default, *partitions) if each and each.has_gpus and wants_gpus]
    partition = cluster.partition or next((each.name for each in (*with_gpus, default) if each), None)
    if partitions and partition is None:
        names = listing(each.name for each in partitions)
        raise InputError(f"The cluster has no default partition. Set cluster.partition to one of: {names}.")
    has_gpus = any(each.has_gpus for each in partitions if each.name in str(partition).split(","))
    gpus = (cluster.gpus or str(int(has_gpus))) if wants_gpus else "0"
    settled = {
        "partition": partition,
        "cpu_partition": cluster.cpu_partition or (default.name if default else partition),
    }

    # The usual cache lies in the home folder, whose quota is small on a cluster.
    of_the_file = file and stated.cache and file.parent / stated.cache.expanduser()
    cache = config.cache or of_the_file or os.environ.get("MEDKDU_CACHE") or submission.out.parent / ".medkdu-cache"
    changes = {
        "cluster": cluster.model_copy(update=settled | {"gpus": gpus}),
        "cache": Path(cache).expanduser().resolve(),
        # One recipe serves the jobs with a GPU and those without.
        "train": config.train if config.train.device == "cpu" else config.train.model_copy(update={"device": "auto"}),
    }
    config = config.model_copy(update=changes)
    check_cache(config)
    return config


def _count(gpus: str | None) -> int:
    return int((gpus or "0").rpartition(":")[2])


def _in_cache(config: Config, cache: Path) -> Config:
    return config.model_copy(update={"cache": cache})


def _plan(studies: dict[str, Study], submission: Submission, partitions: list[Partition]) -> list[Job]:
    """Return a job for each phase that has work left, sized for its largest task."""
    timings = Timings()
    first = next(iter(studies.values())).config
    stages = {name: stages_to_the_end(study, RunFolder(submission.out / name)) for name, study in studies.items()}
    jobs = []
    for phase, tasks in tasks_of(stages).items():
        if not tasks:
            continue
        costs = [costs_of(own, timings) for own in tasks.values()]
        seconds = [sum(cost.seconds for cost in own) for own in costs]
        if phase == "prepare":
            seconds = [sum(_seconds_to_prepare(*each) for each in _prepared_cohorts(studies))]
        is_known = any(costs) or phase not in TRAINING_PHASES  # a trial that fails leaves no costs
        memory = max((cost.memory for own in costs for cost in own), default=0)
        fine_tunes = phase == "evaluation" and any(study.config.eval.finetune_epochs for study in studies.values())
        jobs.append(_job(phase, seconds if is_known else None, len(tasks), memory, fine_tunes, first, partitions))
    return jobs


def _prepared_cohorts(studies: dict[str, Study]) -> list[tuple[Config, Scans]]:
    """Return each cohort once for each way in which it is prepared, with a recipe that has it as its `data`."""
    found = {}
    for study in studies.values():
        for scans in study.pretraining.all_scans if study.pretraining else ():
            config = study.config.model_copy(update={"data": scans.cohort.data})
            found[repr([config.data, scans.without_bits().image])] = config, scans
    return list(found.values())


def _seconds_to_prepare(config: Config, scans: Scans) -> float:
    return seconds_to_prepare(config, list(scans.cohort.sample(STAND_INS).sources()), len(scans))


def _job(
    phase: str,
    seconds: list[float] | None,
    tasks: int,
    memory: float,
    fine_tunes: bool,
    config: Config,
    partitions: list[Partition],
) -> Job:
    """Return what to ask Slurm for. `seconds` are each task's on this machine."""
    cluster, trains = config.cluster, phase in TRAINING_PHASES
    may_use_gpus = trains or fine_tunes
    name = (cluster.partition if may_use_gpus else cluster.cpu_partition) or ""
    limits = next((each for each in partitions if each.name == name), Partition(name))
    gpus = str(cluster.gpus) if may_use_gpus else "0"
    if fine_tunes and _count(gpus):  # fine-tuning is one process, so it gets one GPU of that type
        gpus = gpus.removesuffix(str(_count(gpus))) + "1"
    nodes, processes = cluster.nodes if trains else 1, max(1, _count(gpus))
    cpus = cluster.cpus or int(min(_CPUS * processes, limits.cpus))
    size = min(tasks, _LARGEST_ARRAY)

    minutes = memory_mb = total = None
    if seconds is not None:
        speed = float(nodes * processes)
        if trains and _count(gpus) and choose_hardware(config.train).device.type != "cuda":
            speed *= _CORES_TO_A_GPU / torch.get_num_threads()
        elif phase == "prepare":
            speed = cpus / torch.get_num_threads()
        total = sum(seconds) / speed
        longest = max(seconds) * math.ceil(tasks / size) / speed
        minutes = math.ceil(min(_MARGIN * longest / 60 + _MINUTES_TO_START, limits.minutes))
        a_process = psutil.Process().memory_info().rss + _MARGIN * memory + _GIB_FOR_A_PROCESS * 2**30
        if phase == "prepare" and config.image.finds_brain:  # each core then holds a head
            a_process += cpus * _GIB_FOR_A_PROCESS * 2**30
        memory_mb = math.ceil(min(processes * a_process / 2**20, limits.memory_mb))
    if cluster.hours:
        minutes = math.ceil(60 * cluster.hours)
    if cluster.memory_gb:
        memory_mb = math.ceil(1024 * cluster.memory_gb)
    return Job(phase, size, name, nodes, gpus, cpus, total, minutes, memory_mb)


def _describe(jobs: Sequence[Job], studies: dict[str, Study], config: Config) -> list[str]:
    rows = [("Job", "Tasks", "Partition", "Nodes", "GPUs", "Cores", "Memory", "Time limit", "Forecast in all")]
    for job in jobs:
        memory = byte_size(job.memory_mb * 2**20) if job.memory_mb else "default"
        limit = duration(60 * job.minutes) if job.minutes else "default"
        forecast = "unknown" if job.seconds is None else duration(job.seconds)
        rows.append(
            (
                job.phase,
                str(job.size),
                job.partition or "default",
                str(job.nodes),
                job.gpus,
                str(job.cpus),
                memory,
                limit,
                forecast,
            )
        )
    lines = [aligned(rows)]
    with_gpus = [job for job in jobs if job.gpus_a_node]
    if not with_gpus:
        lines.append("That is 0 GPU-hours: every job runs on CPUs.")
    elif all(job.seconds is not None for job in with_gpus):
        hours = sum((job.seconds or 0) * job.nodes * job.gpus_a_node for job in with_gpus) / 3600
        lines.append(f"That is about {hours:,.1f} GPU-hours.")
        if choose_hardware(config.train).device.type != "cuda":
            lines[-1] += f" It is a guess, that a GPU is as fast as {_CORES_TO_A_GPU} of this machine's cores."
    cached = sum(len(scans) * scans.image_bytes for _, scans in _prepared_cohorts(studies))
    lines.append(f"The cache takes {byte_size(cached)} in {config.cache}. cache=DIR names another place.")
    return lines


def _queue(submission: Submission, jobs: Sequence[Job], points: list[Point], reused: list[Path]) -> list[str]:
    """Queue the jobs, and return their ids. If Slurm refuses one, none is left."""
    cluster = points[0].config.cluster
    records: list[dict[str, object]] = []
    ids: list[str] = []
    submission.write(points, reused, records)
    for listed in submission.folder.glob("*.json"):
        if listed != submission.record:  # the tasks of earlier jobs
            listed.unlink()
    try:
        for job in jobs:
            script = submission.folder / f"{job.phase}.sh"
            write_text(script, _script(job, submission, cluster))
            after = [f"--dependency=afterok:{ids[-1]}", "--kill-on-invalid-dep=yes"] if ids else []
            ids.append(slurm.sbatch([*_options(job, submission, cluster), *after, str(script)]))
            records.append({"phase": job.phase, "id": ids[-1], "size": job.size})
            submission.write(points, reused, records)
    except InputError as error:
        if ids:
            slurm.cancel(ids)
        raise InputError(
            f"{error} Nothing is queued. Check the keys under cluster, for the job {job.phase}."
        ) from error
    return ids


def _options(job: Job, submission: Submission, cluster: Cluster) -> list[str]:
    # Slurm writes here why it ended a task. It has no way to name a path that holds a backslash.
    folder = str(submission.folder)
    log = os.devnull if "\\" in folder else folder.replace("%", "%%") + "/%A_%a.log"
    warning = min(_SECONDS_OF_WARNING, 20 * job.minutes) if job.minutes else _SECONDS_OF_WARNING
    values = {
        "job-name": f"{submission.name}-{job.phase}",
        "array": f"0-{job.size - 1}",
        "partition": job.partition,
        "account": cluster.account,
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": job.cpus,
        "gres": f"gpu:{job.gpus}" if job.gpus_a_node else None,
        "mem": job.memory_mb,
        "time": job.minutes,
        "signal": f"B:USR1@{warning}",
        "output": log,
        "open-mode": "append",
    }
    own = [word for line in cluster.options for word in shlex.split(line)]
    return [*(f"--{name}={value}" for name, value in values.items() if value), "--requeue", *own]


def _script(job: Job, submission: Submission, cluster: Cluster) -> str:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda value: shlex.quote(str(value))
    template = environment.from_string((files("medkdu.commands.cluster") / "job.sh.j2").read_text("utf-8"))
    return template.render(
        vars(job),
        out=submission.out,
        folder=submission.folder,
        setup=cluster.setup,
        python=sys.executable,
        processes=max(1, job.gpus_a_node),
        most_restarts=_MOST_RESTARTS,
    )
