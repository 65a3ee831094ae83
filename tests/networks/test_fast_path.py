"""The tuned path against the plain MONAI networks in fp32."""

import copy
import json
import shutil

import pytest
import torch
from support import TINY, command

from medkdu.networks.encoders import build_encoder
from medkdu.recipe.sections.training import Model, Train
from medkdu.seeds import seeded
from medkdu.training.checkpoints import read_log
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


@pytest.mark.parametrize("sides", [(32, 32, 37), (45, 64)])
def test_a_dense_block_in_training_is_monais(sides, monkeypatch):
    monkeypatch.setattr("medkdu.networks.dense._VALUES_AT_ONCE", 5000)
    with seeded(0):
        encoder = build_encoder(Model(), (1, *sides))
        plain = encoder.features.denseblock1
        images, direction = (torch.randn(3, width, *(side // 4 for side in sides)) for width in (64, 256))
        for parameter in plain.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    fast, rough = copy.deepcopy(encoder), copy.deepcopy(encoder)
    choose_hardware(Train(device="cpu", precision="fp32")).place(fast)
    (hardware := choose_hardware(Train(device="cpu", precision="bf16"))).place(rough)
    fast, rough = fast.features.denseblock1, rough.features.denseblock1
    assert "forward" in vars(fast)

    def gradients(block, x):
        (block(x.requires_grad_()) * direction).sum().backward()
        return [x.grad, *(parameter.grad for parameter in block.parameters())]

    expected = gradients(plain, images.clone())
    with hardware.autocast():
        in_bf16 = gradients(rough, images.bfloat16())
    for true, exact, near in zip(expected, gradients(fast, images.clone()), in_bf16, strict=True):
        assert (exact - true).norm() <= 0.01 * true.norm()
        assert (near - true).norm() <= 0.3 * true.norm()
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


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
