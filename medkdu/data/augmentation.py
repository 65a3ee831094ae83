"""Augmentation of whole batches, on any device, in 2D and 3D."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from medkdu.data.scans import as_float
from medkdu.devices import to_device
from medkdu.recipe.fields import Section

Probability = Annotated[float, Field(ge=0, le=1)]


class Transform(Section):
    """An augmentation of whole batches, whose fields are a recipe's arguments.

    It is given its random numbers, so it holds no state. They stay on the host, so choosing which images to change
    never waits for the device.
    """

    p: Probability = 1.0
    draws: ClassVar[int] = 0

    def __call__(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        """Transform (n, C, ...) images, which may be overwritten.

        `uniforms` are (n, draws + 1) numbers in [0, 1). The last of each row decides, against `p`, whether to act.
        """
        chosen = uniforms[:, -1] < self.p
        return on_rows(images, chosen, lambda part: self.apply(part, uniforms[chosen]))

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        raise NotImplementedError

    def on_one_image(self, image: Tensor) -> Tensor:
        """Transform one (C, ...) image, which may be overwritten, with draws from torch's global generator."""
        uniforms = torch.rand(1, self.draws + 1, dtype=torch.float64).numpy()
        return self(image[None], uniforms)[0]


def on_rows(images: Tensor, chosen: np.ndarray, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `change` to the images where `chosen` is true."""
    if chosen.all():
        return change(images)
    if chosen.any():
        rows = to_device(torch.from_numpy(np.flatnonzero(chosen)), images.device)
        images.index_copy_(0, rows, change(images.index_select(0, rows)))
    return images


def per_image(values: np.ndarray, like: Tensor) -> Tensor:
    """Return one number for each image, shaped to broadcast over it."""
    return on_device_of(values, like).view(-1, *[1] * (like.ndim - 1))


def on_device_of(values: np.ndarray, like: Tensor) -> Tensor:
    return to_device(torch.from_numpy(values.astype(np.float32)), like.device)


def between(uniforms: np.ndarray, low: float, high: float) -> np.ndarray:
    return low + (high - low) * uniforms


class Cutout(Transform):
    """Fills one box, ceil(side · fraction) per axis and wholly inside."""

    fraction: Annotated[float, Field(gt=0, lt=1)] = 0.25
    value: float = 0.0
    draws: ClassVar[int] = 3

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        sides = np.array(images.shape[2:])
        sizes = np.array([math.ceil(round(side * self.fraction, 6)) for side in sides])
        starts = (uniforms[:, : len(sides)] * (sides - sizes + 1)).astype(int)
        # A box is 1/64 of a volume, so filling each is far cheaper than masking the batch.
        for image, start, end in zip(images, starts.tolist(), (starts + sizes).tolist(), strict=True):
            image[:, *map(slice, start, end)] = self.value
        return images


# Turns one (C, ...) float image, which it may overwrite, into a view.
LoaderTransform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _InOrder:
    """Turns one stored image into a view, in the loader."""

    transforms: tuple[Transform | LoaderTransform, ...]

    def __call__(self, stored: Tensor) -> Tensor:
        view = as_float(stored.clone())
        for transform in self.transforms:
            view = transform.on_one_image(view.contiguous()) if isinstance(transform, Transform) else transform(view)
        return view


@dataclass(frozen=True)
class Augmentation:
    """A recipe's transforms, divided between the loader and the training device.

    Attributes:
        first: Runs on one stored image at a time in the loader, with torch's global generator.
        batched: These follow, on the training device.
    """

    batched: tuple[Transform, ...] = ()
    first: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def in_order(cls, transforms: Sequence[Transform | LoaderTransform]) -> Self:
        """Divide transforms in the recipe's order: all up to the last of the loader's own run in the loader."""
        in_loader: list[Transform | LoaderTransform] = []
        batched: list[Transform] = []
        for transform in transforms:
            if isinstance(transform, Transform):
                batched.append(transform)
            else:
                in_loader += [*batched, transform]
                batched = []
        return cls(tuple(batched), _InOrder(tuple(in_loader)) if in_loader else None)
