"""Scores with their intervals: by model, by site, by target, by the number of labels, and across runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from medkdu.evaluation.metrics import CHANCE, LOWER_IS_BETTER
from medkdu.evaluation.model_ids import budget_name
from medkdu.evaluation.records import Limits, Score
from medkdu.evaluation.scores import Record
from medkdu.reports.figures.canvas import (
    BLUE,
    INCHES_A_LINE,
    add_legend,
    in_a_column,
    lines_in,
    look_of,
    marked,
    wrapped,
)
from medkdu.reports.findings import METRIC_NAMES

# So many intervals fill a page.
_MOST_INTERVALS = 100
_INCHES_AN_INTERVAL = 0.075


def by_model(scores: Sequence[Score], saved: str) -> Figure:
    """Draw a row for each model, with the name of the `saved` one in bold."""
    names = [marked(score) for score in scores]
    figure, axes = in_a_column(0.5 + len(scores) * (0.06 + INCHES_A_LINE * lines_in(names)))
    for row, score in enumerate(scores):
        _draw_intervals(axes, score, [row], [score["value"]], [score["ci95"]])
    _label_rows(axes, names, scores[0]["metric"])
    for score, label in zip(scores, axes.get_yticklabels(), strict=True):
        label.set_fontweight("bold" if score["model"] == saved else "normal")
    return figure


def strongest(scores: Sequence[Score], rows: int) -> list[Score]:
    """Return the first model, and as many of the best others as fit into a figure of so many rows."""
    first, *others = scores
    others.sort(key=lambda score: score["value"], reverse=first["metric"] not in LOWER_IS_BETTER)
    kept = others[: max(0, _MOST_INTERVALS // rows - 1)]
    return [score for score in scores if score is first or score in kept]


def by_site(scores: Sequence[Score]) -> Figure:
    """Draw a row for the mean and one for each site, with every model in each."""
    sites = list(scores[0]["by_site"])
    values = [[score["value"], *(score["by_site"].get(site, np.nan) for site in sites)] for score in scores]
    limits = [[score["ci95"], *map(score["by_site_ci95"].get, sites)] for score in scores]
    figure, axes = _grouped(["all sites", *sites], scores, values, limits)
    axes.axhspan(-0.5, 0.5, color="#eef2f6", zorder=0)
    return figure


def by_target(targets: Sequence[str], models: Sequence[Score], of_models: Sequence[Sequence[Score]]) -> Figure:
    """Draw a row for each target.

    For each model, `models` has the score that names it in the legend, and `of_models` its score of each target.
    """
    values = [[score["value"] for score in scores] for scores in of_models]
    limits = [[score["ci95"] for score in scores] for scores in of_models]
    return _grouped(targets, models, values, limits)[0]


def by_labels(rows: Mapping[str, Mapping[float, Score]], labelled: Mapping[str, Sequence[int]]) -> Figure:
    """Draw each model's score against the labels. `labelled` has each fold's labelled subjects for each budget."""
    figure, axes = in_a_column(2.9)
    budgets = list(next(iter(rows.values())))
    names = [budget_name(budget) + (" scans" if budget > 1 else "") for budget in budgets]
    places = np.array(budgets)
    if budget_name(1) in labelled:  # without the counts, each budget lies at its share
        places = np.array([np.mean(labelled[budget_name(budget)]) for budget in budgets])
        names = [f"{count:,.0f}\n({name})" for count, name in zip(places, names, strict=True)]
    for nudge, (model, scores) in zip(np.linspace(0.92, 1.08, len(rows)), rows.items(), strict=True):
        colour, marker, line = look_of(model)
        low, high = _ends([score["ci95"] for score in scores.values()])
        values = [score["value"] for score in scores.values()]
        axes.vlines(nudge * places, low, high, colour, linewidth=0.8)
        axes.plot(nudge * places, values, color=colour, marker=marker, ls=line, lw=1, ms=3.5, label=marked(scores[1]))
    axes.set(xscale="log", xlabel="training subjects with a label", ylabel=METRIC_NAMES[scores[1]["metric"]])
    axes.set_xticks(places, names)
    axes.minorticks_off()
    add_legend(figure, axes)
    return figure


def of_comparison(groups: Sequence[Sequence[Record]]) -> Figure:
    """Draw each group of a comparison's rows: the scores, and beside them their differences from the first."""
    names = {row["name"]: wrapped(row["name"], 60) for rows in groups for row in rows}
    row_height = 0.08 + 0.16 * lines_in(names.values())
    figure = Figure((9, sum(0.9 + row_height * len(rows) for rows in groups)))
    grid = figure.subplots(len(groups), 2, squeeze=False, sharey="row", height_ratios=list(map(len, groups)))
    for (scores, differences), rows in zip(grid, groups, strict=True):
        for at, row in enumerate(rows):
            _draw_dot(scores, at, row["value"], row["ci95"], is_filled=True)
            if row["difference"] is not None:
                is_significant = row["p_holm"] is not None and row["p_holm"] < 0.05
                _draw_dot(differences, at, row["difference"], row["difference_ci95"], is_significant)
        scores.set_yticks(range(len(rows)), [names[row["name"]] + (" *" if row["marks"] else "") for row in rows])
        scores.set(
            ylim=(len(rows) - 0.5, -0.5), xlabel=f"{wrapped(rows[0]['target'], 40)}: {_axis_name(rows[0]['metric'])}"
        )
        differences.axvline(0, color="black", linestyle=":", linewidth=1)
        differences.set_xlabel("minus the first, paired")
    return figure


