"""Two processes against one: on the CPU, and with a pretend GPU each and torch's own SyncBatchNorm."""

from pathlib import Path

import pytest
import torch
from launching import torchrun
from layouts import write_npz
from tiny_training import OBJECTIVES, set_up, set_up_pictures, stepper, two_steps
from two_processes import CASES, gradient

from medkdu.commands import doctor
from medkdu.recipe.training_keys import Train
from medkdu.training import distributed
from medkdu.training.checkpoints import read_log

# Each process draws noise of its own for the first three, and the others' slow encoder keeps its own batch statistics.
DIFFER_BY_PROCESS = ("vae", "dcgan", "genesis", "byol", "mocov2", "mocov3", "ifm")


@pytest.fixture(scope="module")
def folder(clean_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    torchrun(Path(__file__).parents[1] / "two_processes.py", write_npz(folder / "pictures", 12, 6), clean_root, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize(("method", "micro_batch"), CASES)
def test_two_processes_have_the_gradient_of_one(clean_root, ranks, method, micro_batch):
    (loss, found), (_, of_the_other) = (rank["gradients"][method, micro_batch] for rank in ranks)
    expected_loss, expected = gradient(set_up(clean_root), method, None)
    assert torch.equal(found, of_the_other)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_trains_as_in_one_process(folder, ranks, name):
    first, second = (rank[name] for rank in ranks)
    assert first["is_synced"]
    torch.testing.assert_close(first["weights"], second["weights"])
    expected, _ = two_steps(stepper(set_up_pictures(folder / "pictures"), name, device="cpu"))
    assert first["losses"] == pytest.approx(expected, rel=0.5 if name in DIFFER_BY_PROCESS else 2e-3)


def test_a_whole_study_runs(folder):
    assert (folder / "run/report.html").exists()
    assert [read_log(folder / "run/fits/fold-0" / part)[0]["processes"] for part in ("vae", "kdu")] == [2, 2]
    assert '"trials"' in (folder / "run/fits/all-sites/kernel.json").read_text()


def test_whoever_works_alone_has_every_core(ranks):
    assert ranks[0]["threads"] == [max(1, distributed.available_cores() // 2), distributed.available_cores()]


def test_the_doctors_gradient_is_that_of_one_process(ranks):
    expected = doctor.gradient(doctor.SHAPES["2D"], Train(device="cpu", precision="fp32"))
    for name, right in expected.items():
        assert (ranks[0]["doctor"][name] - right).norm() < 0.02 * right.norm()
