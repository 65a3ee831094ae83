"""Trains medkdu and a peer on the same simulated data, encoder and batch, in two processes that take turns.

pip install --no-deps nidl toml einops
python benchmarks/run.py OUT.json [CASE ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from turns import take_turns, taking_turns

from medkdu.commands.bench import bench, peak_memory, summarise
from medkdu.recipe.loading import load_recipe, parse_overrides
from medkdu.training.hardware import cpu_has_bf16

WARMUP, STEPS = 2, 9
LIKE_LIGHTLY = "model.head_hidden=512 augment=all train.momentum=0.9 train.weight_decay=1e-4"
ON_A_STACK = "data.orientation=LAS data.voxel_mm=1.5 train.micro_batch=null"
# So medkdu first times its patches. The peers are not compiled, and so neither is it.
AS_A_LONG_TRAINING = ("train.epochs=10000", "train.compile=false")
# Name -> peer, batch, side, and medkdu's recipe.
TRAINING = {
    "convnet-32": (
        "lightly_convnet",
        256,
        32,
        f"cifar10-cpu data.layout=npz {LIKE_LIGHTLY}",
    ),
    "resnet18-32": ("lightly", 128, 32, f"cifar10 data.layout=npz {LIKE_LIGHTLY}"),
    "resnet18-224": ("plain_torchvision", 16, 224, "chexpert model.head_hidden=512"),
    "densenet-64": ("nidl", 4, 64, f"bipolar image.shape=64 {ON_A_STACK}"),
    "densenet-128": ("nidl", 2, 128, f"bipolar {ON_A_STACK}"),
}


def write_noise(root: Path, peer: str, batch: int, side: int) -> None:
    random, count = np.random.default_rng(0), 2 * batch
    table = ["participant_id,path" if peer == "plain_torchvision" else "participant_id,age"]
    if peer.startswith("lightly"):
        np.savez(
            root / "set.npz",
            x_train=random.integers(0, 256, (count, side, side, 3), np.uint8),
            y_train=np.arange(count) % 2,
        )
        return
    if peer == "nidl":
        np.save(root / "stack.npy", random.random((count, 1, side, side, side), np.float32))
    else:
        for at in range(count):
            Image.fromarray(random.integers(0, 256, (40, 48), np.uint8)).resize((390, 320)).save(root / f"{at}.jpg")
    (root / "participants.csv").write_text("\n".join([*table, *(f"{at},{at}.jpg" for at in range(count))]))


def call(*words: object) -> dict:
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def precisions() -> tuple[str, ...]:
    """Where bf16 is only emulated, its timings would say nothing."""
    return ("fp32", "bf16") if torch.cuda.is_available() or cpu_has_bf16() else ("fp32",)


def training(peer: str, batch: int, side: int, recipe: str) -> dict[str, dict]:
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "data")
        root.mkdir()
        write_noise(root, peer, batch, side)
        for precision in precisions():
            keys = [f"data.root={root}", "data.simulated=true", f"cache={scratch}/cache"]
            keys += [f"train.batch_size={batch}", f"train.precision={precision}", *AS_A_LONG_TRAINING]
            script = [sys.executable, str(Path(__file__).resolve())]
            commands = {
                f"medkdu {precision}": [*script, "--medkdu", *recipe.split(), *keys],
                f"peer {precision}": [*script, "--peer", peer, str(root), str(batch), precision],
            }
            for name, (seconds, facts) in take_turns(commands, WARMUP + STEPS, Path(scratch)).items():
                found[name] = facts | summarise(seconds[WARMUP:], 2 * batch)
    return found


def medkdu_side(recipe: str, *keys: str) -> None:
    with taking_turns() as (end_turn, facts):
        facts |= bench(load_recipe(recipe, parse_overrides(keys)), STEPS, WARMUP, end_turn)


def peer_side(name: str, root: str, batch: str, precision: str) -> None:
    import peers

    with taking_turns() as (end_turn, facts):
        getattr(peers, name)(Path(root), int(batch), precision == "bf16", WARMUP + STEPS, end_turn)
        facts["peak_memory_gib"] = peak_memory(torch.device(peers.DEVICE))


def print_ratio(name: str, sides: dict[str, dict]) -> None:
    """Each step is held against the peer's next one, so that a slow minute of the machine cancels."""
    for side in sides:
        if side.startswith("medkdu") and len(sides) > 1:
            peer = sides[side.replace("medkdu", "peer")]
            ratios = np.divide(peer["seconds_per_step"], sides[side]["seconds_per_step"])
            low, median, high = np.percentile(ratios, [25, 50, 75])
            print(f"{name}, {side}: {median:.2f} times the peer (quartiles {low:.2f} and {high:.2f})", flush=True)


def main(out: Path, cases: list[str]) -> None:
    results = {}
    for case in cases or [*TRAINING, "parts", "bipolar"]:
        if case == "parts":
            new = call(Path(__file__).with_name("parts.py"))
        elif case == "bipolar":
            new = {case: {"medkdu": call("-m", "medkdu", "bench", "bipolar", "--steps", 1, "--warmup", 0)}}
        else:
            new = {case: training(*TRAINING[case])}
        for name, sides in new.items():
            for side, x in sides.items():
                extra = [
                    f"{x[key]:.2f} {unit}"
                    for key, unit in (("peak_memory_gib", "GiB"), ("share_of_matmul_rate", "of matmul"))
                    if key in x
                ]
                print(
                    f"{name}, {side}: {x['views_per_second']:.4g}/s ({x['spread'][0]:.4g} to {x['spread'][1]:.4g})",
                    *extra,
                    *(f"without {patch}" for patch in x.get("patches_left_out", ())),
                    flush=True,
                )
            print_ratio(name, sides)
        results |= new
        out.write_text(json.dumps({"format": 1, "cases": results}, indent=1))


if __name__ == "__main__":
    sides = {"--medkdu": medkdu_side, "--peer": peer_side}
    if sys.argv[1] in sides:
        sides[sys.argv[1]](*sys.argv[2:])
    else:
        main(Path(sys.argv[1]), sys.argv[2:])
