"""Turns the arguments of a command's function into what the command takes, and refuses a mistyped key or path.

Importing torch takes seconds, which nobody should wait to be told of a typing error. So this module imports nothing
heavy, and `medkdu.api` calls it before it imports a command. The readers check their paths again, for other callers.
"""

import hashlib
import os
import shlex
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medkdu import plugins
from medkdu.data.file_search import is_there, listed_path
from medkdu.data.tables.headers import header_key
from medkdu.data.tables.reader import csv_of
from medkdu.errors import InputError, refuse
from medkdu.files import write_bytes
from medkdu.recipe.fields import has_unknown_keys, validate
from medkdu.recipe.loading import Content, Recipe, Sweep, parse_overrides, read_drafts, value_at
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import Prior
from medkdu.recipe.yaml_files import find_yaml
from medkdu.study.recipes import load_study

Overrides = Mapping[str, Any] | None
Paths = str | Path | Iterable[str | Path]

_NO_TABLE = "{path}: cannot be read (No such file or directory). Check the path."
_NO_FILE = "{path}: no such file or folder. Check {key}."
# What to say if an argument, or a recipe's key in any section, names a path that does not exist.
_MISSING = {
    "model": (
        "{path}: model.json, encoder.safetensors, reference.safetensors not found. Give a finished run, a pretraining "
        "with eval.targets=null, or the whole model/ folder of either."
    ),
    "run": "{path}: this is no finished run. Check the path, or finish it with medkdu run.",
    "reuse": "--reuse {path}: this is no run's folder. Check the path. To start from a model, set model.weights.",
    "root": "{path}: no such folder. Check {key}.",
    "table": _NO_TABLE,
    "join": _NO_TABLE,
    "features_table": _NO_TABLE,
    "stack": _NO_FILE,
    "atlas": _NO_FILE,
    "path": _NO_FILE,
    "weights": (
        "{path}: no such file or folder (model.weights). Check the path, or name a model such as timm/resnet18.a1_in1k."
    ),
}
# The keys at which a recipe in Python may hold an object.
_PARTS = ("method", "model.encoder", "prior.kind", "eval.probe")
_TABLES = ("data.table", "pretrain_data.table", "eval.features_table")


@contextmanager
def open_recipe(
    recipe: Recipe, overrides: Overrides, out: Path | None = None, *, only_data: bool = False
) -> Iterator[Config | Sweep]:
    """Yield the loaded recipe. The tables and arrays in it become files in the run folder `out`, or temporary ones.

    With `only_data`, the command reads no cohort but `data`, and no prior, so their paths need not exist.
    """
    with ExitStack() as held:
        out = (out or Path(held.enter_context(tempfile.TemporaryDirectory()))).expanduser().resolve()
        objects = _Objects(out / ".inputs")
        if isinstance(recipe, Mapping):
            recipe = objects.replace(recipe)
        overrides = objects.replace(overrides or {})
        to_be_written = [*objects.tables, *objects.arrays, *objects.scans]
        refuse_typos(recipe, overrides, to_be_written, only_data)
        loaded = load_study(recipe, overrides)
        if to_be_written:
            from medkdu.study.in_memory import stored_inputs

            held.enter_context(stored_inputs(objects.folder, objects.tables, objects.arrays, objects.scans, loaded))
        yield loaded


def refuse_typos(
    recipe: Recipe, overrides: Overrides, to_be_written: Collection[Path] = (), only_data: bool = False
) -> None:
    """Refuse unknown keys, and paths that do not exist.

    Other faults are left to the recipe's validation, which may first have to read `model.weights`.
    """
    for content, source, _ in read_drafts(recipe, overrides):
        if has_unknown_keys(Config, content):
            validate(Config, content, source)  # which words the error
        paths = _paths_in(content, only_data)
        _require_paths([(key, path) for key, path in paths if not any(map(path.is_relative_to, to_be_written))])
        sites = value_at(content, "data", "sites")
        if isinstance(sites, str) and sites.strip() != "auto":
            find_yaml(sites.strip(), "sites")


def _paths_in(content: Content, only_data: bool) -> Iterator[tuple[str, Path]]:
    """Yield each file or folder that a run will read, with its key."""
    in_a_cohort = ("root", "table", "join", "stack")
    keys = [f"data.{name}" for name in in_a_cohort]
    if not only_data:
        keys += ["eval.features_table", "eval.atlas"]
        if str(value_at(content, "train", "epochs")) != "0":
            keys += [*(f"pretrain_data.{name}" for name in in_a_cohort), "prior.path"]
    for key in keys:
        value = value_at(content, *key.split("."))
        paths = [join.get("table") for join in value or ()] if key.endswith(".join") else [value]
        yield from ((key, Path(path)) for path in paths if isinstance(path, str | Path))

    weights = Path(str(value_at(content, "model", "weights") or "")).expanduser()
    if len(weights.parts) > 1 and Path(weights.parts[0]).is_dir():  # anything else may be a hub's name
        yield "model.weights", weights


def _require_paths(paths: Iterable[tuple[str, Path]]) -> None:
    """Refuse those that do not exist. A link that leads nowhere passes, since its reader says how to fetch it."""
    missing: dict[Path, str] = {}
    for key, path in paths:
        if not os.path.lexists(path) and not any(map(path.is_relative_to, missing)):
            missing[path] = _MISSING[key.rpartition(".")[2]].format(path=path, key=key)
    refuse(list(missing.values()))


