"""Which training subjects keep their labels, when only a share of them is to."""

import numpy as np
import pandas as pd

from medkdu.data.draws import id_keys, uniforms
from medkdu.report.findings import percent
from medkdu.study.plan import Plan


def shares(plan: Plan) -> dict[str, float]:
    """What is appended to a model's name -> the share. All labels come first."""
    return {"": 1.0} | {f"@{percent(x)}": x for x in sorted(plan.config.eval.label_shares) if x < 1}


def labelled(plan: Plan, train: np.ndarray, share: float) -> np.ndarray:
    """A mask within `train`, of whole subjects. A smaller share's subjects are among a larger one's."""
    if share == 1:
        return train
    subjects, usable = plan.cohort.subjects, train & np.any([target.known for target in plan.targets], axis=0)
    luck = uniforms(id_keys(subjects), 1, plan.config.seed, "labels")[:, 0]
    order = np.unique(luck[usable])
    chosen = usable & (luck <= order[max(1, round(share * len(order))) - 1])
    for target in plan.targets:  # or there might be nothing to fit
        table = pd.DataFrame({"luck": luck, "value": target.values})[usable & target.known].sort_values("luck")
        first = (
            table.drop_duplicates().groupby("value").head(2) if target.classes else table.drop_duplicates("value")[:4]
        )
        chosen |= usable & np.isin(luck, first["luck"])
    return chosen


def labelled_counts(plan: Plan) -> dict[str, list[int]]:
    """Share -> the number of labelled subjects in each fold."""
    folds, subjects = np.unique(plan.folds[plan.design.tested]), plan.cohort.subjects
    return {
        name[1:]: [len(set(subjects[labelled(plan, plan.folds != fold, share)])) for fold in folds]
        for name, share in shares(plan).items()
        if name
    }
