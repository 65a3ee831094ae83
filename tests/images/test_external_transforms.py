"""Transforms by import path or as objects: a user's, MONAI's, torchvision's and TorchIO's."""

import pickle
import random
import sys

import numpy as np
import pytest
import torch
from layouts import write_radiographs
from monai import transforms as monai
from support import TINY, same_tensors, small, tiny
from torch.utils.data import DataLoader

import medkdu
from medkdu import InputError
from medkdu.data.cache import prepare
from medkdu.images.modalities import modality_named
from medkdu.plugins import name_of
from medkdu.training.batches import Batches

MONAI_NOISE = monai.RandGaussianNoise(prob=1)
MONAI_CHAIN = monai.Compose([monai.RandGaussianNoise(prob=1), monai.RandAffine(prob=1, rotate_range=0.3)])


def add(image, amount=1.0):
    return image.add_(amount)


def torch_noise(image):
    return image + torch.randn_like(image)


def numpy_noise(image):
    return np.flip(image.numpy() + np.random.normal(size=image.shape), 1)


def python_noise(image):
    return image + random.random()


def monai_noise(image):
    return MONAI_NOISE(image)


def monai_chain(image):
    return MONAI_CHAIN(image)


def unseeded_noise(image):
    return image + np.random.default_rng().random()


def crop_now_and_then(image):
    return image[:, 1:] if torch.rand(1) < 0.2 else image


def forgets_to_return(image):
    image.add_(1)


class DrawsWhenMade:
    def __init__(self):
        self.offset = random.random()

    def __call__(self, image):
        return torch_noise(image) + self.offset


def batches(root, **overrides):
    config = tiny(root, **overrides)
    modality = modality_named(config.modality)
    scans = prepare(modality.load_cohort("data", config), modality, config)
    return Batches(scans, 4, config.seed, 2, modality.augmentation(config))


@pytest.fixture(scope="module")
def radiographs(tmp_path_factory):
    return write_radiographs(tmp_path_factory.mktemp("radiographs"))


def assert_seeded_by_sample_view_and_epoch(make):
    first = make()
    changes = torch.cat([first.draw(epoch, [0, 1]) - first.scans.plain([0, 1])[:, None] for epoch in (0, 1)])
    assert len(changes.flatten(0, 1).flatten(1).round(decimals=3).unique(dim=0)) == 8
    expected = first.draw(1, [0, 1])
    assert type(first[1, [0]][0]) is torch.Tensor
    # Made again, as after a resume, and in another batch, as with another number of processes.
    assert torch.equal(make().draw(1, [5, 1])[1], expected[1])
    assert torch.equal(pickle.loads(pickle.dumps(first)).draw(1, [0, 1]), expected)


@pytest.mark.parametrize(
    "entry",
    [
        {"monai.transforms:RandGaussianNoise": {"prob": 1, "std": 0.5}},
        {"monai.transforms:Rand3DElastic": {"prob": 1, "sigma_range": [1, 2], "magnitude_range": [5, 9]}},
        {"torchio:RandomBiasField": {"coefficients": [0.1, 0.5]}},
        *(f"{__name__}:{name}" for name in ("torch_noise", "numpy_noise", "python_noise", "monai_noise")),
        f"{__name__}:MONAI_CHAIN",
        DrawsWhenMade,
        lambda image: image * torch.rand(1),
    ],
)
def test_volumes_are_seeded_as_by_medkdus_own(clean_root, entry):
    assert_seeded_by_sample_view_and_epoch(lambda: batches(clean_root, augment=[entry]))


@pytest.mark.parametrize(
    "entry",
    [
        {"torchvision.transforms.v2:RandomAffine": {"degrees": 90}},
        {"torchvision.transforms:GaussianBlur": {"kernel_size": 5}},
        {"monai.transforms:RandAdjustContrast": {"prob": 1}},
        "torchio:RandomNoise",
    ],
)
def test_pictures_are_seeded_as_by_medkdus_own(radiographs, entry):
    assert_seeded_by_sample_view_and_epoch(lambda: batches(**small("xray", radiographs), augment=[entry]))


