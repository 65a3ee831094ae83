"""The X-ray modality: loads a cohort of radiographs, keeps the chosen views, and reads each as one grey channel."""

from pathlib import Path

import numpy as np

from medkdu.data.channels import Files, each_file
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import cohort_of_files, cohort_of_pictures, goes_without_table
from medkdu.data.file_search import find_table, require_folder, tables_in, walk
from medkdu.data.people import column_of_people, people_in_paths, with_participants_from_paths
from medkdu.data.preprocessing import Modality, Scan, Step
from medkdu.data.tables.spelling import value_key
from medkdu.errors import InputError, listing
from medkdu.images import hugging_face, pictures
from medkdu.images.class_folders import list_class_folders, listed_cohort
from medkdu.images.dicom import is_dicom, may_be_an_image
from medkdu.images.picture_transforms import augmentation
from medkdu.images.xray import chexpert
from medkdu.images.xray.radiographs import read_dicom
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.schema import Config

_GROUPS = {"frontal": {"frontal", "ap", "pa"}, "lateral": {"lateral", "lat", "l", "ll", "rl"}}
_VIEW_COLUMNS = ("frontal/lateral", "frontal_lateral", "ap/pa", "ap_pa", "view", "view position", "viewposition")


def load_cohort(section: str, config: Config) -> Cohort:
    """Return the radiographs of CheXpert, of a table, of class folders, of Hugging Face's files, or of a folder."""
    data: Data = getattr(config, section)
    require_folder(section, data)
    if data.layout not in ("auto", "table", "chexpert", "folders"):
        raise InputError(f"{section}.layout={data.layout} is for natural images. Use chexpert, table, folders or auto.")
    if data.layout == "folders":
        return _choose_views(_in_class_folders(section, data, needs_labels=bool(config.eval.targets)))
    if data.layout != "table" and (found := chexpert.find_tables(section, data)):
        return _choose_views(chexpert.read_cohort(section, data, found)).sifted(chexpert.at_their_files)
    if cohort := hugging_face.load_cohort(section, config):
        return _choose_views(_warn_of_unnamed_patients(cohort))
    if goes_without_table(data, config):
        return _choose_views(cohort_of_files(section, data, [(path, -1) for path in radiographs_under(data.folder)]))
    cohort = cohort_of_pictures(section, data, find_table(section, data, tables_in(data.folder)))
    is_stated = data.columns.subject or cohort.site_file.columns.subject or column_of_people(cohort.cells.fillna(""))
    if not (is_stated or cohort.names_subjects or people_in_paths(cohort).notna().all()):
        raise InputError(
            f"{cohort.source}: no column names the patient, so one could be in training and test at once. Call one "
            f"patient_id, or set {section}.columns.subject to one of: {listing(cohort.cells, 40)}."
        )
    return _choose_views(cohort)


def _in_class_folders(section: str, data: Data, needs_labels: bool) -> Cohort:
    found = list_class_folders(data.folder, is_radiograph, (), needs_labels)
    return with_participants_from_paths(_warn_of_unnamed_patients(listed_cohort(section, data, found)))


def _warn_of_unnamed_patients(cohort: Cohort) -> Cohort:
    if cohort.names_subjects:
        unnamed = (cohort.samples["participant"] == cohort.samples["id"]).sum()
    else:
        unnamed = people_in_paths(cohort).isna().sum()
    if not unnamed:
        return cohort
    return cohort.warn(
        f"The paths of {unnamed} image(s) name no patient, as patient12_1.png does, so each counts as another "
        "person. If anyone has several images, the scores are too good: list them in a table with a patient_id."
    )


def is_radiograph(path: Path) -> bool:
    """Return whether a file is in a format that a radiograph may have."""
    return may_be_an_image(path.name) and (pictures.is_picture(path) or is_dicom(path))


def radiographs_under(root: Path) -> list[Path]:
    paths = [Path(folder, name) for folder, _, names in walk(root) for name in names]
    return list(filter(is_radiograph, paths))


def _choose_views(cohort: Cohort) -> Cohort:
    """Leave out the images whose view is not among `data.views`."""
    views = set(map(value_key, cohort.data.views))
    key = f"{cohort.section}.views"
    if not views or "all" in views:
        return cohort
    columns = [cohort.text(name, key).str.casefold() for name in _VIEW_COLUMNS if cohort.has(name)]
    columns += [column.str.replace(r"[ _-].*", "", regex=True) for column in columns]  # AP_horizontal is AP
    if not columns:
        raise InputError(f"{cohort.source}: no column gives the view. Call one view, or set {key}=all.")
    present = {view for column in columns for view in column.dropna().unique()}
    if absent := [view for view in sorted(views) if not _GROUPS.get(view, {view}) & present]:
        raise InputError(
            f"{cohort.source}: no image has the view {listing(absent)}. Set {key} from: {listing(sorted(present))}."
        )
    wanted = {name for view in views for name in _GROUPS.get(view, {view})}
    kept = np.any([column.isin(wanted) for column in columns], axis=0)
    note = f"{key} keeps {listing(cohort.data.views)}, which leaves out {(~kept).sum()} of {len(kept)} images."
    return cohort if kept.all() else cohort.excluding(~kept, "of another view").warn(note)


def load(path: Files, item: int, data: Data, image: Image) -> Scan:
    """Read a radiograph as (1, H, W) in 0..1, at the file's own size."""
    (file,) = each_file(path)
    if item >= 0:
        pixels = hugging_face.picture_at(file, item)
    else:
        pixels = read_dicom(file) if is_dicom(file) else pictures.read_picture(file)
    if len(pixels) > 1:
        pixels = np.tensordot(pictures.LUMA, pixels, 1)[None]
    return pictures.as_scan(file, pixels)


def steps(image: Image) -> list[Step]:
    """Squeeze a radiograph to the shape, since a crop would cut off the bases of the lungs."""
    return [pictures.squeeze_to_shape, pictures.refuse_blank]


MODALITY = Modality(
    load_cohort=load_cohort,
    load=load,
    steps=steps,
    version=1,
    augmentation=augmentation,
    picture=pictures.picture,
    finder=chexpert.finder,
)
