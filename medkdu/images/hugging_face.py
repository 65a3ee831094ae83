"""Reads Hugging Face's two layouts: pictures that metadata files list, and Parquet files that hold the pictures.

The names of files, columns and splits are those of the `datasets` library.
"""

import json
import re
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from posixpath import normpath
from typing import Any

import numpy as np
import pandas as pd

from medkdu import limits
from medkdu.data.cache import cache_key, file_stamp
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import build_cohort, site_settings
from medkdu.data.file_search import at_listed_paths, list_folder, tables_in
from medkdu.data.people import column_of_people, person_in_path, with_participants_from_paths
from medkdu.data.tables.file_formats import check_cells
from medkdu.data.tables.headers import ROLES, find_column
from medkdu.data.tables.joins import with_joins
from medkdu.data.tables.reader import Table, read_with_notes
from medkdu.data.tables.spelling import is_missing, value_key
from medkdu.errors import InputError, listing, with_private
from medkdu.files import require_fetched
from medkdu.images.class_folders import SPLIT_NAMES, split_in_name, splits_of
from medkdu.images.pictures import SUFFIXES, read_picture
from medkdu.recipe.data_keys import Data
from medkdu.recipe.schema import Config

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SHARD = re.compile(r"(?P<split>.+)-\d{5}-of-(?P<count>\d{5})")
_PICTURES_AT_ONCE = 64
_LOCK = threading.Lock()


def find_files(data: Data) -> list[Path]:
    """Return the Parquet files of pictures, or else the metadata files, or nothing if the folder has neither.

    A table that the recipe names, or one in the root that lists the pictures, comes before both.
    """
    if data.table or data.layout != "auto" or site_settings(data)[2].path:
        return []
    outer = [path for path in list_folder(data.folder) if path.is_dir()]
    inner = [path for folder in outer for path in folder.glob("[!.]*/") if split_in_name(path.name)]
    folders = [data.folder, *outer, *sorted(inner)]
    shards = [path for folder in folders for path in sorted(folder.glob("[!.]*.parquet")) if holds_pictures(path)]
    metadata = [path for folder in folders for path in sorted(folder.glob("metadata.*")) if path.name in _METADATA]
    found = shards or [path for path in metadata if _name_column(_headers(path))]
    tables = [path for path in tables_in(data.folder) if found and path not in shards]
    return [] if any(_lists_pictures(path, is_metadata=path in found) for path in tables) else found


def _lists_pictures(path: Path, is_metadata: bool) -> bool:
    """Return whether a table has a path column. Unless it is metadata, any column of pictures' names counts."""
    with _unless_unrelated(path):
        cells = _read_table(path).cells
        names_a_picture = any(cell.lower().endswith(SUFFIXES) for cell in map(str, cells.head(1).to_numpy().ravel()))
        return bool(find_column(cells, "path")) or (names_a_picture and not is_metadata)
    return False


def _headers(path: Path) -> list[str]:
    with _unless_unrelated(path):
        return list(_read_table(path).cells)
    return []


def _unless_unrelated(path: Path) -> AbstractContextManager[None]:
    """Pass over a file that cannot be read, unless it is named for a split and so belongs to the data set."""
    return nullcontext() if any(_splits_of_shards([Path(*path.parts[-2:])])) else suppress(InputError)


def load_cohort(section: str, config: Config) -> Cohort | None:
    """Return the pictures of a recipe's section, or None if its folder has neither layout."""
    data: Data = getattr(config, section)
    files = find_files(data) if data.given else []
    if not files:
        return None
    tables = [with_joins(section, data, table) for table in read_tables(data.folder, files)]
    targets = [target.listed_in or target.column for target in config.eval.targets]
    if targets == ["label"] and not find_column(tables[0].cells, "label") and _lie_in_folders(tables[0]):
        return None  # the metadata holds captions or the like, and the folders are the classes
    stated = site_settings(data)[2]
    roles = {"id": stated.id or "path", "path": "path", "study": stated.study or "none"}
    cohort = build_cohort(section, data.model_copy(update={"columns": data.columns.model_copy(update=roles)}), tables)
    cohort = replace(cohort, data=cohort.data.model_copy(update={"columns": data.columns}))
    if holds_pictures(files[0]):
        cohort = replace(cohort, samples=cohort.samples.assign(path=cohort.samples["table"]))
    else:
        cohort = with_participants_from_paths(cohort.sifted(at_listed_paths))
    return _without_unlabelled_test(cohort, targets)


