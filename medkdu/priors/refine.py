"""What can be done to any prior: nuisance variables regressed out, then standardising or whitening."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.scans import Scans
from medkdu.data.tables.values import encode_columns
from medkdu.errors import InputError
from medkdu.networks.heads import Head
from medkdu.recipe.schema import Config

# Takes some scans and their prior's values, and returns those values refined.
Refine = Callable[[Scans, np.ndarray], np.ndarray]


def nuisance_variables(scans: Scans, names: Sequence[str]) -> pd.DataFrame:
    """Return the columns of `prior.remove`. `site` is categories even where it is numbered, and `bits` is RandBits."""
    cohort = scans.cohort
    columns: dict[str, np.ndarray] = {}
    for name in names:
        if name == "bits":
            bits = scans.bits(np.arange(len(scans)))
            columns |= {f"bit {number}": bit.astype(float) for number, bit in enumerate(bits.T)}
        elif name == "site":
            if not cohort.samples["site"].all():
                raise InputError(f"{cohort.source}: prior.remove names the site, and not every scan has one. Add them.")
            columns[name] = cohort.sites
        else:
            columns[name] = cohort.values(name, "prior.remove").to_numpy()
    return pd.DataFrame(columns)


@dataclass(frozen=True)
class Scaling:
    """Centres values, and then multiplies them by each column's `scale`, or by the `basis` if there is one."""

    mean: np.ndarray
    scale: np.ndarray
    basis: np.ndarray | None

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        centred = rows - self.mean
        scaled = centred * self.scale if self.basis is None else centred @ self.basis
        return scaled.astype(rows.dtype)

    def as_layer(self) -> Head:
        return Head.projecting(self.mean, np.diag(self.scale) if self.basis is None else self.basis.T)


@dataclass(frozen=True)
class Refinement:
    """A `Refine` that regresses nuisance variables out, and then standardises or whitens if it has a `scaling`."""

    regress_out: Refine
    scaling: Scaling | None

    def __call__(self, scans: Scans, rows: np.ndarray) -> np.ndarray:
        residuals = self.regress_out(scans, rows)
        return self.scaling(residuals) if self.scaling else residuals


def fit_refinement(config: Config, train: Scans, values: np.ndarray, standardise: bool) -> Refinement:
    """Fit what the recipe asks to be done to a prior, on `train` and its `values` alone."""
    settings = config.prior
    regress_out = _fit_regression(train, values, settings.remove)
    if not (settings.whiten or standardise):
        return Refinement(regress_out, None)

    residuals = regress_out(train, values)
    mean = residuals.mean(0, dtype=float)
    spread = residuals.std(0, dtype=float)
    varies = spread > 1e-7 * np.abs(values).max(0)
    scale = np.divide(1, spread if standardise else 1.0, out=np.zeros_like(spread), where=varies)
    basis = _whitening_basis(residuals - mean, scale, settings.dim) if settings.whiten else None
    return Refinement(regress_out, Scaling(mean, scale, basis))


def _fit_regression(train: Scans, values: np.ndarray, names: Sequence[str]) -> Refine:
    """Return what regresses these nuisance variables out. A site that `train` lacks is left as it is."""
    known = nuisance_variables(train, names)
    if not len(known.columns):
        return lambda scans, rows: rows
    design = encode_columns(known, known)
    centre = design.mean(0)
    slopes = np.linalg.pinv(design - centre, 1e-10) @ values

    def regress_out(scans: Scans, rows: np.ndarray) -> np.ndarray:
        predicted = (encode_columns(known, nuisance_variables(scans, names)) - centre) @ slopes
        return (rows - predicted).astype(rows.dtype)

    return regress_out


def _whitening_basis(centred: np.ndarray, scale: np.ndarray, most: int) -> np.ndarray:
    """Return the matrix that scales the columns, and then whitens at `most` so many of the strongest directions."""
    covariance = np.atleast_2d(np.cov(centred * scale, rowvar=False, bias=True))
    spectrum, axes = np.linalg.eigh(covariance)
    # Whitening would raise the weakest directions, which are noise, to the level of the rest.
    kept = np.flatnonzero(spectrum > 1e-6 * spectrum[-1])[::-1][:most]
    return scale[:, None] * axes[:, kept] / np.sqrt(spectrum[kept])


def fit_combination(
    refine: Refine, given: Callable[[Cohort], pd.DataFrame], train: Scans, values: np.ndarray, share: float
) -> Refine:
    """Set standardised columns beside the prior, with `share` of the variance. Their RBF kernels then multiply."""
    known = given(train.cohort)
    spread = encode_columns(known, known).std(0)
    varies = spread > 0

    def columns_of(scans: Scans) -> np.ndarray:
        return encode_columns(known, given(scans.cohort))[:, varies] / spread[varies]

    scale_prior = _fit_total_variance(refine(train, values), 1 - share)
    scale_columns = _fit_total_variance(columns_of(train), share)
    return lambda scans, rows: np.hstack([scale_prior(refine(scans, rows)), scale_columns(columns_of(scans))])


def _fit_total_variance(values: np.ndarray, variance: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return what centres `values`, and scales them so that their columns' variances add up to `variance`."""
    centre = values.mean(0)
    scale = np.sqrt(variance / (values.var(0).sum() or 1))
    return lambda rows: (rows - centre) * scale
