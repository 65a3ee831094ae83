"""Makes a cohort of a folder that has no table. That is enough for pretraining, which needs no target or site."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medkdu.data.assemble import assemble
from medkdu.data.channels import without_extension
from medkdu.data.cohort import Cohort
from medkdu.data.finding import tables_in
from medkdu.data.people import person_in_path
from medkdu.data.spelling import TESTING_SPLITS, TRAINING_SPLITS
from medkdu.data.tables import Table
from medkdu.errors import InputError
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.data import Columns, Data

SPLIT_FOLDERS = sum(TESTING_SPLITS, TRAINING_SPLITS)

_SESSION = re.compile(r"(?<![A-Za-z0-9])(ses-[A-Za-z0-9]+)")


def goes_without_table(data: Data, config: Config) -> bool:
    """Return whether the folder has no table, and the recipe asks for no target that one would hold."""
    return not config.eval.targets and data.table is None and not tables_in(data.folder)


def cohort_of_files(section: str, data: Data, sources: Sequence[tuple[Path, int]]) -> Cohort:
    """Return a sample for each file under the root, or each position in one, with what its path says of it."""
    root = data.folder
    if not sources:
        raise InputError(f"{root}: it holds neither a table nor any scans. Check {section}.root and the modality.")
    # A file that a link leads to a second time is one sample.
    distinct: dict[tuple[Path, int], tuple[Path, int]] = {}
    for path, item in sources:
        distinct.setdefault((path.resolve(), item), (path, item))
    files = pd.DataFrame(distinct.values(), columns=["path", "item"])
    # The recipe may name a stack that lies elsewhere.
    relative = [path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name for path in files["path"]]
    ids = _ids(relative, files["item"].tolist())
    subjects = list(map(person_in_path, relative))
    cells = pd.DataFrame(
        {
            "id": ids,
            "participant_id": [subject or name for subject, name in zip(subjects, ids, strict=True)],
            "session": [_label(_SESSION, path) for path in relative],
            "split": [_split(path) for path in relative],
        },
        dtype=object,
    )
    knows_people = all(subjects)
    cohort = replace(cohort_of_listing(section, data, cells, files), knows_people=knows_people)
    if knows_people:
        return cohort
    return cohort.warn(
        f"{section}.root has no table. Where a path names no subject, as sub-01 does, a later leak audit knows the "
        "scan and not the person."
    )


def cohort_of_listing(section: str, data: Data, cells: pd.DataFrame, files: pd.DataFrame) -> Cohort:
    """Return the cohort of a table that medkdu made itself. `files` has the path and item of each of its rows."""
    # The recipe's column names are those of a user's table.
    roles = Columns(subject="participant_id") if "participant_id" in cells else Columns()
    cohort = assemble(section, data.model_copy(update={"columns": roles}), [Table(data.folder, cells)])
    rows = cohort.samples["order"].to_numpy()
    samples = cohort.samples.assign(
        path=files["path"].to_numpy()[rows],
        item=files["item"].to_numpy()[rows],
        where=f"{data.folder}, " + cohort.samples["id"],
    )
    return replace(cohort, samples=samples, data=data)


def _ids(paths: list[str], items: list[int]) -> list[str]:
    """Return the files' names without extensions, or where those repeat, their whole paths."""
    positions = [f"-{item:06d}" if item >= 0 else "" for item in items]
    names = [without_extension(path.rpartition("/")[2]) for path in paths]
    ids = [name + position for name, position in zip(names, positions, strict=True)]
    if len(set(ids)) == len(ids):
        return ids
    return [path + position for path, position in zip(paths, positions, strict=True)]


def _label(pattern: re.Pattern[str], path: str) -> str:
    match = pattern.search(path)
    return match[1] if match else ""


def _split(path: str) -> str:
    folder = path.partition("/")[0].lower()
    return folder if folder in SPLIT_FOLDERS else ""
