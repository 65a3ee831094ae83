import json
import shutil

import pytest
import torch
from support import TINY, command

from medkdu.commands import bench
from medkdu.training.checkpoints import read_log


@pytest.mark.parametrize("with_data", [True, False])
def test_bench_writes_its_figures_once(clean_root, tmp_path, capsys, monkeypatch, with_data):
    if not with_data:  # it takes seconds, and once is enough
        monkeypatch.setattr(bench, "matmul_rate", lambda hardware: 1.0)
    words = ["bench", TINY, *[f"data.root={clean_root}"] * with_data, "--steps", "3", "--out", tmp_path / "b.json"]
    assert command(*words) == 0
    found = json.loads((tmp_path / "b.json").read_text())
    assert found == json.loads(capsys.readouterr().out)
    assert found["views_per_second"] == pytest.approx(24 / sorted(found["seconds_per_step"])[1])
    forward = 2 * 27 * (64 * 4 + 8 * 4 * 8 + 8 * 16 + 16 * 32 + 32 * 64)
    work = 3 * forward - 2 * 27 * 64 * 4  # the first layer's input needs no gradient
    assert (found["gflop_per_view"], found["simulated"]) == (pytest.approx(work / 1e9), not with_data)
    assert command(*words) == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_encoder_trains_alike(clean_root, tmp_path):
    losses = []
    for compiled in (False, True):
        keys = "method=du", "prior.kind=none", "train.optimizer=sgd", "train.batch_size=36", f"train.compile={compiled}"
        out = tmp_path / str(compiled)
        assert command("pretrain", TINY, f"data.root={clean_root}", *keys, "--out", out, "--fold", "all") == 0
        losses.append([row["loss"] for row in read_log(out / "fits/all-sites/du")])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
