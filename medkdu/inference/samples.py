"""Reads the `X` that scikit-learn hands to `Embedder`: paths or nibabel images, as a sequence or a table."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from nibabel.spatialimages import SpatialImage

from medkdu.data import channels
from medkdu.data.preprocessing import Prepared, read_each
from medkdu.data.tables.headers import find_column
from medkdu.errors import InputError, listing
from medkdu.inference.in_memory import as_file
from medkdu.recipe.schema import Config
from medkdu.study.encoder import Encoder

_ONE_SCAN = (str, os.PathLike, SpatialImage)


@dataclass(frozen=True)
class Sample:
    """A row of X. `scans` has one entry, or one for each channel, and `name` is for messages."""

    name: str
    scans: tuple[Path | SpatialImage, ...]


def samples_of(X: Any, config: Config) -> list[Sample]:
    """Return the rows of X, and refuse what the model of this recipe cannot take."""
    if isinstance(X, _ONE_SCAN) or not isinstance(X, Iterable):
        raise InputError(f"X is one {type(X).__name__}. Give a list, with a path or a nibabel image for each scan.")
    if isinstance(X, pd.DataFrame) and channels.in_separate_files(config.data, config.image):
        X = _in_channel_order(X, config.image.channels)
    rows = X.to_numpy() if hasattr(X, "to_numpy") else X  # a DataFrame would iterate over its headers
    samples = [_sample(row, position, config) for position, row in enumerate(rows)]
    if not samples:
        raise InputError("X is empty. Give a path or a nibabel image for each scan.")
    return samples


def prepare_samples(encoder: Encoder, samples: Sequence[Sample]) -> Iterator[Prepared | InputError]:
    """Yield each sample as in the encoder's training, or why it is unusable."""

    def prepare(sample: Sample) -> Prepared:
        with ExitStack() as temporary_files:
            paths = []
            for scan in sample.scans:
                if isinstance(scan, Path):
                    paths.append(scan)
                else:
                    paths.append(temporary_files.enter_context(as_file(scan, sample.name)))
            return encoder.prepare(channels.as_files(paths))

    return read_each(prepare, samples)


def _sample(row: Any, position: int, config: Config) -> Sample:
    place = f"X[{position}]"
    cells = list(row) if isinstance(row, list | tuple | np.ndarray) else [row]
    for cell in cells:
        if not isinstance(cell, _ONE_SCAN):
            raise InputError(f"{place} holds a {type(cell).__name__}. Give a path or a nibabel image for each scan.")
        if isinstance(cell, SpatialImage) and not config.traits.is_volume:
            raise InputError(f"{place} is a nibabel image, and this model takes pictures. Give their paths.")
    scans = tuple(cell if isinstance(cell, SpatialImage) else Path(cell).expanduser() for cell in cells)
    if channels.in_separate_files(config.data, config.image):
        _check_channels(scans, config.image.channels, place)
    elif len(scans) != 1:
        raise InputError(f"{place} has {len(scans)} entries. Give one path or nibabel image for each scan.")

    if any(isinstance(scan, SpatialImage) for scan in scans):
        return Sample(place, scans)
    return Sample(" + ".join(map(str, cells)), scans)


def _in_channel_order(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the columns that are named for the channels, or the table as it is if none is."""
    headers = [column for column in table if isinstance(column, str)]
    columns = {name: find_column(headers, f"path_{name}", f"{name}_path", name) for name in names}
    absent = [name for name, column in columns.items() if column is None]
    if len(absent) == len(names):
        return table
    if absent:
        raise InputError(f"X has no column for the channel {listing(absent)}. Call one path_{absent[0]}.")
    return table[list(columns.values())]


def _check_channels(scans: Sequence[Path | SpatialImage], names: Sequence[str], place: str) -> None:
    """Refuse a row that lacks a channel, or whose files are named for the channels in another order."""
    if len(scans) != len(names):
        raise InputError(
            f"{place} has {len(scans)} file(s), and the model takes one for each of the channels {listing(names)}. "
            "Give a row of them for each scan, in that order."
        )
    for scan, name in zip(scans, names, strict=True):
        path = scan if isinstance(scan, Path) else Path(scan.get_filename() or "")
        named_for = [channel for channel in names if channels.is_named_for(path, channel)]
        if named_for and name not in named_for:
            raise InputError(
                f"{place}: {path} stands in the place of the channel {name}. Give them in the order {listing(names)}."
            )
