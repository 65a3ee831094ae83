"""Lists pictures that lie in a folder for each class, as ImageNet's do, and makes a cohort of such a listing."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import SPLIT_FOLDERS, cohort_of_listing
from medkdu.data.file_search import list_folder
from medkdu.data.tables.headers import need_column
from medkdu.data.tables.reader import read_cells
from medkdu.errors import InputError, listing, with_private
from medkdu.files import read_text
from medkdu.recipe.data_keys import Data

# Where Kaggle's download of ImageNet has its splits.
IMAGENET_HOME = "ILSVRC/Data/CLS-LOC"
# Where Tiny ImageNet has the classes of its validation images.
TINY_IMAGENET_LABELS = "val/val_annotations.txt"
# The split that each of Hugging Face's names stands for.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("unlabelled", "unlabeled"), "unlabelled"),
}

_IsImage = Callable[[Path], bool]


@dataclass(frozen=True)
class Listing:
    """What a layout finds in its folder.

    Attributes:
        table: A row for each image, in the data set's own order, with id, path, item, label, split and any other
            columns. `item` is the image's place in a file that holds many, and else -1.
        attributes: The columns that the data set itself offers as a prior.
    """

    table: pd.DataFrame
    attributes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def listed_cohort(section: str, data: Data, found: Listing, dataset: str = "") -> Cohort:
    table = found.table.reset_index(drop=True)
    cells = table.drop(columns=["path", "item"]).astype(object)
    cohort = cohort_of_listing(section, data, cells, table[["path", "item"]])
    return replace(cohort, own_attributes=found.attributes, dataset=dataset).warn(*found.warnings)


def list_class_folders(root: Path, is_image: _IsImage, classes: Sequence[str], needs_labels: bool) -> Listing:
    """List `root/SPLIT/CLASS/...` or `root/CLASS/...`. `classes` chooses among them.

    Unless labels are needed, pictures that lie in no class's folder are listed too.
    """
    imagenet = root / IMAGENET_HOME
    home = imagenet if imagenet.is_dir() else root
    inner = _subfolders(home)
    splits = _split_folders(inner)
    others = [path.name for path in inner if path not in splits]
    warnings = []
    if splits and others:
        warnings.append(
            with_private(f"{len(others)} folder(s) are no split, and are not used.", f"{home}: {listing(others)}.")
        )
    if needs_labels and not splits:
        _refuse_two_levels(home, inner)

    rows = []
    unused: list[Path] = []
    for folder, split in (splits or {home: ""}).items():
        labelled = [path for path in _subfolders(folder) if not classes or path.name in classes]
        found = [(file, path.name) for path in labelled for file in _pictures(path, is_image)]
        loose = list(filter(is_image, list_folder(folder)))
        if split and [path.name for path in _subfolders(folder)] == ["images"]:  # which is no class's name
            loose += filter(is_image, list_folder(folder / "images"))
            found = [(file, label) for file, label in found if file.parent != folder / "images"]
        if split.startswith("unlabel"):
            found = [(file, "") for file in _pictures(folder, is_image)]
        elif loose and split == "val" and (labels := _validation_labels(root)):
            found += [(file, labels.get(file.stem, "")) for file in loose]
            absent = sorted(set(labels) - {file.stem for file, _ in found})
            if absent and not classes:
                note = f"{len(absent)} validation image(s) have a label and no file. Check that the download is whole."
                warnings.append(with_private(note, f"{listing(absent, 3)}."))
        elif not needs_labels and not classes:
            found += [(file, "") for file in loose]
        else:
            unused += loose
        for file, label in found:
            if not classes or not label or label in classes:
                rows.append((file.relative_to(home).as_posix(), file, -1, label, split))

    if unused:
        note = f"{len(unused)} image(s) lie in no class's folder, and are not used."
        warnings.append(with_private(note, f"{listing(unused, 3)}."))
    table = pd.DataFrame(rows, columns=["id", "path", "item", "label", "split"])
    if table.empty:
        raise InputError(f"{root}: no images were found. Put them in train/CLASS/ and test/CLASS/, or name a table.")
    if absent := sorted(set(classes) - set(table["label"])):
        raise InputError(f"{home}: there are no images of the class(es) {listing(absent)}. Check data.classes.")
    return Listing(table, warnings=tuple(warnings))


def split_in_name(path: str) -> str:
    """Return the split that a path stands for, as `data/my_train_files` does, or nothing."""
    return _split_and_part(path)[0]


def splits_of(paths: Sequence[str]) -> list[str]:
    """Return the split of each of a data set's paths. Beside `test`, a `test_external` is a split of its own."""
    found = {path: _split_and_part(path) for path in set(paths)}
    named_exactly = {split for split, part in found.values() if part in SPLIT_NAMES}
    splits = {
        path: part if split in named_exactly and part not in SPLIT_NAMES else split
        for path, (split, part) in found.items()
    }
    return [splits[path] for path in paths]


def _split_and_part(path: str) -> tuple[str, str]:
    """A part that is a split's name comes before one that holds such a word. A `train_test` says nothing."""
    parts = path.lower().split("/")
    for part in sorted(parts, key=lambda part: part not in SPLIT_NAMES):
        splits = {SPLIT_NAMES[word] for word in re.split(r"[-._ 0-9]+", part) if word in SPLIT_NAMES}
        if len(splits) == 1:
            return splits.pop(), part
    return "", ""


def _split_folders(folders: Sequence[Path]) -> dict[Path, str]:
    """Return the folders that are splits. `dev` and `eval` count beside a training split that has no usual partner."""
    splits = {path: path.name.lower() for path in folders if path.name.lower() in SPLIT_FOLDERS}
    if {SPLIT_NAMES.get(name) for name in splits.values()} - {"unlabelled"} == {"train"}:
        others = [path for path in folders if path not in splits and path.name.lower() in SPLIT_NAMES]
        splits |= {path: SPLIT_NAMES[path.name.lower()] for path in others}
    return splits


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in list_folder(folder) if path.is_dir()]


def _refuse_two_levels(home: Path, outer: list[Path]) -> None:
    """Refuse a tree whose outer folders all hold the same inner ones."""
    contents = {tuple(path.name for path in _subfolders(folder)) for folder in outer}
    shared = contents.pop() if len(contents) == 1 else ()
    if len(shared) > 1:
        raise InputError(
            f"{home}: {listing(folder.name for folder in outer)} each hold the folders {listing(shared)}, so either "
            "could be the classes. Call the outer ones train and test, or list the images in a table."
        )


def _pictures(folder: Path, is_image: _IsImage) -> list[Path]:
    pictures = []
    for path in list_folder(folder):
        if is_image(path):
            pictures.append(path)
        elif path.is_dir():
            pictures += _pictures(path, is_image)
    return pictures


def _validation_labels(root: Path) -> dict[str, str]:
    """Return the class of each validation image by its stem, where a file gives them, as in both ImageNets."""
    if (root / TINY_IMAGENET_LABELS).exists():
        rows = [line.split() for line in read_text(root / TINY_IMAGENET_LABELS).splitlines()]
        return {Path(row[0]).stem: row[1] for row in rows if len(row) > 1}
    path = root / "LOC_val_solution.csv"
    if not path.exists():
        return {}
    cells = read_cells(path)
    names, answers = (cells[need_column(cells, name, path, "ImageNet's")] for name in ("ImageId", "PredictionString"))
    return {name: answer.partition(" ")[0] for name, answer in zip(names, answers, strict=True)}
