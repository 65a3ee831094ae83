"""The routes that a large cohort takes, with their limits lowered, give the models that a small one's do."""

import numpy as np
import pytest
import torch
from pretend_gpu import pretending
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from medkdu.evaluation import linear_models, nonlinear_probes, probes
from medkdu.study import voxels

COUNT = 240
SITES = np.repeat(list("abcdef"), COUNT // 6)
SUBJECTS = np.arange(COUNT).astype(str)


def cohort(width, classes):
    random = np.random.default_rng(0)
    features = 3 + random.normal(size=(COUNT, 5)) @ random.normal(size=(5, width)) + random.normal(size=(COUNT, width))
    features[:, -1] = 7
    features[1] = features[0]
    signal = features[:, :20].mean(1) + 0.2 * random.normal(size=COUNT)
    edges = np.quantile(signal, np.arange(1, classes) / max(1, classes))
    return features, np.digitize(signal, edges).astype(float) if classes else signal


def fitted(features, truth, classes):
    return probes.fit_probe(features, truth, classes, SITES[: len(truth)], SUBJECTS[: len(truth)], standardise=False)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_cholesky_and_leading_axes_give_the_probe_on_every_voxel(monkeypatch, classes):
    features, truth = cohort(300, classes)
    train = SITES != "f"
    expected = fitted(features[train], truth[train], classes)
    monkeypatch.setattr(linear_models, "WIDE", 50)
    coordinates = linear_models.coordinates(features @ features.T, train)
    found = fitted(coordinates[train], truth[train], classes)
    assert (coordinates.dtype, found.penalty) == (np.float32, expected.penalty)
    np.testing.assert_allclose(found.predict(coordinates[~train]), expected.predict(features[~train]), atol=0.02)

    amounts = linear_models.as_sums_of_scans(features @ features.T, train, found.weight)
    centred = features - features[train].mean(0)
    np.testing.assert_allclose(
        centred[~train] @ centred[train].T @ amounts, coordinates[~train] @ found.weight.T, atol=0.01
    )


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_probe_that_streams_is_the_same_and_reads_only_blocks(monkeypatch, classes):
    features, truth = cohort(30, classes)
    expected = fitted(features, truth, classes)
    monkeypatch.setattr(linear_models, "LARGE", 10)
    monkeypatch.setattr(linear_models, "_MOST_BYTES_COPIED", 0)
    monkeypatch.setattr(linear_models, "_VALUES_AT_ONCE", 30 * 50)
    sizes, read = [], linear_models.LazyRows.__getitem__
    monkeypatch.setattr(
        linear_models.LazyRows, "__getitem__", lambda *given: sizes.append(len(got := read(*given))) or got
    )
    found = fitted(linear_models.take_rows(features, np.arange(COUNT)), truth, classes)
    assert 0 < max(sizes) <= 80  # an inner fold of two sites
    np.testing.assert_allclose(found.predict(features), expected.predict(features), atol=0.02)


def test_an_inner_fold_of_subjects_stays_small(monkeypatch):
    monkeypatch.setattr(probes, "_MOST_ROWS_HELD_OUT", 20)
    assert probes.inner_folds(np.full(COUNT, "all"), SUBJECTS)[0].sum() == 20


def test_neighbours_that_are_searched_in_blocks_are_scikit_learns(monkeypatch):
    features, truth = cohort(30, 3)
    features = features - features.mean(0)
    monkeypatch.setattr(linear_models, "_VALUES_AT_ONCE", 30 * 65)
    voters = KNeighborsClassifier(20, weights=lambda distances: np.exp(-(distances**2) / 0.14))
    expected = voters.fit(normalize(features[2:202]), truth[2:202]).predict_proba(normalize(features[202:]))
    found = nonlinear_probes.NeighbourVotes(features[2:202], truth[2:202], 3)(features[202:])
    np.testing.assert_allclose(np.exp(found) - 0.025, expected, atol=1e-9)


def test_the_gram_matrix_is_summed_over_slabs_on_a_gpu_too(monkeypatch):
    features, _ = cohort(500, 0)
    monkeypatch.setattr(voxels, "_VALUES_AT_ONCE", 1)

    def computed(device):
        return voxels.gram_matrix(lambda row, part: features[row, part], COUNT, 500, torch.device(device))

    np.testing.assert_allclose(computed("cpu"), features @ features.T)
    with pretending() as gpu:
        np.testing.assert_allclose(computed("cuda"), features @ features.T)
    assert gpu.launches["addmm_.default"] == 3
