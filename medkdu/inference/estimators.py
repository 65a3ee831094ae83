"""A transformer and a splitter for scikit-learn. The transformer takes paths or nibabel images."""

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.spatialimages import SpatialImage
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.model_selection import LeaveOneGroupOut

from medkdu.data import channels
from medkdu.data.preprocessing import Prepared, read_each
from medkdu.data.seen import SEEN
from medkdu.data.tables.headers import find_column
from medkdu.data.tables.spelling import is_missing, site_key
from medkdu.errors import InputError, listing
from medkdu.evaluation.groups import assign_folds
from medkdu.inference.encoding import encode_all, flag_summary, require_all
from medkdu.inference.features import feature_names, load_encoder
from medkdu.model.encoder import Encoder
from medkdu.recipe.schema import Config

_ONE_SCAN = (str, os.PathLike, SpatialImage)


class Embedder(TransformerMixin, BaseEstimator):
    """Turns scans into a trained encoder's features, with the encoder's own preprocessing.

    Fitting learns nothing. `transform` warns of every flag that `predict` would give: scans unlike the training scans,
    the reader's notes, and scans that the encoder was trained on, which no split holds out.

    Args:
        model: A finished run, its model/ folder, or a pretraining folder.
        trust_code: Import the encoder's code, if the folder names some.

    Example:
        >>> table = medkdu.read_table("new/participants.tsv").set_index("participant_id")
        >>> paths = "new/" + table["path"]
        >>> embedder = medkdu.Embedder("runs/first").set_output(transform="pandas")
        >>> features = embedder.fit_transform(paths)  # with the table's index

        >>> import nibabel
        >>> from sklearn.linear_model import RidgeCV
        >>> from sklearn.pipeline import make_pipeline
        >>> pipeline = make_pipeline(embedder, RidgeCV()).fit(paths, table["age"])
        >>> ages = pipeline.predict([nibabel.load(paths.iloc[0])])
    """

    def __init__(self, model: str | Path, trust_code: bool = False) -> None:
        self.model = model
        self.trust_code = trust_code

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check that the model loads."""
        load_encoder(self.model, self.trust_code)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return float32 features, (scans, features).

        Args:
            X: A sequence of scans, or a table with one column of them. A scan is a path or a nibabel image. For a
                model whose channels are separate files, each is a row with a scan for each channel.
        """
        encoder = load_encoder(self.model, self.trust_code)
        samples = samples_of(X, encoder.config)
        (readings,) = encode_all([encoder], prepare_samples(encoder, samples), len(samples))
        usable = require_all(readings)

        flagged = [(sample.name, reading.flags()) for sample, reading in zip(samples, usable, strict=True)]
        for flag, message in flag_summary(flagged).items():
            if flag == SEEN:
                message = f"{self.model} was trained on some of these scans, so they are not held out. {message}"
            warnings.warn(message, stacklevel=3)  # past the wrapper that scikit-learn adds for set_output
        return np.stack([reading.features for reading in usable])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return `feature_0`, `feature_1` and so on, whatever the input's columns are called."""
        encoder = load_encoder(self.model, self.trust_code)
        return np.array(feature_names(encoder), dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string = True
        return tags


class LeaveSiteOut(LeaveOneGroupOut):
    """Folds of whole sites, given as `groups`. Spellings that differ in case, accents or spaces are one site.

    Args:
        n_splits: With a number, sites go largest first to the smallest fold. With None, each is a fold.

    Example:
        >>> from sklearn.linear_model import RidgeCV
        >>> from sklearn.model_selection import cross_val_score
        >>> table = medkdu.read_table("new/participants.tsv")
        >>> features = medkdu.Embedder("runs/first").transform("new/" + table["path"])
        >>> scores = cross_val_score(RidgeCV(), features, table["age"], groups=table["site"], cv=medkdu.LeaveSiteOut())
    """

    def __init__(self, n_splits: int | None = None) -> None:
        self.n_splits = n_splits

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds that the sites in `groups` make."""
        return int(self._folds(groups).max()) + 1

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training rows and the held-out rows of each fold. `groups` has each row's site."""
        return super().split(X, y, self._folds(groups))

    def _folds(self, groups: Any) -> np.ndarray:
        """Return each scan's fold."""
        if groups is None or any(_is_unknown(site) for site in groups):
            raise InputError("LeaveSiteOut needs every scan's site. Pass them as groups.")
        sites = [site_key(str(site)) for site in groups]
        site_count = len(set(sites))
        fold_count = site_count if self.n_splits is None else self.n_splits
        if not 2 <= fold_count <= site_count:
            raise InputError(
                f"{site_count} site(s) cannot make {self.n_splits or 'two'} folds. Lower n_splits, or add a site."
            )
        fold_of_site = assign_folds(sites, self.n_splits)
        return np.array([fold_of_site[site] for site in sites])


def _is_unknown(site: object) -> bool:
    if pd.isna(site):
        return True
    # Text that the caller's own reader did not take for missing may be a site's initials.
    return site != "NA" and is_missing(str(site).strip())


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


@contextmanager
def as_file(image: SpatialImage, name: str) -> Iterator[Path]:
    """Yield a temporary file that holds the image. An InputError about that file comes out with `name` in its place.

    Going through a file gives the image the same reader, checks and rounding of its affine as any other scan.
    """
    copy = _float32_copy(image, name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"image{copy.valid_exts[0]}")
        copy.to_filename(path)
        try:
            yield path
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from error


def _float32_copy(image: SpatialImage, name: str) -> SpatialImage:
    """Return the voxels as the reader takes them, since the header's own type could round them when they are saved."""
    dtype = image.dataobj.dtype
    if dtype.kind not in "fiub":
        raise InputError(f"{name}: the voxels are {dtype}, not real numbers. Give a magnitude or tissue map.")
    try:
        voxels = image.get_fdata(caching="unchanged", dtype=np.float32)
    except Exception as error:  # an image from nibabel.load reads its file only now, and passes on whatever gzip raises
        cause = " ".join(str(error).split())
        raise InputError(f"{name}: its voxels cannot be read ({cause}). Load it from a whole file.") from error

    if isinstance(image, nib.AnalyzeImage | nib.MGHImage):  # every NIfTI class is an AnalyzeImage
        copy = type(image)(voxels, image.affine, image.header)
    else:
        copy = nib.Nifti1Image(voxels, image.affine)
    copy.set_data_dtype(np.float32)
    return copy
