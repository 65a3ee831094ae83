"""Probes at the size of the largest public cohorts, on simulated arrays.

python benchmarks/large_probes.py raw [--folds N]
python benchmarks/large_probes.py imagenet DIR [--rows N]
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import psutil
import torch
from sklearn.metrics import roc_auc_score

from medkdu.commands.bench import peak_memory
from medkdu.data.feature_matrix import Features
from medkdu.evaluation.feature_source import fit_on
from medkdu.evaluation.linear_models import coordinates
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.splits import Split

SCANS = 10_000
SITES = 70
PATTERNS = 2000
WIDTH = 512
CLASSES = 10


def simulated_gram(sites: np.ndarray, ill: np.ndarray) -> np.ndarray:
    """Scans share patterns of falling variance, each site has an offset, and every scan has noise of its own."""
    random = np.random.default_rng(0)
    scans = random.standard_normal((SCANS, PATTERNS))
    scans += 0.5 * random.standard_normal((SITES, PATTERNS))[sites]
    scans += np.outer(ill, random.standard_normal(PATTERNS) * 1.5 / PATTERNS**0.5)
    scans *= np.arange(1, PATTERNS + 1) ** -0.5
    gram = scans @ scans.T
    gram[np.diag_indices(SCANS)] += 3
    return gram


def raw(folds: int) -> None:
    """The baseline of voxels for one binary target, with each site left out in turn."""
    random = np.random.default_rng(1)
    sites = random.choice(SITES, SCANS, p=random.dirichlet(np.full(SITES, 4)))
    target = Target("diagnosis", random.integers(0, 2, SCANS).astype(float), ("control", "patient"))
    gram = simulated_gram(sites, target.values)
    aucs = []
    started = time.perf_counter()
    for fold in range(folds):
        split = Split(fold, sites != fold, sites == fold, sites.astype(str), np.arange(SCANS).astype(str))
        features = coordinates(gram, split.train)
        probe = fit_on(split, target, features, standardise=False)
        aucs.append(roc_auc_score(target.values[split.held_out], probe.decide(features[split.held_out])[:, 1]))
        del features
    minutes = (time.perf_counter() - started) / 60
    peak = peak_memory(torch.device("cpu"))
    print(f"{folds} of {SITES} folds: {minutes:.1f} minutes, peak {peak:.2f} GiB, mean AUC {np.mean(aucs):.3f}")


def imagenet(folder: Path, rows: int) -> None:
    """Features under ImageNet's kind of id are saved, read, and probed."""
    random = np.random.default_rng(0)
    ids = [f"train/n{row % 1000:08d}/n{row % 1000:08d}_{row}.JPEG" for row in range(rows)]
    labels = random.integers(0, CLASSES, rows)
    centres = random.standard_normal((CLASSES, WIDTH), np.float32) / 10
    values = random.standard_normal((rows, WIDTH), np.float32)
    for label in range(CLASSES):
        values[labels == label] += centres[label]
    path = folder / f"features-{rows}.safetensors"
    Features(ids, values).save(path)
    del values

    started = time.perf_counter()
    features = Features.load(path).rows(np.array(ids))
    held_out = np.arange(rows) < 50_000
    split = Split(0, ~held_out, held_out, np.full(rows, "all"), np.arange(rows).astype(str))
    target = Target("label", labels.astype(float), tuple(map(str, range(CLASSES))), by_accuracy=True)
    before = own_memory()
    finished = Event()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(highest_own_memory, finished)
        probe = fit_on(split, target, features)
        finished.set()
    seconds = time.perf_counter() - started
    accuracy = (probe.decide(features[held_out]).argmax(1) == labels[held_out]).mean()
    print(
        f"{rows} × {WIDTH} features, {path.stat().st_size / 2**30:.2f} GiB on disk: read and probed in "
        f"{seconds:.0f} s, with {(peak.result() - before) / 2**30:.2f} GiB. Accuracy {accuracy:.3f}"
    )


def own_memory() -> int:
    """Without the pages of mapped files, which the system takes back when it needs them."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def highest_own_memory(finished: Event) -> int:
    highest = own_memory()
    while not finished.wait(0.02):
        highest = max(highest, own_memory())
    return highest


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=["raw", "imagenet"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    parser.add_argument("--folds", type=int, default=SITES)
    parser.add_argument("--rows", type=int, default=1_331_167)
    arguments = parser.parse_args()
    if arguments.case == "raw":
        raw(arguments.folds)
    else:
        imagenet(arguments.folder, arguments.rows)
