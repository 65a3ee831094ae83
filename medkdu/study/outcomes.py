"""One model's predictions for one fold. They are stored as they come, so that an evaluation resumes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medkdu.evaluation.model_ids import ModelId, Variant
from medkdu.evaluation.probes import Probe
from medkdu.evaluation.stacking import Stack
from medkdu.files import read_tensors, write_tensors
from medkdu.study.probing import probe_from, probe_tensors


@dataclass(frozen=True)
class Outcome:
    """
    Attributes:
        draw: The number of the draw of labelled subjects.
        predicted: For the held-out scans, values (n,) or each class's log odds (n, classes).
        probe: What made them, if that works on stored features. Only a linear one is stored.
        threshold: For two classes, the probability that parted them best in the inner folds.
        inner: As `predicted`, for the training rows, each from a model that was fitted without it. NaN where there is
            none.
        stack: What made them, if they combine other models'.
        merits: As `Probe.merits`.
    """

    target: str
    model: ModelId
    draw: int
    predicted: np.ndarray
    probe: Probe | None = None
    threshold: float = 0.5
    inner: np.ndarray | None = None
    stack: Stack | None = None
    merits: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))


def stored_outcomes(path: Path, compute: Callable[[], Iterable[Outcome]]) -> list[Outcome]:
    """Return what the file holds, or else compute that and write it."""
    if path.exists():
        return _load(path)
    outcomes = list(compute())
    _save(path, outcomes)
    return outcomes


def _save(path: Path, outcomes: list[Outcome]) -> None:
    tensors = {}
    records = []
    for number, outcome in enumerate(outcomes):
        model = outcome.model
        records.append([outcome.target, model.base, model.variant, model.budget, outcome.draw])
        tensors[f"{number}/predicted"] = outcome.predicted
        tensors[f"{number}/cut"] = np.asarray(outcome.threshold)
        if outcome.inner is not None:
            tensors[f"{number}/inner"] = outcome.inner
        tensors[f"{number}/merits"] = outcome.merits
        if outcome.probe and not outcome.probe.feature_map:
            tensors |= probe_tensors(str(number), outcome.probe)
    write_tensors(path, tensors, {"outcomes": records})


def _load(path: Path) -> list[Outcome]:
    tensors, header = read_tensors(path)
    outcomes = []
    for number, (target, base, variant, share, draw) in enumerate(header["outcomes"]):
        model = ModelId(base, Variant(variant) if variant else None, share)
        probe = probe_from(tensors, str(number)) if f"{number}/weight" in tensors else None
        predicted, inner = tensors[f"{number}/predicted"], tensors.get(f"{number}/inner")
        threshold, merits = tensors[f"{number}/cut"].item(), tensors[f"{number}/merits"]
        outcomes.append(Outcome(target, model, draw, predicted, probe, threshold, inner, merits=merits))
    return outcomes
