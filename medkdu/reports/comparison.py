"""A comparison of runs, for a terminal, a spreadsheet, a paper and a browser."""

from itertools import groupby

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from medkdu.evaluation.metrics import LOWER_IS_BETTER
from medkdu.reports import canvas, page
from medkdu.reports.findings import METRIC_NAMES, POOLED_NAMES, SWEEP_CAUTION, Record, aligned, label, number, span
from medkdu.reports.manuscript.formats import latex_row

_HEADER = [
    "Target",
    "Metric",
    "Model",
    "Seeds",
    "Score (95% interval)",
    "SD over seeds",
    "Minus the first",
    "p",
    "Holm's p",
    "Plain mean",
    "Pooled",
]


def _shown(row: Record) -> list[str]:
    metric, paired = row["metric"], row["difference"] is not None
    return [
        row["target"],
        METRIC_NAMES[metric],
        label(row),
        str(row["seeds"]),
        f"{number(row['value'], metric)} ({span(row['ci95'], metric)})",
        "" if row["seed_sd"] is None else f"{row['seed_sd']:.3f}",
        f"{number(row['difference'], metric, True)} ({span(row['difference_ci95'], metric)})" if paired else "",
        *("" if row[key] is None else f"{row[key]:.2g}" for key in ("p", "p_holm")),
        number(row["site_mean"], metric),
        "".join(f"{POOLED_NAMES[name]} {number(value, name)}" for name, value in row["pooled"].items()),
    ]


def _group(row: Record) -> tuple[str, str, str]:
    """Each group's rows are held against its first."""
    return row["target"], row["metric"], row["labels"]


def as_text(content: Record) -> str:
    lines = ["These data are simulated."] if content["simulated"] else []
    lines += [aligned([_HEADER, *map(_shown, content["rows"])]), ""]
    lines += [f"Warning: {text}" for text in content["warnings"]]
    if len(content["runs"]) > 1:
        lines.append(SWEEP_CAUTION)
    return "\n".join(lines).rstrip()


def as_cells(content: Record) -> tuple[list[str], list[list[object]]]:
    keys = ["target", "metric", "model", "seeds", "value", "seed_sd", "difference", "p", "p_holm"]
    rows = [
        [
            *map(x.get, keys),
            *(x["ci95"] or [None] * 2),
            *(x["difference_ci95"] or [None] * 2),
            " ".join(x["marks"] + ["simulated"] * content["simulated"]),
            x["site_mean"],
            *map(x["pooled"].get, POOLED_NAMES),
        ]
        for x in content["rows"]
    ]
    beside = ["site_mean", *(f"pooled_{name}" for name in POOLED_NAMES)]
    return [*keys, "low", "high", "difference_low", "difference_high", "marks", *beside], rows


def as_latex(content: Record) -> str:
    lines = [r"% It needs \usepackage{booktabs}.", r"\begin{tabular}{lllrlrlrrrl}", r"\toprule", latex_row(_HEADER)]
    for _, rows in groupby(content["rows"], _group):
        lines += [r"\midrule", *(latex_row(_shown(row)) for row in rows)]
    lines += [
        r"\bottomrule",
        *[r"\multicolumn{11}{l}{These data are simulated.} \\"] * content["simulated"],
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def as_html(content: Record) -> str:
    rows = [(_shown(row), row["difference"] is None) for row in content["rows"]]
    body = page.fill("comparison.html.j2", found=content, header=_HEADER, rows=rows, figure=_forest(content["rows"]))
    return page.fill("alone.html.j2", title="Comparison", simulated=content["simulated"], body=Markup(body))


@canvas.embedded
def _forest(rows: list[Record]) -> Figure:
    groups = [list(own) for _, own in groupby(rows, _group)]
    figure = Figure((9, sum(0.9 + 0.24 * len(own) for own in groups)))
    grid = figure.subplots(len(groups), 2, squeeze=False, sharey="row", height_ratios=list(map(len, groups)))
    for (scores, differences), own in zip(grid, groups, strict=True):
        for at, row in enumerate(own):
            for axes, value, ends in ((scores, "value", "ci95"), (differences, "difference", "difference_ci95")):
                if row[value] is not None:
                    hollow = axes is differences and (row["p_holm"] is None or row["p_holm"] >= 0.05)
                    if row[ends] is not None:
                        axes.plot(row[ends], [at, at], color="#0072b2")
                    axes.plot(row[value], at, "o", color="#0072b2", markerfacecolor="white" if hollow else None)
        name, better = METRIC_NAMES[own[0]["metric"]], "lower" if own[0]["metric"] in LOWER_IS_BETTER else "higher"
        scores.set_yticks(np.arange(len(own)), [x["model"][-60:] + " *" * bool(x["marks"]) for x in own])
        scores.set(ylim=(len(own) - 0.5, -0.5), xlabel=f"{canvas.short(own[0]['target'])}: {name} ({better} is better)")
        differences.axvline(0, color="black", linestyle=":", linewidth=1)
        differences.set_xlabel("minus the first, paired")
    return figure
