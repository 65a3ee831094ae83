"""The models that are made of others: the stack, and a model together with the covariates."""

from collections.abc import Mapping, Sequence

import numpy as np

from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import STACK, ModelId, Variant
from medkdu.evaluation.stacking import fit_stack
from medkdu.study.fitting import inner_parts
from medkdu.study.labels import Draw
from medkdu.study.lineup import Lineup
from medkdu.study.outcomes import Outcome
from medkdu.study.splits import Split


def combinations(
    lineup: Lineup, targets: Sequence[Target], draws: Mapping[Draw, Split], outcomes: Sequence[Outcome]
) -> list[Outcome]:
    """Return the outcomes of each combination whose members are among `outcomes`."""
    models = [STACK] if lineup.stacked else []
    if lineup.with_covariates:
        models.append(lineup.with_covariates.with_variant(Variant.COVARIATES))
    known = {(outcome.target, outcome.model, outcome.draw): outcome for outcome in outcomes}
    combined = []
    for draw, with_labels in draws.items():
        for target in targets:
            for model in models:
                keys = [(target.name, member.with_budget(draw.budget), draw.number) for member in lineup.members(model)]
                if all(key in known for key in keys):
                    outcome = _combine(
                        model.with_budget(draw.budget), [known[key] for key in keys], target, with_labels
                    )
                    known[target.name, outcome.model, draw.number] = outcome
                    combined.append(outcome)
    return combined


def _combine(model: ModelId, members: Sequence[Outcome], target: Target, with_labels: Split) -> Outcome:
    inner = [member.inner for member in members if member.inner is not None]
    parts = inner_parts(target, with_labels)
    known = target.known[with_labels.train]
    rows = with_labels.train & target.known
    stack = fit_stack(
        [each[known] for each in inner],
        target.values[rows],
        parts[known],
        with_labels.sites[rows],
        target.metrics[0],
        are_independent=model.variant == Variant.COVARIATES,
    )
    own_inner = np.full_like(inner[0], np.nan)
    own_inner[parts >= 0] = stack.decide([each[parts >= 0] for each in inner])
    predicted = stack.decide([member.predicted for member in members])
    return Outcome(target.name, model, members[0].draw, predicted, None, stack.threshold, own_inner, stack)
