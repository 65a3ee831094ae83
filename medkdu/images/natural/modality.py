"""The natural-image modality."""

from pathlib import Path

import numpy as np

from medkdu.data.channels import Files, each_file
from medkdu.data.modality import Modality
from medkdu.data.preprocessing import Scan, Step
from medkdu.images.image2d import pictures
from medkdu.images.image2d.augment import augmentation
from medkdu.images.image2d.steps import as_scan, crop_to_shape
from medkdu.images.natural.arrays import image_at
from medkdu.images.natural.layouts import load_cohort
from medkdu.recipe.sections.data import Data
from medkdu.recipe.sections.image import Image


def read(path: Path, item: int = -1) -> np.ndarray:
    """Return (3, H, W) in 0..1, at the file's own size."""
    pixels = pictures.read_picture(path) if item < 0 else image_at(path, item)
    return np.repeat(pixels, 3 // len(pixels), axis=0)


def load(path: Files, item: int, data: Data, image: Image) -> Scan:
    (file,) = each_file(path)
    return as_scan(file, read(file, item))


def steps(image: Image) -> list[Step]:
    return [crop_to_shape]


MODALITY = Modality(
    load_cohort=load_cohort,
    load=load,
    steps=steps,
    version=1,
    augmentation=augmentation,
    picture=pictures.picture,
)
