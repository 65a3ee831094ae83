"""Fits a probe on some of a study's scans, and stores probes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from medkdu import plugins
from medkdu.errors import InputError
from medkdu.evaluation.linear_models import take_rows
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.nonlinear_probes import SVM, EstimatorScores, SupportVectors, estimator_learner
from medkdu.evaluation.probes import Learner, Probe, fit_probe
from medkdu.files import write_tensors
from medkdu.networks.heads import Head, NumpyLift, RbfLift
from medkdu.recipe.sections.evaluation import Eval
from medkdu.study.splits import Split

_PARTS = ("mean", "scale", "weight", "bias", "penalty", "threshold")


def fit_on(
    split: Split,
    target: Target,
    features: np.ndarray,
    standardise: bool = True,
    learner: Learner | None = None,
    views: np.ndarray | None = None,
) -> Probe:
    """Fit on the split's training rows that have a label, and on their `views` (scans, views, features) if given."""
    rows = np.flatnonzero(split.train & target.known)
    fitted_on = take_rows(features, rows)
    if views is not None:
        fitted_on = np.concatenate([features[rows, None], views[rows]], axis=1).reshape(-1, features.shape[1])
        rows = rows.repeat(1 + views.shape[1])  # a scan's views are its subject's, and so share its inner fold
    return fit_probe(
        fitted_on,
        target.values[rows],
        len(target.classes),
        split.sites[rows],
        split.subjects[rows],
        standardise,
        target.metrics[0],
        learner,
        split.whole_sites[rows],
    )


def learner_of(settings: Eval) -> Learner | None:
    """Return the recipe's kind of probe, or None for the linear one."""
    if plugins.is_own(settings.probe):
        return estimator_learner(estimator_named(settings.probe, settings.probe_options))
    return SVM if settings.probe == "svm" else None


def estimator_named(name: str, options: Mapping[str, Any]) -> Any:
    """`name` is that of an estimator, or of a class or function that makes one."""
    part = plugins.resolve(name, "eval.probe")
    try:
        estimator = clone(part).set_params(**options) if isinstance(part, BaseEstimator) else part(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"eval.probe={name} cannot be made ({error}). Check it and eval.probe_options.") from error
    if not isinstance(estimator, BaseEstimator):
        raise InputError(f"eval.probe={name} is no scikit-learn estimator. Name one, as in sklearn.svm:LinearSVC.")
    return estimator


def head_of(probe: Probe) -> Head:
    head = Head(probe.mean, probe.scale, probe.weight, probe.bias)
    if isinstance(probe.feature_map, SupportVectors):
        head.lift = RbfLift(probe.feature_map.vectors)
    elif probe.feature_map:
        head.lift = NumpyLift(probe.feature_map)
    return head


def probe_tensors(name: str, probe: Probe) -> dict[str, np.ndarray]:
    parts = {part: np.asarray(getattr(probe, part)) for part in _PARTS}
    if isinstance(probe.feature_map, SupportVectors):
        parts["support_vectors"] = probe.feature_map.vectors
    elif isinstance(probe.feature_map, EstimatorScores):
        parts |= {
            "rows": probe.feature_map.rows,
            "truth": probe.feature_map.truth,
            "scores": probe.feature_map(probe.feature_map.rows[:8]),
        }
    return {f"{name}/{part}": values for part, values in parts.items()}


def probe_from(tensors: Mapping[str, np.ndarray], name: str, estimator: Any = None) -> Probe:
    """Undo `probe_tensors`. A probe that holds an estimator is fitted again, and must then give the same."""
    lift: SupportVectors | EstimatorScores | None = None
    if f"{name}/support_vectors" in tensors:
        lift = SupportVectors(tensors[f"{name}/support_vectors"])
    elif f"{name}/rows" in tensors:
        lift = EstimatorScores(estimator, tensors[f"{name}/rows"], tensors[f"{name}/truth"])
        then = tensors[f"{name}/scores"]
        if not np.allclose(lift(lift.rows[:8]), then, rtol=0, atol=1e-3 * np.abs(then).max()):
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
        feature_map=lift,
    )


def save_probes(path: Path, probes: Mapping[str, Probe]) -> None:
    tensors: dict[str, np.ndarray] = {}
    for name, probe in probes.items():
        tensors |= probe_tensors(name, probe)
    write_tensors(path, tensors, {})
