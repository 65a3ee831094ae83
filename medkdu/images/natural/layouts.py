"""Loads a cohort of natural images: from a published data set, class folders such as ImageNet's, an .npz or a table."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pandas as pd

from medkdu.data.cache import cache_folder
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import SPLIT_FOLDERS, cohort_of_listing, cohort_of_pictures
from medkdu.data.file_search import find_table, list_folder, require_folder, tables_in
from medkdu.data.people import with_participants_from_paths
from medkdu.data.tables.file_formats import USUAL_SUFFIXES
from medkdu.data.tables.headers import need_column
from medkdu.data.tables.reader import read_cells
from medkdu.errors import InputError, listing, with_private
from medkdu.images.natural.datasets import DATASETS, Listing, download, list_npz
from medkdu.images.pictures import SUFFIXES
from medkdu.recipe.data_keys import Data
from medkdu.recipe.schema import Config


def load_cohort(section: str, config: Config) -> Cohort:
    """Return the images of the recipe's `data` or `pretrain_data` section, whichever layout its folder has."""
    data: Data = getattr(config, section)
    if not data.given:
        data = data.model_copy(update={"root": download(section, data, cache_folder(config))})
    require_folder(section, data)
    layout = _layout(section, data)
    root = data.folder
    if data.classes and layout != "folders":
        raise InputError(f"{section}.classes chooses among class folders, and {root} holds {layout}. Unset it.")

    if layout == "table":
        return cohort_of_pictures(section, data, find_table(section, data, tables_in(root)))
    if layout == "folders":
        found = _list_class_folders(root, data.classes, needs_labels=bool(config.eval.targets))
        dataset = "imagenet100" if data.classes == ("imagenet100",) else ""
        return with_participants_from_paths(_cohort(section, data, found, dataset))
    if layout == "npz":
        cohort = _cohort(section, data, list_npz(_only_npz(section, data)))
        if data.layout in ("auto", "npz"):
            return cohort
        return cohort.warn(f"{section}.root holds an .npz, which stands in for {data.layout} as published.")
    published = DATASETS[layout]
    return _cohort(section, data, published.read(published.find(root) or root), layout)


def _layout(section: str, data: Data) -> str:
    """Return the layout that the recipe names, or else the one that the folder's files show."""
    root = data.folder
    if data.layout == "chexpert":
        raise InputError(f"{section}.layout=chexpert needs modality=xray.")
    if data.table:
        return "npz" if data.table.suffix.lower() == ".npz" else "table"
    present = [name for name, published in DATASETS.items() if published.find(root)]
    if data.layout in DATASETS and data.layout not in present:
        if list_folder(root, (".npz",)):
            return "npz"
        published = DATASETS[data.layout]
        download_hint = " Without a root it is downloaded." if data.download else ""
        raise InputError(
            f"{root}: {data.layout} is not there ({published.homes[0]}/{published.markers[0]} was looked for). "
            f"Unpack it there, or check {section}.root.{download_hint}"
        )
    if data.layout != "auto":
        return data.layout
    if len(present) > 1:
        raise InputError(f"{root} holds {listing(present)}. Choose one with {section}.layout.")
    if present:
        return present[0]
    if list_folder(root, (".npz",)):
        return "npz"
    is_imagenet = (root / "LOC_val_solution.csv").exists()
    return "table" if list_folder(root, USUAL_SUFFIXES) and not is_imagenet else "folders"


def _only_npz(section: str, data: Data) -> Path:
    found = [data.table] if data.table else list_folder(data.folder, (".npz",))
    if len(found) != 1:
        raise InputError(f"{data.folder} holds {len(found)} .npz files. Name one with {section}.table=FILE.")
    return found[0]


def _cohort(section: str, data: Data, found: Listing, dataset: str = "") -> Cohort:
    table = found.table.reset_index(drop=True)
    cells = table.drop(columns=["path", "item"]).astype(object)
    cohort = cohort_of_listing(section, data, cells, table[["path", "item"]])
    return replace(cohort, own_attributes=found.attributes, dataset=dataset).warn(*found.warnings)


def _list_class_folders(root: Path, classes: Sequence[str], needs_labels: bool) -> Listing:
    """List `root/SPLIT/CLASS/...` or `root/CLASS/...`. `classes` chooses among them.

    Unless labels are needed, pictures that lie in no class's folder are listed too.
    """
    if list(classes) == ["imagenet100"]:
        classes = (files("medkdu.images.natural") / "imagenet100.txt").read_text().split()
    imagenet = root / "ILSVRC/Data/CLS-LOC"
    home = imagenet if imagenet.is_dir() else root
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
        loose = list_folder(folder, SUFFIXES)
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


def _pictures(folder: Path) -> list[Path]:
    pictures = []
    for path in list_folder(folder):
        if path.suffix.lower() in SUFFIXES:
            pictures.append(path)
        elif path.is_dir():
            pictures += _pictures(path)
    return pictures


def _imagenet_labels(path: Path) -> dict[str, str]:
    """Return the class of each validation image, which ImageNet keeps in a table and not in folders."""
    cells = read_cells(path)
    names, answers = (cells[need_column(cells, name, path, "ImageNet's")] for name in ("ImageId", "PredictionString"))
    return {name: answer.partition(" ")[0] for name, answer in zip(names, answers, strict=True)}
