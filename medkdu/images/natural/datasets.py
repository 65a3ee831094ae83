"""Lists the images of published data sets, and downloads those that torchvision can.

Each data set is a function from its folder to a `Listing`, and an entry in `DATASETS`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.console import say
from medkdu.data.tables.headers import need_column
from medkdu.data.tables.reader import read_cells
from medkdu.errors import InputError, listing
from medkdu.files import atomic_folder, read_text
from medkdu.images.class_folders import Listing
from medkdu.images.natural import arrays
from medkdu.recipe.data_keys import Data
from medkdu.seeds import id_keys, uniforms


@dataclass(frozen=True)
class PublishedDataset:
    """How a data set is recognised and listed.

    Attributes:
        read: Lists the folder that `find` returns.
        homes: The folders that its archives unpack into.
        markers: Any of these files, in the root or in one of `homes`, shows that the data set is there.
        torchvision: The class in `torchvision.datasets` that knows its address and checksum.
    """

    read: Callable[[Path], Listing]
    homes: tuple[str, ...]
    markers: tuple[str, ...]
    torchvision: str | None = None

    def find(self, root: Path) -> Path | None:
        places = [root / home for home in (*self.homes, "")]
        return next((place for place in places if any((place / name).is_file() for name in self.markers)), None)


def _list_cifar10(home: Path) -> Listing:
    batches = {"train": [f"data_batch_{at}" for at in range(1, 6)], "test": ["test_batch"]}
    return _list_cifar(home, "cifar10", batches, "batches.meta.txt", "batches.meta", "label_names")


def _list_cifar100(home: Path) -> Listing:
    batches = {"train": ["train"], "test": ["test"]}
    return _list_cifar(home, "cifar100", batches, "fine_label_names.txt", "meta", "fine_label_names")


def _list_cifar(home: Path, name: str, batches: dict[str, list[str]], text: str, pickled: str, key: str) -> Listing:
    """List either version. The binary one has its class names in `text`, and the other under `key` in `pickled`."""
    if (home / text).exists():
        suffix = ".bin"
        names = _lines(home / text)
    else:
        suffix = ""
        names = list(map(arrays.as_text, arrays.cifar_pickle(home / pickled).get(key, [])))
    parts = []
    for split, files in batches.items():
        count = 0
        for file in files:
            path = home / f"{file}{suffix}"
            labels = _class_names(path, arrays.cifar_batch(path)[1], names)
            parts.append(_array_rows(name, split, path, labels, first_id=count))
            count += len(labels)
    return Listing(pd.concat(parts))


def _list_stl10(home: Path) -> Listing:
    names = _lines(home / "class_names.txt")
    parts = []
    for split in ("train", "unlabeled", "test"):
        path = home / f"{split}_X.bin"
        label_path = home / f"{split}_y.bin"
        labels = [""] * len(arrays.stl_images(path))
        if split != "unlabeled":
            numbers = arrays.records(label_path, 1)[:, 0].astype(int) - 1
            if len(numbers) != len(labels):
                raise InputError(f"{label_path}: {len(numbers)} labels for {len(labels)} images. Download it again.")
            labels = _class_names(label_path, numbers, names)
        parts.append(_array_rows("stl10", split, path, labels))
    return Listing(pd.concat(parts))


def _list_cub200(home: Path) -> Listing:
    """List CUB-200-2011 with each image's own attributes. Those given by class would be the label in disguise."""

    def numbered(path: Path) -> pd.Series:
        return pd.Series(dict(line.partition(" ")[::2] for line in _lines(path)))

    paths = numbered(home / "images.txt")
    table = pd.DataFrame({"id": paths, "path": [home / "images" / path for path in paths], "item": -1})
    table["label"] = numbered(home / "image_class_labels.txt").map(numbered(home / "classes.txt"))
    table["split"] = numbered(home / "train_test_split.txt").map({"1": "train", "0": "test"})
    if table.isna().any(axis=None):
        raise InputError(f"{home}: images.txt lists images that have no class or split. Download it again.")

    source = home / "attributes/image_attribute_labels.txt"
    if not source.exists():
        return Listing(table)
    try:
        # Some 600 lines have an extra field, after the three that are read.
        marks = pd.read_csv(
            source, sep=r"\s+", header=None, usecols=[0, 1, 2], names=range(3), dtype=int, index_col=False
        )
        present = marks.pivot(index=0, columns=1, values=2).loc[paths.index.astype(int)].astype(int)
    except (ValueError, KeyError) as error:
        raise InputError(f"{source}: not every image has each attribute once ({error}). Download it again.") from error
    places = [home.parent / "attributes.txt", home / "attributes.txt", home / "attributes/attributes.txt"]
    names = next((numbered(path) for path in places if path.is_file()), pd.Series())
    present = present.rename(columns=lambda number: names.get(str(number), f"attribute {number}"))
    return Listing(table.join(present.set_axis(table.index).map(str)), tuple(present))


