"""Batched transforms of volumes, for the ways in which two scans of one brain differ."""

from typing import ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from medkdu.data.augmentation import Probability, Transform, between, per_image

_AXES = (1, 2, 3, 4)


class Mirror(Transform):
    """Swaps left and right."""

    p: Probability = 0.5

    def apply(self, images: Tensor, u: np.ndarray) -> Tensor:
        return images.flip(2)


class Shift(Transform):
    """Moves by up to `voxels` whole voxels along each axis. What leaves one side comes in at the other."""

    voxels: NonNegativeInt = 2
    draws: ClassVar[int] = 3

    def apply(self, images: Tensor, u: np.ndarray) -> Tensor:
        steps = (u[:, :3] * (2 * self.voxels + 1)).astype(int) - self.voxels
        return torch.stack([image.roll(own, (1, 2, 3)) for image, own in zip(images, steps.tolist(), strict=True)])


class Contrast(Transform):
    """Raises the height above the minimum to a power of exp(±`log_gamma`) at most, keeping the mean and spread."""

    log_gamma: NonNegativeFloat = 0.3
    draws: ClassVar[int] = 1

    def apply(self, images: Tensor, u: np.ndarray) -> Tensor:
        spread, mean = torch.std_mean(images, _AXES, keepdim=True)
        power = per_image(np.exp(between(u[:, 0], -self.log_gamma, self.log_gamma)), images)
        images = images.sub_(images.amin(_AXES, keepdim=True)).clamp_min_(1e-12).log_().mul_(power).exp_()
        new_spread, new_mean = torch.std_mean(images, _AXES, keepdim=True)
        return images.sub_(new_mean).mul_(spread / new_spread).add_(mean)
