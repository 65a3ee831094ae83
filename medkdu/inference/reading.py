"""Gathers every input of a saved model for new scans, or for the rows of a table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from medkdu.errors import InputError
from medkdu.inference.sources import Reading, Source, encode_all, prepare_each
from medkdu.inference.table_inputs import given_columns, measured_columns, table_inputs
from medkdu.study.saved import Model, SavedModel

Readings = list[Reading | InputError]


def read_for(models: Sequence[Model], sources: Sequence[Source]) -> list[Readings]:
    """Return each model's readings. They must prepare scans alike, and take the same columns."""
    encoders = [model for model in models if isinstance(model, SavedModel)]
    if encoders:
        # Seeds may have saved different models, and only one with regions measures those.
        preparer = max(encoders, key=lambda model: model.has_regions)
        of_images = encode_all(encoders, prepare_each(preparer, sources), len(sources))
    else:
        of_images = [[Reading(np.empty(0), 0.0, False, []) for _ in sources] for _ in models]
    return [for_probes(model, sources, readings) for model, readings in zip(models, of_images, strict=True)]


def for_probes(model: Model, sources: Sequence[Source], readings: Readings) -> Readings:
    """Add the inputs that a table gives, and put an error in the place of a scan that the model cannot answer for."""
    readings = list(readings)
    for row, (source, reading) in enumerate(zip(sources, readings, strict=True)):
        if isinstance(model, SavedModel) and isinstance(reading, Reading):
            cause = model.misnamed(source.path) or reading.unusable
            if cause:
                readings[row] = InputError(f"{source.name}: {cause}")
    return _with_table_inputs(model, sources, readings)


def _with_table_inputs(model: Model, sources: Sequence[Source], readings: Readings) -> Readings:
    rows = [row for row, reading in enumerate(readings) if isinstance(reading, Reading)]
    usable = [reading for reading in readings if isinstance(reading, Reading)]
    if not model.predictor.encodings or not rows:
        return readings
    cells = pd.DataFrame([sources[row].cells for row in rows], columns=given_columns(model), index=rows)
    for name in measured_columns(model):
        cells[name] = [str(reading.tiv_ml) for reading in usable]
    table = table_inputs(model, cells)

    completed = list(readings)
    for position, (row, reading) in enumerate(zip(rows, usable, strict=True)):
        if table.faults[position]:
            completed[row] = InputError(f"{sources[row].name}: {table.faults[position]}")
        else:
            inputs = reading.inputs | {name: values[position] for name, values in table.inputs.items()}
            notes = [*reading.notes, *table.notes[position]]
            completed[row] = replace(reading, inputs=inputs, notes=notes, seen=reading.seen or table.seen[position])
    return completed


def stacked_inputs(readings: Sequence[Reading]) -> dict[str, np.ndarray]:
    return {name: np.stack([reading.inputs[name] for reading in readings]) for name in readings[0].inputs}