def _without_unlabelled_test(cohort: Cohort, targets: Sequence[str]) -> Cohort:
    """Leave out a test split whose labels were withheld, so that the validation split is the one that is scored."""
    is_test = (cohort.samples["split"] == "test").to_numpy()
    columns = [column for name in targets if (column := find_column(cohort.cells, name))]
    if not (columns and is_test.any()) or cohort.cells.loc[is_test, columns].notna().any(axis=None):
        return cohort
    note = f"The {is_test.sum()} image(s) of the test split have no label, and are not used."
    return cohort.excluding(is_test, "in a split without labels").warn(note)


def read_tables(root: Path, files: Sequence[Path]) -> list[Table]:
    """Return a table for each file, with a path column that names each picture, and a split column if there are any."""
    if holds_pictures(files[0]):
        _require_one_version(root, files)
        named = dict(zip(files, _splits_of_shards([path.relative_to(root) for path in files]), strict=True))
        tables = [_shard_table(path, split) for path, split in named.items()]
        splits = [[named[table.path]] * len(table.cells) for table in tables]
        notes = _absent_shards(files)
    else:
        tables = [_metadata_table(root, path) for path in files]
        folders = [[path.rpartition("/")[0] for path in table.cells["path"]] for table in tables]
        distinct = sorted({folder for each in folders for folder in each})
        split_of = dict(zip(distinct, splits_of(distinct), strict=True))
        splits = [[split_of[folder] for folder in each] for each in folders]
        notes = _unlisted_splits(root, tables)
    found = {split for each in splits for split in each}
    if len(found - {""}) > 1 or found == {"train", ""}:  # a part of another name is never trained on unasked
        tables = [_with_split(table, each) for table, each in zip(tables, splits, strict=True)]
    return [tables[0].changed(tables[0].cells, notes), *tables[1:]]


def _with_split(table: Table, splits: Sequence[str]) -> Table:
    if find_column(table.cells, "split"):
        return table
    return table.changed(table.cells.assign(split=[split or "other" for split in splits]))


# Pictures that metadata files list


def _read_table(path: Path) -> Table:
    if path.suffix not in (".jsonl", ".parquet"):
        return read_with_notes(path)
    from pyarrow.json import read_json

    with _reading(path):
        rows = read_json(path) if path.suffix == ".jsonl" else _open(path, file_stamp(path)).read()
        check_cells(path, rows.num_rows * rows.num_columns)
        return Table(path, _cells(path, rows, _features(rows.schema)))


def _name_column(headers: Sequence[str]) -> str | None:
    """Return the column that lists the pictures: `file_name`, or the only one whose header ends so."""
    others = [name for name in headers if name.endswith("_file_name")]
    return find_column(headers, "file_name", "image_file_name") or (others[0] if len(others) == 1 else None)


def _metadata_table(root: Path, path: Path) -> Table:
    """Read a metadata file. Its paths count from its own folder, and those of the result from the root."""
    table = _read_table(path)
    folder = path.parent.relative_to(root)
    names = table.cells[_name_column(list(table.cells))]
    paths = [name and normpath((folder / name.replace("\\", "/")).as_posix()) for name in names]
    return table.changed(table.cells.drop(columns=names.name).assign(path=paths))


def _lie_in_folders(table: Table) -> bool:
    return len({path.rpartition("/")[0] for path in table.cells["path"]}) > 1


