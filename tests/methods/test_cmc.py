from itertools import permutations

import nibabel as nib
import numpy as np
import pytest
import torch
from layouts import write_npz
from oracles import SAMPLES, assert_same, score
from PIL import Image
from stripes import write_stripes
from support import command, run_tiny, save, small, tiny
from tiny_training import assert_resumes, set_up, train_method, untrained
from torch import nn

from medkdu import InputError
from medkdu.files import read_tensors
from medkdu.methods import cmc
from medkdu.networks.architectures import conv_stack
from medkdu.seeds import generator, seeded
from medkdu.training.checkpoints import read_log

PICTURES = torch.rand(6, 3, 16, 16, generator=generator(0))


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = write_stripes(tmp_path_factory.mktemp("coloured"), coloured=True)
    return small("natural", root, method="cmc", train__batch_size=64, train__epochs=1)


def built(config):
    with seeded(0):
        parts = cmc.CMC.parts(config, untrained(config))
        return cmc.CMC.build(parts), parts.network


def normalised(pictures, config):
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (config.image.mean, config.image.std))
    return (pictures - mean) / std


def ycbcr(pictures):
    """By the coefficients of JPEG's standard."""
    r, g, b = pictures.unbind(1)
    y = 0.299 * r + 0.587 * g + 0.114 * b
    cb = -0.168736 * r - 0.331264 * g + 0.5 * b
    cr = 0.5 * r - 0.418688 * g - 0.081312 * b
    return torch.stack([y, cb, cr], dim=1)


@pytest.mark.parametrize("views", [2, 3])
def test_the_loss_adds_both_directions_of_every_pair_of_views(views):
    def one_way(anchors, others):
        terms = [score(anchors[i], others[i]) / sum(score(anchors[i], other) for other in others) for i in SAMPLES]
        return -sum(map(torch.log, terms)) / len(terms)

    def oracle(z):
        return sum(one_way(z[:, a], z[:, b]) for a, b in permutations(range(views), 2))

    assert_same(lambda z: cmc.cmc_loss(z, 0.2), oracle, views)


def test_the_views_are_pillows_ycbcr(settings):
    config = tiny(**settings)
    objective, _ = built(config)
    objective.encoder = nn.Identity()
    pixels = (PICTURES[0] * 255).byte()
    found = objective.encode(normalised(pixels[None] / 255, config)[:, None])[0]

    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy()).convert("YCbCr")
    expected = torch.tensor(np.array(picture)).permute(2, 0, 1) / 255 * 2
    centre = {"dim": (1, 2), "keepdim": True}
    torch.testing.assert_close(found - found.mean(**centre), expected - expected.mean(**centre), atol=0.01, rtol=0)


def test_the_split_network_trains_as_two_separate_encoders_of_half_the_width(settings):
    config = tiny(**settings, loss__temperature=0.07, model__options__width=32)
    objective, network = built(config)
    objective.double()
    pictures = PICTURES.double()
    loss = objective.losses(objective.encode(normalised(pictures, config)[:, None]), None)["loss"]
    loss.backward()

    views = 2 * ycbcr(pictures - torch.tensor(config.image.mean).view(3, 1, 1))
    projections, pairs = [], []
    for half, view in enumerate(views.split([1, 2], dim=1)):
        encoder = conv_stack(2, view.shape[1], (16, 32, 64, 128, 128), (2, 2, 2, 2, 1)).double()
        for layer, (own, shared) in enumerate(zip(encoder, network, strict=False)):
            whole = shared.conv.parametrizations.weight.original
            inputs = [slice(1), slice(1, 3)][half] if layer == 0 else half_of(whole.shape[1], half)
            block = half_of(len(whole), half), inputs
            own.conv.weight.data = whole.data[block].clone()
            pairs.append((own.conv.weight, whole.grad[block].clone()))
            whole.grad[block] = 0
        projections.append(objective.heads[half](encoder(view).mean((2, 3))))
    assert not any(p.grad.any() for name, p in network.named_parameters() if name.endswith("original"))

    expected = cmc.cmc_loss(torch.stack(projections, dim=1), 0.07)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for weight, gradient in pairs:
        assert (gradient - weight.grad).norm() < 1e-3 * weight.grad.norm()


