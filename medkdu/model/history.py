"""Records whom an encoder has seen, and finds that record again for a model folder or a file of weights.

Hashes of ids stay in the run folder, since a short id can be guessed from its hash. What is meant to be handed on,
which is model/ and every file of weights, knows its images, sites and labels alone.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from medkdu import upgrade
from medkdu.data.feature_matrix import Features
from medkdu.data.seen import NO_IDS, SeenCohort, SeenHashes
from medkdu.errors import InputError
from medkdu.files import read_tensors, write_tensors
from medkdu.networks.weights import WeightsFile
from medkdu.runs.folder import EMBEDDING, ENCODER

FILE = "seen.safetensors"


def write_history(model: Path, seen: SeenHashes) -> None:
    """Write the whole record into the run's folder, and one without ids into its `model` folder."""
    write_tensors(model.parent / FILE, *seen.stored())
    write_tensors(model / FILE, *seen.without_ids().stored())


def history_of_model(model: Path) -> SeenHashes:
    """Return the record of a model folder. It has the ids only while that lies in its run."""
    if partial := upgrade.history_of_model(model):
        return _as_hashes(partial)
    if not (model / FILE).is_file():
        raise InputError(f"{model / FILE}: not found, so the leak audit cannot be made. Copy the whole model/ folder.")
    shared = SeenHashes.from_stored(*read_tensors(model / FILE))
    in_the_run = model.resolve().parent / FILE
    if not in_the_run.is_file():
        return shared
    whole = SeenHashes.from_stored(*read_tensors(in_the_run))
    return whole if np.array_equal(whole.images, shared.images) else shared


def history_of_weights(file: WeightsFile) -> SeenHashes | None:
    """Return the record of a file of weights, or None if medkdu has none."""
    description = file.description or {}
    recorded = SeenHashes.from_text(description["seen"]) if "seen" in description else None
    path = file.path.resolve()
    if path.name != ENCODER:
        return recorded
    if recorded is None and (partial := upgrade.history_of_weights(path)):
        recorded = _as_hashes(partial)
    if recorded is None or not path.with_name(EMBEDDING).is_file():
        return recorded
    named = Features.load(path.with_name(EMBEDDING)).seen.hashed()  # it lies in its run, which knows the ids
    return named | SeenHashes(recorded.cohorts, tuple(gap for gap in recorded.gaps if gap != NO_IDS))


def _as_hashes(partial: upgrade.PartialHistory) -> SeenHashes:
    if partial.sites is None:
        return SeenHashes(gaps=(partial.gap,))
    cohort = SeenCohort.of_names("encoder", (), partial.sites)
    if partial.images is not None:
        cohort = replace(cohort, images=partial.images, lacks_people=True, lacks_sites=True)
    return SeenHashes((cohort,), (partial.gap,))
