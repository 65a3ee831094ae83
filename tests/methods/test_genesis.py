"""Models Genesis's flips and distortions against the rates and sizes of its authors' code."""

import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from support import tiny
from tiny_training import untrained

from medkdu import InputError
from medkdu.methods import genesis
from medkdu.methods.base import Parts
from medkdu.networks.layout import blocks
from medkdu.seeds import seeded


@pytest.fixture(autouse=True)
def random():
    with seeded(0):
        yield np.random.default_rng(0)


def test_the_image_to_restore_is_flipped_like_the_input_and_not_distorted(monkeypatch):
    config, images = tiny(method="genesis"), torch.rand(32, 1, 1, 8, 8, 8)
    objective, inputs = genesis.Genesis(Parts(config, untrained(config))), []
    monkeypatch.setattr(genesis, "distort", lambda images, random: images + 0.5)
    objective.encoder[0].register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    objective.out.register_forward_hook(lambda *_: inputs[0])
    torch.testing.assert_close(objective.encode(images), torch.full((32,), 0.25))
    assert not torch.equal(inputs[0], images[:, 0] + 0.5)


@pytest.mark.parametrize("shape", [(1, 2, 2, 2), (3, 2, 2)])
def test_flips_come_at_the_authors_rates(shape, random):
    image, expected = torch.arange(math.prod(shape)).view(shape), Counter()
    for count, chance in enumerate([0.6, 0.4 * 0.6, 0.4**2 * 0.6, 0.4**3]):
        for axes in product(range(3), repeat=count):
            flipped = image.flip([axis for axis in (1, 2) if axes.count(axis) % 2])
            expected[str(flipped.tolist())] += chance / 3**count
    found = Counter(map(str, genesis.flip(torch.stack([image] * 4000), random).tolist()))
    assert {key: count / 4000 for key, count in found.items()} == pytest.approx(dict(expected), abs=0.02)


def test_each_image_has_its_own_bezier_curve(random):
    image, t = torch.linspace(0, 1, 501)[None, None], np.linspace(0, 1, 100_000)
    controls, inverted = random.random((20, 2, 2)), np.arange(20) % 2 == 1
    found = genesis.through_curves(torch.stack([image] * 20), controls, inverted)
    for view, two_points, falls in zip(found, controls, inverted, strict=True):
        points = np.array([[0, 0], *two_points, [1, 1]])
        x, y = sum(math.comb(3, k) * np.outer(point, t**k * (1 - t) ** (3 - k)) for k, point in enumerate(points))
        np.testing.assert_allclose(view, np.interp(image, x, y[::-1] if falls else y), atol=2e-3)


def test_each_distortion_comes_at_the_authors_rate(monkeypatch, random):
    counts = Counter()

    def count_images(name, flags_at=None):
        change = getattr(genesis, name)

        def counted(*given, **options):
            counts[name] += len(given[flags_at or 0])
            if flags_at:
                counts[f"{name}, the other way"] += given[flags_at].sum()
            return change(*given, **options)

        monkeypatch.setattr(genesis, name, counted)

    count_images("shuffle_locally")
    count_images("through_curves", flags_at=2)
    count_images("painting_masks", flags_at=1)
    image = 3 * torch.randn(1, 20, 20)
    views = genesis.distort(torch.stack([image] * 2000), random)
    rates = {"shuffle_locally": 0.5, "through_curves": 0.9, "painting_masks": 0.9}
    rates |= {"through_curves, the other way": 0.45, "painting_masks, the other way": 0.18}
    assert {name: count / 2000 for name, count in counts.items()} == pytest.approx(rates, abs=0.03)
    assert image.min() - 1e-5 <= views.min() < views.max() <= image.max() + 1e-5


def test_shuffling_moves_pixels_as_far_as_one_window_after_another_does(random):
    sides = np.array([64, 64, 32])
    places = np.arange(sides.prod()).reshape(sides)
    expected = places.copy()
    for _ in range(10_000):
        size = random.integers(1, sides // 10 + 1)
        start = random.integers(0, sides - size + 1)
        window = tuple(map(slice, start, start + size))
        expected[window] = random.permutation(places[window].ravel()).reshape(size)

    def distances(sources):
        """For each axis, the share of pixels that came from 0, 1, 2, ... pixels away."""
        moves = np.abs(np.array(np.unravel_index(sources, sides)) - np.indices(sides))
        return np.concatenate([np.bincount(axis.ravel()) / axis.size for axis in moves])

    first, second = genesis.shuffle_locally(torch.from_numpy(np.stack([places[None]] * 2)), random)[:, 0].numpy()
    assert (first != second).mean() > 0.5
    for found in (first, second):
        np.testing.assert_allclose(distances(found), distances(expected), atol=0.01)


def test_painted_boxes_have_the_authors_sizes_and_keep_off_the_edge(monkeypatch, random):
    def boxes(sides):
        """Return 1,000 masks of what is painted in, and 1,000 of what is kept while the rest is painted."""
        masks = genesis.painting_masks(sides, np.arange(2000) < 1000, random, torch.device("cpu"))
        return masks[:1000], ~masks[1000:]

    inpainted, kept = boxes((42, 42))
    for masks in (inpainted, kept):
        assert masks.any(0).any(0).nonzero().flatten().tolist() == list(range(3, 39))
    assert inpainted.flatten(1).any(1).float().mean() == pytest.approx(0.95, abs=0.02)
    assert kept.flatten(1).any(1).all()
    monkeypatch.setattr(genesis, "_MOST_BOXES", 1)
    inpainted, kept = boxes((42,))
    assert set(inpainted.sum(1).tolist()) == {0, *range(7, 15)}
    assert set(kept.sum(1).tolist()) == set(range(18, 25))


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 9), (1, 4, 5, 6)])
def test_tiny_and_blank_images_are_distorted_too(shape, random):
    for images in (torch.rand(30, *shape), torch.zeros(30, *shape)):
        assert genesis.distort(images, random).isfinite().all()


def test_checkpointing_covers_the_decoder():
    config = tiny(method="genesis")
    objective = genesis.Genesis(Parts(config, untrained(config)))
    assert set(objective.blocks) < set(blocks(objective))


def test_an_encoder_whose_inner_maps_are_unknown_is_refused():
    with pytest.raises(InputError, match="method=genesis reads the encoder's inner feature maps"):
        genesis.GENESIS.check_recipe(tiny(method="genesis", model__encoder="torch.nn:Identity"))
