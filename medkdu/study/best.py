"""Chooses the model to save, where the recipe names none, by a split's training scans alone."""

from collections.abc import Sequence

import numpy as np

from medkdu.evaluation.model_ids import ModelId
from medkdu.study.lineup import Lineup
from medkdu.study.outcomes import Outcome
from medkdu.study.plan import Plan
from medkdu.study.selection import inner_merit
from medkdu.study.splits import Split


def best_model(plan: Plan, lineup: Lineup, outcomes: Sequence[Outcome], split: Split) -> ModelId:
    """Return the contender that did best in the inner folds. One serves all targets, and the first wins a tie."""
    by_model = {model: [each for each in outcomes if each.model == model] for model in lineup.contenders}
    if lineup.judged.issuperset(lineup.contenders):
        merits = [inner_merit(plan, own, split) for own in by_model.values()]
    else:
        merits = _merits_of_probes(list(by_model.values()))
    return lineup.contenders[merits.index(max(merits))]


def _merits_of_probes(models: list[list[Outcome]]) -> list[tuple[float, float]]:
    """Compare models by the inner folds that chose their penalties, which costs no further fit."""
    totals = np.zeros((len(models), 2))
    for of_one_target in zip(*models, strict=True):
        by_fold = [outcome.merits for outcome in of_one_target]
        # Wide features are tried on the first folds alone.
        shared_folds = min(map(len, by_fold))
        totals += [merits[:shared_folds].sum(0) for merits in by_fold]
    return [(skill, fit) for skill, fit in totals.round(9).tolist()]
