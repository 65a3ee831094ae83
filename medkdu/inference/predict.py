"""Scores new scans from model/ alone, or from all the seeds of a sweep."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from medkdu.data.tables.headers import header_key
from medkdu.data.tables.numbers import as_years
from medkdu.errors import InputError
from medkdu.evaluation.confounds import FEWEST_SCANS, Harmoniser
from medkdu.evaluation.failures import saturated
from medkdu.evaluation.log_odds import of_mean_probability
from medkdu.files import require_new
from medkdu.inference import card
from medkdu.inference.encoding import Reading, Readings, read_for, stacked_inputs, usable, usable_rows, with_seen_ids
from medkdu.inference.new_scans import Source, find_sources, kept_names
from medkdu.inference.output import ScanTable, TableWithNotes, require_usable
from medkdu.inference.table_inputs import given_columns
from medkdu.model.predictor import ENCODER
from medkdu.model.saved import Model, SavedModel, load_model
from medkdu.reports.findings import model_alerts
from medkdu.runs.sweeps import listed_runs

# A new scanner can shift a value out of its possible range, but not by this many widths of that range.
_MOST_RANGES = 2
_GAP = "corrected_gap"
_GAP_Z = "corrected_gap_z"
_ANOTHER_SITE = "not from the site that the model is calibrated for"


def predict(
    folder: Path,
    files: Sequence[str | Path],
    out: Path | None,
    *,
    skip_bad: bool = False,
    adapt: bool = False,
    keep: Sequence[str] = (),
    trust_code: bool = False,
) -> TableWithNotes:
    """Return a row for each scan: its path, the kept columns, a prediction of each target, and its flags.

    A value has its 90% interval in `TARGET_low` and `TARGET_high`.
    Where the run showed that a target's probabilities are off, its column is `TARGET_score`, and holds log odds.

    Args:
        folder: A finished run, its model/ folder, or a sweep over seeds, whose predictions are averaged.
        files: Scans, folders of a DICOM series, or tables of scans.
        out: A new CSV file for the table. With None, nothing is written.
        skip_bad: Leave an unusable scan's row empty, and go on.
        adapt: The scans are one new site, whose features are harmonised first.
        keep: Roles (id, subject, session, site) or columns of the tables, to carry into the output.
        trust_code: Import the encoder's code, if the folder names some.
    """
    if out is not None:
        require_new(out, folder=False)
    members = _load_members(folder, trust_code)
    model = members[0]  # its scores and flags are the ones that are shown
    if adapt and model.info.calibration:
        raise InputError(f"{model.folder}: it is calibrated for its site already. Leave --adapt out.")
    if adapt and not model.info.adapted_by:
        raise InputError(
            f"{model.folder}: no score says what --adapt does to it. Train with eval.harmonise and eval.adapt. "
            "Only a model on an encoder's features alone can adapt, and with no covariate removed or kept."
        )
    scores = {target for member in members for target in card.scores_only(member.info, adapt)}
    margins = {target: _margin(members, target, adapt) for target in model.info.targets}
    headers = {target: _headers(target, target in scores, margin) for target, margin in margins.items()}
    taken = [name for own in headers.values() for name in own if name not in headers]
    kept = kept_names(keep, output_columns=["path", *taken, *map(_true_name, headers), _GAP, _GAP_Z, "flag"])
    sources = find_sources(model, files, kept, given_columns(model))
    readings_by_member = _usable_for_all(read_for(members, sources))
    if not usable(readings_by_member[0]):
        require_usable(readings_by_member[0], skip_bad)

    predictions = _mean_predictions(members, readings_by_member, adapt)
    readings, possible = _judged(model, sources, readings_by_member[0], predictions)
    require_usable(readings, skip_bad)
    columns: dict[str, Sequence[object]] = {}
    for target, values in predictions.items():
        own = _columns(model.info.classes(target), values[possible], target in scores, margins[target])
        columns |= zip(headers[target], own, strict=True)
    answered = [sources[row] for row in usable_rows(readings)]
    gaps, gap_notes = _age_gaps(members, answered, columns, adapt)

    targets = {header_key(target): target for target in headers}
    kept = [_true_name(targets[header_key(name)]) if header_key(name) in targets else name for name in kept]
    readings = with_seen_ids(model.seen, sources, readings)
    table = ScanTable(sources, readings, kept, pd.DataFrame(columns | gaps), adapted=adapt)
    notes = [*_estimates(model, adapt, scores), *gap_notes, *_ensemble_notes(members), *table.flag_notes()]
    return table.output(notes, out)


def _load_members(folder: Path, trust_code: bool) -> list[Model]:
    """Return the folder's model, or the model of each seed of a sweep."""
    runs = listed_runs(folder.expanduser())
    if not runs:
        return [load_model(folder, trust_code=trust_code)]
    if any(set(run["values"]) != {"seed"} for run in runs):
        raise InputError(f"{folder}: only a sweep over seeds makes an ensemble. Give one of its runs.")
    members = [load_model(folder / run["folder"], trust_code=trust_code) for run in runs]
    first = members[0]
    for member in members[1:]:
        # Each scan is prepared once, for all of them.
        if _preparation(member) != _preparation(first):
            raise InputError(f"{member.folder} prepares scans differently from {first.folder}. Give one of them.")
    return members


