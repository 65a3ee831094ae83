"""Brain age: each scan's gap, corrected inside its fold, and the groups' gaps against the controls'."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.tables.headers import header_key
from medkdu.evaluation.brain_age import group_difference, line_of_gap
from medkdu.evaluation.model_ids import ModelId
from medkdu.evaluation.outcomes import Outcome
from medkdu.evaluation.records import BrainAge, GroupGap
from medkdu.evaluation.splits import Split
from medkdu.files import write_csv


def fold_gaps(data: LabelledCohort, split: Split, model: ModelId, outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Return a row for each held-out scan. The correction comes from the training controls' inner predictions."""
    ages, groups, cohort = data.columns.ages, data.columns.groups, data.cohort
    (outcome,) = [each for each in outcomes if each.model == model and header_key(each.target) == "age"]
    assert ages is not None
    assert groups is not None
    assert outcome.inner is not None

    known_gaps = outcome.inner - ages[split.train]
    known = data.columns.controls[split.train] & ~np.isnan(known_gaps)
    rows = split.held_out
    slope, intercept = line_of_gap(ages[split.train][known], known_gaps[known], split.sites[split.train][known])
    expected = slope * ages[rows] + intercept
    return pd.DataFrame(
        {
            "id": cohort.ids[rows],
            "subject": cohort.subjects[rows],
            "site": cohort.sites[rows],
            "fold": split.fold,
            "group": groups.to_numpy()[rows],
            "is_control": data.columns.controls[rows],
            "age": ages[rows],
            "predicted_age": outcome.predicted,
            "gap": outcome.predicted - ages[rows],
            "corrected_gap": outcome.predicted - ages[rows] - expected,
        }
    )


def write_gaps(gaps: pd.DataFrame, path: Path) -> None:
    cells = gaps.sort_values("id").astype(object)
    write_csv(path, list(cells), cells.where(cells.notna(), "").to_numpy().tolist())


def summarise_gaps(gaps: pd.DataFrame, model: ModelId) -> BrainAge:
    gaps = gaps.dropna(subset=["age", "group"])
    gaps = gaps.assign(cell=gaps.groupby(["site", "fold"]).ngroup())
    controls = gaps[gaps["is_control"]]
    groups: list[GroupGap] = []
    for name, own in gaps[~gaps["is_control"]].groupby("group"):
        both = pd.concat([controls, own])
        scans = both[["subject", "cell", "age"]].assign(in_group=1.0 - both["is_control"], gap=both["corrected_gap"])
        found = group_difference(scans)
        groups.append(
            {
                "group": str(name),
                "difference": found.value,
                "ci95": found.ci95,
                "subjects": found.subjects,
                "controls": found.controls,
            }
        )
    return {
        "model": str(model),
        "r_before": _correlation_with_age(controls, "gap"),
        "r_after": _correlation_with_age(controls, "corrected_gap"),
        "groups": groups,
    }


def _correlation_with_age(scans: pd.DataFrame, column: str) -> float | None:
    values = scans[["age", column]]
    r = (values - values.groupby(scans["cell"]).transform("mean")).corr().iloc[0, 1]
    return None if np.isnan(r) else float(r)
