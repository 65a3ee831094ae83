"""The table modality: a cohort is its table, and there is nothing to read, prepare or augment."""

from dataclasses import replace
from typing import NoReturn

from medkdu.data.augmentation import Augmentation
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import build_cohort, read_whole_table
from medkdu.data.file_search import find_table, require_folder, tables_in
from medkdu.data.preprocessing import Modality
from medkdu.errors import InputError
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.data import Data


def load_cohort(section: str, config: Config) -> Cohort:
    data: Data = getattr(config, section)
    require_folder(section, data)
    path = find_table(section, data, tables_in(data.folder))
    cohort = build_cohort(section, data, [read_whole_table(section, data, path)])
    return replace(cohort, samples=cohort.samples.assign(path=path))


def _no_images(*_: object) -> NoReturn:
    raise InputError("modality=table has no images. Set the modality of your scans.")


MODALITY = Modality(
    load_cohort=load_cohort,
    load=_no_images,
    steps=lambda image: [],
    version=1,
    augmentation=lambda config: Augmentation(),
    picture=_no_images,
)
