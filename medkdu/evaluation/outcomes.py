"""One model's predictions for one split, and how those and their probes are stored."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from medkdu.errors import InputError
from medkdu.evaluation.model_ids import ModelId, Variant
from medkdu.evaluation.nonlinear_probes import EstimatorScores, NeighbourVotes, SupportVectors
from medkdu.evaluation.probes import Probe
from medkdu.evaluation.stacking import Stack
from medkdu.files import read_tensors, write_tensors

_PARTS = ("mean", "scale", "weight", "bias", "penalty", "threshold")


@dataclass(frozen=True)
class Outcome:
    """What one model predicts of one target, with one draw of the labels.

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


def cached_outcomes(cache: Path | None, name: str, compute: Callable[[], Iterable[Outcome]]) -> list[Outcome]:
    """Return the outcomes that the folder `cache` holds under this name, or else compute them and store them there."""
    if cache is None:
        return list(compute())
    path = cache / f"{name}.safetensors"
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
    for number, (target, base, variant, budget, draw) in enumerate(header["outcomes"]):
        model = ModelId(base, Variant(variant) if variant else None, budget)
        probe = probe_from(tensors, str(number)) if f"{number}/weight" in tensors else None
        predicted, inner = tensors[f"{number}/predicted"], tensors.get(f"{number}/inner")
        threshold, merits = tensors[f"{number}/cut"].item(), tensors[f"{number}/merits"]
        outcomes.append(Outcome(target, model, draw, predicted, probe, threshold, inner, merits=merits))
    return outcomes


def probe_tensors(name: str, probe: Probe) -> dict[str, np.ndarray]:
    """Return the arrays that hold a probe, each as `name/PART`."""
    parts = {part: np.asarray(getattr(probe, part)) for part in _PARTS}
    if isinstance(probe.feature_map, SupportVectors):
        parts["support_vectors"] = probe.feature_map.vectors
    elif isinstance(probe.feature_map, NeighbourVotes):
        parts |= {"neighbours": probe.feature_map.rows[:], "truth": probe.feature_map.truth}
    elif isinstance(probe.feature_map, EstimatorScores):
        parts |= {
            "rows": probe.feature_map.rows,
            "truth": probe.feature_map.truth,
            "scores": probe.feature_map(probe.feature_map.rows[:8]),
        }
    return {f"{name}/{part}": values for part, values in parts.items()}


def probe_from(tensors: Mapping[str, np.ndarray], name: str, estimator: Any = None) -> Probe:
    """Undo `probe_tensors`. A probe that holds an estimator is fitted again, and must then give the same."""
    feature_map: SupportVectors | NeighbourVotes | EstimatorScores | None = None
    if f"{name}/support_vectors" in tensors:
        feature_map = SupportVectors(tensors[f"{name}/support_vectors"])
    elif f"{name}/neighbours" in tensors:
        classes = len(tensors[f"{name}/bias"])
        feature_map = NeighbourVotes(tensors[f"{name}/neighbours"], tensors[f"{name}/truth"], classes)
    elif f"{name}/rows" in tensors:
        feature_map = EstimatorScores(estimator, tensors[f"{name}/rows"], tensors[f"{name}/truth"])
        then = tensors[f"{name}/scores"]
        if not np.allclose(feature_map(feature_map.rows[:8]), then, rtol=0, atol=1e-3 * np.abs(then).max()):
            raise InputError(
                f"The probe {estimator} no longer gives the scores that it gave in training. Restore the version of "
                "scikit-learn, or of your own code, that the model was made with."
            )
    return Probe(
        mean=tensors[f"{name}/mean"],
        scale=tensors[f"{name}/scale"],
        weight=tensors[f"{name}/weight"],
        bias=tensors[f"{name}/bias"],
        penalty=tensors[f"{name}/penalty"].item(),
        threshold=tensors[f"{name}/threshold"].item(),
        feature_map=feature_map,
    )


def save_probes(path: Path, probes: Mapping[str, Probe]) -> None:
    tensors: dict[str, np.ndarray] = {}
    for name, probe in probes.items():
        tensors |= probe_tensors(name, probe)
    write_tensors(path, tensors, {})
