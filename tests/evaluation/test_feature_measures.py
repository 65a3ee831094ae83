"""Purity, effective rank and alignment, on cases with known answers."""

import numpy as np
import pytest

from medkdu.evaluation.feature_measures import alignment, effective_rank, purity


def rbf(points, sigma=1.0):
    return np.exp(-np.square(points[:, None] - points) / 2 / sigma**2)


def test_purity_of_separate_mixed_and_tied_classes():
    labels = np.repeat([0, 1], [20, 40])
    chance = (20 * 19 + 40 * 39) / (60 * 59)
    assert purity(rbf(labels * 9 + np.arange(60) / 60), labels) == {
        "value": 1,
        "chance": pytest.approx(chance),
    }
    for kernel in (np.eye(60), np.ones((60, 60))):  # sorted labels earn nothing from ties
        assert purity(kernel, labels)["value"] == pytest.approx(chance)
    ring = np.cos(2 * np.pi * np.subtract.outer(np.arange(60), np.arange(60)) / 60)
    assert purity(ring, np.arange(60) % 2)["value"] == pytest.approx(4 / 10)
    assert purity(rbf(labels * 1.0), labels, labels != labels[:, None])["value"] == 0


def test_the_rank_of_three_orthogonal_classes_and_the_alignment_of_orthogonal_views():
    features = np.eye(3).repeat(4, axis=0)
    assert [effective_rank(features), effective_rank(np.tile(features, 10))] == pytest.approx([2, 2])
    assert effective_rank(np.ones((5, 3))) == 0
    assert alignment(np.eye(6).reshape(3, 2, 6)) == pytest.approx(2)
    assert alignment(features[:, None].repeat(2, axis=1)) == 0
