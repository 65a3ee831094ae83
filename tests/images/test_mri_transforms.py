"""The batched transforms of volumes, and TorchIO's by name."""

import numpy as np
import pytest
import torch
import torchio as tio
from support import tiny

from medkdu import InputError
from medkdu.data.augmentation import Cutout
from medkdu.images.mri.transforms import augmentation
from medkdu.seeds import seeded


def test_cutout_is_one_whole_box_that_reaches_every_place():
    starts = set()
    with seeded(0):
        for _ in range(200):
            where = (Cutout().on_one_image(torch.ones(1, 9, 12, 5))[0] == 0).nonzero()
            assert len(where) == 3 * 3 * 2
            assert (where.amax(0) - where.amin(0) + 1).tolist() == [3, 3, 2]
            starts |= set(enumerate(where.amin(0).tolist()))
    assert starts == {(axis, start) for axis, count in enumerate((7, 10, 4)) for start in range(count)}


def test_cutout_composes_with_torchio_and_spares_the_input():
    image = torch.ones(1, 8, 8, 8)
    view = augmentation(tiny(augment=[{"Cutout": {"fraction": 0.5, "value": -1}}, "RandomFlip"])).first(image)
    assert (view == -1).sum() == 64
    assert image.min() == 1


def test_named_transforms_run_in_order_with_their_arguments():
    image = torch.rand(1, 8, 8, 8) + 1
    steps = [{"RandomFlip": {"axes": ["LR"], "flip_probability": 1}}, {"cutout": {"fraction": 0.5}}]
    steps = [{"Cutout": {"value": 7}}, *steps]
    drawn = augmentation(tiny(augment=steps))
    assert (drawn.first(image) == 7).sum() == 8
    view = drawn.batched[0](drawn.first(image)[None], np.full((1, 4), 0.5))[0]
    assert (view == 0).sum() == 64
    assert torch.equal(view[view % 7 != 0], image.flip(1)[view % 7 != 0])


def test_distances_are_in_millimetres():
    shift = {"RandomAffine": {"scales": 0, "degrees": 0, "translation": [0, 0, 0, 0, 4, 4]}}
    image = torch.zeros(1, 8, 8, 8)
    image[0, 3, 3, 3] = 1
    view = augmentation(tiny(augment=[shift])).first(image)
    assert (view > 0.5).nonzero().tolist() == [[0, 3, 3, 5]]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("RandomFlop", 'Did you mean "RandomFlip"'),
        ({"RandomNoise": {"sd": 1}}, "Its arguments: mean, std"),
        ({"Cutout": {"fraction": 2}}, "less than 1"),
        ({"Pad": {"padding": 1, "p": 0.01}}, "changes the image's shape"),
    ],
)
def test_a_bad_transform_is_refused_at_once(step, message):
    with pytest.raises(InputError, match=message):
        augmentation(tiny(augment=[step]))


def test_mirror_shift_and_contrast_are_torchios_at_the_same_draw():
    image = torch.zeros(1, 9, 9, 9)
    image[0, 2:7, 2:7, 2:7] = torch.rand(5, 5, 5)
    u = np.array([[0.0, 0.5, 0.99, 0.0]])
    mirror, shift, contrast = (
        x(image[None].clone(), u)[0] for x in augmentation(tiny(augment="Mirror,Shift,Contrast")).batched
    )
    assert torch.equal(mirror, tio.Flip("LR")(image))
    torch.testing.assert_close(shift, tio.Crop((2, 0, 0, 0, 0, 2))(tio.Pad((0, 2, 0, 0, 2, 0))(image)))
    powered = tio.RandomGamma((-0.3, -0.3))(image)
    torch.testing.assert_close(contrast, (powered - powered.mean()) / powered.std() * image.std() + image.mean())
