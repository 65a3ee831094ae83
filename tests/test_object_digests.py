import threading

import pytest
import torch
from monai.transforms import Compose, RandFlip

import medkdu
from medkdu.plugins import object_digest

NOTEBOOK = """
import torch

WEIGHT = 1.0
TABLE = torch.ones(2)

def helper(z):
    return z * 2 if z.ndim < 9 else helper(z[0])

@torch.enable_grad()
def loss(z, power=2):
    return sum(WEIGHT * helper(view).pow(power).mean() for view in z) + TABLE.sum()

class Net(torch.nn.Module):
    width = 4

    def __init__(self):
        super().__init__()

    def forward(self, images):
        return loss(images).relu()
"""


def digests(source):
    cells = {"__name__": "__main__"}
    exec(source, cells)
    parts = (cells["loss"], medkdu.Method.from_loss("own", cells["loss"]), cells["Net"], cells["Net"]())
    return [object_digest(part) for part in parts]


def test_running_a_notebook_again_changes_nothing():
    assert digests(NOTEBOOK) == digests(f"# a remark\n{NOTEBOOK}")


@pytest.mark.parametrize("change", [("1.0", "3.0"), ("ones", "zeros"), ("z * 2", "z + 2"), ("power=2", "power=3")])
def test_an_edit_to_a_global_a_helper_or_a_default_changes_all_that_uses_it(change):
    assert set(digests(NOTEBOOK)).isdisjoint(digests(NOTEBOOK.replace(*change)))


def test_weights_count_and_a_generators_state_and_a_lock_do_not():
    assert object_digest(torch.nn.Linear(2, 2)) != object_digest(torch.nn.Linear(2, 2))
    first, second, other = ([Compose([RandFlip(prob)]), threading.Lock()] for prob in (0.5, 0.5, 0.6))
    assert object_digest(first) == object_digest(second) != object_digest(other)
