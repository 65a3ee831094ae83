"""Each baseline's loss against an oracle, and each method against an untrained encoder."""

import math
import os
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
import torchvision
from stripes import write_stripes
from support import build_tiny, small, stored_fit, tiny, trained_network, untrained_embedding

from medkdu.evaluation.sources import fit_on
from medkdu.losses import contrastive
from medkdu.methods import METHODS
from medkdu.methods.parts import Parts
from medkdu.networks.encoders import ENCODERS, build_encoder, feature_maps
from medkdu.networks.from_recipe import random_network
from medkdu.networks.layout import Layout, declare
from medkdu.priors.dcgan import DCGAN
from medkdu.recipe.sections.training import Model
from medkdu.runs.folder import RunFolder
from medkdu.seeds import generator, seeded
from medkdu.study.pretraining import solve_kernel
from medkdu.training.checkpoints import read_log
from medkdu.training.stepper import Stepper

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it asks its makers' server for the newest version

Z, KEYS = torch.randn(2, 7, 4, 5, dtype=torch.float64, generator=generator(0))
PRIOR = torch.randn(7, 3, dtype=torch.float64, generator=generator(1))
QUEUE = torch.nn.functional.normalize(torch.randn(16, 5, dtype=torch.float64, generator=generator(2)), dim=1)
SAMPLES = range(7)


def assert_same(ours, oracle, views=2):
    """In value and in gradient."""
    z = Z[:, :views].clone().requires_grad_()
    found, expected = ours(z), oracle(z)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, z), torch.autograd.grad(expected, z))


def objective_of(method, sigma=1.0, **settings):
    """As a recipe builds it, around a network that does nothing."""
    config = tiny(method=method, **{"loss__temperature": 0.2, **settings})
    network = torch.nn.Identity()
    declare(network, Layout(width=5))
    return METHODS[method].build(METHODS[method].parts(config, network, sigma))


def loss_of(method, sigma=1.0, **settings):
    """On embeddings that have passed the head."""
    objective = objective_of(method, sigma, **settings)
    return lambda z: objective.loss(z, PRIOR)


def score(a, b, temperature=0.2):
    return torch.exp(torch.cosine_similarity(a, b, dim=0) / temperature)


def mean_over_pairs_of_views(two_view_loss, z):
    """`two_view_loss` takes the numbers of the two."""
    pairs = list(combinations(range(z.shape[1]), 2))
    return sum(two_view_loss(first, second) for first, second in pairs) / len(pairs)


def test_simclr_byol_and_moco_v2_are_lightlys():
    from lightly.loss import NegativeCosineSimilarity, NTXentLoss

    keys, cosine = KEYS[:, :2], NegativeCosineSimilarity()
    assert_same(loss_of("simclr"), lambda z: NTXentLoss(0.2)(z[:, 0], z[:, 1]))
    assert_same(
        lambda z: contrastive.byol(z, keys),
        lambda z: (2 + 2 * cosine(z[:, 0], keys[:, 1])) + (2 + 2 * cosine(z[:, 1], keys[:, 0])),
    )

    def moco(query, key):
        loss = NTXentLoss(0.2, (16, 5))
        loss.memory_bank.bank = QUEUE.clone()
        return loss(query, key)

    assert_same(
        lambda z: contrastive.moco_v2(z, keys, QUEUE, 0.2),
        lambda z: (moco(z[:, 0], keys[:, 1]) + moco(z[:, 1], keys[:, 0])) / 2,
    )


@pytest.mark.parametrize("views", [2, 3])
def test_simclr_is_its_papers_mean(views):
    def oracle(z):
        everything, terms = list(product(SAMPLES, range(views))), []
        for anchor in everything:
            total = sum(score(z[anchor], z[other]) for other in everything if other != anchor)
            positives = [other for other in everything if other != anchor and other[0] == anchor[0]]
            terms += [-torch.log(score(z[anchor], z[other]) / total) for other in positives]
        return sum(terms) / len(terms)

    assert_same(loss_of("simclr"), oracle, views)


@pytest.mark.parametrize("views", [2, 3])
def test_byol_adds_both_directions(views):
    def one_way(predicted, target):
        return sum((a / a.norm() - b / b.norm()).square().sum() for a, b in zip(predicted, target, strict=True)) / 7

    def oracle(z):
        return mean_over_pairs_of_views(lambda a, b: one_way(z[:, a], KEYS[:, b]) + one_way(z[:, b], KEYS[:, a]), z)

    assert_same(lambda z: contrastive.byol(z, KEYS[:, :views]), oracle, views)


@pytest.mark.parametrize("views", [2, 3])
def test_moco_v2_takes_its_negatives_from_the_queue(views):
    def one_way(q, k):
        totals = [score(q[i], k[i]) + sum(score(q[i], old) for old in QUEUE) for i in SAMPLES]
        return -sum(torch.log(score(q[i], k[i]) / totals[i]) for i in SAMPLES) / 7

    def oracle(z):
        return mean_over_pairs_of_views(lambda a, b: one_way(z[:, a], KEYS[:, b]) + one_way(z[:, b], KEYS[:, a]), z) / 2

    assert_same(lambda z: contrastive.moco_v2(z, KEYS[:, :views], QUEUE, 0.2), oracle, views)


