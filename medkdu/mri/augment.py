"""Cutout, and the TorchIO transforms that a recipe names."""

import inspect
import math
from typing import Any

import numpy as np
import torch
import torchio as tio
from torch import Tensor

from medkdu.config.schema import Config
from medkdu.data.modality import Augmentation
from medkdu.errors import InputError, did_you_mean


def cutout(image: Tensor, fraction: float, value: float) -> Tensor:
    """A copy of `image` (C, ...) with one box, ceil(side · fraction) per axis and wholly inside, filled."""
    box = []
    for side in image.shape[1:]:
        size = math.ceil(round(side * fraction, 6))
        start = int(torch.randint(side - size + 1, ()))
        box.append(slice(start, start + size))
    result = image.clone()
    result[:, *box] = value
    return result


class Cutout(tio.IntensityTransform):
    """Fills one random box of each image with `value`."""

    def __init__(self, fraction: float = 0.25, value: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must lie between 0 and 1, not {fraction}")
        self.fraction, self.value = fraction, value
        self.args_names = ["fraction", "value"]

    def apply_transform(self, subject: tio.Subject) -> tio.Subject:
        for image in self.get_images(subject):
            image.set_data(cutout(image.data, self.fraction, self.value))
        return subject


class _Views:
    """Applies transforms in order, with the grid's affine, since some of their arguments are in mm."""

    def __init__(self, transforms: list[tio.Transform], spacing: tuple[float, ...]) -> None:
        self.transforms, self.affine = transforms, np.diag([*spacing, 1.0])

    def __call__(self, image: Tensor) -> Tensor:
        subject = tio.Subject(image=tio.ScalarImage(tensor=image.clone(), affine=self.affine))
        for transform in self.transforms:
            subject = transform(subject)
        return subject["image"].data.float()


def augmentation(config: Config) -> Augmentation:
    """Each transform is tried once here, so that a bad argument is found before any training."""
    transforms = []
    for entry in config.augment:
        ((name, options),) = entry.items()
        kind = _find(name)
        try:
            arguments = {key: tuple(x) if isinstance(x, list) else x for key, x in options.items()}
            transforms.append(kind(**{"copy": False, **arguments}))
            always = kind(**{**arguments, "p": 1})
            with torch.random.fork_rng(devices=[]):
                view = _Views([always], config.image.spacing)(torch.rand(1, *config.image.shape))
        except Exception as error:  # TorchIO and SimpleITK raise many kinds
            known = [key for key in inspect.signature(kind).parameters if key != "kwargs"]
            raise InputError(f"augment: {name} fails ({error}). Its arguments: {', '.join(known)}, p.") from error
        if view.shape[1:] != config.image.shape:
            raise InputError(f"augment: {name} changes the image's shape. Remove it, and set image.shape.")
    return _Views(transforms, config.image.spacing)


def _find(name: str) -> type[tio.Transform]:
    known = {"Cutout": Cutout} | {
        key: kind for key, kind in vars(tio).items() if inspect.isclass(kind) and issubclass(kind, tio.Transform)
    }
    for key, kind in known.items():
        if key.casefold() == name.casefold():
            return kind
    raise InputError(f'augment: "{name}" is neither Cutout nor a TorchIO transform.{did_you_mean(name, known)}')
