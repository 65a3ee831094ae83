"""Augments batches of volumes, in the ways in which two scans of one brain differ.

All channels of a view get the same draws, so they stay aligned. A recipe can also name TorchIO's transforms.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn.functional import interpolate

from medkdu.data.augmentation import Augmentation, Cutout, Probability, Transform, between, on_device_of, per_image
from medkdu.errors import InputError, did_you_mean
from medkdu.images.external_transforms import ExternalTransform, imported_transform, torchio_transform
from medkdu.plugins import is_own
from medkdu.recipe.fields import validate
from medkdu.recipe.schema import Config

_SPATIAL_AXES = (2, 3, 4)


class Mirror(Transform):
    """Swaps left and right."""

    p: Probability = 0.5

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        return images.flip(2)


class Shift(Transform):
    """Moves by up to `voxels` whole voxels along each axis. What leaves one side comes in at the other."""

    voxels: NonNegativeInt = 2
    draws: ClassVar[int] = 3

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        steps = (uniforms[:, :3] * (2 * self.voxels + 1)).astype(int) - self.voxels
        return torch.stack([image.roll(step, (1, 2, 3)) for image, step in zip(images, steps.tolist(), strict=True)])


class Crop(Transform):
    """Cuts a random box of the grid's own proportions and at least `scale` of its volume, and enlarges it."""

    scale: Annotated[float, Field(gt=0, le=1)] = 0.75
    draws: ClassVar[int] = 4

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        sides = np.array(images.shape[2:])
        sizes = np.rint(sides * np.cbrt(between(uniforms[:, 3:4], self.scale, 1))).clip(1).astype(int)
        starts = (uniforms[:, :3] * (sides - sizes + 1)).astype(int)
        views = []
        for image, start, end in zip(images, starts.tolist(), (starts + sizes).tolist(), strict=True):
            box = image[None, :, *map(slice, start, end)]
            views.append(interpolate(box, images.shape[2:], mode="trilinear"))
        return torch.cat(views)


class Contrast(Transform):
    """Raises the height above the minimum to a power of exp(±`log_gamma`) at most, keeping the mean and spread."""

    log_gamma: NonNegativeFloat = 0.3
    draws: ClassVar[int] = 1

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        power = per_image(np.exp(between(uniforms[:, 0], -self.log_gamma, self.log_gamma)), images)
        return _keeping_level(images, lambda heights: heights.clamp_min_(1e-12).log_().mul_(power).exp_())


class Shading(Transform):
    """A bias field. The height above the minimum is scaled by exp of a smooth field, keeping the mean and spread."""

    log_gain: NonNegativeFloat = 0.2
    draws: ClassVar[int] = 27

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        field = on_device_of(between(uniforms[:, :27], -self.log_gain, self.log_gain), images).view(-1, 1, 3, 3, 3)
        for side in images.shape[2:]:  # linear interpolation, one axis at a time
            tents = 1 - np.abs(np.linspace(0, 2, side) - np.arange(3)[:, None])
            field = torch.tensordot(field, on_device_of(tents.clip(0), images), ([2], [0]))
        return _keeping_level(images, lambda heights: heights.mul_(field.exp_()))


class Blur(Transform):
    """Moves each voxel toward or away from its two neighbours' mean by up to `amount`, on each axis by itself."""

    amount: Probability = 0.25
    draws: ClassVar[int] = 3

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        for axis in range(3):
            neighbours = images.roll(1, axis + 2).add_(images.roll(-1, axis + 2)).div_(2)
            images = images.lerp_(neighbours, per_image(between(uniforms[:, axis], -self.amount, self.amount), images))
        return images


def _keeping_level(images: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `change` to each channel's heights above its minimum, and restore that channel's mean and spread."""
    spread, mean = _moments(images)
    images = change(images.sub_(images.amin(_SPATIAL_AXES, keepdim=True)))
    new_spread, new_mean = _moments(images)
    return images.sub_(new_mean).mul_(spread / new_spread).add_(mean)


def _moments(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the standard deviation and the mean of each channel."""
    mean = images.mean(_SPATIAL_AXES, keepdim=True)
    return (images - mean).square_().mean(_SPATIAL_AXES, keepdim=True).sqrt_(), mean


_BATCHED = (Cutout, Mirror, Shift, Crop, Contrast, Shading, Blur)


def augmentation(config: Config) -> Augmentation:
    """Build the transforms that an MRI recipe lists under `augment`."""
    image = config.image
    shape = (config.colours, *image.shape)
    batched = {kind.__name__.casefold(): kind for kind in _BATCHED}
    transforms: list[Transform | ExternalTransform] = []
    for entry in config.augment:
        ((name, options),) = entry.items()
        if is_own(name):
            transforms.append(imported_transform(name, options, shape, image.shape, image.spacing))
        elif name.casefold() in batched:
            transforms.append(validate(batched[name.casefold()], options, f"augment: {name}"))
        else:
            transforms.append(torchio_transform(_torchio_class(name), options, shape, image.spacing))
    return Augmentation.in_order(transforms)


def _torchio_class(name: str) -> type:
    import torchio as tio

    known = {key: kind for key, kind in vars(tio).items() if inspect.isclass(kind) and issubclass(kind, tio.Transform)}
    for key, kind in known.items():
        if key.casefold() == name.casefold():
            return kind
    ours = [kind.__name__ for kind in _BATCHED]
    raise InputError(
        f'augment: "{name}" is neither {", ".join(ours)} nor a TorchIO transform.{did_you_mean(name, [*known, *ours])} '
        "Any other is named as package.module:name."
    )
