"""A recipe in Python may hold objects: tables, an array as the prior, and the user's own parts.

Parts get a name. Tables and arrays become files in the run folder, so that the run resumes and is read like any other.
"""

import hashlib
import io
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from medkdu import plugins
from medkdu.cohort.labelled import load_cohort
from medkdu.data.cohort_builders import read_whole_table
from medkdu.data.tables.headers import find_column, header_key
from medkdu.data.tables.reader import read_cells
from medkdu.errors import InputError
from medkdu.files import write_bytes
from medkdu.recipe.loading import Recipe, Sweep
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.data import Data
from medkdu.runs import sweeps
from medkdu.runs.folder import RunFolder
from medkdu.study.loading import load_study
from medkdu.training import distributed

_PARTS = ("method", "model.encoder", "prior.kind", "eval.probe")
_TABLES = ("data.table", "pretrain_data.table", "eval.features_table")


@dataclass
class _Inputs:
    """What is to be written into `folder`. A file's name follows from its content."""

    folder: Path
    tables: dict[Path, bytes] = field(default_factory=dict)
    arrays: dict[Path, np.ndarray] = field(default_factory=dict)

    def replace_objects(self, section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        return {name: self._replacement(f"{prefix}{name}", value) for name, value in section.items()}

    def _replacement(self, key: str, value: Any) -> Any:
        if isinstance(value, pd.Series) and key in ("prior", "prior.path"):
            value = value.to_frame() if value.index.name else value.to_numpy()
        is_data = isinstance(value, np.ndarray | torch.Tensor | pd.DataFrame)
        if key.startswith(("sweep.", "select.")) and isinstance(value, list | tuple):
            return [self._replacement(key.partition(".")[2], each) for each in value]
        if key == "prior" and is_data:
            return {"kind": "file", "path": self._file(value)}
        if key in (*_TABLES, "prior.path") and is_data:
            return self._file(value)
        if key == "augment" and not isinstance(value, str | None):
            entries = value if isinstance(value, list | tuple) else [value]
            return [_named_transform(entry) for entry in entries]
        if isinstance(value, Mapping):
            return self.replace_objects(value, f"{key}.")
        if key in _PARTS and value is not None:
            return _named(value)
        return value

    def _file(self, value: np.ndarray | torch.Tensor | pd.DataFrame) -> Path:
        if isinstance(value, pd.DataFrame):
            content = _as_csv(value)
            path = self.folder / f"table-{hashlib.sha256(content).hexdigest()[:16]}.csv"
            self.tables[path] = content
            return path
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise InputError(f"The prior's array holds {array.dtype}. Give numbers, with a row for each scan.")
        path = self.folder / f"prior-{hashlib.sha256(repr(array.shape).encode() + array.tobytes()).hexdigest()[:16]}"
        self.arrays[path.with_suffix(".npz")] = array
        return path.with_suffix(".npz")


def _as_csv(table: pd.DataFrame) -> bytes:
    has_named_index = any(name is not None and name not in table.columns for name in table.index.names)
    return table.to_csv(index=has_named_index, lineterminator="\n").encode()


@contextmanager
def table_as_file(table: pd.DataFrame, root: str | Path = ".") -> Iterator[Path]:
    """Yield a temporary file of a table of scans. The paths in it are made to count from `root`."""
    table = table.copy()
    for name in table:
        if "path" in header_key(str(name)).split("_"):
            table[name] = table[name].map(lambda path: Path(root, str(path)).absolute(), na_action="ignore")
    with tempfile.TemporaryDirectory() as scratch:
        write_bytes(Path(scratch, "table.csv"), _as_csv(table))
        yield Path(scratch, "table.csv")


def _named(part: Any) -> str:
    return part if isinstance(part, str) else plugins.name_of(part)


def _named_transform(entry: Any) -> str | dict[str, Any]:
    """An entry is a transform, or a dict from one to its arguments."""
    if isinstance(entry, Mapping):
        return {_named(transform): arguments for transform, arguments in entry.items()}
    return _named(entry)


@contextmanager
def recipe_with_objects(recipe: Recipe, overrides: Mapping[str, Any] | None, out: Path) -> Iterator[Config | Sweep]:
    """Load a recipe whose tables and arrays go into `out`. If the input is refused, they are taken away again."""
    out = out.expanduser().resolve()
    inputs = _Inputs(out / ".inputs")
    if isinstance(recipe, Mapping):
        recipe = inputs.replace_objects(recipe)
    loaded = load_study(recipe, inputs.replace_objects(overrides or {}))
    paths = [*inputs.tables, *inputs.arrays]
    if not paths:
        yield loaded
        return

    if isinstance(loaded, Sweep):
        sweeps.check_folder(loaded, out)
    else:
        RunFolder(out).check(loaded)
    new_files = [path for path in paths if not path.exists()]
    new_folders = [folder for folder in (inputs.folder, out) if not folder.exists()]
    try:
        with distributed.main_process_first():
            _write(inputs, [point.config for point in loaded.points] if isinstance(loaded, Sweep) else [loaded])
        yield loaded
    except InputError:
        if not new_folders or not (RunFolder(out).record.exists() or sweeps.listed_runs(out)):
            _remove(new_files, new_folders)
        raise


def _remove(files: list[Path], folders: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _write(inputs: _Inputs, configs: list[Config]) -> None:
    for path, content in inputs.tables.items():
        if not path.exists():
            write_bytes(path, content)
    for config in configs:
        for section in ("data", "pretrain_data"):
            if getattr(config, section).table in inputs.tables and config.traits.has_images:
                _require_a_root(section, getattr(config, section), inputs.folder.parent)
        if config.prior.path in inputs.arrays:
            assert config.prior.path is not None
            _write_prior(config.prior.path, inputs.arrays[config.prior.path], config)


def _require_a_root(section: str, data: Data, out: Path) -> None:
    """A DataFrame has no folder for its paths to count from."""
    assert data.table is not None
    if data.root:
        return
    cells = read_cells(data.table)
    column = find_column(cells, data.columns.path or "path")
    if column is None or not all(Path(path).is_absolute() for path in cells[column] if path):
        raise InputError(
            f"{section}.table is a DataFrame. Set {section}.root to its scans' folder, or give full paths."
        )
    for folder in {Path(path).parent for path in cells[column] if path}:
        if out.is_relative_to(folder.resolve()):
            raise InputError(f"{out}: the run would be written into the data folder {folder}. Choose one outside it.")


def _write_prior(path: Path, array: np.ndarray, config: Config) -> None:
    """The array's rows are those of the table that is trained on, in that table's order. The file joins them by id."""
    section = "pretrain_data" if config.pretrain_data.given else "data"
    cohort = load_cohort(section, config)
    rows = cohort.samples["order"].to_numpy()
    table = cohort.data.table
    count = len(read_whole_table(section, cohort.data, table).cells) if table else rows.max() + 1
    if len(array) != count:
        raise InputError(
            f"The prior's array has {len(array)} rows, and {cohort.source} has {count}. Give one for each, in the "
            "same order, or give a DataFrame with an id column."
        )
    if path.exists():
        with np.load(path) as earlier:
            if earlier["ids"].tolist() == cohort.ids.tolist() and np.array_equal(
                earlier["features"], array[rows], True
            ):
                return
        raise InputError(f"{path.parent.parent} holds this prior for other rows. Choose another folder.")
    content = io.BytesIO()
    np.savez(content, ids=cohort.ids, features=array[rows])
    write_bytes(path, content.getvalue())
