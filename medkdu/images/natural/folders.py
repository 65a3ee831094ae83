"""Class-per-folder trees, ImageNet among them."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import pandas as pd

from medkdu.data.finding import visible
from medkdu.data.tables import need_column, read_cells
from medkdu.data.untabled import SPLIT_FOLDERS
from medkdu.errors import InputError, listing, with_private
from medkdu.images.image2d.pictures import SUFFIXES
from medkdu.images.natural.listing import Listing


def folders(root: Path, classes: Sequence[str], needs_labels: bool = True) -> Listing:
    """List `root/SPLIT/CLASS/...` or `root/CLASS/...`. `classes` chooses among them.

    Unless labels are needed, pictures that lie in no class's folder are listed too.
    """
    if list(classes) == ["imagenet100"]:
        classes = (files("medkdu.images.natural") / "imagenet100.txt").read_text().split()
    home = next(filter(Path.is_dir, [root / "ILSVRC/Data/CLS-LOC", root]))
    inner = _subfolders(home)
    splits = [path for path in inner if path.name.lower() in SPLIT_FOLDERS]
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
    for folder in splits or [home]:
        split = folder.name.lower() if splits else ""
        labelled = [path for path in _subfolders(folder) if not classes or path.name in classes]
        found = [(file, path.name) for path in labelled for file in _pictures(path)]
        loose = visible(folder, SUFFIXES)
        if split.startswith("unlabel"):
            found = [(file, "") for file in _pictures(folder)]
        elif loose and split == "val" and (root / "LOC_val_solution.csv").exists():
            labels = _imagenet_labels(root / "LOC_val_solution.csv")
            found += [(file, labels.get(file.stem, "")) for file in loose]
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


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def _refuse_two_levels(home: Path, outer: list[Path]) -> None:
    contents = {tuple(path.name for path in _subfolders(folder)) for folder in outer}
    shared = contents.pop() if len(contents) == 1 else ()
    if len(shared) > 1:
        raise InputError(
            f"{home}: {listing(folder.name for folder in outer)} each hold the folders {listing(shared)}, so either "
            "could be the classes. Call the outer ones train and test, or list the images in a table."
        )


def _pictures(folder: Path) -> list[Path]:
    pictures = []
    for path in visible(folder):
        if path.suffix.lower() in SUFFIXES:
            pictures.append(path)
        elif path.is_dir():
            pictures += _pictures(path)
    return pictures


def _imagenet_labels(path: Path) -> dict[str, str]:
    cells = read_cells(path)
    names, answers = (cells[need_column(cells, name, path, "ImageNet's")] for name in ("ImageId", "PredictionString"))
    return {name: answer.partition(" ")[0] for name, answer in zip(names, answers, strict=True)}