def test_no_global_generator_and_no_object_of_the_users_is_changed(clean_root):
    def state():
        generators = (np.random, monai.Randomizable.R)
        return random.getstate(), [each.get_state()[1].tolist() for each in generators], name_of(MONAI_CHAIN)

    before = state()
    batches(clean_root, augment=[numpy_noise, python_noise, monai_noise, MONAI_CHAIN]).draw(0, [0])
    assert state() == before


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_same_views(radiographs, start):
    augment = ["monai.transforms:RandGaussianNoise", lambda image: image + np.random.rand()]
    source = batches(**small("xray", radiographs), augment=augment)
    keys = [(0, [0, 1]), (0, [2, 3]), (1, [0, 1])]
    workers = 2 if start == "fork" else 1
    loader = DataLoader(source, batch_size=None, sampler=keys, num_workers=workers, multiprocessing_context=start)
    for key, (views, _) in zip(keys, loader, strict=True):
        assert torch.equal(views, source[key][0])


def test_the_recipes_order_holds_and_pictures_come_in_0_to_1(radiographs):
    augment = [{"Cutout": {"value": 5}}, {add: {"amount": 2}}, {"RandomHorizontalFlip": {"p": 1}}]
    source = batches(**small("xray", radiographs), image__mean=0, image__std=1, augment=augment)
    expected = source.scans[0].flip(2) + 2
    for view in source.draw(0, [0])[0]:
        assert (view == 7).sum() == 16
        assert torch.equal(view[view != 7], expected[view != 7])


@pytest.mark.parametrize(
    "augment", [["RandomResizedCrop", add], [{"torchvision.transforms.v2:RandomCrop": {"size": 16}}, "Cutout"], [add]]
)
def test_a_picture_may_be_cut_from_its_cached_size_to_the_recipes(radiographs, augment):
    source = batches(**small("xray", radiographs), image__resize=20, augment=augment)
    assert source.draw(0, [0, 1]).shape == (2, 2, 1, 16, 16)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("monai.transforms:RandGaussianNois", "cannot be imported"),
        ({"monai.transforms:RandGaussianNoise": {"sd": 1}}, "Its arguments: prob, mean, std"),
        ({"monai.transforms:RandGaussianNoised": {"keys": "image"}}, "given one image, as a tensor"),
        ({"monai.transforms:RandZoom": {"prob": 1e-6, "max_zoom": 3, "min_zoom": 2, "keep_size": False}}, "changes"),
        ({"torchio:Pad": {"padding": 1, "p": 1e-6}}, "changes the image's shape"),
        ({add: {"amont": 1}}, "Its arguments: amount"),
        (crop_now_and_then, r"from \(1, 8, 8, 8\) to \(1, 7, 8, 8\)"),
        (forgets_to_return, "returns NoneType"),
        (unseeded_noise, "two views from one seed"),
        (monai_chain, "two views from one seed"),
        ("math:pi", "is a float"),
    ],
)
def test_a_bad_transform_is_refused_before_training(entry, message):
    with pytest.raises(InputError, match=message):
        modality_named("mri").augmentation(tiny(augment=[entry]))


def test_training_with_a_module_in_the_working_folder_is_the_same_with_workers(clean_root, tmp_path, monkeypatch):
    code = "import numpy\n\ndef brighten(image, most):\n    return image + numpy.random.uniform(0, most)\n"
    (tmp_path / "my_views.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    augment = [{"my_views:brighten": {"most": 2}}, {"monai.transforms:RandGaussianNoise": {"prob": 0.5}}]
    keys = {"data.root": clean_root, "augment": augment, "prior.kind": "pca", "eval.targets": "age"}
    runs = [medkdu.pretrain(TINY, f"run{workers}", keys | {"train.workers": workers}, fold=0) for workers in (0, 1)]
    assert same_tensors(*(run / "fits/fold-0/encoder.safetensors" for run in runs))
