"""Judges an encoder and an augmentation on one fold's training scans."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from sklearn.preprocessing import normalize
from torch import Tensor, nn

from medkdu.commands.diagnose import strengths
from medkdu.commands.diagnose.sample import Sample
from medkdu.data.augmentation import Augmentation
from medkdu.data.scans import pooled
from medkdu.evaluation import theory
from medkdu.evaluation.theory import connecting_epsilon
from medkdu.files import read_tensors
from medkdu.losses.kernels import default_ridge
from medkdu.methods.contrastive import Contrastive
from medkdu.reports.criteria import NOT_BY_THE_LEAST_SUM
from medkdu.runs.folder import ENCODER, FitFolder
from medkdu.study.pretraining import Pretraining
from medkdu.training.batches import Batches
from medkdu.training.hardware import choose_hardware

_MOST_PIXELS = 4096
_MOST_NEGATIVES = 9


def trained_map(training: Pretraining, folder: FitFolder) -> tuple[str, nn.Module] | None:
    """Return the space that the theory's f maps to, and f. It ends in the head where the loss acts on one head."""
    if not (folder.path / ENCODER).exists():
        return None
    config, method = training.config, training.method
    network = training.trained_network(folder)
    checkpoint = folder.path / method.folder_name(config) / "checkpoint.safetensors"
    if method.vae(config) or not checkpoint.exists():
        return "features", network.eval()
    objective = method.build(method.parts(config, deepcopy(network), classes=training.classes))
    if type(objective) is not Contrastive:
        return "features", network.eval()
    weights = read_tensors(checkpoint)[0]
    objective.load_state_dict({name: torch.tensor(weights[f"model.{name}"]) for name in objective.state_dict()})
    return "projection", nn.Sequential(objective.encoder, objective.head).eval()


def _views(training: Pretraining, sample: Sample, augmentation: Augmentation, count: int) -> Iterator[Tensor]:
    """Yield `count` views of each scan, a few scans at a time."""
    batches = Batches(sample.scans, 2, training.config.seed, count, augmentation)
    step = max(1, 2**21 // count // sample.scans[0].numel())
    for rows in torch.arange(len(sample.labels)).split(step):
        yield batches.draw(0, rows.tolist()).flatten(0, 1)


def _in_pixels(training: Pretraining, sample: Sample, augmentation: Augmentation, count: int) -> np.ndarray:
    """Return (n, count, d), scaled so that a distance is a root mean square."""
    colours = training.config.colours
    pixels = np.vstack(
        [pooled(views[:, :colours], _MOST_PIXELS) for views in _views(training, sample, augmentation, count)]
    )
    return pixels.reshape(len(sample.labels), count, -1) / pixels.shape[1] ** 0.5


@torch.no_grad()
def _in_features(
    training: Pretraining, sample: Sample, augmentation: Augmentation, count: int, f: nn.Module
) -> np.ndarray:
    """Return (n, count, d), the unit vectors of `f`."""
    hardware = choose_hardware(training.config.train.model_copy(update={"precision": "fp32"}))
    hardware.place(f)
    parts = [
        f(views.to(hardware.device)).cpu().double().numpy() for views in _views(training, sample, augmentation, count)
    ]
    return normalize(np.vstack(parts)).reshape(len(sample.labels), count, -1)


def judge_encoder(
    training: Pretraining, sample: Sample, f: nn.Module, features: np.ndarray, kernel: np.ndarray | None, count: int
) -> dict[str, Any]:
    views = _in_features(training, sample, training.augmentation, count, f)
    plain = _in_features(training, sample, Augmentation(), 1, f)
    labels = sample.labels
    n = len(labels)
    losses = theory.alignment_and_uniformity(views)
    bounds = theory.theorem_7(views, labels)
    negatives = min(_MOST_NEGATIVES, max(1, len(set(labels)) - 1))
    found = losses | {
        "effective_rank": theory.effective_rank(features),
        "width": features.shape[1],
        "theorem_7": bounds,
        "theorem_2": {"gap": bounds["supervised"] - bounds["lower"], "slack_per_diameter": 8 * losses["widest"]},
        "theorem_4": None,
        "augmentation_bound": theory.augmentation_bound(views, plain[:, 0], labels, negatives, training.config.seed),
    }
    if kernel is not None:
        ridge = training.config.loss.ridge or default_ridge(n)
        found["theorem_4"] = theory.theorem_4(views, kernel[:n, :n], ridge, connecting_epsilon(kernel[:n, :n], labels))
    return found


def sweep_strength(training: Pretraining, sample: Sample, kind: str, f: nn.Module | None, count: int) -> dict[str, Any]:
    """Measure both distances at each strength: in pixels, and in features too where there is an encoder."""
    rows: list[dict[str, Any]] = []
    for strength, entry in strengths.entries(kind, training.config).items():
        augmentation = strengths.changed(training.config, training.augmentation, entry)
        in_pixels = theory.view_distances(_in_pixels(training, sample, augmentation, count), sample.labels)
        in_features = None
        if f is not None:
            in_features = theory.view_distances(_in_features(training, sample, augmentation, count, f), sample.labels)
        rows.append({"strength": strength, "entry": entry, "pixels": in_pixels, "features": in_features})
    space = "pixels" if f is None else "features"
    least = min(rows, key=lambda row: row[space]["sum"])
    return {
        "kind": kind,
        "rows": rows,
        "by": space,
        "least_sum": least["entry"],
        "at_an_end": least in (rows[0], rows[-1]),
        "caution": NOT_BY_THE_LEAST_SUM,
    }
