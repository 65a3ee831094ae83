"""The natural-image modality: reads each image in colour, and crops it to the recipe's shape."""

import numpy as np

from medkdu.data.channels import Files, each_file
from medkdu.data.preprocessing import Modality, Scan, Step
from medkdu.images import hugging_face, pictures
from medkdu.images.natural.arrays import image_at
from medkdu.images.natural.layouts import load_cohort
from medkdu.images.picture_transforms import augmentation
from medkdu.recipe.data_keys import Data, Image


def load(path: Files, item: int, data: Data, image: Image) -> Scan:
    """Read a file, or image `item` of one that holds many, as (3, H, W) in 0..1 and at its own size."""
    (file,) = each_file(path)
    if item < 0:
        pixels = pictures.read_picture(file)
    elif file.suffix == ".parquet":
        pixels = hugging_face.picture_at(file, item)
    else:
        pixels = image_at(file, item)
    return pictures.as_scan(file, np.repeat(pixels, 3 // len(pixels), axis=0))


def steps(image: Image) -> list[Step]:
    return [pictures.crop_to_shape]


MODALITY = Modality(
    load_cohort=load_cohort,
    load=load,
    steps=steps,
    version=1,
    augmentation=augmentation,
    picture=pictures.picture,
)
