"""Which training scans keep their labels, when only some of them are to."""

import numpy as np
import pandas as pd

from medkdu.cohort.labelled import LabelledCohort
from medkdu.errors import InputError
from medkdu.evaluation.model_ids import budget_name
from medkdu.evaluation.splits import ALL_LABELS, Draw, Split
from medkdu.recipe.eval_keys import Eval
from medkdu.recipe.schema import Config
from medkdu.seeds import id_keys, uniforms

_FEWEST_DRAWS = 5
_MOST_DRAWS = 20
# A count of scans is drawn often enough to label about so many in all.
_SCANS_OVER_ALL_DRAWS = 2000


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


def labelled_rows(data: LabelledCohort, train: np.ndarray, draw: Draw, seed: int) -> np.ndarray:
    """Return a mask within `train`: whole subjects for a share, and single scans for a count."""
    if draw.budget == 1:
        return train
    is_count = draw.budget > 1
    usable = train & data.has_a_label
    # Subjects or scans are taken in the order of a random number that each has, so the budgets are nested.
    names = data.cohort.ids if is_count else data.cohort.subjects
    order = uniforms(id_keys(names), draw.number + 1, seed, "labels")[:, draw.number]
    candidates = np.unique(order[usable])
    needed = _needed_to_fit(data, usable, order)
    if is_count:
        others = np.setdiff1d(candidates, needed)
        taken = others[: max(0, int(draw.budget) - len(needed))]
    else:
        taken = candidates[: max(1, round(draw.budget * len(candidates)))]
    return usable & np.isin(order, np.union1d(taken, needed))


def _needed_to_fit(data: LabelledCohort, usable: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the places in `order` of each target's first two of every class, or first four values."""
    needed = []
    for target in data.targets:
        table = pd.DataFrame({"order": order, "value": target.values})[usable & target.known].sort_values("order")
        if target.classes:
            first = table.drop_duplicates().groupby("value").head(2)
        else:
            first = table.drop_duplicates("value").head(4)
        needed.append(first["order"].to_numpy())
    return np.unique(np.concatenate(needed))


def check_label_counts(data: LabelledCohort, config: Config) -> None:
    """Refuse a count that a fold cannot label exactly, since the model's name would then be wrong."""
    for draw in label_draws(config.eval):
        if draw.budget <= 1:
            continue
        for fold in data.tested_folds:
            count = int(labelled_rows(data, data.design.folds != fold, draw, config.seed).sum())
            without = f"Without {data.design.held_out(fold)}"
            if count < draw.budget:
                raise InputError(f"{without}, only {count} scans have a label. Lower eval.label_counts to that.")
            if count > draw.budget:
                raise InputError(
                    f"{without}, it takes {count} scans to hold two of every class and four of every value. "
                    f"Raise eval.label_counts from {draw.budget:.0f}."
                )


def labelled_counts(data: LabelledCohort, config: Config) -> dict[str, list[int]]:
    """Return, for each budget, the number of labelled subjects in each fold's first draw."""
    if not config.eval.label_budgets:
        return {}
    folds = data.tested_folds
    subjects = data.cohort.subjects
    return {
        budget_name(draw.budget): [
            len(set(subjects[labelled_rows(data, data.design.folds != fold, draw, config.seed) & data.has_a_label]))
            for fold in folds
        ]
        for draw in label_draws(config.eval)
        if draw.number == 0
    }


def splits_by_draw(data: LabelledCohort, split: Split, config: Config) -> dict[Draw, Split]:
    """Return for each draw the split with only its labelled scans as training rows."""
    return {draw: split.only(labelled_rows(data, split.train, draw, config.seed)) for draw in label_draws(config.eval)}
