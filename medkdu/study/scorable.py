"""Refuses a target that cannot be fitted or scored, and warns of what weakens its score."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.errors import InputError, listing
from medkdu.evaluation.targets import Target
from medkdu.study.design import NO_SITE, Design

_FEW_SUBJECTS = 5


def check_target(target: Target, cohort: Cohort, design: Design) -> list[str]:
    name, scored = f'"{target.name}"', target.scored(design.tested)
    table = pd.DataFrame({"site": cohort.sites, "subject": cohort.subjects, "fold": design.folds})[design.tested]
    sites, table = set(table["site"]), table.assign(value=scored.values)[scored.known]
    cells = table.groupby(["site", "fold"])["value"]
    scorable = (cells.nunique() > 1) & (cells.size() >= (2 if target.classes else 3))
    scorable = (scorable | (target.metrics == ("accuracy",))).groupby("site").any()
    if not scorable.any() and design.protocol == "sites":
        raise InputError(
            f"{cohort.source}: {name} does not vary within any site, so it cannot be told from the site, and "
            "no model can score above chance. Add sites that hold more than one value of it."
        )
    if not scorable.any():
        raise InputError(
            f"{cohort.source}: {name} does not vary among the held-out scans of any one site and fold, so it cannot "
            "be scored. Choose another split, fewer folds, or another target."
        )
    warnings = list(_check_training(target, cohort, design))
    lacking = ~target.known & ~cohort.unlabelled
    if lacking.any():
        warnings.append(
            f"{name} is missing or ignored for {lacking.sum()} scan(s), which are left out of its probes "
            f"and scores: {listing(cohort.ids[lacking], 20 if lacking.sum() <= 20 else 3)}."
        )
    if unscored := sorted(sites - set(scorable.index[scorable])):
        score = "an AUC" if target.classes else "a correlation"
        warnings.append(
            f"{name} does not vary enough at {listing(unscored, 20)} to give {score}. "
            f"That score is the mean over the other {scorable.sum()} site(s)."
        )
    by_class = bool(target.classes) and not target.by_accuracy
    least = table.groupby(["site", "value"] if by_class else ["site"])["subject"].nunique().groupby("site").min()
    if small := list(least.index[(least < _FEW_SUBJECTS) & (scorable | (len(target.metrics) > 1))]):
        few = f"{name}: fewer than {_FEW_SUBJECTS} subjects{' of a class' * by_class}"
        warnings.append(
            f"{few} are scored, so its interval is too narrow."
            if small == [NO_SITE]
            else f"{few} at {listing(small, 20)}. Each site counts equally, and intervals there are too narrow."
        )
    return warnings


def _check_training(target: Target, cohort: Cohort, design: Design) -> Iterator[str]:
    for fold in np.unique(design.folds[design.tested]).tolist():
        seen, held = np.unique(target.values[target.known & (design.folds != fold)]), design.held_out(fold)
        if len(seen) < 2:
            raise InputError(
                f'{cohort.source}: without {held}, the other scans hold fewer than two values of "{target.name}", '
                "so nothing can be fitted for that fold. Add data, or change eval.folds."
            )
        if (
            target.classes
            and not np.isin(target.values[design.folds == fold], seen).any()
            and design.protocol == "split"
        ):
            raise InputError(
                f'{cohort.source}: {held} shares no class of "{target.name}" with the training split. Check its labels.'
            )
        if unseen := [name for at, name in enumerate(target.classes) if at not in seen]:
            yield f'"{target.name}": only {held} has {listing(unseen)}, so that fold cannot predict it.'
