"""Stores the tables, arrays and scans of a recipe in Python in its run folder, so that it resumes like any other."""

import filecmp
import io
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medkdu.cohort.labelled import load_cohort
from medkdu.data.cohort_builders import read_whole_table
from medkdu.data.tables.headers import find_column, header_key
from medkdu.data.tables.reader import csv_of, read_cells
from medkdu.errors import InputError
from medkdu.files import write_bytes
from medkdu.images.in_memory import each_scan, parts_of, write_scan
from medkdu.recipe.data_keys import Data
from medkdu.recipe.loading import Sweep
from medkdu.recipe.schema import Config
from medkdu.runs import sweeps
from medkdu.runs.folder import RunFolder
from medkdu.training import distributed

# The key of a cohort, its scans, and any table with a row for each.
HeldScans = tuple[str, Any, pd.DataFrame | None]


@contextmanager
def stored_inputs(
    folder: Path,
    tables: Mapping[Path, bytes],
    arrays: Mapping[Path, np.ndarray],
    scans: Mapping[Path, HeldScans],
    loaded: Config | Sweep,
) -> Iterator[None]:
    """Write these into `folder`, which lies in the run's. If the input is then refused, remove them."""
    out = folder.parent
    if isinstance(loaded, Sweep):
        sweeps.check_folder(loaded, out)
    else:
        RunFolder(out).check(loaded)
    configs = [point.config for point in loaded.points] if isinstance(loaded, Sweep) else [loaded]
    with distributed.process_group():
        new_files = [path for path in (*tables, *arrays, *scans) if not path.exists()]
        new_folders = [path for path in (folder, out) if not path.exists()]
        try:
            with distributed.main_process_first():
                if distributed.is_main_process():
                    for root, held in scans.items():
                        _write_scans(root, held, configs[0])
                _write(tables, arrays, configs, out)
            yield
        except InputError:
            if not new_folders or not (RunFolder(out).record.exists() or sweeps.listed_runs(out)):
                _remove(new_files, new_folders)
            raise


def _remove(files: list[Path], folders: list[Path]) -> None:
    for file in files:
        if file.is_dir():
            shutil.rmtree(file)
        else:
            file.unlink(missing_ok=True)
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _write(tables: Mapping[Path, bytes], arrays: Mapping[Path, np.ndarray], configs: list[Config], out: Path) -> None:
    for path, content in tables.items():
        if not path.exists():
            write_bytes(path, content)
    for config in configs:
        for section in ("data", "pretrain_data"):
            if getattr(config, section).table in tables and config.traits.has_images:
                _require_a_root(section, getattr(config, section), out)
        if config.prior.path in arrays:
            assert config.prior.path is not None
            _write_prior(config.prior.path, arrays[config.prior.path], config)


def _write_scans(root: Path, held: HeldScans, config: Config) -> None:
    """Write a file for each scan, and the table with their paths. A run that resumes must bring the same again."""
    section, scans, table = held
    key, data = f"{section}.scans", getattr(config, section)
    if not config.traits.has_images:
        raise InputError(f"{key}: modality={config.modality} takes no scans. Choose another recipe.")
    if isinstance(scans, pd.Series) and table is not None and not scans.index.equals(table.index):
        raise InputError(f"{key} and its table have different indexes, and are paired by position. Sort them alike.")
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        (new := Path(scratch, root.name)).mkdir()
        rows = []
        for position, scan in enumerate(each_scan(scans, key)):
            place = f"{key}[{position}]"
            parts = parts_of(scan, config.image.channels, place)
            paths = write_scan(parts, new / f"scan{position:07d}", data, config, place)
            if table is None and any(path.parent != new for path in paths):
                raise InputError(f"{place} is a path. List files in {section}.table, or name their folder as the root.")
            rows.append([path.name if path.parent == new else path.absolute() for path in paths])
        if table is not None:
            if len(table) != len(rows):
                raise InputError(f"{key} has {len(rows)} scans, and the table {len(table)} rows. Give a row for each.")
            write_bytes(new / "scans.csv", csv_of(_with_paths(table, rows, data, config)))
        if not root.exists():
            new.rename(root)
            return
        names = {path.name for folder in (root, new) for path in folder.iterdir()}
        same, _, _ = filecmp.cmpfiles(root, new, names, shallow=False)
        if len(same) < len(names):
            raise InputError(
                f"{root.parent.parent} holds other scans or another table than {key}. Choose another folder. If the "
                "Dataset augments at random, take that out, and set augment."
            )


def _with_paths(table: pd.DataFrame, rows: list[list[Any]], data: Data, config: Config) -> pd.DataFrame:
    """Return the table with these files in the place of any that it lists."""
    is_one_file = not rows or len(rows[0]) == 1
    names = [data.columns.path or "path"] if is_one_file else [f"path_{name}" for name in config.image.channels]
    others = [name for name in table if header_key(str(name)) not in map(header_key, ["path", *names])]
    return table[others].assign(**{name: [row[at] for row in rows] for at, name in enumerate(names)})


def _require_a_root(section: str, data: Data, out: Path) -> None:
    """Refuse relative paths without a root, since a DataFrame has no folder for them to count from."""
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
    """Store a prior's array with ids. Its rows are those of the table that is trained on, in that table's order."""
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
