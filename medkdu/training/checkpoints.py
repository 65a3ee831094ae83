"""Weights and training state as safetensors, so that nothing is ever unpickled."""

import csv
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.console import say
from medkdu.errors import DamagedFileError
from medkdu.files import read_tensors, write_csv, write_tensors
from medkdu.training import distributed

History = list[dict[str, float]]
# A column of the log, and the start of those that are called knn_METRIC_TARGET.
EFFECTIVE_RANK = "effective_rank"
NEIGHBOURS = "knn"

_NEXT = "checkpoint.next.safetensors"  # which exists only for an instant
_CURRENT = "checkpoint.safetensors"
_PREVIOUS = "checkpoint.previous.safetensors"
# Short epochs are written no more often than this, and no more often than so many times what a write takes.
_LEAST_SECONDS_APART = 5
_LEAST_WRITES_APART = 20

# A checkpoint's tensors and header, copied to the host.
_Snapshot = tuple[dict[str, np.ndarray], dict[str, Any]]


@dataclass
class TrainState:
    """How far a training has come.

    `history` has a row for each finished epoch. `losses` and `seconds` are those of the epoch under way.
    """

    step: int = 0
    micro_batch: Any = None
    checkpointing: bool = False
    history: History = field(default_factory=list)
    losses: History = field(default_factory=list)
    seconds: float = 0.0

    def end_epoch(self, rate: float, figures: Mapping[str, float]) -> dict[str, float]:
        """Add the epoch's row to the history, and return it. `rate` is its last learning rate."""
        means = {name: sum(row[name] for row in self.losses) / len(self.losses) for name in self.losses[0]}
        rest = {
            "lr": rate,
            "micro_batch": self.micro_batch or 0,
            "checkpointing": int(self.checkpointing),
            "processes": distributed.world_size(),
            "seconds": round(self.seconds, 2),
        }
        self.history.append({"epoch": len(self.history) + 1, **means, **rest, **figures})
        self.losses = []
        self.seconds = 0.0
        return self.history[-1]