@pytest.mark.parametrize("views", [2, 3])
def test_moco_v3_is_its_papers_algorithm(views):
    def one_way(q, k):
        return 2 * 0.2 * sum(-torch.log(score(q[i], k[i]) / sum(score(q[i], x) for x in k)) for i in SAMPLES) / 7

    def oracle(z):
        return mean_over_pairs_of_views(lambda a, b: one_way(z[:, a], KEYS[:, b]) + one_way(z[:, b], KEYS[:, a]), z)

    assert_same(lambda z: contrastive.moco_v3(z, KEYS[:, :views], 0.2), oracle, views)


def rbf(i, j, sigma):
    return math.exp(-(PRIOR[i] - PRIOR[j]).square().sum() / (2 * sigma**2))


@pytest.mark.parametrize("views", [2, 3])
@pytest.mark.parametrize("sigma", [0.01, 0.7, 1.5])
def test_y_aware_normalises_each_column_and_divides_by_the_samples(views, sigma):
    def oracle(z):
        everything, loss = list(product(SAMPLES, range(views))), 0
        for anchor, positive in permutations(everything, 2):
            column = sum(rbf(other[0], positive[0], sigma) for other in everything if other != positive)
            total = sum(score(z[anchor], z[other]) for other in everything if other != anchor)
            loss -= rbf(anchor[0], positive[0], sigma) / column * torch.log(score(z[anchor], z[positive]) / total)
        return loss / 7 * (2 / views)

    assert_same(loss_of("yaware", sigma), oracle, views)


def test_y_awares_sigma_gives_a_sample_its_share_of_its_own_column():
    kernel = solve_kernel(tiny(method="yaware", loss__share=0.4).loss, [PRIOR], by_rows=True)
    shares = [1 / sum(rbf(i, j, kernel["sigma"]) for i in SAMPLES) for j in SAMPLES]
    assert (np.mean(shares), kernel["share"]) == pytest.approx((0.4, 0.4), abs=1e-3)


@pytest.mark.parametrize("views", [2, 3])
@pytest.mark.parametrize("temperature", [0.07, 0.5])
@pytest.mark.parametrize("sigma", [0.01, 0.3, 1.5])  # no sample has a positive, some have one, and all have
def test_cclk_is_its_authors_cl_infonce(views, temperature, sigma):
    kernel = np.array([[rbf(i, j, sigma) for j in SAMPLES] for i in SAMPLES])
    weights = np.linalg.inv(kernel + 0.01 * np.eye(7)) @ kernel

    def one_way(x, y):
        loss = 0
        for i in SAMPLES:
            positive, negative = torch.zeros((), dtype=x.dtype), score(x[i], y[i], temperature)
            for j in set(SAMPLES) - {i}:
                both_views = score(x[i], y[j], temperature) + score(x[i], x[j], temperature)
                negative = negative + both_views
                if weights[j, i] >= 1e-6:
                    positive = positive + weights[j, i] * both_views
            positive = positive.clamp_min(1e-7)
            loss -= torch.log(positive / (positive + negative))
        return loss / 7

    def oracle(z):
        return mean_over_pairs_of_views(lambda a, b: one_way(z[:, a], z[:, b]) + one_way(z[:, b], z[:, a]), z) / 2

    assert_same(loss_of("cclk", sigma, loss__ridge=0.01, loss__temperature=temperature), oracle, views)


@pytest.mark.parametrize("sigma", [0.01, 1.5])
def test_cclk_stays_finite_in_float32_at_a_low_temperature(sigma):
    z = Z.float().requires_grad_()
    loss = loss_of("cclk", sigma, loss__temperature=0.005)(z)
    assert loss.isfinite()
    assert torch.autograd.grad(loss, z)[0].isfinite().all()


def built(method, **parts):
    config = tiny(method=method, loss__momentum=0.9, loss__queue=10)
    return METHODS[method].build(Parts(config, random_network(config), **parts))


def test_the_supervised_loss_skips_unknown_labels():
    objective, rows = built("supervised", classes=(3, 0)), torch.randn(4, 256)
    labels = torch.tensor([[2, 0.5], [math.nan, -1], [0, math.nan], [1, 0]])
    classes = torch.nn.functional.cross_entropy(
        objective.heads[0](rows), torch.tensor([2, -100, 0, 1]), reduction="sum"
    )
    amounts = (objective.heads[1](rows)[:, 0] - labels[:, 1]).square().nansum() / 2
    torch.testing.assert_close(objective.losses(rows, labels)["loss"], (classes + amounts) / 8)


