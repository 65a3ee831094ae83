"""A cohort with its prepared images, which stay on disk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, avg_pool3d

from medkdu.data.cohort import Cohort
from medkdu.devices import to_device
from medkdu.recipe.data_keys import Image
from medkdu.seeds import id_keys, uniforms

_Rows = Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Scans:
    """A cohort with its prepared images. Indexing gives one image as the encoder takes it.

    Attributes:
        files, offsets: Where each image lies in the cache. All have one `shape` and `dtype`.
        digests: What each image holds.
        facts: The `Facts` of each.
    """

    cohort: Cohort
    files: np.ndarray
    offsets: np.ndarray
    digests: np.ndarray
    shape: tuple[int, ...]
    dtype: str
    image: Image
    facts: np.ndarray

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> Tensor:
        return self.plain([row])[0]

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @cached_property
    def keys(self) -> np.ndarray:
        return id_keys(self.cohort.ids)

    def take(self, rows: np.ndarray) -> "Scans":
        return replace(
            self,
            cohort=self.cohort.take(rows),
            files=self.files[rows],
            offsets=self.offsets[rows],
            digests=self.digests[rows],
            facts=self.facts[rows],
        )

    def without_bits(self) -> "Scans":
        return replace(self, image=self.image.model_copy(update={"bits": 0}))

    def mapped(self, row: int) -> np.ndarray:
        return np.memmap(self.files[row], self.dtype, "r", int(self.offsets[row]), self.shape)

    def stored(self, rows: _Rows) -> Tensor:
        """Return the images as cached. They are read and not mapped, so that memory does not grow as they are seen."""
        batch = np.empty((len(rows), *self.shape), self.dtype)
        for image, row in zip(batch, rows, strict=True):
            with Path.open(self.files[row], "rb") as file:
                file.seek(self.offsets[row])
                if file.readinto(image.data) != image.nbytes:
                    raise OSError(f"{self.files[row]} was cut short. Run the command again.")
        return torch.from_numpy(batch)

    def plain(self, rows: _Rows, device: torch.device | None = None) -> Tensor:
        """Return the images as the encoder takes them, without augmentation."""
        return self.finish(as_float(self.stored(rows).to(device)), rows)

    def coarse(self, most: int) -> np.ndarray:
        """Return every image averaged down to about `most` values, without its bits or the repeats of its grey."""
        scans = self.without_bits()
        channels = self.shape[0]

        def averaged(rows: _Rows) -> np.ndarray:
            return pooled(scans.plain(rows)[:, :channels], most)

        step = max(1, 2**22 // math.prod(self.shape))
        values = np.empty((len(self), averaged([0]).shape[1]), np.float32)
        for start in range(0, len(self), step):
            values[start : start + step] = averaged(range(start, min(start + step, len(self))))
        return values

    def sample(self, most: int) -> "Scans":
        """Return at most so many scans, chosen by their ids alone."""
        return self.take(np.sort(self.keys.argsort()[:most]))

    def bits(self, rows: _Rows) -> np.ndarray:
        """Return the RandBits, (n, bits) of 0 or 1, which are the same for an id in every view, epoch and run."""
        return (uniforms(self.keys[rows], self.image.bits, "bits") < 0.5).astype(np.float32)

    def finish(self, images: Tensor, rows: _Rows) -> Tensor:
        """Do what follows augmentation and is never changed by it: crop, normalise and add the bits."""
        images = model_input(images, self.image)
        if self.image.bits:
            bits = to_device(torch.from_numpy(self.bits(rows)), images.device)
            images = torch.cat([images, bits[:, :, None, None].expand(-1, -1, *self.image.shape)], dim=1)
        return images


def pooled(images: Tensor, most: int) -> np.ndarray:
    return block_means(images, most).numpy()


def block_means(images: Tensor, most: int) -> Tensor:
    """Average (n, C, ...) images over blocks, and flatten each to about `most` values at most."""
    factor = math.ceil((math.prod(images.shape[1:]) / most) ** (1 / (images.ndim - 2)) - 1e-9)
    pool = avg_pool3d if images.ndim == 5 else avg_pool2d
    return pool(images, factor, ceil_mode=True).flatten(1)


class BlockMeans(nn.Module):
    """`block_means` as a layer, of all channels or of the first few."""

    def __init__(self, most: int, channels: int | None = None) -> None:
        super().__init__()
        self.most = most
        self.channels = channels

    def forward(self, images: Tensor) -> Tensor:
        return block_means(images[:, : self.channels], self.most)


def as_float(stored: Tensor) -> Tensor:
    return stored.float().div_(255) if stored.dtype == torch.uint8 else stored


def model_input(images: Tensor, image: Image) -> Tensor:
    """Return the centre of each image at the recipe's shape. Pictures are normalised.

    A grey picture comes out with three channels if the mean or the standard deviation has three values.
    """
    for axis, side in enumerate(image.shape, start=2):
        images = images.narrow(axis, (images.shape[axis] - side) // 2, side)
    if not image.mean:
        return images
    moments = np.array(np.broadcast_arrays(image.mean, image.std), np.float32)
    mean, std = to_device(torch.from_numpy(moments[:, :, None, None]), images.device)
    return (images - mean).div_(std)
