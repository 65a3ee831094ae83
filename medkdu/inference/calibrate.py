"""Fits a saved model to one new site, from a few labelled scans of it."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.tables.headers import header_key
from medkdu.errors import InputError, listing
from medkdu.evaluation import new_site
from medkdu.evaluation.groups import first_of_each
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.new_site import Correction
from medkdu.files import atomic_folder, require_new, write_json
from medkdu.inference import card
from medkdu.inference.new_cohort import read_new_cohort, recipe_for_table
from medkdu.model.history import write_history
from medkdu.model.info import FILE, AgeGap, ModelInfo
from medkdu.model.saved import load_model
from medkdu.runs.sweeps import require_one_run
from medkdu.seeds import id_keys

Prevalence = float | Mapping[str, float] | None


@dataclass(frozen=True)
class _LocalPeople:
    """One target's labels and the model's outputs, for one scan of each person who has that label."""

    target: Target
    outputs: np.ndarray
    source: str

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.target.values.astype(int), minlength=len(self.target.classes))

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.source}: {cause} Or name the other targets in eval.targets, and it stays as it is.")


@dataclass(frozen=True)
class _Calibrated:
    """What one target gets. `margin` is None for classes, and where the people are too few for an interval."""

    correction: Correction
    prevalence: float | None = None
    margin: float | None = None
    age_gap: AgeGap | None = None


def calibrate(
    folder: Path, table: Path, out: Path, overrides: Mapping[str, Any], prevalence: Prevalence, trust_code: bool
) -> str:
    """Write the calibrated model into `out`/model, and the record of ids beside it. Return what was done."""
    out = out.expanduser().resolve()
    require_new(out, folder=True)
    require_one_run(folder, "is calibrated by itself")
    model = load_model(folder, trust_code)
    info, predictor = model.info, model.predictor
    if info.calibration:
        raise InputError(f"{folder}: this model is calibrated already. Give the one that it was made from.")
    if out.is_relative_to(model.folder.resolve()):
        raise InputError(f"{out}: this lies in the model's own folder. Choose an --out outside it.")
    config = recipe_for_table(model, table.expanduser(), overrides)
    data, inputs, warnings = read_new_cohort(model, config, out, is_scored=False)
    site = _only_site(data)
    local = [_local_people(data, target, predictor.outputs(target.name, inputs)) for target in data.tested_targets]
    prevalences = _by_target(prevalence, local)

    records = {}
    for people in local:
        name = people.target.name
        fitted = _fit(info, people, prevalences.get(name))
        predictor = predictor.corrected(name, fitted.correction, fitted.prevalence or 0.5)
        margins = info.margins if fitted.margin is None else info.margins | {name: fitted.margin}
        info = replace(info, margins=margins, age_gap=fitted.age_gap or info.age_gap)
        records[name] = {
            "people": len(people.outputs),
            "slope": fitted.correction.slope,
            "offsets": fitted.correction.offsets.tolist(),
            "prevalence": fitted.prevalence,
            "has_local_interval": fitted.margin is not None,
        }
        if fitted.prevalence and name not in prevalences:
            warnings.append(f'"{name}" is taken to be as common as in this table. If it is not, give --prevalence.')
    still_off = [name for name in info.uncalibrated if name not in records]
    info = replace(info, calibration={"site": site, "targets": records}, uncalibrated=still_off, adapted_by=[])

    with atomic_folder(out) as scratch:
        (new_model := scratch / "model").mkdir()
        for file in filter(Path.is_file, model.folder.iterdir()):
            shutil.copyfile(file, new_model / file.name)
        predictor.save(new_model)
        write_history(new_model, model.seen.also(data.as_seen("calibration", data.has_a_label)))
        write_json(new_model / FILE, info.as_json())
    lines = [*(f"Warning: {warning}" for warning in dict.fromkeys(warnings)), *card.at_a_site(info)]
    lines.append(f"Give this to predict, validate, explain or export as the model: {out}")
    return "\n".join([*lines, "To share it, send only its model/ folder. The file beside that is private."])


def _only_site(data: LabelledCohort) -> str:
    sites = np.unique(data.cohort.sites).tolist()
    if len(sites) > 1:
        raise InputError(
            f"{data.cohort.source}: its scans are from {len(sites)} sites ({listing(sites)}), and a model is "
            "calibrated for one. Give a table of one site's scans."
        )
    return sites[0]


def _local_people(data: LabelledCohort, target: Target, outputs: np.ndarray) -> _LocalPeople:
    order = id_keys(data.cohort.ids).argsort()
    rows = first_of_each(data.cohort.people, order[target.known[order]])
    people = _LocalPeople(target.scored(rows), outputs[rows].astype(float), str(data.cohort.source))
    if len(rows) < new_site.FEWEST_PEOPLE:
        raise people.refusal(
            f'only {len(rows)} people have a label for "{target.name}". Give at least {new_site.FEWEST_PEOPLE}, and '
            "20 if you can."
        )
    return people


def _by_target(prevalence: Prevalence, local: Sequence[_LocalPeople]) -> dict[str, float]:
    """Return the prevalences that were stated. One number is for the one target that can be meant."""
    if prevalence is None:
        return {}
    binary = {people.target.name: people for people in local if people.target.kind == "binary"}
    if not binary:
        raise InputError("--prevalence is for a target of two classes, and the table has none. Leave it out.")
    if not isinstance(prevalence, Mapping):
        meant = [name for name, people in binary.items() if not people.counts.all()] or list(binary)
        if len(meant) > 1:
            raise InputError(f"--prevalence may be for {listing(meant)}. Name each, as in {meant[0]}={prevalence}.")
        prevalence = {meant[0]: prevalence}
    names = {header_key(name): name for name in binary}
    for name, value in prevalence.items():
        if header_key(name) not in names:
            raise InputError(
                f'--prevalence: "{name}" is no target of two classes here. Choose from: {listing(binary)}.'
            )
        if not 0 < value < 1:
            raise InputError(f"--prevalence is {value:g}. Give a share between 0 and 1, such as 0.05 for 5%.")
    return {names[header_key(name)]: float(value) for name, value in prevalence.items()}


def _fit(info: ModelInfo, people: _LocalPeople, prevalence: float | None) -> _Calibrated:
    if people.target.kind == "continuous":
        return _fit_value(info, people)
    if people.target.kind == "binary":
        return _fit_two_classes(info, people, prevalence)
    target = people.target
    if rare := np.array(target.classes)[people.counts < new_site.FEWEST_OF_EACH_OF_MANY].tolist():
        raise people.refusal(
            f'"{target.name}" needs {new_site.FEWEST_OF_EACH_OF_MANY} people of each class. Add {listing(rare)}.'
        )
    return _Calibrated(new_site.correct_classes(people.outputs, target.values))


def _fit_value(info: ModelInfo, people: _LocalPeople) -> _Calibrated:
    predicted, truth = people.outputs[:, 0], people.target.values
    line = new_site.correct_value(predicted, truth)
    calibrated = _Calibrated(
        Correction(line.slope, np.array([line.intercept])), None, new_site.local_margin(line.errors)
    )
    if not (info.age_controls and header_key(people.target.name) == "age"):
        return calibrated
    # Few controls, or controls of one age, cannot show how the gap falls with age. The study's controls did.
    slope = None
    if info.age_gap and not new_site.has_a_slope(predicted, truth):
        slope = info.age_gap["slope"]
    elif not np.ptp(truth):
        slope = 0.0
    gap = new_site.fit_line(truth, line.slope * predicted + line.intercept - truth, slope)
    spread = float(np.sqrt(np.mean(gap.errors**2)))
    return replace(calibrated, age_gap={"slope": gap.slope, "intercept": gap.intercept, "spread": spread})


def _fit_two_classes(info: ModelInfo, people: _LocalPeople, prevalence: float | None) -> _Calibrated:
    target = people.target
    if prevalence is None and not people.counts.all():
        raise people.refusal(
            f'everyone\'s "{target.name}" is {target.classes[people.counts.argmax()]}, so the table cannot show how '
            f"common {target.classes[1]} is at this site. Give that share, as in --prevalence 0.1."
        )
    aucs = [x["value"] for x in info.estimated_by if (x["target"], x["metric"]) == (target.name, "auc")]
    if not aucs and new_site.needs_an_auc(target.values):
        raise people.refusal(
            f'the model has no AUC for "{target.name}", so it needs ten people of each class. Add some.'
        )
    prevalence = prevalence or float(target.values.mean())
    auc = aucs[0] if aucs else np.nan
    return _Calibrated(new_site.correct_two_classes(people.outputs, target.values, prevalence, auc), prevalence)
