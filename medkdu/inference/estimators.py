"""A transformer and a splitter for scikit-learn."""

import warnings
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.model_selection import LeaveOneGroupOut

from medkdu.data import channels
from medkdu.data.preprocessing import Prepared, read_each
from medkdu.data.seen import SEEN
from medkdu.data.tables.headers import find_column
from medkdu.data.tables.spelling import is_missing, site_key
from medkdu.errors import InputError, listing
from medkdu.evaluation.groups import assign_folds
from medkdu.images.in_memory import each_scan, parts_of, temporary_files
from medkdu.inference.encoding import encode_all, flag_summary, require_all
from medkdu.inference.features import feature_names, open_encoder
from medkdu.recipe.schema import Config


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
        open_encoder(self.model, self.trust_code)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return float32 features, (scans, features).

        Args:
            X: A list, batch or torch Dataset of scans, or a table with one column of them. A scan is a path, a tensor,
                a MetaTensor, a TorchIO subject, or a nibabel or PIL image. For a model whose channels are separate
                files, each may be a row with a scan for each channel.
        """
        encoder = open_encoder(self.model, self.trust_code)
        names = []

        def samples() -> Iterator[_Sample]:
            for sample in _samples_of(X, encoder.config):
                names.append(sample.name)
                yield sample

        def prepare(sample: _Sample) -> Prepared:
            with temporary_files(sample.parts, encoder.config, sample.name) as files:
                return encoder.prepare(files)

        (readings,) = encode_all([encoder], read_each(prepare, samples()), len(X) if isinstance(X, Sized) else 0)
        if not readings:
            raise InputError("X is empty. Give a path or an image for each scan.")
        usable = require_all(readings)

        flagged = [(name, reading.flags()) for name, reading in zip(names, usable, strict=True)]
        for flag, message in flag_summary(flagged).items():
            if flag == SEEN:
                message = f"{self.model} was trained on some of these scans, so they are not held out. {message}"
            warnings.warn(message, stacklevel=3)  # past the wrapper that scikit-learn adds for set_output
        return np.stack([reading.features for reading in usable])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return `feature_0`, `feature_1` and so on, whatever the input's columns are called."""
        encoder = open_encoder(self.model, self.trust_code)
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
class _Sample:
    """A row of X. `parts` has one path or image, or one for each channel, and `name` is for messages."""

    name: str
    parts: list[Any]


def _samples_of(X: Any, config: Config) -> Iterator[_Sample]:
    """Yield the rows of X one by one, since a Dataset may not fit into memory."""
    if isinstance(X, pd.DataFrame) and channels.in_separate_files(config.data, config.image):
        X = _in_channel_order(X, config.image.channels)
    for position, row in enumerate(each_scan(X, "X")):
        parts = parts_of(row, config.image.channels, f"X[{position}]")
        are_files = all(isinstance(part, Path) for part in parts)
        yield _Sample(" + ".join(map(str, parts)) if are_files else f"X[{position}]", parts)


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
