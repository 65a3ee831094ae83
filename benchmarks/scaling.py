"""Time and memory of start-up, an epoch, and the probes and report, on CheXpert trees of 22,400 and 224,000 images.

The images are noise. The probes get simulated features of a ResNet18's width, which carry some of each finding.

python benchmarks/scaling.py DIR [IMAGES ...]
"""

import io
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

WIDTH = 512
SMALL = {"image.shape": 32, "model.encoder": "convnet", "train.epochs": 1, "train.batch_size": 256, "train.views": 1}
SMALL |= {
    "prior.kind": "columns",
    "prior.columns": "age,sex",
    "loss.sigma": "auto",
    "train.optimizer": "adam",
    "train.lr": 1e-3,
}


def write_tree(root: Path, count: int) -> None:
    random, rows = np.random.default_rng(0), {"train": [], "valid": []}
    header = "Path,Sex,Age,Frontal/Lateral,AP/PA,Atelectasis,Cardiomegaly,Consolidation,Edema,Pleural Effusion"
    for at, labels in enumerate(random.choice(["1.0", "0.0", "-1.0", ""], (count, 5))):
        split = "valid" if at < 200 else "train"
        path = root / split / f"patient{at // 4:05d}/study1/view{at % 4 + 1}_frontal.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (32, 32), np.uint8)).save(buffer := io.BytesIO(), "JPEG")
        path.write_bytes(buffer.getvalue())
        rows[split].append(
            f"{path.relative_to(root)},{'Male' if at & 4 else 'Female'},{20 + at % 70},Frontal,AP,{','.join(labels)}"
        )
    for split, lines in rows.items():
        (root / f"{split}.csv").write_text("\n".join([header, *lines]))


def evaluate(home: Path) -> str:
    """Everything after the embedding: all baselines, five targets, the saved model and the report."""
    import torch

    from medkdu.commands.bench import peak_memory
    from medkdu.data.feature_matrix import Features
    from medkdu.networks.encoders import random_network
    from medkdu.recipe.loading import load_recipe
    from medkdu.runs.folder import EMBEDDING, ENCODER, RunFolder
    from medkdu.runs.store import Store
    from medkdu.study.build import build_study
    from medkdu.study.keys import fingerprint
    from medkdu.study.stages import run_stages, stages_of
    from medkdu.training.checkpoints import save_weights

    keys = SMALL | {"data.root": home / "data", "cache": home / "cache", "model.encoder": "resnet18", "eval.maps": 0}
    config = load_recipe("chexpert", keys)
    study = build_study(config)
    run = RunFolder(home / "evaluated")
    with run.claim(study.config, fingerprint(study), study.data.design, ["train"], whole=True):
        save_weights(run.fit("train").path / ENCODER, random_network(config))
        findings = np.nan_to_num(np.column_stack([target.values for target in study.data.targets]))
        for name, strength in (("train", 1.0), ("random", 0.3)):
            Features(study.data.cohort.ids.tolist(), simulated_features(findings, strength)).save(
                run.fit(name).path / EMBEDDING
            )
        started = time.perf_counter()
        run_stages(stages_of(study, run), Store())  # only the prior and the evaluation are left
    seconds = time.perf_counter() - started
    peak = peak_memory(torch.device("cpu"))
    return f"{len(study.data.cohort)} images: probes and report {seconds:.0f} s, peak {peak:.2f} GiB"


def simulated_features(findings: np.ndarray, strength: float) -> np.ndarray:
    """Their variance falls with the rank of each direction, and a finding moves them along several."""
    random = np.random.default_rng(0)
    spreads = np.arange(1, WIDTH + 1, dtype=np.float32) ** -0.5
    rotation = np.linalg.qr(random.standard_normal((WIDTH, WIDTH)))[0].astype(np.float32)
    effects = strength * random.standard_normal((findings.shape[1], WIDTH)) / WIDTH**0.5
    features = random.standard_normal((len(findings), WIDTH), np.float32)
    for part, own in zip(np.array_split(features, 20), np.array_split(findings, 20), strict=True):
        part[:] = ((part + own @ effects) * spreads).astype(np.float32) @ rotation
    return features


def measure(home: Path, train: bool) -> str:
    started = time.perf_counter()
    import torch

    from medkdu.commands.bench import peak_memory
    from medkdu.recipe.loading import load_recipe
    from medkdu.runs.folder import RunFolder
    from medkdu.runs.store import Store
    from medkdu.study.build import build_study
    from medkdu.study.keys import fingerprint
    from medkdu.study.stages import run_stages, stages_of
    from medkdu.training.checkpoints import read_log

    study = build_study(load_recipe("chexpert", {"data.root": home / "data", "cache": home / "cache", **SMALL}))
    digest = fingerprint(study).data[:6]
    text = f"{len(study.data.cohort)} images ({digest}): start-up {time.perf_counter() - started:.1f} s"
    if not train:
        return f"{text}, with an empty cache"
    run_stages([stage for stage in stages_of(study, RunFolder(home / "run")) if "pretrain" in stage.steps], Store())
    seconds = read_log(home / "run/fits/train/kdu")[0]["seconds"]
    return f"{text}, epoch {seconds:.1f} s, peak {peak_memory(torch.device('cpu')):.2f} GiB"


if __name__ == "__main__":
    for count in map(int, sys.argv[2:] or (22_400, 224_000)):
        write_tree((home := Path(sys.argv[1], str(count))) / "data", count)
        for work in (partial(measure, train=False), partial(measure, train=True), evaluate):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                print(fresh.submit(work, home).result(), flush=True)
