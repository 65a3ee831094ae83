"""One self-contained HTML page."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from medkdu.data.spelling import header_key
from medkdu.evaluation.scores import MEAN
from medkdu.evaluation.targets import Target
from medkdu.report import figures, findings
from medkdu.report.findings import Record

_MOST_PANELS = 24


@dataclass(frozen=True)
class Content:
    """`groups`, `subjects`, `targets` and `covariates` have a row per scan, and the rest per tested scan."""

    title: str
    results: Record
    recipe: str
    groups: list[tuple[str, object, np.ndarray]]
    subjects: np.ndarray
    targets: list[Target]
    covariates: pd.DataFrame
    tested_sites: np.ndarray
    tested_targets: list[Target]
    predictions: dict[str, dict[str, np.ndarray]]
    views: dict[str, list[np.ndarray]]
    curves: dict[str, dict[str, list[float]]]


def render(content: Content) -> str:
    environment = Environment(
        loader=PackageLoader("medkdu.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.j2").render(
        say=findings,
        title=content.title,
        results=content.results,
        recipe=content.recipe,
        cohort=_cohort(content),
        views=figures.views(content.views),
        curves=figures.curves(content.curves) if content.curves else None,
        sections=[_section(content, target) for target in content.tested_targets],
        mean=None if MEAN in content.results["targets"] else _metrics(content.results, MEAN),
    )


def _cohort(content: Content) -> list[dict[str, object]]:
    columns = {
        target.name: pd.Series(target.values).map(dict(enumerate(target.classes)) if target.classes else float)
        for target in content.targets
    }
    shown = set(map(header_key, columns))
    columns |= {name: column for name, column in content.covariates.items() if header_key(name) not in shown}
    return [
        {
            "site": site,
            "fold": fold,
            "scans": rows.sum(),
            "subjects": len(set(content.subjects[rows])),
            "columns": {name: _describe(column[rows]) for name, column in columns.items()},
        }
        for site, fold, rows in [*content.groups, ("Total", "", np.ones(len(content.subjects), bool))]
    ]


def _describe(column: pd.Series) -> str:
    present = column.dropna()
    counts = present.value_counts()
    names = {"0": "no", "1": "yes"} if set(counts.index) <= {"0", "1"} else {}
    parts = [f"{count} {names.get(x, f'× {x}' if str(x)[0].isdigit() else x)}" for x, count in sorted(counts.items())]
    if len(parts) > 6:
        parts = [f"{len(counts)} classes, of {counts.min()} to {counts.max()} each"]
    if column.dtype == float and present.nunique() > 2:
        parts = [f"{present.mean():.3g} ± {present.std():.3g}"]
    return ", ".join(parts + [f"{column.isna().sum()} missing"] * int(column.hasnans))


def _metrics(results: Record, target: str) -> list[Record]:
    def having(kind: str, metric: str) -> list[Record]:
        return [x for x in results[kind] if (x["target"], x["metric"]) == (target, metric)]

    return [
        {
            "name": metric,
            "scores": having("scores", metric),
            "against": {comparison["baseline"]: comparison for comparison in having("comparisons", metric)},
            "figure": figures.by_site(having("scores", metric), findings.within_sites(results)),
        }
        for metric in dict.fromkeys(x["metric"] for x in results["scores"] if x["target"] == target)
    ]


def _section(content: Content, target: Target) -> Record:
    metrics, sites = _metrics(content.results, target.name), content.tested_sites
    scored = list(metrics[0]["scores"][0]["by_site"])
    shown = sorted(sorted(scored, key=lambda site: -(sites == site).sum())[:_MOST_PANELS])
    figure = figures.predictions(target, content.predictions[target.name], sites, shown)
    return {"target": target, "metrics": metrics, "figure": figure, "panels": len(shown), "sites": len(scored)}