def _draw_dot(axes: Axes, height: int, value: float, limits: Limits, is_filled: bool) -> None:
    if limits is not None:
        axes.plot(limits, [height, height], "-", color=BLUE)
    axes.plot(value, height, "o", color=BLUE, markerfacecolor=None if is_filled else "white")


def _grouped(
    rows: Sequence[str], models: Sequence[Score], values: Sequence[Sequence[float]], limits: Sequence[Sequence[Limits]]
) -> tuple[Figure, Axes]:
    names = [wrapped(name) for name in rows]
    row_height = 0.05 + max(_INCHES_AN_INTERVAL * len(models), INCHES_A_LINE * lines_in(names))
    figure, axes = in_a_column(1.0 + len(rows) * row_height)
    offsets = 0.8 * ((np.arange(len(models)) + 0.5) / len(models) - 0.5)
    for offset, model, own_values, own_limits in zip(offsets, models, values, limits, strict=True):
        _draw_intervals(axes, model, np.arange(len(rows)) + offset, own_values, own_limits)
    axes.hlines(np.arange(len(rows) - 1) + 0.5, 0, 1, "#dddddd", linewidth=0.5, transform=axes.get_yaxis_transform())
    _label_rows(axes, names, models[0]["metric"])
    add_legend(figure, axes)
    return figure, axes


def _draw_intervals(
    axes: Axes, model: Score, heights: Sequence[float] | np.ndarray, values: Sequence[float], limits: Sequence[Limits]
) -> None:
    colour, marker, _ = look_of(model["model"])
    low, high = _ends(limits)
    axes.hlines(heights, low, high, colour, linewidth=1)
    axes.plot(values, heights, marker=marker, linestyle="none", color=colour, markersize=3.5, label=marked(model))


def _label_rows(axes: Axes, names: Sequence[str], metric: str) -> None:
    if metric in CHANCE:
        axes.axvline(CHANCE[metric], color="black", linestyle=":", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel=_axis_name(metric))


def _axis_name(metric: str) -> str:
    return f"{METRIC_NAMES[metric]} ({'lower' if metric in LOWER_IS_BETTER else 'higher'} is better)"


def _ends(intervals: Sequence[Limits]) -> np.ndarray:
    """Return the lower and the upper limits. Nothing is drawn for the NaN of a score without an interval."""
    return np.array([interval or (np.nan, np.nan) for interval in intervals]).T
