"""Tells which data set a folder holds, downloads those that torchvision can, and makes the cohort."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from medkdu.console import say
from medkdu.data import tables
from medkdu.data.cache import cache_folder
from medkdu.data.cohort import Cohort
from medkdu.data.finding import find_table, require_folder, table_of_pictures, tables_in, visible
from medkdu.data.people import with_participants_from_paths
from medkdu.data.untabled import cohort_of_listing
from medkdu.errors import InputError, listing
from medkdu.files import atomic_folder
from medkdu.images.natural import attributed, packed
from medkdu.images.natural.folders import folders
from medkdu.images.natural.listing import Listing
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.data import Data


@dataclass(frozen=True)
class _Published:
    """Any of `markers` in the root, or in one of `homes` under it, shows that the data set is there."""

    read: Callable[[Path], Listing]
    homes: tuple[str, ...]
    markers: tuple[str, ...]
    torchvision: str | None = None

    def find(self, root: Path) -> Path | None:
        places = [root / home for home in (*self.homes, "")]
        return next((place for place in places if any((place / name).is_file() for name in self.markers)), None)


_PUBLISHED = {
    "cifar10": _Published(
        packed.cifar10, ("cifar-10-batches-py", "cifar-10-batches-bin"), ("data_batch_1", "data_batch_1.bin"), "CIFAR10"
    ),
    "cifar100": _Published(
        packed.cifar100, ("cifar-100-python", "cifar-100-binary"), ("train", "train.bin"), "CIFAR100"
    ),
    "stl10": _Published(packed.stl10, ("stl10_binary",), ("train_X.bin",), "STL10"),
    "cub200": _Published(attributed.cub200, ("CUB_200_2011",), ("image_class_labels.txt",)),
    "utzappos": _Published(attributed.utzappos, ("ut-zap50k",), ("ut-zap50k-data/meta-data-bin.csv",)),
}


def load_cohort(section: str, config: Config) -> Cohort:
    data: Data = getattr(config, section)
    if not data.given:
        data = data.model_copy(update={"root": _download(section, data, cache_folder(config))})
    require_folder(section, data)
    layout = _layout(section, data)
    root = data.folder
    if data.classes and layout != "folders":
        raise InputError(f"{section}.classes chooses among class folders, and {root} holds {layout}. Unset it.")
    if layout == "table":
        return table_of_pictures(section, data, find_table(section, data, tables_in(root)))
    if layout == "folders":
        found = folders(root, data.classes, needs_labels=bool(config.eval.targets))
    elif layout == "npz":
        found = packed.npz(_only_npz(section, data))
    else:
        found = _PUBLISHED[layout].read(_PUBLISHED[layout].find(root) or root)
    if data.layout not in ("auto", layout):
        found = replace(
            found, warnings=(f"{section}.root holds an .npz, which stands in for {data.layout} as published.",)
        )
    dataset = "imagenet100" if data.classes == ("imagenet100",) else layout if layout in _PUBLISHED else ""
    cohort = replace(_cohort(section, data, found), dataset=dataset)
    return with_participants_from_paths(cohort) if layout == "folders" else cohort


def _layout(section: str, data: Data) -> str:
    root = data.folder
    if data.layout == "chexpert":
        raise InputError(f"{section}.layout=chexpert needs modality=xray.")
    if data.table:
        return "npz" if data.table.suffix.lower() == ".npz" else "table"
    present = [name for name, published in _PUBLISHED.items() if published.find(root)]
    if data.layout in _PUBLISHED and data.layout not in present:
        if visible(root, (".npz",)):
            return "npz"
        published = _PUBLISHED[data.layout]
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
    if visible(root, (".npz",)):
        return "npz"
    is_imagenet = (root / "LOC_val_solution.csv").exists()
    return "table" if visible(root, tables.USUAL_SUFFIXES) and not is_imagenet else "folders"


def _only_npz(section: str, data: Data) -> Path:
    found = [data.table] if data.table else visible(data.folder, (".npz",))
    if len(found) != 1:
        raise InputError(f"{data.folder} holds {len(found)} .npz files. Name one with {section}.table=FILE.")
    return found[0]


def _cohort(section: str, data: Data, found: Listing) -> Cohort:
    table = found.table.reset_index(drop=True)
    cells = table.drop(columns=["path", "item"]).astype(object)
    cohort = cohort_of_listing(section, data, cells, table[["path", "item"]])
    return replace(cohort, own_attributes=found.attributes).warn(*found.warnings)


def _download(section: str, data: Data, cache: Path) -> Path:
    """torchvision fetches, checks and unpacks the archive. Its readers are not used, since they unpickle."""
    from torchvision import datasets

    name = _PUBLISHED[data.layout].torchvision if data.layout in _PUBLISHED else None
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
