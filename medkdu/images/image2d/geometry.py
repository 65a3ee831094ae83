"""Crops, flips and rotations of a batch, with torchvision's names, arguments and distributions."""

from typing import Annotated, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from medkdu.data.augmentation import Probability, Transform, between, on_device_of

_ATTEMPTS = 10


class RandomResizedCrop(Transform):
    """`size` is the recipe's image.shape."""

    size: tuple[int, int]
    scale: tuple[Annotated[float, Field(gt=0, le=1)], Annotated[float, Field(gt=0, le=1)]] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    draws: ClassVar[int] = 2 * _ATTEMPTS + 2

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        if self.scale[0] > self.scale[1] or self.ratio[0] > self.ratio[1]:
            raise ValueError("give scale and ratio as [least, most].")
        return self

    def __call__(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        sides = np.array(images.shape[2:])
        boxes = self.boxes(sides, uniforms)
        boxes[uniforms[:, -1] >= self.p] = [*(sides - self.size) // 2, *self.size]
        return resized_crops(images, boxes, self.size)

    def boxes(self, sides: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """(n, 4): top, left, height and width. The first of ten attempts that fits, or else the middle."""
        area = sides.prod() * between(uniforms[:, :_ATTEMPTS], *self.scale)
        aspect = np.exp(between(uniforms[:, _ATTEMPTS : 2 * _ATTEMPTS], *np.log(self.ratio)))
        tried = np.sqrt(np.stack([area / aspect, area * aspect], axis=2)).round()
        fits = ((tried > 0) & (tried <= sides)).all(2)
        nearest = np.clip(sides[1] / sides[0], *self.ratio)
        middle = np.minimum(sides, np.round([sides[1] / nearest, sides[0] * nearest])).clip(1)
        has_fit = fits.any(1, keepdims=True)
        sizes = np.where(has_fit, tried[np.arange(len(uniforms)), fits.argmax(1)], middle)
        random_starts = uniforms[:, 2 * _ATTEMPTS : self.draws] * (sides - sizes + 1)
        starts = np.where(has_fit, random_starts, (sides - sizes) / 2)
        return np.hstack([starts, sizes]).astype(int)


def resized_crops(images: Tensor, boxes: np.ndarray, size: tuple[int, int]) -> Tensor:
    """Antialiased bilinear resizing is a matrix on each axis. On a CPU, large images are faster one at a time."""
    if images.is_cpu and min(size) > 128:
        views = []
        for image, (top, left, height, width) in zip(images, boxes.tolist(), strict=True):
            crop = image[None, :, top : top + height, left : left + width]
            shrinks = height > size[0] or width > size[1]
            views.append(interpolate(crop, size, mode="bilinear", antialias=shrinks))
        return torch.cat(views)
    height, width = images.shape[2:]
    by_axis = on_device_of(np.stack([boxes[:, ::2], boxes[:, 1::2]]), images)
    if height == width and size[0] == size[1]:  # half as many launches on a GPU
        down, across = _weights(by_axis.flatten(0, 1), height, size[0]).chunk(2)
    else:
        down = _weights(by_axis[0], height, size[0])
        across = _weights(by_axis[1], width, size[1])
    return down[:, None] @ (images.flatten(1, 2) @ across.mT).unflatten(1, images.shape[1:3])


def _weights(spans: Tensor, side: int, size: int) -> Tensor:
    """Return (n, size, side) weights for (n, 2) starts and lengths: a triangle on each output pixel, inside the box."""
    start, length = spans[:, :, None, None].unbind(1)
    scale = length / size
    sources = torch.arange(0.5, side, device=spans.device) - start
    centres = torch.arange(0.5, size, device=spans.device)[:, None] * scale
    sources.masked_fill_((sources < 0) | (sources > length), torch.inf)
    # Its height does not matter, since the weights are scaled to add up to 1.
    weights = (scale.clamp_min(1) - (centres - sources).abs_()).clamp_min_(0)
    return weights.div_(weights.sum(2, keepdim=True))


class RandomHorizontalFlip(Transform):
    p: Probability = 0.5

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        return images.flip(3)


class RandomVerticalFlip(Transform):
    p: Probability = 0.5

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        return images.flip(2)


class RandomRotation(Transform):
    """Bilinear, by up to `degrees` either way, with black corners."""

    degrees: Annotated[float, Field(ge=0, le=180)] = 45.0
    draws: ClassVar[int] = 1

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        angles = np.radians(between(uniforms[:, 0], -self.degrees, self.degrees))
        height, width = images.shape[2:]
        cos = np.cos(angles)
        sin = np.sin(angles)
        # The pixels' centres, from -1 to 1.
        x = (2 * np.arange(width) + 1) / width - 1
        y = (2 * np.arange(height) + 1) / height - 1
        along = on_device_of(np.stack([np.outer(cos, x), np.outer(sin * width / height, x)], axis=2), images)
        down = on_device_of(np.stack([np.outer(-sin * height / width, y), np.outer(cos, y)], axis=2), images)
        # As complex numbers, the sum runs along whole rows and not over pairs.
        grid = torch.view_as_complex(along)[:, None] + torch.view_as_complex(down)[:, :, None]
        return grid_sample(images, torch.view_as_real(grid), align_corners=False)