def _unlisted_splits(root: Path, tables: Sequence[Table]) -> list[str]:
    listed = {Path(path).parts[0] for table in tables for path in table.cells["path"] if path}
    folders = [path.name for path in list_folder(root) if path.is_dir() and split_in_name(path.name)]
    unlisted = [name for name in folders if name not in listed]
    return [f"No metadata file lists the images in {listing(unlisted)}, so they are not used."] if unlisted else []


# Parquet files that hold the pictures


def holds_pictures(path: Path) -> bool:
    """Return whether this is a Parquet file with pictures in it. A split's file that cannot be read is refused."""
    if path.suffix == ".parquet":
        with _unless_unrelated(path):
            return bool(_picture_columns(_open(path, file_stamp(path)).schema_arrow))
    return False


def picture_at(path: Path, item: int) -> np.ndarray:
    """Return picture `item` of a Parquet file, as `read_picture` does."""
    name = f"{path}, row {item + 1}"
    stamp = file_stamp(path)
    with _LOCK, _reading(path):
        starts = _starts_of_groups(path, stamp)
        group = bisect_right(starts, item) - 1
        number, row = divmod(item - starts[group], _PICTURES_AT_ONCE)
        picture = _batch(path, stamp, group, number)[row].as_py()
    if not picture or not picture["bytes"]:
        raise InputError(f"{name}: it holds no picture. Save the data set with its images embedded.")
    return read_picture(Path(name), picture["bytes"])


@lru_cache(maxsize=1)
def _open(path: Path, _stamp: str) -> Any:
    from pyarrow.parquet import ParquetFile

    with _reading(path):
        file = ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    limits.check_inflated(path, sum(group.total_byte_size for group in groups))
    return file


@lru_cache(maxsize=1)
def _starts_of_groups(path: Path, stamp: str) -> list[int]:
    about = _open(path, stamp).metadata
    return [0, *accumulate(about.row_group(group).num_rows for group in range(about.num_row_groups))]


@lru_cache(maxsize=4)
def _batch(path: Path, stamp: str, group: int, number: int) -> Any:
    """Return some pictures of a row group, which can only be read from its start.

    Ids sort as the rows do, so the reader mostly goes on from where it stopped.
    """
    for _ in range(2):
        at, batch = next(((at, batch) for at, batch in _reader(path, stamp, group) if at >= number), (-1, None))
        if batch and at == number:
            return batch.column(0)
        _reader.cache_clear()
    raise InputError(f"{path}: it has fewer rows than it says. Download it again.")


@lru_cache(maxsize=1)
def _reader(path: Path, stamp: str, group: int) -> Iterator[tuple[int, Any]]:
    file = _open(path, stamp)
    column = _picture_column(path, file.schema_arrow)
    return enumerate(file.iter_batches(_PICTURES_AT_ONCE, [group], [column], use_threads=False))


def _picture_columns(schema: Any) -> list[str]:
    from pyarrow.types import is_struct

    structs = [field for field in schema if is_struct(field.type)]
    features = _features(schema)
    files = [field.name for field in structs if {part.name for part in field.type} == {"bytes", "path"}]
    # Sounds and videos are stored in the same way.
    return [name for name in files if features.get(name, {}).get("_type", "Image") == "Image"]


def _picture_column(path: Path, schema: Any) -> str:
    names = _picture_columns(schema)
    if len(names) > 1 and "image" not in names:
        raise InputError(f"{path}: the columns {listing(names)} all hold pictures. Rename the one to use to image.")
    return "image" if "image" in names else names[0]


