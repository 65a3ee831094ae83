"""Plain distillation of the prior."""

from dataclasses import replace

import pytest
import torch
from oracles import PRIOR, SAMPLES, assert_same
from support import QUICK, run_tiny, tiny

from medkdu.methods.distillation import DISTILL
from medkdu.networks.layout import Layout, declare
from medkdu.seeds import seeded


def objective_for(prior):
    network = torch.nn.Identity()
    declare(network, Layout(width=5))
    with seeded(0):
        return DISTILL.build(replace(DISTILL.parts(tiny(method="distill"), network), prior=prior))


@pytest.mark.parametrize("views", [1, 3])
def test_each_view_predicts_its_scans_prior_in_units_of_the_priors_variance(views):
    objective = objective_for(PRIOR)

    def oracle(z):
        wanted = (PRIOR - PRIOR.mean(0)) / PRIOR.var(0).mean().sqrt()
        errors = [objective.head(z[i, view].float()) - wanted[i].float() for i in SAMPLES for view in range(views)]
        return torch.stack(errors).square().mean()

    assert_same(lambda z: objective.losses(z.float(), PRIOR)["loss"], oracle, views)


def test_the_priors_units_do_not_matter():
    rows = torch.ones(len(PRIOR), 2, 5)
    first, second = (objective_for(prior).losses(rows, prior)["loss"] for prior in (PRIOR, 50 * PRIOR + 1980))
    torch.testing.assert_close(first, second, rtol=1e-4, atol=0)


def test_its_study_has_no_kernel_and_says_what_was_predicted(clean_root, tmp_path):
    results = run_tiny(clean_root, tmp_path, method="distill", **QUICK)
    assert [fit["kernel"] for fit in results["provenance"]["fits"]] == [None] * 3
    methods = " ".join((tmp_path / "methods.md").read_text().split())
    assert "A linear layer on its features predicted up to 4 principal components" in methods
