"""Stores the tables and arrays of a recipe in Python in its run folder, so that the run resumes like any other."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from medkdu.cohort.labelled import load_cohort
from medkdu.data.cohort_builders import read_whole_table
from medkdu.data.tables.headers import find_column
from medkdu.data.tables.reader import read_cells
from medkdu.errors import InputError
from medkdu.files import write_bytes
from medkdu.recipe.data_keys import Data
from medkdu.recipe.loading import Sweep
from medkdu.recipe.schema import Config
from medkdu.runs import sweeps
from medkdu.runs.folder import RunFolder
from medkdu.training import distributed


@contextmanager
def stored_inputs(
    folder: Path, tables: Mapping[Path, bytes], arrays: Mapping[Path, np.ndarray], loaded: Config | Sweep
) -> Iterator[None]:
    """Write tables and arrays into `folder`, which lies in the run's. If the input is then refused, remove them."""
    out = folder.parent
    if isinstance(loaded, Sweep):
        sweeps.check_folder(loaded, out)
    else:
        RunFolder(out).check(loaded)
    configs = [point.config for point in loaded.points] if isinstance(loaded, Sweep) else [loaded]
    with distributed.process_group():
        new_files = [path for path in (*tables, *arrays) if not path.exists()]
        new_folders = [path for path in (folder, out) if not path.exists()]
        try:
            with distributed.main_process_first():
                _write(tables, arrays, configs, out)
            yield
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