def _preparation(model: Model) -> tuple[object, ...]:
    """Return what decides how a scan is read and preprocessed. A table's columns do not."""
    data = model.config.data
    return model.config.image, data.orientation, data.voxel_mm, data.volumes, model.predictor.columns


def _usable_for_all(readings_by_member: Sequence[Readings]) -> list[Readings]:
    """A scan that one member cannot answer for is unusable for all."""
    errors = {row: x for readings in readings_by_member for row, x in enumerate(readings) if isinstance(x, InputError)}
    return [[errors.get(row, reading) for row, reading in enumerate(readings)] for readings in readings_by_member]


def _mean_predictions(
    members: Sequence[Model], readings_by_member: Sequence[Readings], adapt: bool
) -> dict[str, np.ndarray]:
    """Return for the usable scans each target's mean value, or the log odds of each class's mean probability."""
    by_target: dict[str, list[np.ndarray]] = {target: [] for target in members[0].info.targets}
    for member, readings in zip(members, readings_by_member, strict=True):
        inputs = stacked_inputs(usable(readings))
        if adapt and isinstance(member, SavedModel):
            inputs[ENCODER] = _adapted(member, inputs[ENCODER])
        for target, predictions in by_target.items():
            predictions.append(member.predictor.decide(target, inputs))
    return {
        target: of_mean_probability(own) if members[0].info.classes(target) else np.mean(own, axis=0)
        for target, own in by_target.items()
    }


def _adapted(model: SavedModel, features: np.ndarray) -> np.ndarray:
    """Harmonise the features of one new site with those of the training sites."""
    if len(features) < FEWEST_SCANS:
        raise InputError(f"--adapt needs at least {FEWEST_SCANS} scans of the new site, and far more to do well.")
    harmonise = Harmoniser(model.info.harmonise, model.reference["mean"], model.reference["within_sites"])
    one_site = np.zeros(len(features))
    return harmonise(features, one_site)


def _headers(target: str, is_score: bool, margin: float | None) -> list[str]:
    if margin is not None:
        return [target, f"{target}_low", f"{target}_high"]
    return [card.score_name(target) if is_score else target]


def _true_name(target: str) -> str:
    """Return the header of a kept column that is named like a target."""
    return f"{target}_true"


def _margin(members: Sequence[Model], target: str, adapt: bool) -> float | None:
    """Return half the width of a value's interval, if it has one. An ensemble takes its members' mean."""
    margins = [member.info.margins_if_adapted if adapt else member.info.margins for member in members]
    return float(np.mean([own[target] for own in margins])) if all(target in own for own in margins) else None


def _columns(classes: list[str], predicted: np.ndarray, is_score: bool, margin: float | None) -> list[Sequence[object]]:
    """Return the likeliest of many classes, the probability or log odds of the second of two, or the value.

    A value is followed by the ends of its interval.
    """
    if len(classes) > 2:
        return [[classes[index] for index in predicted.argmax(1)]]
    if classes:
        return [(predicted[:, 1] if is_score else expit(predicted[:, 1])).tolist()]
    shifts = [0] if margin is None else [0, -margin, margin]
    return [(predicted + shift).tolist() for shift in shifts]


