"""Scores new scans from model/ alone, or from all the seeds of a sweep."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.errors import InputError, listing
from medkdu.evaluation import log_odds
from medkdu.evaluation.failures import saturated
from medkdu.evaluation.harmonise import FEWEST_SCANS, Harmoniser
from medkdu.files import require_new
from medkdu.inference import card
from medkdu.inference.finding import find_sources
from medkdu.inference.kept_columns import kept_names
from medkdu.inference.output import Output, ScanTable, require_usable
from medkdu.inference.reading import read_for, stacked_inputs
from medkdu.inference.sources import Reading, usable
from medkdu.inference.table_inputs import given_columns
from medkdu.reports.findings import headline_alerts
from medkdu.study.predictor import ENCODER
from medkdu.study.saved import Model, SavedModel, load_model
from medkdu.study.sweeps import listed_runs


def predict(
    folder: Path,
    files: Sequence[str | Path],
    out: Path | None,
    *,
    skip_bad: bool = False,
    adapt: bool = False,
    keep: Sequence[str] = (),
    trust_code: bool = False,
) -> Output:
    """Return a row for each scan: its path, the kept columns, a prediction of each target, and its flags.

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
    if adapt and not model.about["adapted_by"]:
        raise InputError(
            f"{model.folder}: no score says what --adapt does to it. Train with eval.harmonise and eval.adapt. "
            "Only a model on an encoder's features alone can adapt, and with no covariate removed or kept."
        )
    kept = kept_names(keep, output_columns=["path", *model.targets, "flag"])
    sources = find_sources(model, files, kept, given_columns(model))
    readings_by_member = read_for(members, sources)
    readings = readings_by_member[0]
    require_usable(readings, skip_bad)

    predictions = _mean_predictions(members, readings_by_member, adapt)
    columns = {target: _column(model.classes(target), values) for target, values in predictions.items()}
    table = ScanTable(sources, readings, kept, pd.DataFrame(columns), adapted=adapt)

    scored = [source.name for source, reading in zip(sources, readings, strict=True) if isinstance(reading, Reading)]
    notes = [
        *_estimates(model, adapt),
        *_ensemble_notes(members),
        *table.flag_notes(),
        *_implausible(model, predictions, np.array(scored)),
    ]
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


def _mean_predictions(
    members: Sequence[Model], readings_by_member: Sequence[Sequence[Reading | InputError]], adapt: bool
) -> dict[str, np.ndarray]:
    """Return each target's values or probabilities for the usable scans, averaged over the members."""
    by_target: dict[str, list[np.ndarray]] = {target: [] for target in members[0].targets}
    for member, readings in zip(members, readings_by_member, strict=True):
        inputs = stacked_inputs(usable(readings))
        if adapt and isinstance(member, SavedModel):
            inputs[ENCODER] = _adapted(member, inputs[ENCODER])
        for target, predictions in by_target.items():
            predictions.append(member.predictor.predict(target, inputs))
    return {target: np.mean(predictions, axis=0) for target, predictions in by_target.items()}


def _adapted(model: SavedModel, features: np.ndarray) -> np.ndarray:
    """Harmonise the features of one new site with those of the training sites."""
    if len(features) < FEWEST_SCANS:
        raise InputError(f"--adapt needs at least {FEWEST_SCANS} scans of the new site, and far more to do well.")
    harmonise = Harmoniser(model.about["harmonise"], model.reference["mean"], model.reference["within_sites"])
    one_site = np.zeros(len(features))
    return harmonise(features, one_site)


def _column(classes: list[str], predicted: np.ndarray) -> list[str] | list[float]:
    """Return the likeliest of many classes, the probability of the second of two, or the value."""
    if len(classes) > 2:
        return [classes[index] for index in predicted.argmax(1)]
    if classes:
        return predicted[:, 1].tolist()
    return predicted.tolist()


def _estimates(model: Model, adapt: bool) -> Iterator[str]:
    """Say how well the model is expected to do, with or without adapting."""
    if adapt:
        return card.estimates(model.about | {"estimated_by": model.about["adapted_by"]})
    return card.estimates(model.about)


def _ensemble_notes(members: Sequence[Model]) -> Iterator[str]:
    """Say whose scores were shown, and give the alerts that the first member does not have."""
    if len(members) == 1:
        return
    yield f"Those scores are the first of {len(members)} averaged models'. medkdu compare scores the ensemble."
    shown = headline_alerts(members[0].about)
    for member in members[1:]:
        for text in headline_alerts(member.about):
            if text not in shown:
                yield f"Warning: {member.folder}: {text}"


def _implausible(model: Model, predictions: dict[str, np.ndarray], names: np.ndarray) -> Iterator[str]:
    """Warn of values that the target cannot have, and of probabilities that are all but certain."""
    for target, values in predictions.items():
        if model.classes(target):
            implausible = saturated(log_odds.from_probabilities(values))
            reason = "saturated"
        else:
            # A model from the first release records no range.
            low, high = model.about.get("ranges", {}).get(target, (-np.inf, np.inf))
            implausible = (values < low) | (values > high)
            reason = f"outside the possible range of {low:.3g} to {high:.3g}"
        if implausible.any():
            scans = listing(names[implausible], 3)
            yield f'Warning: {implausible.sum()} prediction(s) of "{target}" are {reason} ({scans}).'
