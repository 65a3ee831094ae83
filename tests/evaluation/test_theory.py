"""The theory's quantities and bounds, on cases with known answers."""

import math

import numpy as np
import pytest
from sklearn.preprocessing import normalize

from medkdu.evaluation import theory


def rbf(points, sigma=1.0):
    return np.exp(-np.square(points[:, None] - points) / 2 / sigma**2)


def test_purity_of_separate_mixed_and_tied_classes():
    labels = np.repeat([0, 1], [20, 40])
    chance = (20 * 19 + 40 * 39) / (60 * 59)
    assert theory.purity(rbf(labels * 9 + np.arange(60) / 60), labels) == {
        "value": 1,
        "chance": pytest.approx(chance),
    }
    for kernel in (np.eye(60), np.ones((60, 60))):  # sorted labels earn nothing from ties
        assert theory.purity(kernel, labels)["value"] == pytest.approx(chance)
    ring = np.cos(2 * np.pi * np.subtract.outer(np.arange(60), np.arange(60)) / 60)
    assert theory.purity(ring, np.arange(60) % 2)["value"] == pytest.approx(4 / 10)
    assert theory.purity(rbf(labels * 1.0), labels, labels != labels[:, None])["value"] == 0


def test_the_epsilon_graph_of_points_on_a_line():
    kernel, labels = rbf(np.array([0, 1, 2, 4, 4.5, 9.0]), 2), np.array([0, 0, 0, 0, 1, 1])
    found = theory.epsilon_graph(kernel, labels, edges=2)
    assert found.pop("epsilon") == pytest.approx(1 - math.exp(-1 / 8))
    assert found == {"within_edges": 2, "across_edges": 1, "components": 4, "connected_share": 4 / 6}
    chain = theory.connecting_epsilon(rbf(np.array([0, 1, 2, 3, 4.0])), np.zeros(5))
    assert chain == {"epsilon": pytest.approx(1 - math.exp(-0.5)), "diameter": 4}


def test_geometry_of_orthogonal_classes_and_of_known_views():
    labels = np.repeat([0, 1, 2], 4)
    views = np.eye(3)[labels][:, None].repeat(2, axis=1)
    expected = math.log(1 / 3 + 2 / 3 * math.exp(-2))
    assert list(theory.theorem_7(views, labels).values()) == pytest.approx([expected] * 4)
    assert (theory.effective_rank(views[:, 0]), theory.effective_rank(np.ones((5, 3)))) == (pytest.approx(2), 0)
    turned = np.eye(6).reshape(3, 2, 6)
    assert list(theory.alignment_and_uniformity(turned).values()) == pytest.approx([2, 2**0.5, -4])
    found = theory.theorem_4(np.eye(4)[:, None].repeat(2, axis=1), np.eye(4), 1, {"epsilon": 0.5, "diameter": 3})
    assert (found["loss"], found["beta"], found["upper"]) == pytest.approx((-0.5, 1, -0.5 + 6))


@pytest.mark.parametrize("spread", [0.1, 1, 10])
def test_theorem_7_holds_for_any_encoder(random, spread):
    labels = random.integers(3, size=40)
    views = normalize(np.eye(5)[labels].repeat(4, axis=0) + spread * random.normal(size=(160, 5))).reshape(40, 4, 5)
    assert (np.diff(list(theory.theorem_7(views, labels).values())) > 0).all()


def test_the_two_distances_and_the_collision_terms():
    views = np.array([[0, 1], [3, 7], [50, 52], [51, 52]], float)[:, :, None]
    found = theory.view_distances(views, np.array([0, 0, 1, 1]))
    assert found == pytest.approx({"same_class": (2.5 + 4 + 0.5 + 0.5) / 4, "same_image": 2, "sum": 3.875})
    assert theory.collisions(np.array([0.5, 0.5]), 2) == pytest.approx((0.75, (2 * math.log(2) + math.log(3)) / 3))


def test_the_bound_is_tight_for_a_perfect_encoder_of_two_classes():
    labels = np.arange(40) % 2
    found = theory.augmentation_bound(np.eye(2)[labels][:, None].repeat(3, axis=1), np.eye(2)[labels], labels, 1, 0)
    risk = math.log(1 + math.exp(-1))
    assert (found["mean_classifier"], found["tau"], found["sum"]) == pytest.approx((risk, 0.5, 0))
    assert found["info_nce"] == pytest.approx((risk + math.log(2)) / 2, abs=0.01)
    assert found["bound_1"] == found["bound_5"] == pytest.approx(risk, abs=0.02)
