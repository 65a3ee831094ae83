"""A U-Net on the encoder restores a distorted image. Zhou et al., "Models Genesis", 2021.

The flips and distortions have the rates and sizes of its authors' code, and take a batch (n, C, ...). What is drawn for
each image comes from `random` on the host. What is drawn for each pixel comes from torch's generator on the images'
device, so the host does little and never waits.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import interpolate

from medkdu.data.augmentation import on_device_of, on_rows
from medkdu.devices import to_device
from medkdu.methods.base import Method, Parts
from medkdu.networks.encoders import encoder_of, feature_maps, require_inner_maps
from medkdu.networks.layout import Layout, child_names, declare
from medkdu.recipe.schema import Config
from medkdu.training.objectives import Objective

_FLIP_RATE = 0.4
_MOST_FLIPS = 3
_SHUFFLE_RATE = 0.5
_CURVE_RATE = 0.9
_INVERSION_RATE = 0.5  # of the curves
_PAINTING_RATE = 0.9
_INPAINTING_RATE = 0.2  # of the paintings
_FURTHER_BOX_RATE = 0.95
_MOST_BOXES = 5
_BOX_MARGIN = 3
_MOST_WINDOWS = 10_000
_CURVE_STEPS = 1024


class Genesis(Objective):
    """Adds a decoder to the encoder. `encode` gives each sample's mean squared error."""

    separable = True

    def __init__(self, parts: Parts) -> None:
        from monai.networks.blocks import Convolution

        super().__init__()
        self.encoder = encoder_of(parts.network)
        channels, *sides = parts.config.input_shape
        with torch.no_grad():
            maps = feature_maps(self.encoder.eval(), torch.zeros(1, channels, *sides))
        deepest, *skips = [feature_map.shape[1] for feature_map in reversed(maps)]
        self.blocks = nn.ModuleList()
        width = deepest
        for level, skip in zip(reversed(range(len(skips))), skips, strict=True):
            inputs = width + skip
            width = min(128, 16 * 2**level)
            self.blocks.append(Convolution(len(sides), inputs, width, act="relu", norm="batch", bias=False))
        declare(self.blocks, Layout(blocks=child_names(self.blocks)))  # so that `train.checkpointing` covers them
        self.out = Convolution(len(sides), width, channels, conv_only=True)

    def encode(self, views: Tensor) -> Tensor:
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        images = flip(views[:, 0].clone(), random)
        distorted = distort(images, random)
        *skips, restored = feature_maps(self.encoder, distorted)
        for block, skip in zip(self.blocks, reversed(skips), strict=True):
            upsampled = interpolate(restored, skip.shape[2:])
            restored = block(torch.cat([upsampled, skip], dim=1))
        restored = self.out(interpolate(restored, images.shape[2:]))
        return (restored.float() - images).square().flatten(1).mean(1)

    def losses(self, rows: Tensor, guidance: Tensor | None) -> dict[str, Tensor]:
        return {"loss": rows.mean()}


def _check(config: Config) -> None:
    require_inner_maps(config.model, "method=genesis")


GENESIS = Method(
    "genesis", "the Models Genesis encoder", Genesis, least_views=1, views=1, augmented=False, check=_check, revision=2
)


def flip(images: Tensor, random: Generator) -> Tensor:
    """Flip each image up to three times, in place. The image to restore shares these flips.

    The authors draw each one's axis from the channels and the first two sides. Their images have one channel, so a
    third of the flips do nothing, and the last side of a volume is never flipped.
    """
    happens = _run_of_successes(random, len(images), _MOST_FLIPS, _FLIP_RATE)
    axes = random.integers(1, 4, happens.shape)
    for axis in (2, 3):
        is_odd = (happens & (axes == axis)).sum(1) % 2 == 1
        images = on_rows(images, is_odd, partial(torch.flip, dims=[axis]))
    return images


def distort(images: Tensor, random: Generator) -> Tensor:
    """Apply the paper's four distortions, which work on each image scaled to 0..1."""
    each_image = tuple(range(1, images.ndim))
    low = images.amin(each_image, keepdim=True)
    span = (images.amax(each_image, keepdim=True) - low).clamp_min(1e-6)
    unit = (images - low).div_(span)
    for rate, change in (
        (_SHUFFLE_RATE, shuffle_locally),
        (_CURVE_RATE, _through_random_curves),
        (_PAINTING_RATE, paint),
    ):
        unit = on_rows(unit, random.random(len(images)) < rate, partial(change, random=random))
    return unit.mul_(span).add_(low)


def shuffle_locally(images: Tensor, random: Generator) -> Tensor:
    """Give each pixel in a random window, of up to a tenth of each side, the value of a random one in that window.

    Values come from the original image, and a later window is written over the earlier ones.
    """
    sides = images.shape[2:]
    starts, sizes = _random_windows(len(images), sides, random)
    window = _last_window(starts, sizes, sides, images.device)
    is_covered = window >= 0
    window.clamp_min_(0)

    source = torch.zeros_like(window)
    for side, start, size in zip(sides, _flat(starts, images.device), _flat(sizes, images.device), strict=True):
        offset = torch.rand(window.shape, device=images.device).mul_(size.take(window)).long()
        source.mul_(side).add_(offset).add_(start.take(window))
    pixels = images.flatten(2)
    moved = pixels.gather(2, source[:, None].expand_as(pixels))
    return torch.where(is_covered[:, None], moved, pixels).view_as(images)


