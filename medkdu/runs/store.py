"""The outputs of stages, by key. Whatever has been computed once is copied, so that each run is whole by itself."""

import filecmp
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from medkdu.console import say
from medkdu.data.cache import if_writable
from medkdu.errors import InputError, listing
from medkdu.files import atomic, atomic_folder, is_whole, read_json, write_json
from medkdu.recipe.schema import Config, differences
from medkdu.runs.folder import ENCODER, RunFolder
from medkdu.runs.sweeps import runs_in
from medkdu.upgrade import SCORE_AGAIN


@dataclass(frozen=True)
class Output:
    """Some files that a stage writes.

    Attributes:
        run: The run's folder, or a candidate's.
        fit: The folder of its `fits` that they lie in.
        kind: What a message calls them.
        key: A digest of their inputs. Outputs with one key can stand in for each other.
        files: Patterns for their names.
        epochs: For checkpoints, how far the training goes. A longer one can continue from them.
        cache: Where a copy is kept for runs that do not name this one, if one is.
    """

    run: RunFolder
    fit: str
    kind: Literal["prior", "kernel", "checkpoint", "encoder", "embedding", "views", "fine-tuning"]
    key: str
    files: tuple[str, ...]
    epochs: int = 0
    cache: Path | None = None

    @property
    def folder(self) -> Path:
        return self.run.fit(self.fit).path


class _Copy(NamedTuple):
    """A fit's folder that may hold an output, and how far its training goes."""

    run: Path
    folder: Path
    epochs: int


class Store:
    """Knows where each output may lie already: in the study's own folders, in other runs, or in the cache.

    Args:
        outputs: All of the study's own.
        others: Further runs to take from.
    """

    def __init__(self, outputs: Sequence[Output] = (), others: Sequence[RunFolder] = ()) -> None:
        self._outputs = outputs
        self._own: dict[str, list[_Copy]] = defaultdict(list)
        for output in outputs:
            self._own[output.key].append(_Copy(output.run.path, output.folder, output.epochs))
        self._others: dict[str, list[_Copy]] = defaultdict(list)
        for run in [each for other in others for each in (other, *other.candidates()) if each.stages.exists()]:
            for stage in read_json(run.stages)["stages"]:
                self._others[stage["key"]].append(_Copy(run.path, run.fit(stage["fit"]).path, stage["epochs"]))

    def write_keys(self, run: RunFolder) -> None:
        """Write the run's stages.json and each candidate's, by which other runs know the study's outputs."""
        for folder in {run, *(output.run for output in self._outputs)}:
            own = [output for output in self._outputs if output.run == folder]
            write_json(folder.stages, {"stages": [{"fit": x.fit, "key": x.key, "epochs": x.epochs} for x in own]})

    def fetch(self, outputs: Iterable[Output], from_own_folders: bool = True) -> None:
        """Copy what is missing of these outputs from wherever it lies, and say what was taken.

        The study's own folders serve only when a stage's turn has come. Until then they may hold half a training.
        """
        taken: dict[Path | str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for output in outputs:
            copies = [*self._others[output.key], *(self._own[output.key] if from_own_folders else ())]
            for owner in _take(output, copies):
                taken[owner][output.kind].append(output.fit)
        for owner, by_kind in taken.items():
            parts = [f"the {kind} of {listing(dict.fromkeys(fits))}" for kind, fits in by_kind.items()]
            say(f"Reused from {owner}: {'; '.join(parts)}.")

    def keep(self, outputs: Iterable[Output]) -> None:
        """Copy into the cache those of these finished outputs that belong there."""
        for output in outputs:
            if output.cache and not output.cache.exists():
                with if_writable(output.cache.parents[1]), atomic_folder(output.cache) as scratch:
                    _copy_files(output.folder, scratch, output.files)


def _take(output: Output, copies: Iterable[_Copy]) -> list[Path | str]:
    """Fill an output from these copies, the furthest training first, or else from the cache. Return who gave files."""
    owners: list[Path | str] = []
    for copy in sorted(copies, key=lambda copy: -copy.epochs):
        if copy.epochs <= output.epochs and _copy_files(copy.folder, output.folder, output.files):
            owners.append(copy.run)
    if owners or not (output.cache and _is_kept(output.cache)):
        return owners
    # The cache holds finished trainings alone, so its files take the place of an interrupted one's.
    return ["the cache"] if _copy_files(output.cache, output.folder, output.files, overwrite=True) else []


def _copy_files(source: Path, target: Path, patterns: Sequence[str], overwrite: bool = False) -> bool:
    """Copy the files that `target` lacks, and return whether there were any. If one is damaged, none is copied."""
    wanted = {}
    for file in [file for pattern in patterns for file in sorted(source.glob(pattern))]:
        copy = target / file.relative_to(source)
        if not copy.exists() or (overwrite and not filecmp.cmp(file, copy, shallow=False)):
            wanted[file] = copy
    damaged = [file for file in wanted if not is_whole(file)]
    if damaged:
        say(f"{damaged[0]} is damaged, so that stage is not reused.", style="yellow")
        return False
    for file, copy in wanted.items():
        with atomic(copy) as scratch:
            shutil.copyfile(file, scratch)
    return bool(wanted)


def _is_kept(folder: Path) -> bool:
    """Return whether the cache holds this folder whole. A damaged one is deleted, to be computed again."""
    if not folder.exists():
        return False
    if all(is_whole(file) for file in folder.rglob("*") if file.is_file()):
        return True
    say(f"{folder} is damaged, so it is computed again.", style="yellow")
    shutil.rmtree(folder, ignore_errors=True)
    return False


def runs_to_reuse(paths: Sequence[Path]) -> list[RunFolder]:
    """Open the runs that `--reuse` names. A sweep stands for its runs."""
    runs = []
    for path in paths:
        path = path.expanduser().resolve()
        begun = [run for run in runs_in(path) if run.record.is_file()]
        if not begun:
            raise InputError(
                f"--reuse {path}: this is no run's folder. Check the path. To start from a model, set model.weights."
            )
        runs += begun
    for run in runs:
        if not run.stages.exists():
            if warning := run.objective_warning():
                raise InputError(f"--reuse: {warning} Leave out --reuse, to train anew.")
            raise InputError(
                f"--reuse {run.path}: it has no stages.json, which says what its stages were made from. "
                f"Resuming it writes one. {SCORE_AGAIN}"
            )
    return runs


def explain_untrained(outputs: Iterable[Output], reused: Sequence[RunFolder], config: Config) -> None:
    """Say of each run that was to be reused why some trainings could not be taken from it."""
    untrained = [
        output.fit
        for output in outputs
        if output.kind == "checkpoint" and not any((output.folder / name).exists() for name in (*output.files, ENCODER))
    ]
    if not (untrained and config.train.epochs):
        return
    for run in reused:
        changed = [key for key in differences(run.stored_config(), config) if not key.startswith("eval.")]
        reason = "It has not been trained, or its scans, folds, weights or prior values are not these."
        if changed:
            reason = f"It differs in {listing(changed)}."
        if "train.epochs" in changed:
            reason += (
                " More epochs continue a training only under a constant or step schedule, and with a trained prior "
                "only if prior.epochs keeps that as it was."
            )
        say(f"{run.path} has no training to reuse for {listing(untrained)}. {reason}")
