"""A transformer and a splitter for scikit-learn."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.model_selection import LeaveOneGroupOut

from medkdu.data.seen import SEEN
from medkdu.data.tables.spelling import is_missing, site_key
from medkdu.errors import InputError
from medkdu.evaluation.groups import assign_folds
from medkdu.inference.features import feature_names, load_encoder
from medkdu.inference.samples import prepare_samples, samples_of
from medkdu.inference.sources import encode_all, flag_summary, require_all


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
        return int(self._folds(groups).max()) + 1

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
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
