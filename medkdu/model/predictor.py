"""A saved model's probes. Its prediction is the sum of their outputs, each on an input of its own."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from medkdu import plugins
from medkdu.data.tables.values import Encoding
from medkdu.errors import InputError
from medkdu.evaluation import log_odds
from medkdu.evaluation.confounds import CovariateEffect
from medkdu.evaluation.new_site import Correction
from medkdu.evaluation.nonlinear_probes import (
    VOTE_TEMPERATURE,
    VOTERS,
    NeighbourVotes,
    SupportVectors,
    estimator_named,
)
from medkdu.evaluation.outcomes import probe_from, probe_tensors
from medkdu.evaluation.probes import Probe
from medkdu.files import read_tensors, write_tensors
from medkdu.model.info import ModelInfo, require_trust
from medkdu.networks.heads import Head, NeighbourFeatureMap, NumpyFeatureMap, RbfFeatureMap

# The inputs are named for their models, but for these: the features of model/'s own network, the columns of
# `eval.features`, and the covariates of `eval.residualise`.
ENCODER = "encoder"
COLUMNS = "columns"
NUISANCE = "nuisance"

FILE = "probes.safetensors"

# An input's name -> a row for each scan.
Inputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Predictor:
    """The probes of a saved model, and how their inputs are made of a table's columns.

    Attributes:
        probes: Target -> input -> its probe, with any stack's weight folded in.
        encodings: For each input that comes from a table, its columns.
        removed: For each input that is residualised, the effect of the input `nuisance`.
        estimators: For each input whose probes hold a scikit-learn estimator, its `name` and `options`.
    """

    probes: dict[str, dict[str, Probe]]
    encodings: dict[str, Encoding] = field(default_factory=dict)
    removed: dict[str, CovariateEffect] = field(default_factory=dict)
    estimators: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(name for probes in self.probes.values() for name in probes))

    @property
    def is_plain(self) -> bool:
        """Whether it is a linear probe on the encoder's features as they are."""
        return self.inputs == [ENCODER] and not self.holds_training_rows and not self.removed

    @property
    def holds_training_rows(self) -> bool:
        return any(probe.feature_map for probes in self.probes.values() for probe in probes.values())

    @property
    def columns(self) -> list[str]:
        """The table's columns that it reads."""
        return list(dict.fromkeys(name for encoding in self.encodings.values() for name in encoding.levels))

    def threshold(self, target: str) -> float:
        return next(iter(self.probes[target].values())).threshold

    def probed(self, name: str, inputs: Inputs) -> np.ndarray:
        """Return an input as its probes get it."""
        return inputs[name] - self.removed[name](inputs[NUISANCE]) if name in self.removed else inputs[name]

    def outputs(self, target: str, inputs: Inputs) -> np.ndarray:
        """Return one column of values, or a column of logits for each class."""
        return np.sum([probe.outputs(self.probed(name, inputs)) for name, probe in self.probes[target].items()], axis=0)

    def predict(self, target: str, inputs: Inputs) -> np.ndarray:
        """Return values (n,), or class probabilities (n, classes)."""
        outputs = self.outputs(target, inputs)
        return outputs[:, 0] if outputs.shape[1] == 1 else softmax(outputs, axis=1)

    def decide(self, target: str, inputs: Inputs) -> np.ndarray:
        """Return values (n,), or each class's log odds (n, classes)."""
        return log_odds.from_outputs(self.outputs(target, inputs))

    def corrected(self, target: str, correction: Correction, threshold: float) -> Self:
        """Return the predictor with a correction folded into the target's probes, and a new threshold."""
        probes: dict[str, Probe] = {}
        for name, probe in self.probes[target].items():
            offsets = 0 if probes else correction.offsets  # the outputs are added up, so only the first takes these
            weight, bias = correction.slope * probe.weight, correction.slope * probe.bias + offsets
            probes[name] = replace(probe, weight=weight, bias=bias, threshold=threshold)
        return replace(self, probes=self.probes | {target: probes})

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the tensors, and return the fields of `ModelInfo` that go with them."""
        tensors: dict[str, np.ndarray] = {}
        for target, probes in self.probes.items():
            for name, probe in probes.items():
                tensors |= probe_tensors(target if self.is_plain else f"{target}/{name}", probe)
        for name, effect in self.removed.items():
            tensors |= {f"{NUISANCE}:{name}/centre": effect.centre, f"{NUISANCE}:{name}/slopes": effect.slopes}
        write_tensors(folder / FILE, tensors, {})
        if self.is_plain:
            return {}
        return {
            "inputs": {target: list(probes) for target, probes in self.probes.items()},
            "encodings": {name: asdict(encoding) for name, encoding in self.encodings.items()},
            "residualised": list(self.removed),
            "estimators": self.estimators,
        }

    @classmethod
    def load(cls, folder: Path, info: ModelInfo, trust_code: bool) -> Self:
        if not (folder / FILE).is_file():
            raise InputError(f"{folder}: {FILE} not found. Give a finished run, or its whole model/ folder.")
        tensors = read_tensors(folder / FILE)[0]
        if info.inputs is None:
            return cls({target: {ENCODER: probe_from(tensors, target)} for target in info.targets})

        estimators = {}
        for name, estimator in (info.estimators or {}).items():
            if not plugins.is_own(estimator["name"]):
                raise InputError(f"{folder}: its probe is no import path. Copy the folder again.")
            require_trust(folder, "probe", estimator["name"], trust_code)
            estimators[name] = estimator_named(estimator["name"], estimator["options"])
        probes = {
            target: {name: probe_from(tensors, f"{target}/{name}", estimators.get(name)) for name in names}
            for target, names in info.inputs.items()
        }
        removed = {
            name: CovariateEffect(tensors[f"{NUISANCE}:{name}/centre"], tensors[f"{NUISANCE}:{name}/slopes"])
            for name in info.residualised or ()
        }
        encodings = {name: Encoding(**fields) for name, fields in (info.encodings or {}).items()}
        return cls(probes, encodings, removed, info.estimators or {})


def head_of(probe: Probe) -> Head:
    """Return a probe as a torch module."""
    head = Head(probe.mean, probe.scale, probe.weight, probe.bias)
    if isinstance(probe.feature_map, SupportVectors):
        head.feature_map = RbfFeatureMap(probe.feature_map.vectors)
    elif isinstance(votes := probe.feature_map, NeighbourVotes):
        head.feature_map = NeighbourFeatureMap(votes.rows[:], votes.truth, votes.classes, VOTERS, VOTE_TEMPERATURE)
    elif probe.feature_map:
        head.feature_map = NumpyFeatureMap(probe.feature_map)
    return head
