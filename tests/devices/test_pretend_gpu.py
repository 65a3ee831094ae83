"""Planted faults, which the pretend GPU must catch."""

import pytest
import torch
from pretend_gpu import DeviceError, pretending
from torch import nn

FAULTS = {
    "a constant on the host": lambda x: x + torch.eye(3),
    "a layer left on the host": lambda x: nn.Linear(3, 3)(x),
    "an array": lambda x: (2 * x).numpy(),
    "the CPU's generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "a copy to the host that does not block": lambda x: x.to("cpu", non_blocking=True),
    "a gradient taken for the host's": lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0] + torch.ones(3),
}
MPS_FAULTS = {
    "float64 made there": lambda x: x.double(),
    "float64 copied there": lambda x: torch.ones(3, dtype=torch.float64).to(x.device),
    "a temporary copied without blocking": lambda x: torch.ones(3).to(x.device, non_blocking=True),
}
WAITS = {
    "a number": lambda x: x.sum().item(),
    "a branch": lambda x: bool(x.any()),
    "a list": lambda x: x.tolist(),
    "a mask": lambda x: x[x > 0],
    "an index on the host": lambda x: x[torch.tensor([0])],
    "a copy to the host": lambda x: x.cpu(),
    "a copy from memory that is not pinned": lambda x: torch.ones(3).to(x.device, non_blocking=True),
    "a solver that checks its result": lambda x: torch.linalg.cholesky(x),
}


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("fault", FAULTS)
def test_it_raises_where_a_device_would(kind, fault):
    with pretending(kind), pytest.raises(DeviceError):
        FAULTS[fault](torch.eye(3, device=kind))


@pytest.mark.parametrize("fault", MPS_FAULTS)
def test_mps_has_rules_of_its_own(fault):
    with pretending("cuda"):
        assert MPS_FAULTS[fault](torch.eye(3, device="cuda")).is_cuda
    with pretending("mps"), pytest.raises(DeviceError):
        MPS_FAULTS[fault](torch.eye(3, device="mps"))


@pytest.mark.parametrize("wait", WAITS)
def test_it_counts_each_wait_by_its_line(wait):
    with pretending() as gpu:
        x = torch.eye(3, device="cuda") + torch.ones(3).pin_memory().to("cuda", non_blocking=True)
        assert not gpu.waits
        WAITS[wait](x)
    assert list(gpu.waits) == [f"test_pretend_gpu.py:{WAITS[wait].__code__.co_firstlineno}"]


def test_its_generator_does_not_follow_the_hosts_seed():
    draws = []
    with pretending(), torch.random.fork_rng(devices=[]):
        for _ in range(2):
            torch.default_generator.manual_seed(0)
            draws.append(nn.Dropout()(torch.ones(99, device="cuda")).cpu())
    assert not torch.equal(*draws)
