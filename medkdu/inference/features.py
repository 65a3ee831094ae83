"""An encoder's features of new scans, as a table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.data.seen import HARMONISED, HARMONISED_WITH, SEEN_ID, SEEN_LABELS, SEEN_SITE
from medkdu.data.tables.spelling import site_key, without_missing
from medkdu.data.tables.values import encode_columns, parse_columns
from medkdu.errors import InputError, listing
from medkdu.evaluation.confounds import FEWEST_SCANS, Harmoniser, harmonised
from medkdu.files import require_new
from medkdu.inference.encoding import Reading, read_all, usable, usable_rows, with_seen_ids
from medkdu.inference.new_scans import Source, find_sources, kept_names
from medkdu.inference.output import ScanTable, TableWithNotes, require_usable
from medkdu.model.encoder import Encoder
from medkdu.model.info import ModelInfo
from medkdu.runs.sweeps import require_one_run


def features(
    folder: Path,
    files: Sequence[str | Path],
    out: Path | None,
    *,
    skip_bad: bool = False,
    keep: Sequence[str] = (),
    harmonise: bool = False,
    harmonise_keep: Sequence[str] = (),
    trust_code: bool = False,
) -> TableWithNotes:
    """Return a row for each scan: its path, the kept columns, the encoder's features, and its flags.

    Args:
        folder: A finished run, its model/ folder, or a pretraining folder.
        files: Scans, folders of a DICOM series, or tables of scans.
        out: A new CSV file for the table. With None, nothing is written.
        skip_bad: Leave an unusable scan's row empty, and go on.
        keep: Roles (id, subject, session, site) or columns of the tables, to carry into the output.
        harmonise: Take the sites' effects out by ComBat.
        harmonise_keep: The tables' columns whose effects it keeps.
        trust_code: Import the encoder's code, if the folder names some.
    """
    if out is not None:
        require_new(out, folder=False)
    covariates = kept_names(harmonise_keep, output_columns=[])
    if covariates and not harmonise:
        raise InputError("--harmonise-keep would be ignored. Add --harmonise.")
    encoder = open_encoder(folder, trust_code)
    names = feature_names(encoder)
    kept = kept_names(keep, output_columns=["path", *names, "flag"])
    sources = find_sources(encoder, files, kept, covariates)
    readings = _with_history(encoder, sources, read_all(encoder, sources))
    require_usable(readings, skip_bad)

    values = np.stack([reading.features for reading in usable(readings)])
    if harmonise:
        answered = [sources[row] for row in usable_rows(readings)]
        values = _harmonised(encoder, values, answered, covariates).astype(np.float32)
        flags = [HARMONISED, *([HARMONISED_WITH + listing(covariates, 100)] if covariates else [])]
        readings = [replace(x, notes=[*x.notes, *flags]) if isinstance(x, Reading) else x for x in readings]
    table = ScanTable(sources, readings, kept, pd.DataFrame(values, columns=names))
    return table.output(table.flag_notes(), out)


def _harmonised(encoder: Encoder, features: np.ndarray, sources: Sequence[Source], kept: Sequence[str]) -> np.ndarray:
    """Return ComBat's features. Several sites are moved together, and a single one to the training scans."""
    sites = np.array([site_key(source.site) for source in sources])
    sizes = Counter(sites.tolist())
    if "" in sizes:
        unplaced = listing(source.name for source in sources if not site_key(source.site))
        raise InputError(f"--harmonise needs every scan's site, and {unplaced} have none. Give a table with a site.")
    if small := {source.site for source in sources if sizes[site_key(source.site)] < FEWEST_SCANS}:
        raise InputError(
            f"--harmonise needs at least {FEWEST_SCANS} scans of each site, and far more to do well. Add scans of "
            f"{listing(sorted(small))}, or leave those out."
        )
    if len(sizes) > 1:
        everyone = np.ones(len(sites), bool)
        return harmonised("combat", features.astype(float), sites, everyone, _covariates(sources, kept))
    if kept:
        raise InputError("--harmonise-keep needs two sites or more. Add one, or leave it out.")
    return Harmoniser("combat", encoder.reference["mean"], encoder.reference["within_sites"])(features, sites)


def _covariates(sources: Sequence[Source], names: Sequence[str]) -> np.ndarray | None:
    if not names:
        return None
    cells = without_missing(pd.DataFrame([source.cells for source in sources], columns=names), ())
    places = {row: source.name for row, source in enumerate(sources)}
    if empty := [sources[row].name for row in np.flatnonzero(cells.isna().any(axis=1)).tolist()]:
        raise InputError(f"--harmonise-keep: {listing(empty)} lack some of {listing(names)}. Fill those cells in.")
    table = parse_columns(cells, places, "Correct it.", {}, ())
    return encode_columns(table, table)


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


def open_encoder(folder: str | Path, trust_code: bool) -> Encoder:
    """Open a run, model or pretraining folder, and say why a sweep's will not do."""
    require_one_run(Path(folder), "has features of its own")
    return Encoder.load(folder, trust_code=trust_code)


def feature_names(encoder: Encoder) -> list[str]:
    return [f"feature_{index}" for index in range(len(encoder.reference["mean"]))]
