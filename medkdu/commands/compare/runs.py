"""Finds the runs to compare, and checks that their predictions can be paired."""

from collections.abc import Sequence
from pathlib import Path

from medkdu.errors import InputError, listing
from medkdu.runs.predictions import SCAN_COLUMNS, FinishedRun, load_run
from medkdu.runs.sweeps import runs_in


def load_runs(paths: Sequence[Path]) -> list[FinishedRun]:
    """Read each run once, however often it is named. A sweep's folder stands for its runs."""
    distinct = dict.fromkeys(run.path.resolve() for path in paths for run in runs_in(path.expanduser()))
    return [load_run(folder) for folder in distinct]


def shared_targets(runs: Sequence[FinishedRun]) -> list[str]:
    """Return the targets that all runs have, and refuse runs whose predictions of them cannot be paired."""
    first, *others = runs
    names = [name for name in first.results["targets"] if all(name in run.results["targets"] for run in others)]
    if not names:
        raise InputError(f"{listing(run.path for run in runs)}: these runs have no target in common. Compare others.")
    for run in others:
        for name in names:
            _require_paired(run, first, name)
    return names


def _require_paired(run: FinishedRun, reference: FinishedRun, target: str) -> None:
    """Refuse a run that did not score the reference's scans, in the same folds, against the same truth."""
    refusal = f"{run.path} cannot be paired with {reference.path}:"
    expected = reference.scored_scans(target)
    actual = run.scored_scans(target)

    unpaired = expected.index.symmetric_difference(actual.index)
    if len(unpaired):
        raise InputError(f"{refusal} only one of them scores {listing(unpaired, 4)}. Run both on the same subjects.")
    for column in SCAN_COLUMNS:
        differing = expected.index[expected[column] != actual[column]]
        if len(differing):
            raise InputError(
                f"{refusal} the {column} differs for {listing(differing, 4)}. Run both with one table and folds."
            )

    expected_target = reference.target(target)
    actual_target = run.target(target)
    if expected_target.classes != actual_target.classes or expected_target.metrics != actual_target.metrics:
        raise InputError(f'{refusal} "{target}" has other classes. Run both with the same eval.targets.')
