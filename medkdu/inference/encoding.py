"""Takes new scans, or the rows of a table, to the inputs of a saved model, and says what is doubtful about each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import pandas as pd
import torch
from torch import nn

from medkdu.console import progress
from medkdu.data.preprocessing import Prepared, read_each, unfamiliar
from medkdu.data.seen import SEEN, SEEN_ID, SeenHashes
from medkdu.errors import InputError, Problem, ProblemsError, listing
from medkdu.evaluation.model_ids import REGIONS
from medkdu.inference.new_scans import Source
from medkdu.inference.table_inputs import given_columns, table_inputs
from medkdu.model.encoder import Encoder
from medkdu.model.saved import Model, SavedModel
from medkdu.recipe.training_keys import Train
from medkdu.training.hardware import choose_hardware

UNLIKE = "unlike the training scans"
ADAPTED = "adapted to its site"

_VALUES_IN_A_BATCH = 2**22
_LARGEST_BATCH = 64


@dataclass(frozen=True)
class Reading:
    """What an encoder made of one scan.

    Attributes:
        notes: The warnings from reading and preparing it.
        inputs: What a saved model's probes take.
        unusable: Why those cannot answer for it, or "".
    """

    features: np.ndarray
    strangeness: float
    seen: bool
    notes: list[str]
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    tiv_ml: float | None = None
    unusable: str = ""

    def flags(self, adapted: bool = False) -> list[str]:
        """Return what must be said beside any result for this scan: a prediction, a map or its features."""
        flags = []
        if self.unusable or self.strangeness > 1 or np.isnan(self.strangeness):
            flags.append(UNLIKE)
        if self.seen:
            flags.append(SEEN)
        if adapted:
            flags.append(ADAPTED)
        return flags + self.notes


# For each scan its reading, or why it is unusable.
Readings = list[Reading | InputError]


def flag_summary(scans: Iterable[tuple[str, Sequence[str]]]) -> dict[str, str]:
    """Take each scan's name and flags, and return for each flag a sentence that counts and names its scans."""
    flagged: dict[str, list[str]] = {}
    for name, flags in scans:
        for flag in flags:
            flagged.setdefault(flag, []).append(name)
    return {flag: f'Flagged "{flag}": {len(names)} scan(s) ({listing(names, 3)}).' for flag, names in flagged.items()}


def with_seen_ids(seen: SeenHashes, sources: Sequence[Source], readings: Sequence[Reading | InputError]) -> Readings:
    """Flag the other scans of people who were trained on."""
    people = pd.DataFrame([source.subject.rpartition("/")[::2] for source in sources], columns=["study", "participant"])
    flagged = []
    for reading, is_same in zip(readings, seen.same_people(people), strict=True):
        if is_same and isinstance(reading, Reading) and not reading.seen:
            reading = replace(reading, notes=[*reading.notes, SEEN_ID])
        flagged.append(reading)
    return flagged


def read_all(encoder: Encoder, sources: Sequence[Source]) -> Readings:
    """Return a reading for each source, or why there is none."""
    (readings,) = encode_all([encoder], prepare_each(encoder, sources), len(sources))
    return readings


def prepare_each(encoder: Encoder, sources: Iterable[Source]) -> Iterator[Prepared | InputError]:
    """Yield each scan as in the encoder's training, or why it is unusable."""

    def prepare(source: Source) -> Prepared:
        if source.fault:
            raise InputError(source.fault)
        return encoder.prepare(source.path, source.item)

    return read_each(prepare, sources)


@torch.no_grad()
def encode_all(encoders: Sequence[Encoder], scans: Iterator[Prepared | InputError], total: int) -> list[Readings]:
    """Return each encoder's readings of the same `total` scans. An unusable scan's error stays in its place."""
    hardware = choose_hardware(Train(precision="fp32"))
    networks = nn.ModuleList(module for encoder in encoders for module in (encoder.network, *encoder.readers.values()))
    hardware.place(networks)
    batch_size = _VALUES_IN_A_BATCH // encoders[0].reference["template"].size
    batch_size = min(_LARGEST_BATCH, max(2, batch_size))

    by_encoder: list[Readings] = [[] for _ in encoders]
    with progress(f"Reading {total} scans", total) as advance, hardware.inference(networks):
        while batch := list(islice(scans, batch_size)):
            for encoder, readings in zip(encoders, by_encoder, strict=True):
                readings += _encode_batch(encoder, batch, hardware.device)
            for _ in batch:
                advance("")
    return by_encoder


def _encode_batch(encoder: Encoder, batch: Sequence[Prepared | InputError], device: torch.device) -> Readings:
    prepared = [scan for scan in batch if isinstance(scan, Prepared)]
    readings = iter(_encode(encoder, prepared, device))
    return [scan if isinstance(scan, InputError) else next(readings) for scan in batch]


def _encode(encoder: Encoder, scans: Sequence[Prepared], device: torch.device) -> list[Reading]:
    if not scans:
        return []
    images = encoder.inputs(scans)
    features = encoder.network(images.to(device)).cpu().numpy()
    inputs = {}
    for name, reader in encoder.readers.items():
        inputs[name] = features if reader is encoder.network else reader(images.to(device)).cpu().numpy()
    if scans[0].regions is not None:
        inputs[str(REGIONS)] = np.array([scan.regions for scan in scans])
    strangeness = encoder.strangeness(images, features).tolist()
    seen = encoder.has_seen(scans).tolist()
    readings = []
    for row, scan in enumerate(scans):
        notes = [*unfamiliar(scan.facts, encoder.info.appearance), *scan.notes]
        own = {name: values[row] for name, values in inputs.items()}
        unusable = "" if seen[row] else encoder.unusable(images[row], scan.facts)
        readings.append(Reading(features[row], strangeness[row], seen[row], notes, own, scan.facts.tiv_ml, unusable))
    return readings


def usable(readings: Iterable[Reading | InputError]) -> list[Reading]:
    return [reading for reading in readings if isinstance(reading, Reading)]


def usable_rows(readings: Iterable[Reading | InputError]) -> list[int]:
    return [row for row, reading in enumerate(readings) if isinstance(reading, Reading)]


def require_all(readings: Sequence[Reading | InputError], ending: str = "") -> list[Reading]:
    """Return the readings, or raise one error that lists every unusable scan and closes with `ending`."""
    causes = dict.fromkeys(str(reading) for reading in readings if isinstance(reading, InputError))
    if causes:
        raise ProblemsError([Problem("Unusable scans", cause) for cause in causes], ending)
    return usable(readings)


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
    rows = usable_rows(readings)
    sound = usable(readings)
    if not model.predictor.encodings or not rows:
        return readings
    cells = pd.DataFrame([sources[row].cells for row in rows], columns=given_columns(model), index=rows)
    table = table_inputs(model, cells, [reading.tiv_ml for reading in sound])

    completed = list(readings)
    for position, (row, reading) in enumerate(zip(rows, sound, strict=True)):
        if table.faults[position]:
            completed[row] = InputError(f"{sources[row].name}: {table.faults[position]}")
        else:
            inputs = reading.inputs | {name: values[position] for name, values in table.inputs.items()}
            notes = [*reading.notes, *table.notes[position]]
            completed[row] = replace(reading, inputs=inputs, notes=notes, seen=reading.seen or table.seen[position])
    return completed


def stacked_inputs(readings: Sequence[Reading]) -> dict[str, np.ndarray]:
    return {name: np.stack([reading.inputs[name] for reading in readings]) for name in readings[0].inputs}