def test_the_slow_network_follows_and_the_queue_takes_the_newest_keys():
    objective = built("mocov2")
    before, queue = objective.slow_encoder[0].conv.weight.clone(), objective.queue.clone()
    rows = objective.encode(torch.randn(4, 2, 1, 8, 8, 8))
    objective.losses(rows, None)["loss"].backward()
    keys = torch.nn.functional.normalize(objective.slow_head(rows[:, 1, 1]))
    objective.encoder[0].conv.weight.data += 1
    objective.after_step(0.5)
    torch.testing.assert_close(objective.slow_encoder[0].conv.weight, before + 0.1)
    torch.testing.assert_close(objective.queue, torch.cat([keys, queue[:6]]))
    assert all(p.grad is None for p in objective.slow_encoder.parameters())


def test_each_player_of_the_gan_follows_its_own_loss():
    images = torch.rand(4, 1, 3, 32, 32)
    gan, bce = DCGAN(images[:, 0]), torch.nn.functional.binary_cross_entropy_with_logits
    with seeded(0):
        gan.losses(gan.encode(images), None)["loss"].backward()
    with seeded(0):
        fake, real = gan.judge(gan.generator(torch.randn(4, 100, 1, 1)).tanh()), gan.judge(gan.scaled(images[:, 0]))
    for loss, part in (
        (bce(fake, torch.ones(4)), gan.generator),
        (bce(fake, torch.zeros(4)) + bce(real, torch.ones(4)), gan.body),
    ):
        expected = torch.autograd.grad(loss, list(part.parameters()), retain_graph=True)
        torch.testing.assert_close([p.grad for p in part.parameters()], list(expected))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_the_resnets_are_torchvisions(name):
    theirs, images = getattr(torchvision.models, name)().eval(), torch.rand(2, 3, 64, 64)
    theirs.fc = torch.nn.Identity()
    ours = build_encoder(Model(encoder=name), (3, 64, 64)).eval()
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(images), theirs(images))
    assert (
        feature_maps(build_encoder(Model(encoder=name, stem="small"), (3, 32, 32)), images[..., :32, :32])[0].shape[2]
        == 32
    )


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("axes", [2, 3])
def test_the_last_feature_map_pools_to_the_encoders_output(name, axes):
    images = torch.rand(1, 1, *[32] * axes)
    encoder = build_encoder(Model(encoder=name), images.shape[1:]).eval()
    torch.testing.assert_close(feature_maps(encoder, images)[-1].flatten(2).mean(2), encoder(images))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns(tmp_path, method):
    """The loss falls, and a probe on 32 labels does better than on the untrained encoder."""
    options = {
        "method": method,
        "train__epochs": 50 if method in ("byol", "genesis") else 15,
        "train__batch_size": 32,
        "train__lr": 2e-3,
        "prior__dim": 8,
    }
    options |= {"loss__temperature": 0.2, "loss__queue": 64, "loss__momentum": 0.9, "loss__share": 0.7}
    options |= {
        "augment": [{"RandomResizedCrop": {"scale": [0.3, 1]}}, {"ColorJitter": {"brightness": 0.8, "p": 1}}],
        "model__head_hidden": 64,
        "model__head_out": 32,
    }
    stripes = write_stripes(tmp_path / "data", coloured=method == "cmc")
    plan, run = build_tiny(**small("natural", stripes, **options)), RunFolder(tmp_path)
    target, tested = plan.data.targets[0], plan.data.design.tested

    def accuracy(features):
        values = features.rows(plan.data.cohort.ids)
        probe = fit_on(plan.data.split(0).only(np.arange(384) >= 352), target, values)
        return (probe.predict(values[tested]).argmax(1) == target.values[tested]).mean()

    trained, untrained = accuracy(stored_fit(plan, run.path).embedding()), accuracy(untrained_embedding(plan, run.path))
    losses = [row["loss"] for row in read_log(next(tmp_path.glob("fits/train/*/metrics.csv")).parent)]
    assert losses[-1] < losses[1]
    # A VAE's code is nearly linear in the image, and so cannot tell a direction. test_priors shows what it learns.
    assert trained > untrained + 0.05 or method == "vae"


def assert_resumes(plan, tmp_path, monkeypatch):
    """Stopped in its second epoch and started again, a training in chunks gives the encoder of one left alone."""
    take_step = Stepper.__call__

    def stop_at_step_4(stepper, state, *batch):
        if state.step == 4:
            raise KeyboardInterrupt
        take_step(stepper, state, *batch)

    def trained(name):
        return trained_network(plan, tmp_path / name).state_dict()

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "__call__", stop_at_step_4)
        with pytest.raises(KeyboardInterrupt):
            trained("stopped")
    assert list(tmp_path.glob("stopped/**/checkpoint.safetensors"))
    torch.testing.assert_close(trained("stopped"), trained("whole"), rtol=0, atol=0)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "cmc"])  # test_cmc.py has it, in colour
def test_every_method_resumes(clean_root, tmp_path, monkeypatch, method):
    settings = {"prior__kind": "pca", "train__batch_size": 8, "train__micro_batch": 4, "loss__queue": 12}
    assert_resumes(build_tiny(clean_root, method=method, **settings), tmp_path, monkeypatch)