def _list_utzappos(home: Path) -> Listing:
    """List UT-Zappos50K. The label is the subcategory, so that and the category are kept out of the attributes."""
    source = home / "ut-zap50k-data/meta-data-bin.csv"
    cells = read_cells(source)
    keys = cells.pop(need_column(cells, "CID", source, "UT-Zappos's first column"))
    kinds = cells[[name for name in cells if name.startswith("SubCategory.")]] == "1"
    if not len(kinds.columns):
        raise InputError(f"{source}: there are no SubCategory columns. Download it again.")
    folder = next(filter(Path.is_dir, [home / "ut-zap50k-images", home / "ut-zap50k-images-square"]), home)
    files = {path.name: path for path in sorted(folder.rglob("*.jpg"))}
    paths = [files.get(f"{key.replace('-', '.')}.jpg") for key in keys]
    if absent := [key for key, path in zip(keys, paths, strict=True) if path is None]:
        raise InputError(f"{folder}: there is no image for {listing(absent)}. Check that the download is whole.")
    products = keys.str.partition("-")[0]
    table = pd.DataFrame({"id": keys, "path": paths, "item": -1, "subject": products})
    table["label"] = kinds.idxmax(axis=1).str.removeprefix("SubCategory.").where(kinds.any(axis=1), "")
    table["split"] = ["test" if u < 0.3 else "train" for u in uniforms(id_keys(products), 1, "split")[:, 0]]
    attributes = [name for name in cells if not name.startswith(("Category.", "SubCategory."))]
    note = "UT-Zappos is split 70:30 by product, so that one shoe's colours stay together. The paper's split differs."
    return Listing(table.join(cells[attributes]), tuple(attributes), (note,))


DATASETS = {
    "cifar10": PublishedDataset(
        _list_cifar10, ("cifar-10-batches-py", "cifar-10-batches-bin"), ("data_batch_1", "data_batch_1.bin"), "CIFAR10"
    ),
    "cifar100": PublishedDataset(
        _list_cifar100, ("cifar-100-python", "cifar-100-binary"), ("train", "train.bin"), "CIFAR100"
    ),
    "stl10": PublishedDataset(_list_stl10, ("stl10_binary",), ("train_X.bin",), "STL10"),
    "cub200": PublishedDataset(_list_cub200, ("CUB_200_2011",), ("image_class_labels.txt",)),
    "utzappos": PublishedDataset(_list_utzappos, ("ut-zap50k",), ("ut-zap50k-data/meta-data-bin.csv",)),
}


def download(section: str, data: Data, cache: Path) -> Path:
    """Return the data set's folder in the cache, and download it if it is not there.

    torchvision fetches, checks and unpacks the archive. Its readers are not used, since they unpickle.
    """
    from torchvision import datasets

    name = DATASETS[data.layout].torchvision if data.layout in DATASETS else None
    if name is None:
        raise InputError(f"Only cifar10, cifar100 and stl10 can be downloaded. Add {section}.root=FOLDER.")
    home = cache / "datasets" / data.layout
    source = getattr(datasets, name)
    if not home.exists():
        say(f"Downloading {data.layout} into {home}.")
        try:
            with atomic_folder(home) as scratch:
                datasets.utils.download_and_extract_archive(
                    source.url, scratch, filename=source.filename, md5=source.tgz_md5, remove_finished=True
                )
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{source.url}: the download failed ({error}). Fetch and unpack it yourself, "
                f"and add {section}.root=FOLDER."
            ) from error
    return home


def list_npz(path: Path) -> Listing:
    """List an .npz of x_train, y_train and so on, which can also stand in for any published data set."""
    content = arrays.read_npz(path)
    if "x_train" not in content:
        raise InputError(f"{path}: it holds {listing(content)}. Save x_train and y_train, and x_test and y_test.")
    parts = []
    item = 0
    for split in (split for split in arrays.NPZ_SPLITS if f"x_{split}" in content):
        count = len(arrays.channels_first(path, content[f"x_{split}"]))
        values = content.get(f"y_{split}", np.full(count if split.startswith("unlabel") else 0, "")).ravel()
        if len(values) != count:
            raise InputError(f"{path}: y_{split} has {len(values)} labels for {count} images. Give one for each.")
        labels = values.astype(str).tolist()
        if values.dtype.kind in "iu":
            names = content["classes"].astype(str).tolist() if "classes" in content else None
            labels = _class_names(path, values, names) if names else [f"class {label}" for label in labels]
        parts.append(_array_rows(path.name, split, path, labels, first_item=item))
        item += count
    return Listing(pd.concat(parts))


def _array_rows(
    name: str, split: str, path: Path, labels: Sequence[str], first_id: int = 0, first_item: int = 0
) -> pd.DataFrame:
    """Return the rows of one file. Ids hold the data set's name, so that two sets' features are never joined."""
    ids = [f"{name}-{split}-{first_id + at:06d}" for at in range(len(labels))]
    items = range(first_item, first_item + len(ids))
    return pd.DataFrame({"id": ids, "path": path, "item": items, "label": labels, "split": split})


def _class_names(path: Path, numbers: Iterable[int], names: Sequence[str]) -> list[str]:
    numbers = list(map(int, numbers))
    if not all(0 <= number < len(names) for number in numbers):
        raise InputError(f"{path}: its labels do not fit the {len(names)} class names. Download or save it again.")
    return [names[number] for number in numbers]


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
