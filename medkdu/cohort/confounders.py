"""How well the site or a covariate predicts a target by itself."""

import numpy as np
import pandas as pd

from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.tables.headers import header_key
from medkdu.data.tables.values import encode_columns
from medkdu.evaluation.feature_source import fit_on
from medkdu.evaluation.metrics import Target, measure
from medkdu.evaluation.records import Confound
from medkdu.evaluation.scores import Scored


def find_confounds(data: LabelledCohort) -> list[Confound]:
    """Return how well the site predicts each target by itself, and each covariate if there are scans to fit it on."""
    sites = data.cohort.sites
    covariates = list(data.covariates) if np.ptp(data.design.folds) else []
    records: list[Confound] = []
    for target, scored in zip(data.targets, data.tested_targets, strict=True):
        values = {"site": _by_site_alone(target, sites)} if len(set(sites)) > 1 else {}
        for name in covariates:
            if header_key(name) != header_key(target.name):
                values[name] = _by_column_alone(data, target, scored, data.covariates[[name]])
        for by, value in values.items():
            records.append({"target": target.name, "metric": target.metrics[0], "by": by, "value": value})
    return records


def _by_site_alone(target: Target, sites: np.ndarray) -> float:
    """Return what a score pooled over sites would give a model that recognises the scanner and nothing else."""
    truth = target.values[target.known]
    columns = pd.DataFrame(np.eye(len(target.classes))[truth.astype(int)] if target.classes else truth)
    predicted = columns.groupby(sites[target.known]).transform("mean").to_numpy()
    return measure(target.metrics[0], truth, predicted if target.classes else predicted[:, 0])


def _by_column_alone(data: LabelledCohort, target: Target, scored: Target, column: pd.DataFrame) -> float:
    predicted = np.zeros((len(column), len(target.classes)) if target.classes else len(column))
    for split in map(data.split, data.tested_folds):
        features = encode_columns(column[split.train], column)
        predicted[split.held_out] = fit_on(split, target, features).decide(features[split.held_out])
    return Scored.of(scored.metrics[0], scored, [predicted[data.design.tested]], data.units).mean.value
