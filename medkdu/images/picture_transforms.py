"""Augments batches of 2D images in 0..1, with torchvision's names, arguments and distributions.

Unlike torchvision's, each transform draws for every image by itself, and still works on the whole batch at once.
"""

from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from medkdu.data.augmentation import Augmentation, Cutout, Probability, Transform, between, on_device_of, per_image
from medkdu.devices import to_device
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.images.external_transforms import ExternalTransform, imported_transform
from medkdu.plugins import is_own
from medkdu.recipe.fields import validate
from medkdu.recipe.schema import Config

_CROP_ATTEMPTS = 10
# torchvision's weights, which differ from `pictures.LUMA` in the fourth digit.
_LUMA = (0.2989, 0.587, 0.114)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


class RandomResizedCrop(Transform):
    """Cuts out a random box, and resizes it to `size`, which is the recipe's image.shape."""

    size: tuple[int, int]
    scale: tuple[Annotated[float, Field(gt=0, le=1)], Annotated[float, Field(gt=0, le=1)]] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    draws: ClassVar[int] = 2 * _CROP_ATTEMPTS + 2

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        if self.scale[0] > self.scale[1] or self.ratio[0] > self.ratio[1]:
            raise ValueError("give scale and ratio as [least, most].")
        return self

    def __call__(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        sides = np.array(images.shape[2:])
        boxes = self.boxes(sides, uniforms)
        boxes[uniforms[:, -1] >= self.p] = [*(sides - self.size) // 2, *self.size]
        return _resized_crops(images, boxes, self.size)

    def boxes(self, sides: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Return (n, 4) tops, lefts, heights and widths: the first of ten attempts that fits, or else the middle."""
        area = sides.prod() * between(uniforms[:, :_CROP_ATTEMPTS], *self.scale)
        aspect = np.exp(between(uniforms[:, _CROP_ATTEMPTS : 2 * _CROP_ATTEMPTS], *np.log(self.ratio)))
        tried = np.sqrt(np.stack([area / aspect, area * aspect], axis=2)).round()
        fits = ((tried > 0) & (tried <= sides)).all(2)
        nearest = np.clip(sides[1] / sides[0], *self.ratio)
        middle = np.minimum(sides, np.round([sides[1] / nearest, sides[0] * nearest])).clip(1)
        has_fit = fits.any(1, keepdims=True)
        sizes = np.where(has_fit, tried[np.arange(len(uniforms)), fits.argmax(1)], middle)
        random_starts = uniforms[:, 2 * _CROP_ATTEMPTS : self.draws] * (sides - sizes + 1)
        starts = np.where(has_fit, random_starts, (sides - sizes) / 2)
        return np.hstack([starts, sizes]).astype(int)


def _resized_crops(images: Tensor, boxes: np.ndarray, size: tuple[int, int]) -> Tensor:
    """Resize each image's box, bilinearly and antialiased.

    That is one matrix product on each axis. On a CPU, large images are faster one at a time.
    """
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
    """Rotates bilinearly by up to `degrees` either way, and leaves the corners black."""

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


class ColorJitter(Transform):
    """Changes brightness, contrast, saturation and hue, in a random order. The defaults are SimCLR's for CIFAR."""

    brightness: NonNegativeFloat = 0.4
    contrast: NonNegativeFloat = 0.4
    saturation: NonNegativeFloat = 0.4
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    p: Probability = 0.8
    draws: ClassVar[int] = 8

    def __call__(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        """Jitter the chosen images, sorted by how early their change of hue comes.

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
    """Turn each image's hue by `amount`, as a share of a whole turn."""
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


class RandomGrayscale(Transform):
    p: Probability = 0.2

    def apply(self, images: Tensor, uniforms: np.ndarray) -> Tensor:
        if images.shape[1] == 1:
            return images.contiguous()
        red, green, blue = images.split(1, dim=1)
        grey = (_LUMA[0] * red).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])
        return grey.expand_as(images).contiguous()


_KINDS = (
    RandomResizedCrop,
    RandomHorizontalFlip,
    RandomVerticalFlip,
    RandomRotation,
    ColorJitter,
    RandomGrayscale,
    Cutout,
)
# A name stands for transforms, each with the arguments that it starts from. A stored recipe holds only the name,
# so what a name stands for must never change.
_Steps = list[tuple[type[Transform], dict[str, Any]]]
_FLIP: _Steps = [(RandomHorizontalFlip, {})]
_CROP_AND_FLIP: _Steps = [(RandomResizedCrop, {}), *_FLIP]
_STRONG_JITTER = {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2}
_NAMED: dict[str, _Steps] = {
    **{kind.__name__: [(kind, {})] for kind in _KINDS},
    "all": [*_CROP_AND_FLIP, (ColorJitter, {}), (RandomGrayscale, {})],
    # The three levels of the paper's Table 3. Its authors' code has this jitter for every data set.
    "all-strong": [*_CROP_AND_FLIP, (ColorJitter, _STRONG_JITTER), (RandomGrayscale, {})],
    "no-colour": _CROP_AND_FLIP,
    "no-colour-no-crop": _FLIP,
}


def augmentation(config: Config) -> Augmentation:
    """Build the transforms that a recipe for radiographs or photographs lists under `augment`."""
    # The shape of the image that the next transform is given.
    shape = (config.colours, *config.image.stored)
    transforms: list[Transform | ExternalTransform] = []
    for entry in config.augment:
        ((name, options),) = entry.items()
        if is_own(name):
            external = imported_transform(name, options, shape, config.image.shape)
            transforms.append(external)
            shape = external.shape
            continue
        for kind, preset in _named(name, options):
            arguments = preset | options
            if kind is RandomResizedCrop:
                arguments["size"] = config.image.shape
                shape = (config.colours, *config.image.shape)
            transforms.append(validate(kind, arguments, f"augment: {name}"))
    return Augmentation.in_order(transforms)


def _named(name: str, options: dict[str, Any]) -> _Steps:
    known = {_any_spelling(key): steps for key, steps in _NAMED.items()}
    if _any_spelling(name) not in known:
        raise InputError(
            f'augment: "{name}" is unknown.{did_you_mean(name, _NAMED)} Choose from: {listing(_NAMED, 20)}. '
            "Any other is named as package.module:name."
        )
    if "size" in options:
        raise InputError(f"augment: {name} takes its size from image.shape. Remove that argument.")
    return known[_any_spelling(name)]


def _any_spelling(name: str) -> str:
    return name.casefold().replace("colour", "color")
