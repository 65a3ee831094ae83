import math
from itertools import permutations, product

import pytest
import torch
from oracles import SAMPLES, Z, assert_same, loss_of, score
from support import tiny

from medkdu import InputError
from medkdu.methods.debiased import DEBIASED


def looped(z, temperature, tau_plus):
    """The authors' estimator, anchor by anchor. Returns the loss, and the share of its terms that met the floor."""
    views, terms, floored = range(z.shape[1]), [], []
    for i, (own, other) in product(SAMPLES, permutations(views, 2)):
        anchor = z[i, own]
        negatives = [score(anchor, z[j, view], temperature) for j in SAMPLES for view in views if j != i]
        positives = [score(anchor, z[i, view], temperature) for view in views if view != own]
        estimate = (sum(negatives) / len(negatives) - tau_plus * sum(positives) / len(positives)) / (1 - tau_plus)
        floor = math.exp(-1 / temperature)
        floored.append(bool(estimate < floor))
        positive = score(anchor, z[i, other], temperature)
        terms.append(-torch.log(positive / (positive + len(negatives) * max(estimate, floor))))
    return sum(terms) / len(terms), sum(floored) / len(floored)


@pytest.mark.parametrize("views", [2, 3])
def test_the_default_is_the_authors_loss(views):
    assert_same(loss_of("debiased", loss__temperature=0.5), lambda z: looped(z, 0.5, 0.1)[0], views)


@pytest.mark.parametrize("views", [2, 3])
def test_an_estimate_that_is_too_low_meets_the_floor(views):
    assert 0 < looped(Z[:, :views], 0.2, 0.7)[1] < 1
    assert_same(loss_of("debiased", loss__options__tau_plus=0.7), lambda z: looped(z, 0.2, 0.7)[0], views)


def test_without_debiasing_it_is_simclr():
    assert_same(loss_of("debiased", loss__options__tau_plus=0), loss_of("simclr"))


@pytest.mark.parametrize("spread", [0.0, 0.3, 10.0])  # of a sample's views
def test_float32_follows_float64_at_a_low_temperature(spread):
    z = Z[:, :1] + spread * Z[:, 1:3]
    single = z.float().requires_grad_()
    loss = loss_of("debiased", loss__temperature=0.005)(single)
    assert loss.item() == pytest.approx(looped(z, 0.005, 0.1)[0].item(), rel=1e-4, abs=1e-4)
    assert torch.autograd.grad(loss, single)[0].isfinite().all()


@pytest.mark.parametrize("value", [-0.1, 1, True, "much"])
def test_a_tau_plus_that_is_no_chance_is_refused(value):
    with pytest.raises(InputError, match=r"loss\.options.*tau_plus is"):
        DEBIASED.check_recipe(tiny(method="debiased", loss__options__tau_plus=value))
