"""Gathers what the report shows."""

from typing import Any

import numpy as np

from medkdu.config.recipes import dump_recipe
from medkdu.files import write_text
from medkdu.report.page import Content, render
from medkdu.study.evaluate import Predictions
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Plan
from medkdu.training.batches import Batches
from medkdu.training.loop import read_log

_MOST_SITES_PICTURED = 8


def write_report(plan: Plan, run: RunFolder, results: dict[str, Any], predictions: Predictions) -> None:
    content = Content(
        title=run.path.name,
        results=results,
        recipe=dump_recipe(plan.config),
        sites=plan.cohort.sites,
        subjects=plan.cohort.subjects,
        targets=plan.targets,
        covariates=plan.covariates,
        predictions=predictions,
        views=_views(plan),
        curves=_curves(plan, run),
    )
    write_text(run.report, render(content))


def _views(plan: Plan) -> dict[str, list[np.ndarray]]:
    """Site -> its first scan, then two views of it."""
    sites, first = np.unique(plan.cohort.sites, return_index=True)
    batches = Batches(plan.scans, 2, plan.config.seed, 2, plan.augmentation)
    pictures = {}
    for site, row in zip(sites.tolist(), first[:_MOST_SITES_PICTURED], strict=False):
        scan = plan.scans[row].numpy()
        pictures[site] = [plan.modality.picture(x, scan) for x in (scan, *batches[0, row][0].numpy())]
    return pictures


def _curves(plan: Plan, run: RunFolder) -> dict[str, dict[str, list[float]]]:
    """Objective -> fit -> the loss of each epoch."""
    curves: dict[str, dict[str, list[float]]] = {}
    for objective in (plan.config.prior.kind, plan.config.method):
        for fit in plan.fits:
            if history := read_log(run.fit(fit.name) / objective):
                curves.setdefault(objective, {})[fit.name] = [row["loss"] for row in history]
    return curves
