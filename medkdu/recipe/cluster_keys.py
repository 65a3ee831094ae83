"""The keys of a recipe that `medkdu submit` asks Slurm with."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from medkdu.recipe.fields import Section


def _as_lines(value: Any) -> Any:
    """Return one text as a list of its lines. A comma is part of a line."""
    return value.splitlines() if isinstance(value, str) else value or ()


_Lines = Annotated[tuple[str, ...], BeforeValidator(_as_lines)]


class Cluster(Section):
    partition: str | None = None
    """Where to train. By default the cluster's default partition, or if that has no GPU the first that has."""
    cpu_partition: str | None = None
    """Where to prepare and evaluate. By default, the cluster's default partition."""
    account: str | None = None
    """The account to charge."""
    gpus: Annotated[str, Field(pattern=r"^([\w.-]+:)?\d+$")] | None = None
    """A training's GPUs on each node, as in `4` or `a100:4`. By default one, if the partition has any."""
    nodes: PositiveInt = 1
    """A training's nodes."""
    cpus: PositiveInt | None = None
    """A job's cores on each node. By default 8, or 8 for each GPU."""
    memory_gb: PositiveFloat | None = None
    """A job's memory on each node. By default, from the forecast."""
    hours: PositiveFloat | None = None
    """A job's time limit. By default, from the forecast. A job that reaches it is queued again."""
    setup: _Lines = ()
    """Lines of bash that each job runs first, such as `module load cuda`."""
    options: _Lines = ()
    """Further options of `sbatch`, such as `--qos=long`."""
