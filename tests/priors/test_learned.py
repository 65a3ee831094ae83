"""The priors that are learned from the images: PCA, the VAE and the DCGAN."""

import layouts
import numpy as np
import pandas as pd
import pytest
import torch
from prior_stage import QUICK, scored_prior
from sklearn.decomposition import PCA
from support import run_tiny, small, table_of, write_cohort
from tiny_training import prior_values, set_up

from medkdu.networks.autoencoder import VAE
from medkdu.priors.dcgan import DCGAN
from medkdu.priors.vae import VAEObjective
from medkdu.seeds import seeded


def test_principal_components_match_an_exact_pca(clean_root, tmp_path):
    scans = set_up(clean_root).scans
    voxels = np.stack([scans[row].flatten() for row in range(36)])
    expected = PCA(2, svd_solver="full").fit(voxels[12:]).transform(voxels)
    found = scored_prior(clean_root, tmp_path, prior__kind="pca", prior__dim=2).values
    np.testing.assert_allclose(np.abs(found), np.abs(expected), atol=0.02)


@pytest.mark.parametrize("shape", [(8, 8, 8), (13, 17, 10), (31, 29, 3)])
def test_the_vae_objective_is_the_beta_elbo_at_any_shape(shape):
    with seeded(0):
        objective = VAEObjective(VAE(torch.zeros(1, *shape), torch.tensor(1.0), 4), beta=2.0).eval()
        images = torch.rand(3, 1, *shape)
    with seeded(5):
        loss = objective.losses(objective.encode(images[:, None]), None)["loss"]
    mean, log_variance = objective.vae.encode(images)
    posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
    with seeded(5):
        decoded = objective.vae.decoder(posterior.rsample())
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum()
    assert decoded.shape == images.shape
    assert loss.item() == pytest.approx(((decoded - images).square().sum() / 2 + 2 * divergence).item() / 3, rel=1e-5)


def test_the_vae_learns_what_varies_between_scans(clean_root, tmp_path):
    codes = scored_prior(clean_root, tmp_path, prior__epochs=40, prior__lr=3e-3).values[12:]
    log = pd.read_csv(tmp_path / "run/fits/fold-0/vae/metrics.csv")
    assert log["reconstruction"].iloc[-1] < 0.85 * 8**3 / 2
    design, age = np.column_stack([codes, np.ones(24)]), table_of(clean_root)["age"][12:].astype(float)
    assert np.corrcoef(design @ np.linalg.lstsq(design, age)[0], age)[0, 1] > 0.8


def test_a_collapsed_vae_is_a_warning(clean_root, finished, tmp_path):
    healthy = write_cohort(tmp_path / "healthy", {"far": (24, 0)}, prefix="h", seed=1)  # so that one VAE is trained
    keys = {"prior__beta": 1e4, "prior__epochs": 100, "prior__lr": 0.01, "eval__targets": "age", **QUICK}
    results = run_tiny(clean_root, tmp_path / "run", pretrain_data__root=healthy, **keys)
    assert any("collapsed" in warning for warning in results["warnings"])
    assert "collapsed" not in (finished / "results.json").read_text()


def test_each_player_of_the_gan_follows_its_own_loss():
    images = torch.rand(4, 1, 3, 32, 32)
    gan, bce = DCGAN(images[:, 0]), torch.nn.functional.binary_cross_entropy_with_logits
    with seeded(0):
        gan.losses(gan.encode(images), None)["loss"].backward()
    with seeded(0):
        fake, real = (
            gan.discriminate(gan.generator(torch.randn(4, 100, 1, 1)).tanh()),
            gan.discriminate(gan.scaled(images[:, 0])),
        )
    for loss, part in (
        (bce(fake, torch.ones(4)), gan.generator),
        (bce(fake, torch.zeros(4)) + bce(real, torch.ones(4)), gan.body),
    ):
        expected = torch.autograd.grad(loss, list(part.parameters()), retain_graph=True)
        torch.testing.assert_close([p.grad for p in part.parameters()], list(expected))


@pytest.mark.parametrize(("side", "width"), [(32, 256 * 16), (40, 512 * 16)])
def test_the_dcgan_gives_its_last_feature_map(tmp_path, side, width):
    root = layouts.write_npz(tmp_path / "data", 12, 6)
    setup = set_up(**small("natural", root, prior__kind="dcgan", image__shape=side, prior__epochs=6))
    assert prior_values(setup, np.arange(4), tmp_path / "dcgan").shape == (4, width)
    log = pd.read_csv(tmp_path / "dcgan/metrics.csv")
    assert log["discriminator"].iloc[-1] < log["discriminator"].iloc[0]


@pytest.mark.parametrize(("sigma", "message"), [(1e-4, "almost no effect"), (1e5, "nearly merge")])
def test_a_sigma_that_defeats_the_kernel_is_a_warning(clean_root, tmp_path, sigma, message):
    keys = {"prior__kind": "pca", "loss__sigma": sigma, "eval__folds": 2, "eval__targets": "age", **QUICK}
    results = run_tiny(clean_root, tmp_path, **keys)
    assert any(message in warning for warning in results["warnings"])
