"""An encoder's features of new scans, as a table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.data.seen import SEEN_ID, SEEN_LABELS, SEEN_SITE
from medkdu.errors import InputError, listing
from medkdu.files import require_new
from medkdu.inference.encoding import Reading, read_all, usable, with_seen_ids
from medkdu.inference.new_scans import Source, find_sources, kept_names
from medkdu.inference.output import ScanTable, TableWithNotes, require_usable
from medkdu.model.encoder import Encoder
from medkdu.model.info import ModelInfo
from medkdu.runs.sweeps import listed_runs


def features(
    folder: Path,
    files: Sequence[str | Path],
    out: Path | None,
    *,
    skip_bad: bool = False,
    keep: Sequence[str] = (),
    trust_code: bool = False,
) -> TableWithNotes:
    """Return a row for each scan: its path, the kept columns, the encoder's features, and its flags.

    Args:
        folder: A finished run, its model/ folder, or a pretraining folder.
        files: Scans, folders of a DICOM series, or tables of scans.
        out: A new CSV file for the table. With None, nothing is written.
        skip_bad: Leave an unusable scan's row empty, and go on.
        keep: Roles (id, subject, session, site) or columns of the tables, to carry into the output.
        trust_code: Import the encoder's code, if the folder names some.
    """
    if out is not None:
        require_new(out, folder=False)
    encoder = load_encoder(folder, trust_code)
    names = feature_names(encoder)
    kept = kept_names(keep, output_columns=["path", *names, "flag"])
    sources = find_sources(encoder, files, kept)
    readings = _with_history(encoder, sources, read_all(encoder, sources))
    require_usable(readings, skip_bad)

    values = np.stack([reading.features for reading in usable(readings)])
    table = ScanTable(sources, readings, kept, pd.DataFrame(values, columns=names))
    return table.output(table.flag_notes(), out)


def _with_history(
    encoder: Encoder, sources: Sequence[Source], readings: Sequence[Reading | InputError]
) -> list[Reading | InputError]:
    """Flag what else the encoder has seen of each scan. A study that takes the table is audited by its flags."""
    seen = encoder.seen_by_outputs
    sites = {site for site in {source.site for source in sources} if seen.has_site([site])}
    targets = encoder.info.targets if isinstance(encoder.info, ModelInfo) else {}
    labels = sorted(seen.labels, key=lambda name: (name not in targets, name))
    flagged = []
    for source, reading in zip(sources, with_seen_ids(seen, sources, readings), strict=True):
        if isinstance(reading, Reading):
            applies = {
                SEEN_LABELS + listing(labels, 30): (reading.seen or SEEN_ID in reading.notes) and labels,
                SEEN_SITE: source.site in sites and not reading.seen,
            }
            reading = replace(reading, notes=[*reading.notes, *filter(applies.get, applies)])
        flagged.append(reading)
    return flagged


def load_encoder(folder: str | Path, trust_code: bool) -> Encoder:
    """Open a run, model or pretraining folder, and say why a sweep's will not do."""
    runs = listed_runs(Path(folder).expanduser())
    if runs:
        example = Path(folder, runs[0]["folder"])
        raise InputError(f"{folder}: each run of a sweep has features of its own. Give one, such as {example}.")
    return Encoder.load(folder, trust_code=trust_code)


def feature_names(encoder: Encoder) -> list[str]:
    return [f"feature_{index}" for index in range(len(encoder.reference["mean"]))]