def half_of(channels, half):
    return slice(half * channels // 2, (half + 1) * channels // 2)


@pytest.mark.parametrize("encoder", ["convnet", "resnet18", "resnet50"])
def test_the_joined_network_takes_rgb_and_each_half_sees_one_view(settings, encoder):
    config = tiny(**settings, model__encoder=encoder)
    objective, network = built(config)
    images = normalised(PICTURES, config)
    as_trained = objective.eval().encode(images[:, None])
    cmc._join(network, config)
    assert network.state_dict().keys() == untrained(config).state_dict().keys()
    assert (network(images) - as_trained).norm() < 1e-5 * as_trained.norm()

    def change_of_each_half(pictures):
        change = network(normalised(pictures, config)) - as_trained
        return [float(half.detach().norm() / as_trained.detach().norm()) for half in change.chunk(2, dim=1)]

    luma, chroma = change_of_each_half(ycbcr(PICTURES)[:, :1].expand(-1, 3, -1, -1))
    assert luma < 1e-5 < 1e-2 < chroma
    luma, chroma = change_of_each_half(PICTURES + PICTURES[:, :1].roll(1, 0))  # the same light on each channel
    assert chroma < 1e-5 < 1e-2 < luma


def test_it_resumes_in_chunks_with_recomputed_activations(settings, tmp_path, monkeypatch):
    changes = {"train__epochs": 2, "train__batch_size": 16, "train__micro_batch": 8}
    changes |= {"train__checkpointing": True, "train__optimizer": "lars"}
    setup = set_up(**settings | changes)
    assert_resumes(setup._replace(scans=setup.scans.take(np.arange(32))), tmp_path, monkeypatch)


def test_a_run_saves_and_exports_an_ordinary_network(settings, tmp_path):
    changes = {"train__precision": "bf16", "train__micro_batch": "auto", "model__head_layer": 3}
    changes |= {"root": write_npz(tmp_path / "data", 12, 6), "train__batch_size": 6}
    run_tiny(out=tmp_path / "run", **settings | changes)
    weight = read_tensors(tmp_path / "run/model/encoder.safetensors")[0]["encoder.encode_1.conv.weight"]
    assert weight[:4, :2].all()
    assert not weight[:4, 2:].any()
    assert command("export", tmp_path / "run", "--out", tmp_path / "exported") == 0


def test_each_channel_of_a_volume_is_a_view_with_its_own_features(root, tmp_path):
    """Three views, which do not divide the layers' widths."""
    random = np.random.default_rng(0)
    for path in sorted(root.glob("scans/*.nii.gz")):
        volumes = nib.load(path).get_fdata()[..., None] + random.normal(size=(8, 8, 8, 3))
        save(path, volumes.astype(np.float32))
    channels = {"data__volumes": "gm,wm,csf", "image__channels": "gm,wm,csf"}
    setup = set_up(root, method="cmc", prior__kind="none", train__epochs=4, train__micro_batch=6, **channels)
    network = train_method(setup, tmp_path / "cmc").eval()
    losses = [row["loss"] for row in read_log(tmp_path / "cmc")]
    assert losses[-1] < losses[0]

    scans = setup.scans.plain(range(4))
    for channel in range(3):
        changed = scans.clone()
        changed[:, channel] = 0
        change = (network(changed) - network(scans)).split([22, 21, 21], dim=1)
        assert [bool(part.any()) for part in change] == [view == channel for view in range(3)]


def test_grey_pictures_are_refused_before_training(settings, tmp_path):
    setup = set_up(**settings | {"root": write_stripes(tmp_path / "grey")})
    with pytest.raises(InputError, match="64 pictures that were checked are grey"):
        train_method(setup, tmp_path / "cmc")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"modality": "xray"}, "these images have one"),
        ({"modality": "mri"}, "these images have one"),
        ({"model__encoder": "densenet121"}, "cannot do with densenet121"),
        ({"model__weights": "timm/resnet18.a1_in1k"}, "would spoil model.weights"),
        ({"model__head_grid": 2}, "Unset model.head_grid"),
        ({"image__bits": 4}, "Unset image.bits"),
    ],
)
def test_a_recipe_that_cannot_be_split_is_refused(settings, changes, message):
    with pytest.raises(InputError, match=message):
        cmc.CMC.check_recipe(tiny(**settings | changes))
