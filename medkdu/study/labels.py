"""Which training scans keep their labels, when only some of them are to."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from medkdu.errors import InputError
from medkdu.evaluation.model_ids import budget_name
from medkdu.recipe.sections.evaluation import Eval
from medkdu.seeds import id_keys, uniforms
from medkdu.study.plan import Plan

_FEWEST_DRAWS = 5
_MOST_DRAWS = 20
# A count of scans is drawn often enough to label about so many in all.
_SCANS_OVER_ALL_DRAWS = 2000


class Draw(NamedTuple):
    """One choice of labelled scans. `budget` is as in `ModelId`, and `number` counts its draws from 0."""

    budget: float
    number: int


ALL_LABELS = Draw(1.0, 0)


def label_draws(settings: Eval) -> list[Draw]:
    """Return every draw, with all labels first. A smaller budget varies more and costs less, so it has more."""
    draws = [ALL_LABELS]
    for budget in settings.label_budgets:
        count = settings.label_draws
        if count == "auto":
            wanted = 1 / budget if budget < 1 else _SCANS_OVER_ALL_DRAWS / budget
            count = int(np.clip(round(wanted), _FEWEST_DRAWS, _MOST_DRAWS))
        draws += [Draw(float(budget), number) for number in range(count)]
    return draws


def labelled(plan: Plan, train: np.ndarray, draw: Draw) -> np.ndarray:
    """Return a mask within `train`: whole subjects for a share, and single scans for a count."""
    if draw.budget == 1:
        return train
    is_count = draw.budget > 1
    usable = train & plan.has_a_label
    # Subjects or scans are taken in the order of a random number that each has, so the budgets are nested.
    names = plan.cohort.ids if is_count else plan.cohort.subjects
    order = uniforms(id_keys(names), draw.number + 1, plan.config.seed, "labels")[:, draw.number]
    candidates = np.unique(order[usable])
    needed = _needed_to_fit(plan, usable, order)
    if is_count:
        others = np.setdiff1d(candidates, needed)
        taken = others[: max(0, int(draw.budget) - len(needed))]
    else:
        taken = candidates[: max(1, round(draw.budget * len(candidates)))]
    return usable & np.isin(order, np.union1d(taken, needed))


def _needed_to_fit(plan: Plan, usable: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the places in `order` of each target's first two of every class, or first four values."""
    needed = []
    for target in plan.targets:
        table = pd.DataFrame({"order": order, "value": target.values})[usable & target.known].sort_values("order")
        if target.classes:
            first = table.drop_duplicates().groupby("value").head(2)
        else:
            first = table.drop_duplicates("value").head(4)
        needed.append(first["order"].to_numpy())
    return np.unique(np.concatenate(needed))


def check_label_counts(plan: Plan) -> None:
    """Refuse a count that a fold cannot label exactly, since the model's name would then be wrong."""
    for draw in label_draws(plan.config.eval):
        if draw.budget <= 1:
            continue
        for fold in np.unique(plan.units.folds).tolist():
            count = int(labelled(plan, plan.folds != fold, draw).sum())
            without = f"Without {plan.design.held_out(fold)}"
            if count < draw.budget:
                raise InputError(f"{without}, only {count} scans have a label. Lower eval.label_counts to that.")
            if count > draw.budget:
                raise InputError(
                    f"{without}, it takes {count} scans to hold two of every class and four of every value. "
                    f"Raise eval.label_counts from {draw.budget:.0f}."
                )


def labelled_counts(plan: Plan) -> dict[str, list[int]]:
    """Return, for each budget, the number of labelled subjects in each fold's first draw."""
    if not plan.config.eval.label_budgets:
        return {}
    folds = np.unique(plan.units.folds)
    subjects = plan.cohort.subjects
    return {
        budget_name(draw.budget): [
            len(set(subjects[labelled(plan, plan.folds != fold, draw) & plan.has_a_label])) for fold in folds
        ]
        for draw in label_draws(plan.config.eval)
        if draw.number == 0
    }
