"""The tuned path against the plain MONAI networks in fp32."""

import copy
import json

import pytest
import torch
from support import TINY, command

from medkdu.config.schema import Model, Train
from medkdu.core.seeds import seeded
from medkdu.models.encoders import build_encoder
from medkdu.training.hardware import choose_hardware

ACCELERATED = torch.cuda.is_available() or torch.backends.mps.is_available()
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not ACCELERATED, reason="no GPU")]


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "fp32", 0.01),
        ("cpu", "bf16", 0.3),
        pytest.param("auto", "fp32", 0.05, marks=ON_A_GPU),
        pytest.param("auto", "auto", 0.3, marks=ON_A_GPU),
    ],
)
@pytest.mark.parametrize(
    ("name", "sides"),
    [("densenet121", (32, 37, 44)), ("densenet121", (64, 32, 32)), ("densenet121", (45, 64)), ("resnet18", (33, 48))],
)
def test_every_layers_gradient_follows_plain_fp32(name, sides, device, precision, tolerance):
    """In eval mode, since batch norm over a few samples amplifies rounding until it would hide a fault."""
    with seeded(0):
        plain, images = build_encoder(Model(encoder=name), (1, *sides)).eval(), torch.randn(2, 1, *sides)
    fast, hardware = copy.deepcopy(plain), choose_hardware(Train(device=device, precision=precision))
    hardware.place(fast)
    with hardware.autocast():
        features = fast(images.to(hardware.device))
    for found in (plain(images), features.float()):
        found.square().mean().backward()
    for (layer, expected), found in zip(plain.named_parameters(), fast.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).norm() <= tolerance * expected.grad.norm(), layer
    plain.load_state_dict(fast.state_dict())


@pytest.mark.parametrize("with_data", [True, False])
def test_bench_writes_its_figures_once(clean_root, tmp_path, capsys, with_data):
    words = ["bench", TINY, *[f"data.root={clean_root}"] * with_data, "--steps", "3", "--out", tmp_path / "b.json"]
    assert command(*words) == 0
    found = json.loads((tmp_path / "b.json").read_text())
    assert found == json.loads(capsys.readouterr().out)
    assert found["views_per_second"] == pytest.approx(24 / sorted(found["seconds_per_step"])[1])
    forward = 2 * 27 * (64 * 16 + 8 * 16 * 32 + 32 * 64 + 64 * 128 + 128 * 256)
    assert (found["gflop_per_view"], found["simulated"]) == (pytest.approx(3 * forward / 1e9, rel=0.01), not with_data)
    assert command(*words) == 2
