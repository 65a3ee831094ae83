"""`medkdu submit`: queues a study's jobs so that each waits for the one before."""

import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from filelock import FileLock
from jinja2 import Environment, StrictUndefined
from platformdirs import user_config_path

from medkdu.commands.cluster import slurm
from medkdu.commands.cluster.resources import Job, describe, gpu_count, plan_jobs
from medkdu.commands.cluster.slurm import Partition
from medkdu.commands.cluster.submission import Submission
from medkdu.console import say
from medkdu.errors import InputError, listing
from medkdu.files import require_writable, write_text
from medkdu.recipe.cluster_keys import Cluster
from medkdu.recipe.fields import Section, validate
from medkdu.recipe.loading import Point, Sweep
from medkdu.recipe.schema import Config, differences
from medkdu.recipe.yaml_files import read_yaml
from medkdu.runs import sweeps
from medkdu.runs.folder import check_cache
from medkdu.runs.store import runs_to_reuse
from medkdu.study.build import build_for_forecast
from medkdu.study.sweep_summary import write_summary

_MOST_RESTARTS = 50
_SECONDS_OF_WARNING = 300


class _ClusterFile(Section):
    cluster: Cluster = Cluster()
    cache: Path | None = None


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
        jobs = plan_jobs(studies, submission, partitions)
    lines = describe(jobs, studies, points[0].config)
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
    wants_gpus = config.train.device != "cpu" and (cluster.gpus is None or gpu_count(cluster.gpus) > 0)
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


def _in_cache(config: Config, cache: Path) -> Config:
    return config.model_copy(update={"cache": cache})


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
