"""Refuses a target that cannot be fitted or scored, and says in one line which scores will rest on too little."""

from collections.abc import Sequence

import numpy as np

from medkdu.data.cohort import Cohort
from medkdu.errors import InputError, listing, refuse
from medkdu.evaluation.intervals import has_enough_subjects
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.scores import Scored, without_a_model
from medkdu.study.splits import Design


def check_targets(targets: Sequence[Target], cohort: Cohort, design: Design) -> list[str]:
    """Return one warning at most. Missing labels and sites without a score are in the report's tables."""
    problems, too_few, lone_classes = [], [], []
    for target in targets:
        try:
            scored = _scored(target, cohort, design)
            unseen = [] if design.protocol == "external" else _classes_unseen_in_training(target, cohort, design)
        except InputError as error:
            problems.append(str(error))
            continue
        if not has_enough_subjects(scored.mean):
            too_few.append(target)
        if unseen:
            lone_classes.append(f'{listing(unseen)} of "{target.name}"')
    refuse(problems)

    sentences = []
    if too_few:
        subjects = "subjects of a class" if all("auc" in target.metrics for target in too_few) else "subjects"
        names = listing(f'"{target.name}"' for target in too_few)
        sentences.append(f"For {names}, there are too few {subjects} to tell, so there is no interval and no verdict.")
    if lone_classes:
        sentences.append(f"One fold holds every scan of {listing(lone_classes)}, and so cannot predict that class.")
    return [" ".join([*sentences, "Add subjects."])] if sentences else []


def _scored(target: Target, cohort: Cohort, design: Design) -> Scored:
    name = f'"{target.name}"'
    tested = target.scored(design.tested)
    units = design.units(cohort)
    scored = without_a_model(target.metrics[0], tested, units) if tested.known.any() else None
    if scored is None or not scored.sites:
        if design.protocol == "sites":
            raise InputError(
                f"{cohort.source}: {name} does not vary within any site, so it cannot be told from the site, and "
                "no model can score above chance. Add sites that hold more than one value of it."
            )
        raise InputError(
            f"{cohort.source}: {name} does not vary among the held-out scans of any one site and fold, so it cannot "
            "be scored. Choose another split, fewer folds, or another target."
        )
    return scored


def untested_classes(tested: Target) -> str | None:
    """Return a warning if some class has no held-out scan."""
    present = set(tested.values[tested.known].tolist())
    absent = [name for number, name in enumerate(tested.classes) if number not in present]
    if not absent:
        return None
    return (
        f'"{tested.name}": no held-out scan is of the class(es) {listing(absent)}, so the scores say nothing about '
        "them. A model that never predicts them loses nothing."
    )


def _classes_unseen_in_training(target: Target, cohort: Cohort, design: Design) -> list[str]:
    unseen = []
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
        present = np.unique(target.values[target.known & (design.folds == fold)])
        unseen += [name for at, name in enumerate(target.classes) if at in present and at not in seen]
    return unseen