def _shard_table(path: Path, split: str) -> Table:
    """Read all of a Parquet file but its pictures."""
    file = _open(path, file_stamp(path))
    schema = file.schema_arrow
    column = _picture_column(path, schema)
    light = [field.name for field in schema if "binary" not in str(field.type)]
    check_cells(path, file.metadata.num_rows * len(schema))
    with _reading(path):
        rows = file.read([*light, f"{column}.path"]).flatten()
        cells = _cells(path, rows, _features(schema))
    people = cells.pop(f"{column}.path").map(person_in_path)
    # The digest keeps two data sets from sharing their ids.
    prefix = f"{path.stem}-{cache_key(split, path.stat().st_size)[:6]}"
    cells["path"] = [f"{prefix}-{row:07d}" for row in cells.index]
    if (people != "").any() and not (find_column(cells, *ROLES["subject"]) or column_of_people(cells)):
        cells["patient_id"] = people.mask(people == "", cells["path"])
    return Table(path, cells)


def _splits_of_shards(files: Sequence[Path]) -> list[str]:
    """Return the split that each file's name or folder gives. A numbered shard's may have any name."""
    by_words = splits_of([file.with_suffix("").as_posix() for file in files])
    shards = [_SHARD.match(file.stem) for file in files]
    return [
        SPLIT_NAMES.get(shard["split"], shard["split"]) if shard else split
        for shard, split in zip(shards, by_words, strict=True)
    ]


def _require_one_version(root: Path, files: Sequence[Path]) -> None:
    homes = sorted({path.parent.parent if split_in_name(path.parent.name) else path.parent for path in files})
    if len(homes) > 1:
        names = listing(home.relative_to(root).as_posix() for home in homes)
        raise InputError(f"{root}: {names} each hold a version of the data set. Give one of them as the root.")


def _absent_shards(files: Sequence[Path]) -> list[str]:
    counts = Counter(shard.groups() for path in files if (shard := _SHARD.match(path.stem)))
    short = [f"{found} of {int(whole)} for {split}" for (split, whole), found in counts.items() if found < int(whole)]
    note = "Some Parquet files are missing, so this is only a part of the data set."
    return [with_private(note, f"There are {listing(short)}.")] if short else []


# Arrow's tables


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    from pyarrow import ArrowException

    require_fetched(path)
    try:
        yield
    except (ArrowException, OSError, json.JSONDecodeError, UnicodeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path}: it cannot be read ({cause}). Correct it, or download it again.") from error


def class_columns(path: Path) -> list[str]:
    """Return the columns that a Parquet file declares as classes."""
    features = _features(_open(path, file_stamp(path)).schema_arrow) if path.suffix == ".parquet" else {}
    return [name for name, feature in features.items() if feature.get("_type") == "ClassLabel"]


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    """Return how `datasets` describes each column, in the schema's metadata."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {name: {"feature": each[0]} if isinstance(each, list) else each for name, each in features.items()}


def _cells(path: Path, rows: Any, features: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """Return the columns as text, with classes by their names. Nested ones, such as boxes, are left out."""
    from pyarrow.types import is_floating, is_nested

    columns = {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        item = getattr(column.type, "value_type", column.type)
        if is_nested(item) or (is_nested(column.type) and is_floating(item)):
            continue
        feature = features.get(name, {})
        classes = _class_names(feature.get("feature", feature).get("names") or [])
        try:
            columns[name] = [_as_text(value, classes) for value in column.to_pylist()]
        except KeyError as error:
            raise InputError(f'{path}: "{name}" holds {error}, which is none of its classes. Save it again.') from error
    return pd.DataFrame(columns, range(1, rows.num_rows + 1), dtype=object)


def _class_names(names: Sequence[str]) -> dict[int, str]:
    """Number the classes, and mark names that a table would misread: as amounts, as missing, or `a` and `A` as one."""
    if len(names) > 2 and all(name.isdigit() for name in names):
        names = [f"class {name}" for name in names]
    if len({value_key(name) for name in names if not is_missing(name)}) < len(names):
        names = [f"{number} {name}" for number, name in enumerate(names)]
    return {-1: "", **dict(enumerate(names))} if names else {}


def _as_text(value: Any, classes: dict[int, str]) -> str:
    if value is None:
        return ""
    if isinstance(value, list):
        return "|".join(_as_text(each, classes) for each in value) if value else "none"
    return classes[value] if classes else str(value)
