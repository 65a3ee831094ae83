"""Loads natural images: from a published data set, class folders, Hugging Face's files, an .npz or a table."""

from importlib.resources import files
from pathlib import Path

from medkdu.data.cache import cache_folder
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import cohort_of_pictures
from medkdu.data.file_search import find_table, list_folder, require_folder, tables_in
from medkdu.data.people import with_participants_from_paths
from medkdu.data.tables.file_formats import USUAL_SUFFIXES
from medkdu.errors import InputError, listing
from medkdu.images import hugging_face
from medkdu.images.class_folders import TINY_IMAGENET_LABELS, list_class_folders, listed_cohort
from medkdu.images.natural.datasets import DATASETS, download, list_npz
from medkdu.images.pictures import is_picture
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

    if layout in ("table", "folders") and not data.classes and (cohort := hugging_face.load_cohort(section, config)):
        return cohort
    if layout == "table":
        return cohort_of_pictures(section, data, find_table(section, data, tables_in(root)))
    if layout == "folders":
        classes = data.classes
        dataset = "tinyimagenet" if (root / TINY_IMAGENET_LABELS).exists() else ""
        if classes == ("imagenet100",):
            classes = tuple((files("medkdu.images.natural") / "imagenet100.txt").read_text().split())
            dataset = "imagenet100"
        found = list_class_folders(root, is_picture, classes, needs_labels=bool(config.eval.targets))
        return with_participants_from_paths(listed_cohort(section, data, found, dataset))
    if layout == "npz":
        cohort = listed_cohort(section, data, list_npz(_only_npz(section, data)))
        if data.layout in ("auto", "npz"):
            return cohort
        return cohort.warn(f"{section}.root holds an .npz, which stands in for {data.layout} as published.")
    published = DATASETS[layout]
    return listed_cohort(section, data, published.read(published.find(root) or root), layout)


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