def _random_windows(images: int, sides: Sequence[int], random: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the windows' starts and sizes, each (axes, images, windows).

    The authors' 10,000 windows cover their 64×64×32 crops about twice. An image that fewer cover twice gets fewer.
    """
    whole = np.reshape(sides, (-1, 1, 1))
    longest = np.maximum(1, whole // 10)
    count = min(_MOST_WINDOWS, math.ceil(2 * whole.prod() / ((1 + longest) / 2).prod()))
    sizes = random.integers(1, longest + 1, (len(sides), images, count))
    return random.integers(0, whole - sizes + 1), sizes


def _last_window(starts: np.ndarray, sizes: np.ndarray, sides: Sequence[int], device: torch.device) -> Tensor:
    """Return (images, pixels): the number of the last window that holds each pixel, over all images, or -1.

    Windows of one size cover the same offsets from their corners, but sizes are many. So each window is taken apart
    into its lines along the last axis, and those are written one position at a time.
    """
    images = starts.shape[1]
    pixels = math.prod(sides)
    corners = np.ravel_multi_index(tuple(starts), sides) + pixels * np.arange(images)[:, None]
    lines = sizes[:-1].prod(0).ravel()
    window = torch.repeat_interleave(to_device(torch.from_numpy(lines), device), output_size=int(lines.sum()))

    def of_each_line(values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values.ravel()), device).take(window)

    number = torch.arange(len(window), device=device) - of_each_line(lines.cumsum() - lines)
    first_pixel = of_each_line(corners)
    for axis in range(len(sides) - 1):
        size = of_each_line(sizes[axis])
        first_pixel += number % size * math.prod(sides[axis + 1 :])
        number //= size

    last = torch.full((images * pixels,), -1, device=device)
    last_offset = of_each_line(sizes[-1] - 1)
    for offset in range(int(sizes[-1].max())):  # a shorter line has its last pixel written again
        last.scatter_reduce_(0, last_offset.clamp_max(offset).add_(first_pixel), window, "amax")
    return last.view(images, pixels)


def _flat(by_axis: np.ndarray, device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(by_axis.reshape(len(by_axis), -1)), device)


def _through_random_curves(images: Tensor, random: Generator) -> Tensor:
    inverted = random.random(len(images)) < _INVERSION_RATE
    return through_curves(images, random.random((len(images), 2, 2)), inverted)


def through_curves(images: Tensor, controls: np.ndarray, inverted: np.ndarray) -> Tensor:
    """Map 0..1 by cubic Bézier curves from (0, 0) to (1, 1). `controls` (n, 2, 2) are each one's two control points.

    Such a curve always rises. Where `inverted`, the order of its outputs is reversed, so that it falls from 1 to 0.
    """
    t = np.linspace(0, 1, _CURVE_STEPS + 1)
    bernstein = np.stack([3 * (1 - t) ** 2 * t, 3 * (1 - t) * t**2])
    tables = []
    for (x, y), falls in zip(controls.mT @ bernstein + t**3, inverted, strict=True):
        tables.append(np.interp(t, x, y[::-1] if falls else y))
    table = on_device_of(np.array(tables), images)

    position = images.flatten(1) * _CURVE_STEPS
    left = position.long().clamp_(0, _CURVE_STEPS - 1)
    values = torch.lerp(table.gather(1, left), table[:, 1:].gather(1, left), position.sub_(left))
    return values.view_as(images)


def paint(images: Tensor, random: Generator) -> Tensor:
    """Put noise inside a few small boxes, or everywhere outside a few large ones."""
    inpainted = random.random(len(images)) < _INPAINTING_RATE
    painted = painting_masks(images.shape[2:], inpainted, random, images.device)
    return torch.where(painted[:, None], torch.rand_like(images), images)


def painting_masks(sides: Sequence[int], inpainted: np.ndarray, random: Generator, device: torch.device) -> Tensor:
    """Return (n, ...) masks. Boxes keep a margin to the image's edges, as far as there is room for one.

    Where `inpainted`, a mask is true inside up to five boxes of a sixth to a third of each side. Elsewhere it is true
    outside one to five boxes of three to four sevenths.
    """
    count = len(inpainted)
    is_used = _run_of_successes(random, count, _MOST_BOXES, _FURTHER_BOX_RATE)
    one_more = np.column_stack([np.ones(count, bool), is_used[:, :-1]])
    is_used = np.where(inpainted[:, None], is_used, one_more)

    along_axes = []
    for side in sides:
        small = random.integers(side // 6, side // 3 + 1, is_used.shape)
        large = side - random.integers(3 * side // 7, 4 * side // 7 + 1, is_used.shape)
        size = np.where(inpainted[:, None], small, large) * is_used
        margin = np.minimum(_BOX_MARGIN, (side - size) // 2)
        start = random.integers(margin, side - size - margin + 1)
        from_start = np.arange(side) - start[..., None]
        along_axes.append((from_start >= 0) & (from_start < size[..., None]))

    # Each box has one bit, so a pixel is inside some box where the axes have a bit in common.
    bits = torch.full((count,), 2**_MOST_BOXES - 1, dtype=torch.uint8, device=device)
    for axis, inside in enumerate(along_axes):
        packed = np.packbits(inside, axis=1, bitorder="little").reshape(count, *[1] * axis, -1)
        bits = bits[..., None] & to_device(torch.from_numpy(packed), device)
    wanted = to_device(torch.from_numpy(inpainted), device).view(count, *[1] * len(sides))
    return bits.bool() == wanted


def _run_of_successes(random: Generator, rows: int, most: int, rate: float) -> np.ndarray:
    """Return (rows, most), true in each row up to its first failure."""
    return np.logical_and.accumulate(random.random((rows, most)) < rate, axis=1)
