"""What every method must do: learn, resume, and train a network that is not medkdu's."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from stripes import write_stripes
from support import small
from tiny_training import SMALL_ENCODER, SMALL_VIT, assert_resumes, set_up, train_method, untrained

from medkdu.losses.kernels import solve_sigma
from medkdu.methods import METHODS
from medkdu.priors.pca import PCAPrior
from medkdu.training.checkpoints import read_log
from medkdu.training.embedding import embed

CROP = {"RandomResizedCrop": {"scale": [0.3, 1]}}
LEARNING = {
    "model__options__width": 32,
    "augment": [CROP, {"ColorJitter": {"brightness": 0.8, "p": 1}}],
    "train__epochs": 15,
    "train__batch_size": 32,
    "train__lr": 2e-3,
    "prior__dim": 8,
    "loss__temperature": 0.2,
    "loss__queue": 64,
    "loss__momentum": 0.9,
    "model__head_hidden": 64,
    "model__head_out": 32,
}
# Method -> how its recipe and its stripes differ from the others'.
DIFFERENCES = {
    # Brightness dominates the features of its random target network. With no negatives to push it further, BYOL
    # collapses onto that, and so does lightly's. So its pictures all have one brightness.
    "byol": ({"augment": [CROP], "train__epochs": 20}, {"brightness": (0.5, 0.5)}),
    # Each picture's colour view has a hue and a sign of its own, and it takes some 30 epochs to see past them.
    "cmc": ({"train__epochs": 50}, {"coloured": True}),
    "genesis": ({"train__epochs": 50}, {}),
}


def accuracies_and_losses(name, folder, seed=0):
    """Train on 256 stripes. Return the accuracy of a probe on 32 labels before and after, and each epoch's loss."""
    keys, stripes = DIFFERENCES.get(name, ({}, {}))
    root = write_stripes(folder / "data", **stripes)
    config, scans, modality, augmentation = set_up(**small("natural", root, method=name, seed=seed, **LEARNING | keys))
    train, test = (scans.take(np.flatnonzero(scans.cohort.samples["split"] == part)) for part in ("train", "test"))
    labels = np.arange(len(train)) % 4

    method = METHODS[name]
    guidance = torch.tensor(labels[:, None]) if method.needs_labels else None
    sigma = 1.0
    if method.needs_prior:
        guidance = torch.from_numpy(PCAPrior(config, [scans.cohort]).fit(train, folder, modality)(train))
        sigma = solve_sigma(guidance.split(32), "rbf", 0.7, None, method.kernel_by_rows)
    parts = method.parts(config, untrained(config), sigma, classes=(4,))
    trained = method.train(parts, method.batches(train, config, augmentation), guidance, folder / name)

    def accuracy(network):
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
        probe.fit(embed(network, train, config.train, "")[-32:], labels[-32:])
        return probe.score(embed(network, test, config.train, ""), labels[: len(test)])

    return accuracy(untrained(config)), accuracy(trained), [row["loss"] for row in read_log(folder / name)]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns(tmp_path, method):
    before, after, losses = accuracies_and_losses(method, tmp_path)
    assert losses[-1] < losses[1]
    # A VAE's code is nearly linear in the image, and so cannot tell a direction. tests/priors shows what it learns.
    assert after > before + 0.05 or method == "vae"


@pytest.mark.parametrize("method", [name for name in METHODS if name != "cmc"])  # test_cmc.py has it, in colour
def test_every_method_resumes(clean_root, tmp_path, monkeypatch, method):
    keys = {"train__batch_size": 8, "train__micro_batch": 4, "loss__queue": 12}
    setup = set_up(clean_root, method=method, **keys, **SMALL_ENCODER)
    assert_resumes(setup._replace(scans=setup.scans.take(np.arange(16))), tmp_path, monkeypatch)


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("genesis", "vae", "cmc")])
def test_every_method_trains_a_vit_in_chunks_and_with_checkpointing(clean_root, tmp_path, method):
    keys = {"train__epochs": 1, "train__micro_batch": 4, "train__checkpointing": True}
    setup = set_up(clean_root, method=method, model__encoder="monai/ViT", model__options=SMALL_VIT, **keys)
    trained = train_method(setup._replace(scans=setup.scans.take(np.arange(12))), tmp_path)
    name = "network.patch_embedding.patch_embeddings.weight"
    assert not torch.equal(trained.get_parameter(name), untrained(setup.config).get_parameter(name))