def _age_gaps(
    members: Sequence[Model], sources: Sequence[Source], columns: Mapping[str, Sequence[object]], adapt: bool
) -> tuple[dict[str, Sequence[object]], list[str]]:
    """Return a brain-age model's columns of gaps, if the scans come with ages, and what there is to say of them."""
    info = members[0].info
    if not info.age_controls:
        return {}, []
    if adapt:
        return {}, ["There is no brain-age gap, since its line is that of predictions without --adapt."]
    lines = [member.info.age_gap for member in members if member.info.age_gap]
    if not lines:
        return {}, ["The model has no line to correct a brain-age gap by. medkdu calibrate gives it one."]
    if not any(source.age for source in sources):
        return {}, ["For the brain-age gap, give a table with a column age."]
    target = next(name for name in info.targets if header_key(name) == "age")
    ages = np.array([as_years(source.age) for source in sources], float)
    low, high = info.ranges[target]
    ages[~((ages > max(low, 0)) & (ages <= high))] = np.nan
    expected = np.mean([line["slope"] * ages + line["intercept"] for line in lines], axis=0)
    gaps = np.array(columns[target]) - ages - expected
    found: dict[str, Sequence[object]] = {_GAP: gaps.tolist()}
    if spread := lines[0]["spread"]:
        found[_GAP_Z] = (gaps / spread).tolist()
    lacking = int(np.isnan(ages).sum())
    if not lacking:
        return found, []
    return found, [f"{lacking} scan(s) have no age from {max(low, 0):.0f} to {high:.0f} years, and so no gap."]


def _estimates(model: Model, adapt: bool, scores: set[str]) -> Iterator[str]:
    """Say how well the model is expected to do, with or without adapting."""
    info = replace(model.info, uncalibrated=list(scores))
    if adapt:
        info = replace(info, estimated_by=info.adapted_by, margins=info.margins_if_adapted)
    return card.estimates(info)


def _ensemble_notes(members: Sequence[Model]) -> Iterator[str]:
    """Say whose scores were shown, and give the alerts that the first member does not have."""
    if len(members) == 1:
        return
    yield f"Those scores are the first of {len(members)} averaged models'. medkdu compare scores the ensemble."
    shown = model_alerts(members[0].info)
    for member in members[1:]:
        for text in model_alerts(member.info):
            if text not in shown:
                yield f"Warning: {member.folder}: {text}"


def _judged(
    model: Model, sources: Sequence[Source], readings: Readings, predictions: dict[str, np.ndarray]
) -> tuple[Readings, np.ndarray]:
    """Flag the scans whose predictions are implausible, and put an error in the place of one whose is absurd.

    Return the readings, and a mask of the predictions that are left.
    """
    judged = list(readings)
    rows = usable_rows(readings)
    flags = [[_ANOTHER_SITE] if model.info.is_calibrated_elsewhere(sources[row].site) else [] for row in rows]
    possible = np.ones(len(rows), bool)
    for target, values in predictions.items():
        if model.info.classes(target):
            absurd = np.isnan(values).any(1)
            implausible, flag = saturated(values), f"{target} is saturated"
        else:
            low, high = model.info.ranges.get(target, (-np.inf, np.inf))
            beyond = np.maximum(low - values, values - high)
            absurd = ~(beyond <= _MOST_RANGES * (high - low))
            implausible, flag = beyond > 0, f"{target} is outside its possible range of {low:.3g} to {high:.3g}"
        for position in np.flatnonzero(implausible):
            flags[position].append(flag)
        for position in np.flatnonzero(absurd):
            judged[rows[position]] = InputError(
                f'{sources[rows[position]].name}: the model gives it an impossible "{target}", so it is not what the '
                "model was trained on. Check its modality, processing and units."
            )
        possible &= ~absurd
    for row, own in zip(rows, flags, strict=True):
        reading = judged[row]
        if isinstance(reading, Reading):
            judged[row] = replace(reading, notes=[*reading.notes, *own])
    return judged, possible
