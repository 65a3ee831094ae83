"""What can be done to any prior: nuisance variables regressed out, then standardising or whitening."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.scans import Scans
from medkdu.data.tables.values import encode_columns
from medkdu.errors import InputError
from medkdu.recipe.schema import Config

Refine = Callable[[Scans, np.ndarray], np.ndarray]


def nuisance(scans: Scans, names: Sequence[str]) -> pd.DataFrame:
    """`site` is always categories, even where sites are numbered, and `bits` is the RandBits."""
    cohort = scans.cohort
    columns: dict[str, np.ndarray] = {}
    for name in names:
        if name == "bits":
            columns |= {f"bit {at}": bit.astype(float) for at, bit in enumerate(scans.bits(np.arange(len(scans))).T)}
        elif name == "site":
            if not cohort.samples["site"].all():
                raise InputError(f"{cohort.source}: prior.remove names the site, and not every scan has one. Add them.")
            columns[name] = cohort.sites
        else:
            columns[name] = cohort.values(name, "prior.remove").to_numpy()
    return pd.DataFrame(columns)


def fit_refinement(config: Config, train: Scans, values: np.ndarray, standardise: bool) -> Refine:
    """Fitted on `train` alone. A site that it lacks is left as it is."""
    settings, known = config.prior, nuisance(train, config.prior.remove)
    if len(known.columns):
        design = encode_columns(known, known)
        centre = design.mean(0)
        slopes = np.linalg.pinv(design - centre, 1e-10) @ values

    def residual(scans: Scans, values: np.ndarray) -> np.ndarray:
        if not len(known.columns):
            return values
        return (values - (encode_columns(known, nuisance(scans, settings.remove)) - centre) @ slopes).astype(
            values.dtype
        )

    if not (settings.whiten or standardise):
        return residual
    left = residual(train, values)
    mean, spread = left.mean(0, dtype=float), left.std(0, dtype=float)
    varies = spread > 1e-7 * np.abs(values).max(0)
    scale = np.divide(1, spread if standardise else 1.0, out=np.zeros_like(spread), where=varies)
    if not settings.whiten:
        return lambda scans, x: ((residual(scans, x) - mean) * scale).astype(x.dtype)
    spectrum, axes = np.linalg.eigh(np.atleast_2d(np.cov((left - mean) * scale, rowvar=False, bias=True)))
    # Whitening would raise the weakest directions, which are noise, to the level of the rest.
    kept = np.flatnonzero(spectrum > 1e-6 * spectrum[-1])[::-1][: settings.dim]
    basis = scale[:, None] * axes[:, kept] / np.sqrt(spectrum[kept])
    return lambda scans, x: ((residual(scans, x) - mean) @ basis).astype(x.dtype)


def fit_combination(
    refine: Refine, given: Callable[[Cohort], pd.DataFrame], train: Scans, values: np.ndarray, share: float
) -> Refine:
    """The prior beside standardised columns that hold `share` of the variance. Their RBF kernels then multiply."""
    known = given(train.cohort)
    spread = encode_columns(known, known).std(0)

    def parts(scans: Scans, x: np.ndarray) -> list[np.ndarray]:
        return [refine(scans, x), encode_columns(known, given(scans.cohort))[:, spread > 0] / spread[spread > 0]]

    scales = [
        np.sqrt(own / (x.var(0).sum() or 1)) for own, x in zip((1 - share, share), parts(train, values), strict=True)
    ]
    centres = [x.mean(0) for x in parts(train, values)]
    return lambda scans, x: np.hstack([(a - b) * c for a, b, c in zip(parts(scans, x), centres, scales, strict=True)])
