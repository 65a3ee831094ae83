"""Colour distortion of a batch in 0..1, with torchvision's names, arguments and distributions."""

from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from medkdu.data.augmentation import Probability, Transform, between, on_device_of, per_image
from medkdu.devices import to_device

_LUMA = (0.2989, 0.587, 0.114)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


def grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return (_LUMA[0] * red).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def _linear_changes(changes: np.ndarray, amounts: np.ndarray, channels: int) -> np.ndarray:
    """Return two matrices (..., 2, C, C) for each change: one for a pixel's colour, and one for the image's mean.

    Brightness, contrast and saturation all blend a pixel with something: black, the mean grey, or its own grey.
    """
    to_grey = np.tile(_LUMA, (3, 1)) if channels == 3 else np.ones((1, 1))
    amounts = amounts[..., None, None]
    changes = changes[..., None, None]
    of_pixel = amounts * np.eye(channels) + (changes == _SATURATION) * (1 - amounts) * to_grey
    of_mean = (changes == _CONTRAST) * (1 - amounts) * to_grey
    return np.stack([of_pixel, of_mean], axis=-3)


def _blend(pixels: Tensor, matrices: Tensor) -> None:
    """Apply one of `_linear_changes` to each of (n, C, pixels), in place."""
    of_pixel, of_mean = matrices.unbind(1)
    offsets = torch.bmm(of_mean, pixels.mean(2, keepdim=True))
    torch.clamp(torch.baddbmm(offsets, of_pixel, pixels), 0, 1, out=pixels)


def _hue(images: Tensor, amount: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    top = red.maximum(green).maximum(blue)
    chroma = top - red.minimum(green).minimum(blue)
    # Hue is measured in sixths of a turn from red. As it moves away, the brighter of green and blue rises to
    # the top, then red falls, then the dimmer rises. So its size is the sum of those, and its sign which is brighter.
    bottom = top - chroma
    hue = (green + blue).sub_(red).add_(top).sub_(bottom, alpha=2).div_(chroma.clamp_min(1e-12)).copysign_(green - blue)
    primaries = torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)
    away = (hue + (6 * amount - primaries)).div_(6)
    away = away.sub_(away.round()).abs_().mul_(6)
    return torch.addcmul(top, chroma, away.sub_(1).clamp_(0, 1), value=-1)


class ColorJitter(Transform):
    """The four changes come in an order of their own for each image. The defaults are SimCLR's for CIFAR."""

    brightness: NonNegativeFloat = 0.4
    contrast: NonNegativeFloat = 0.4
    saturation: NonNegativeFloat = 0.4
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    p: Probability = 0.8
    draws: ClassVar[int] = 8

    def __call__(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        """The images that change are taken in the order of their hue's turn.

        Those with a blend before the hue, or after it, then lie side by side, and one product serves them all.
        """
        chosen = np.flatnonzero(uniforms[:, -1] < self.p)
        if not len(chosen):
            return images
        orders = uniforms[:, 4:8].argsort(1)
        rows = chosen[orders[chosen].argmax(1).argsort()]
        on_device = to_device(torch.from_numpy(rows), images.device)
        changed = self._jitter(images.index_select(0, on_device), orders[rows], self._amounts(uniforms[rows]))
        return images.index_copy_(0, on_device, changed)

    def _amounts(self, uniforms: np.ndarray) -> np.ndarray:
        ranges = [(max(0, 1 - most), 1 + most) for most in (self.brightness, self.contrast, self.saturation)]
        ranges.append((-self.hue, self.hue))
        return np.column_stack([between(uniforms[:, change], *ends) for change, ends in enumerate(ranges)])

    def _jitter(self, images: Tensor, orders: np.ndarray, amounts: np.ndarray) -> Tensor:
        blends = orders[orders != _HUE].reshape(-1, 3)
        matrices = _linear_changes(blends, np.take_along_axis(amounts, blends, 1), images.shape[1])
        of_each_blend = on_device_of(matrices, images).unbind(1)
        # From each of these images on, the first, second or third blend comes before the hue.
        starts = np.searchsorted(orders.argmax(1), [1, 2, 3]).tolist()

        pixels = images.flatten(2)
        for start, blend in zip(starts, of_each_blend, strict=True):
            _blend(pixels[start:], blend[start:])
        pixels = _hue(pixels.view(images.shape), per_image(amounts[:, _HUE], images)).flatten(2)
        for start, blend in zip(starts, of_each_blend, strict=True):
            _blend(pixels[:start], blend[:start])
        return pixels.view(images.shape)


class RandomGrayscale(Transform):
    p: Probability = 0.2

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        return grey(images).expand_as(images).contiguous()
