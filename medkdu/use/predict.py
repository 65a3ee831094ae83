"""Scores new scans from model/ alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medkdu.errors import listing
from medkdu.files import require_new, write_csv
from medkdu.study.saved import SavedModel
from medkdu.use import card
from medkdu.use.sources import Reading, find_sources, read_all, require_all

_UNLIKE, _SEEN = "unlike the training scans", "a training scan"


def predict(folder: Path, files: Sequence[str], out: Path, skip_bad: bool) -> str:
    """Writes the table, and returns what its reader should know."""
    require_new(out, folder=False)
    model = SavedModel.load(folder)
    sources = find_sources(model, files)
    readings = read_all(model, sources)
    if not skip_bad or not any(isinstance(x, Reading) for x in readings):
        require_all(readings, "Nothing was written. With --skip-bad, their rows are left empty.")
    rows, flagged = [], dict[str, list[str]]()
    for source, reading in zip(sources, readings, strict=True):
        if isinstance(reading, Reading):
            flags = [_UNLIKE] * (not reading.strangeness <= 1) + [_SEEN] * reading.seen + reading.notes
            values = [
                _cell(model.classes(name), x.predict(reading.features[None])[0]) for name, x in model.probes.items()
            ]
        else:
            flags, values = ["not scored"], [""] * len(model.probes)
        rows.append([source.name, *values, "; ".join(flags) + ("" if isinstance(reading, Reading) else f": {reading}")])
        for flag in flags:
            flagged.setdefault(flag, []).append(source.name)
    write_csv(out, ["path", *model.probes, "flag"], rows)
    notes = [f'Flagged "{flag}": {len(names)} scan(s) ({listing(names, 3)}).' for flag, names in flagged.items()]
    return "\n".join([*card.estimates(model.about), *notes, f"{len(rows)} row(s): {out}"])


def _cell(classes: list[str], predicted: np.ndarray) -> object:
    return classes[predicted.argmax()] if len(classes) > 2 else float(predicted[1] if classes else predicted)
