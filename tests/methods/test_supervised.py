import math

import torch
from support import tiny
from tiny_training import untrained

from medkdu.methods.supervised import SUPERVISED


def test_the_supervised_loss_skips_unknown_labels():
    config = tiny(method="supervised")
    objective = SUPERVISED.build(SUPERVISED.parts(config, untrained(config), classes=(3, 0)))
    rows = torch.randn(4, 64)
    labels = torch.tensor([[2, 0.5], [math.nan, -1], [0, math.nan], [1, 0]])
    classes = torch.nn.functional.cross_entropy(
        objective.heads[0](rows), torch.tensor([2, -100, 0, 1]), reduction="sum"
    )
    amounts = (objective.heads[1](rows)[:, 0] - labels[:, 1]).square().nansum() / 2
    torch.testing.assert_close(objective.losses(rows, labels)["loss"], (classes + amounts) / 8)