class Checkpoints:
    """Keeps a training's newest checkpoint and the one before it. `step` is the newest one's.

    A thread writes them while training goes on. One that can wait is held in memory, until a newer one takes its
    place, its time comes, or the training ends in any way but a kill.
    """

    def __init__(
        self, folder: Path, module: nn.Module, optimiser: torch.optim.Optimizer, scaler: torch.GradScaler
    ) -> None:
        self.folder = folder
        self.module = module
        self.optimiser = optimiser
        self.scaler = scaler
        self.step = 0
        self._writer = ThreadPoolExecutor(1)
        self._under_way: Future[None] | None = None
        self._held: _Snapshot | None = None
        self._not_before = 0.0

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Write in the background within this block. After it, the last checkpoint that was saved is on disk."""
        with self._writer:
            try:
                yield
            finally:
                self.flush()

    def save(self, state: TrainState, can_wait: bool = False) -> None:
        """Take a checkpoint. One that `can_wait` is held back while writes would come too often."""
        self.step = state.step
        if not distributed.is_main_process():
            return
        self._held = self._snapshot(state)
        is_busy = self._under_way is not None and not self._under_way.done()
        if not can_wait or not (is_busy or time.monotonic() < self._not_before):
            self._start_writing()

    def flush(self) -> None:
        """Write the checkpoint that is held back, and wait until it is on disk."""
        self._start_writing()
        self._finish_writing()

    def _snapshot(self, state: TrainState) -> _Snapshot:
        tensors = {f"model.{name}": value for name, value in self.module.state_dict().items()}
        for index, moments in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{index}.{name}": value for name, value in moments.items() if value is not None}
        copies = {name: value.detach().to("cpu", copy=True).numpy() for name, value in tensors.items()}
        return copies, {"state": asdict(state), "scaler": self.scaler.state_dict()}

    def _start_writing(self) -> None:
        self._finish_writing()
        if self._held:
            self._under_way = self._writer.submit(self._write, *self._held)
            self._held = None

    def _finish_writing(self) -> None:
        """Wait for the write under way, and raise its error if it had one."""
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.result()

    def _write(self, tensors: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> None:
        started = time.monotonic()
        write_tensors(self.folder / _NEXT, tensors, header)
        _rotate(self.folder)
        self._write_log(header["state"]["history"])
        seconds = time.monotonic() - started
        self._not_before = started + max(_LEAST_SECONDS_APART, _LEAST_WRITES_APART * seconds)

    def restore(self, state: TrainState) -> None:
        """Restore the module, optimiser and scaler from the checkpoint that `load_state` gave this `state` of."""
        if not state.step:
            return
        tensors, header = _load(self.folder / _CURRENT)
        parameters = [parameter for group in self.optimiser.param_groups for parameter in group["params"]]
        weights = {}
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            part, _, name = key.partition(".")
            if part == "model":
                weights[name] = value
                continue
            index, _, name = name.partition(".")
            like = parameters[int(index)]
            # Moments take their parameter's memory format again, as they had before the stop.
            moments[int(index)][name] = torch.empty_like(like).copy_(value) if value.shape == like.shape else value
        self.module.load_state_dict(weights)
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": dict(moments)})
        if header["scaler"]:
            self.scaler.load_state_dict(header["scaler"])
        if distributed.is_main_process():  # it may have stopped between a checkpoint and its log
            self._write_log(state.history)
        self.step = state.step

    def _write_log(self, history: History) -> None:
        if history:
            columns = list(dict.fromkeys(name for row in history for name in row))
            write_csv(self.folder / "metrics.csv", columns, [[row.get(name) for name in columns] for row in history])


def load_state(folder: Path) -> TrainState:
    """Return how far the newest whole checkpoint in `folder` has come, if there is one. Every process calls this."""
    if distributed.is_main_process():
        _set_damaged_aside(folder)
    current = folder / _CURRENT
    if not distributed.broadcast(current.exists()):
        return TrainState()
    distributed.wait_for_files(current.exists)  # it may have been copied here a moment ago
    _, header = read_tensors(current)
    return TrainState(**header["state"])


def _rotate(folder: Path) -> None:
    if (folder / _CURRENT).exists():
        (folder / _CURRENT).replace(folder / _PREVIOUS)
    (folder / _NEXT).replace(folder / _CURRENT)


def _set_damaged_aside(folder: Path) -> None:
    """Make the newest whole checkpoint the current one, and rename any damaged one that is newer."""
    for name in (_NEXT, _CURRENT, _PREVIOUS):
        path = folder / name
        if not path.exists():
            continue
        try:
            read_tensors(path)
        except DamagedFileError:
            say(f"Warning: {path} is damaged, so training goes on from before it.", style="yellow")
            path.replace(path.with_suffix(".damaged"))
            continue
        if name == _NEXT:
            _rotate(folder)
        elif name == _PREVIOUS:
            path.replace(folder / _CURRENT)
        return


def read_log(folder: Path) -> History:
    """Return a row for each epoch, or none where nothing was trained. A row lacks what was not measured then."""
    path = folder / "metrics.csv"
    rows = csv.DictReader(path.read_text("utf-8").splitlines(keepends=True) if path.exists() else [])
    return [{name: float(value) for name, value in row.items() if value} for row in rows]


def save_weights(path: Path, module: nn.Module, header: Mapping[str, Any] | None = None) -> None:
    write_tensors(path, {name: value.numpy(force=True) for name, value in module.state_dict().items()}, header or {})


def load_weights(path: Path, module: nn.Module) -> None:
    module.load_state_dict(_load(path)[0])


def _load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    arrays, header = read_tensors(path)
    return {name: torch.tensor(array) for name, array in arrays.items()}, header
