"""The batched transforms against torchvision's."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from support import tiny
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

from medkdu import InputError
from medkdu.images.picture_transforms import (
    ColorJitter,
    RandomGrayscale,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRotation,
    augmentation,
)
from medkdu.seeds import generator, id_keys, seeded, uniforms

IMAGES = torch.rand(24, 3, 20, 28, generator=generator(0))


def draws(transform, count=24):
    return uniforms(id_keys(range(count)), transform.draws + 1, "test")


def assert_each(transform, one, images=IMAGES):
    u = draws(transform)
    expected = torch.stack([one(x, own) if own[-1] < transform.p else x for x, own in zip(images, u, strict=True)])
    torch.testing.assert_close(transform(images.clone(), u), expected, atol=1e-4, rtol=0)


def test_draws_are_uniform_and_independent():
    u = np.hstack([uniforms(id_keys(range(20000)), 4, 0, view) for view in range(2)])
    assert np.abs(np.corrcoef(u.T) - np.eye(8)).max() < 0.03
    assert np.abs(np.sort(u, axis=0) - np.linspace(0, 1, 20000)[:, None]).max() < 0.015


@pytest.mark.parametrize("size", [(8, 8), (20, 28), (100, 120), (130, 140)])
def test_crops(size):
    crop = RandomResizedCrop(size=size)
    assert_each(
        crop, lambda x, u: functional.resized_crop(x, *crop.boxes(np.array([20, 28]), u[None])[0].tolist(), size)
    )


@pytest.mark.parametrize("sides", [(32, 32), (10, 90)])
def test_crops_are_drawn_as_torchvision_draws_them(sides):
    crop, theirs = RandomResizedCrop(size=(8, 8)), v2.RandomResizedCrop(8)
    with seeded(0):
        expected = np.array([list(theirs.make_params([torch.zeros(1, *sides)]).values()) for _ in range(3000)])
    assert ks_2samp(crop.boxes(np.array(sides), draws(crop, 3000)), expected).pvalue.min() > 1e-3


def test_flips_and_grey():
    assert_each(RandomHorizontalFlip(), lambda x, _: functional.horizontal_flip(x))
    assert_each(RandomGrayscale(), lambda x, _: functional.rgb_to_grayscale(x, 3))


def test_rotations():
    assert_each(RandomRotation(), lambda x, u: functional.rotate(x, 90 * u[0] - 45, InterpolationMode.BILINEAR))


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_jitter(channels):
    changes = (
        functional.adjust_brightness,
        functional.adjust_contrast,
        functional.adjust_saturation,
        functional.adjust_hue,
    )

    def one(image, u):
        for at in u[4:8].argsort():
            image = changes[at](image, 0.2 + 1.6 * u[at] if at < 3 else u[at] - 0.5)
        return image

    assert_each(ColorJitter(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.5), one, IMAGES[:, :channels])


def test_the_three_levels_and_bad_names():
    def names(augment):
        found = augmentation(tiny(modality="natural", image__spacing=1.5, augment=augment)).batched
        return [type(transform).__name__ for transform in found]

    assert names("all") == [*names("no-color"), "ColorJitter", "RandomGrayscale"]
    assert names("no-colour") == ["RandomResizedCrop", *names("no-colour-no-crop")]
    for augment, message in (
        ("ColorJiter", 'mean "ColorJitter"'),
        ([{"RandomRotation": {"degree": 5}}], 'mean "degrees"'),
    ):
        with pytest.raises(InputError, match=message):
            names(augment)