def existing(kind: str, paths: Paths) -> list[Path]:
    """Return one or more paths of a kind, such as "model" or "reuse", and refuse any that does not exist."""
    found = [Path(name).expanduser() for name in _names(paths)]
    _require_paths((kind, path) for path in found)
    return found


def require_any_scan(files: Paths | pd.DataFrame) -> None:
    """Refuse files of which none exists. Where only some are missing, they are listed with the other unusable ones."""
    paths = [] if isinstance(files, pd.DataFrame) else [listed_path(Path(), name) for name in _names(files)]
    if not any(map(is_there, paths)):
        refuse([f"{path}: no such file. Check the path." for path in paths])


def overrides_of_prior(text: str) -> dict[str, Any]:
    """Return the keys that `--prior "pca prior.dim=16"` stands for."""
    try:
        kind, *words = shlex.split(text)
    except ValueError as error:
        raise InputError(f'--prior "{text}": give a kind and then keys, as in "pca prior.dim=16".') from error
    keys = parse_overrides(words)
    if Prior(kind=kind).is_none or not all(key.startswith(("prior.", "loss.")) for key in keys):
        raise InputError(f'--prior "{text}": give a kind of prior, and then only prior. and loss. keys.')
    overrides = {"prior.kind": kind, "prior.with_columns": None, **keys}
    refuse_typos({}, overrides)
    return overrides


@contextmanager
def as_files(scans: Paths | pd.DataFrame, root: str | Path = ".") -> Iterator[list[str]]:
    """Yield the names of the given files. A DataFrame becomes a temporary table, whose paths count from `root`."""
    if not isinstance(scans, pd.DataFrame):
        yield _names(scans)
        return
    table = scans.copy()
    for name in table:
        if "path" in header_key(str(name)).split("_"):
            table[name] = table[name].map(lambda path: Path(root, str(path)).absolute(), na_action="ignore")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "table.csv")
        write_bytes(file, csv_of(table))
        yield [str(file)]


def _names(paths: Paths) -> list[str]:
    return [str(paths)] if isinstance(paths, str | os.PathLike) else [str(path) for path in paths]


@dataclass
class _Objects:
    """Replaces the objects in a recipe: a user's part by a name, and a table, array or scans by a path in `folder`.

    It collects what is to be written to those paths. A file's name follows from its content. `scans` are by
    their folder, each with its cohort's key.
    """

    folder: Path
    tables: dict[Path, bytes] = field(default_factory=dict)
    arrays: dict[Path, np.ndarray] = field(default_factory=dict)
    scans: dict[Path, tuple[str, Any, pd.DataFrame | None]] = field(default_factory=dict)

    def replace(self, section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        section = dict(section)
        for cohort in ("data", "pretrain_data"):
            start = f"{cohort}.".removeprefix(prefix)
            if f"{cohort}.".startswith(prefix) and f"{start}scans" in section:
                section |= self._keys_of_scans(cohort, start, section)
        return {name: self._replacement(f"{prefix}{name}", value) for name, value in section.items()}

    def _keys_of_scans(self, cohort: str, start: str, section: dict[str, Any]) -> dict[str, Any]:
        """Take a cohort's scans and their table out of `section`, and return the keys that stand for them."""
        scans, table = section.pop(f"{start}scans"), section.pop(f"{start}table", None)
        if not isinstance(table, pd.DataFrame | None):
            raise InputError(
                f"{cohort}.scans are in memory, so give {cohort}.table as a DataFrame, with a row for each."
            )
        root = self.folder / f"{cohort}-scans"
        self.scans[root] = cohort, scans, table
        return {f"{start}root": root, f"{start}table": None if table is None else root / "scans.csv"}

    def _replacement(self, key: str, value: Any) -> Any:
        if isinstance(value, pd.Series) and key in ("prior", "prior.path"):
            value = value.to_frame() if value.index.name else value.to_numpy()
        is_data = isinstance(value, np.ndarray | pd.DataFrame) or _is_tensor(value)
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
            return self.replace(value, f"{key}.")
        return _named(value) if key in _PARTS else value

    def _file(self, value: Any) -> Path:
        if isinstance(value, pd.DataFrame):
            content = csv_of(value)
            path = self.folder / f"table-{hashlib.sha256(content).hexdigest()[:16]}.csv"
            self.tables[path] = content
            return path
        array = value.numpy(force=True) if _is_tensor(value) else value
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise InputError(f"The prior's array holds {array.dtype}. Give numbers, with a row for each scan.")
        digest = hashlib.sha256(repr(array.shape).encode() + array.tobytes()).hexdigest()
        path = self.folder / f"prior-{digest[:16]}.npz"
        self.arrays[path] = array
        return path


def _is_tensor(value: Any) -> bool:
    """Tell this without importing torch. Whoever holds a tensor has imported it."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _named(part: Any) -> Any:
    """Return an object's name. What YAML could hold is left for the schema to judge."""
    return part if isinstance(part, str | list | None) else plugins.name_of(part)


def _named_transform(entry: Any) -> Any:
    """Return an entry of `augment` by name. It is a transform, or a dict from one to its arguments."""
    if isinstance(entry, Mapping):
        return {_named(transform): arguments for transform, arguments in entry.items()}
    return _named(entry)
