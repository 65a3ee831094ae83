"""Features that the user brings: a table, an .npz, or another run's embedding. Joined by id."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu import limits
from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import Features, join_rows, keys_and_cells
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.data.seen import FEATURE_COLUMN, Seen, SeenHashes, flags_of
from medkdu.data.tables.headers import need_column
from medkdu.data.tables.values import parse_columns
from medkdu.errors import InputError, listing
from medkdu.priors.base import Prior, Transform
from medkdu.priors.ordered import ids_by_order
from medkdu.recipe.schema import Config

_NOT_RECORDED = (
    "The prior's file does not record all that it was fitted on. If that includes scored people, the scores are too "
    "good."
)
# The spread of the widest column over that of the median one, and its share of the variance, that no embedding has.
_MOST_SPREADS = 30
_MOST_SHARE = 0.99


class FilePrior(Prior):
    def __init__(self, config: Config, cohorts: Sequence[Cohort]) -> None:
        super().__init__(config, cohorts)
        path = config.prior.path
        if path is None:
            raise InputError("prior.kind=file needs the file. Add prior.path=FILE.")
        if not path.is_file():
            remedy = "For a run's folder, set prior.kind=run." if path.is_dir() else "Check prior.path."
            raise InputError(f"{path}: no such file. {remedy}")
        self._seen = Seen()
        flags = None
        if path.suffix == ".safetensors":
            features = Features.load(path)
            if features.values.ndim != 2:
                raise InputError(f"{path}: it has several views of each scan. Use the embedding file beside it.")
            keys, values = pd.DataFrame({"id": features.ids}), pd.DataFrame(features.values)
            self._seen = features.seen
            self.warnings += features.doubts(cohorts[0])
        elif path.suffix.lower() in (".npz", ".npy"):
            keys, values = self._read_npz(path, cohorts[0])
        else:
            keys, values, flags = _read_table(path, config.prior.columns, cohorts[0])
        if config.prior.columns and values.columns.dtype.kind == "i":
            raise InputError(f"{path}: its features have no names to choose by. Remove prior.columns.")
        samples = pd.concat([cohort.samples for cohort in cohorts], ignore_index=True)
        if (shared := samples["id"][samples["id"].duplicated()]).size:
            raise InputError(f"{path}: both cohorts use the ids {listing(shared)}. Make them distinct.")
        rows, self._hint = join_rows(path, keys, samples)
        self._table = values.iloc[rows[rows >= 0]].set_axis(samples["id"][rows >= 0])
        broken = self._table.index[~np.isfinite(self._table.to_numpy()).all(1)]
        if broken.size:
            raise InputError(f"{path}: a value is missing or not finite for {listing(broken)}. Fill it in.")
        self._flags = None if flags is None else flags.iloc[rows[rows >= 0]].set_axis(self._table.index)
        is_recorded = bool(self._seen.subjects or self._seen.inherited)
        is_ours = path.suffix == ".safetensors" or ("feature_0" in values and flags is not None)
        self.standardise = not is_ours and _are_measurements(self._table)
        if not is_recorded and not self.standardise:
            self._seen = Seen(inherited=SeenHashes(gaps=(_NOT_RECORDED,)))

    def identity(self) -> object:
        """Measurements were once left as they are, and a run that did so is another run."""
        return "standardised" if self.standardise and self.config.prior.standardise is None else None

    def flags(self, cohort: Cohort) -> pd.Series | None:
        return None if self._flags is None else self._flags.reindex(cohort.ids)

    def seen(self, train: Cohort) -> Seen:
        return self._seen

    def saw_bits(self) -> None:
        return None

    def lacks(self, cohort: Cohort) -> str | None:
        absent = pd.Index(cohort.ids).difference(self._table.index)
        return f"{self.config.prior.path}: there is no row for {listing(absent)}.{self._hint}" if absent.size else None

    def given(self, cohort: Cohort) -> pd.DataFrame:
        return self._table.reindex(cohort.ids)

    def fit(self, train: Scans, folder: Path, modality: Modality) -> Transform:
        return lambda scans: self.given(scans.cohort).to_numpy()

    def _read_npz(self, path: Path, cohort: Cohort) -> tuple[pd.DataFrame, pd.DataFrame]:
        wanted = "Save it with numpy.savez(path, ids=list_of_text, features=matrix), one row per id."
        limits.check_archive(path)
        try:
            with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
                in_order = "prior" in file and "ids" not in file
                ids, values = (file[name] for name in (("labels", "prior") if in_order else ("ids", "features")))
                values = values.astype(np.promote_types(values.dtype, np.float32))
        except (KeyError, ValueError, TypeError, OSError, MemoryError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: ids and features cannot be read from it ({error}). {wanted}") from error
        if in_order and ids.ndim:
            ids = ids_by_order(path, ids, cohort, self.config)
            self.warnings.append("The prior's file has no ids. Its rows were matched by order, as its labels allow.")
        if ids.ndim != 1 or values.shape[:1] != ids.shape or not values.size or values.dtype.kind != "f":
            raise InputError(f"{path}: ids has shape {ids.shape} and features {values.shape}. {wanted}")
        return pd.DataFrame({"id": ids.astype(str)}), pd.DataFrame(values.reshape(len(ids), -1), copy=False)


def _are_measurements(table: pd.DataFrame) -> bool:
    """Tell measurements, each in its own unit, from an embedding, whose distances mean something as they are.

    Measurements have names. Columns that are only numbered, as f0 and f1 are, count if their scales are far apart.
    """
    names = list(map(str, table))
    if len({re.sub(r"\d+", "", name) for name in names}) > 1 or not all(re.search(r"\d", name) for name in names):
        return True
    values = table.to_numpy()
    spreads = values.std(0) if len(values) else np.zeros(1)
    spreads = spreads[spreads > 0]
    if len(spreads) < 2:
        return False
    # The weak directions of a PCA or a VAE are narrow too, but lie around zero.
    are_sizes = (values.min(0) > 0).mean() > 0.5
    is_ruled = spreads.max() ** 2 > _MOST_SHARE * np.square(spreads).sum()
    return bool(is_ruled or (are_sizes and spreads.max() > _MOST_SPREADS * np.median(spreads)))


def _read_table(
    path: Path, chosen: Sequence[str], cohort: Cohort
) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series | None]:
    """Return the table's keys and values, and its flags if it has any."""
    keys, cells = keys_and_cells(path, cohort)
    names = [need_column(cells, name, path, "prior.columns") for name in chosen]
    # `medkdu features` may have kept other columns beside its features, and ends with one of flags.
    own = list(filter(FEATURE_COLUMN.fullmatch, cells)) if "flag" in cells else []
    names = names or own or [name for name in cells if name != "flag"]
    places = {row: f"{path}, row {row}" for row in cells.index}
    values = parse_columns(cells[list(dict.fromkeys(names))], places, "Correct it.", {}, cohort.data.unchecked)
    if not names or (text := [name for name in names if values[name].dtype != float]):
        cause = f"the column(s) {listing(text)} hold text" if names else "there are no feature columns"
        raise InputError(f"{path}: {cause}. Name the numeric ones with prior.columns.")
    return keys, values, flags_of(cells)
