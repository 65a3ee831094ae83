"""What each job of a study asks Slurm for, from the forecast of its stages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch

from medkdu.commands.cluster.job import TRAINING_PHASES, tasks_of
from medkdu.commands.cluster.slurm import Partition
from medkdu.commands.cluster.submission import Submission
from medkdu.commands.init.measure import seconds_to_prepare
from medkdu.console import byte_size, duration
from medkdu.data.scans import Scans
from medkdu.recipe.schema import Config
from medkdu.reports.findings import aligned
from medkdu.runs.folder import RunFolder
from medkdu.study.build import STAND_INS
from medkdu.study.stages import costs_of, stages_to_the_end
from medkdu.study.study import Study
from medkdu.study.timings import Timings
from medkdu.training.hardware import choose_hardware

_CPUS = 8
_LARGEST_ARRAY = 1000
# Where the forecast is made without a GPU, one is guessed to do the work of so many cores. That is not measured.
_CORES_TO_A_GPU = 200
# A job asks for this multiple of its forecast, and for these on top.
_MARGIN = 2
_MINUTES_TO_START = 30
_GIB_FOR_A_PROCESS = 2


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
        return gpu_count(self.gpus)


def gpu_count(gpus: str | None) -> int:
    """Return the number in a request such as "2" or "a100:2"."""
    return int((gpus or "0").rpartition(":")[2])


def plan_jobs(studies: dict[str, Study], submission: Submission, partitions: list[Partition]) -> list[Job]:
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
    if fine_tunes and gpu_count(gpus):  # fine-tuning is one process, so it gets one GPU of that type
        gpus = gpus.removesuffix(str(gpu_count(gpus))) + "1"
    nodes, processes = cluster.nodes if trains else 1, max(1, gpu_count(gpus))
    cpus = cluster.cpus or int(min(_CPUS * processes, limits.cpus))
    size = min(tasks, _LARGEST_ARRAY)

    minutes = memory_mb = total = None
    if seconds is not None:
        speed = float(nodes * processes)
        if trains and gpu_count(gpus) and choose_hardware(config.train).device.type != "cuda":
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


def describe(jobs: Sequence[Job], studies: dict[str, Study], config: Config) -> list[str]:
    """Return the lines that show the jobs, their GPU-hours and the cache."""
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
