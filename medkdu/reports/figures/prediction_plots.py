"""Held-out predictions against the truth. Each site has a panel, since pooling would mix their differences in."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve, roc_curve

from medkdu.evaluation.metrics import Target
from medkdu.evaluation.records import Score
from medkdu.evaluation.scores import Record
from medkdu.reports.figures.canvas import (
    BLUE,
    COLUMN,
    add_legend,
    in_a_column,
    lines_in,
    look_of,
    make_taller,
    marked,
    wrapped,
)

# Each model's score and its predictions. The first model is the one that the report leads with.
Predicted = Sequence[tuple[Score, np.ndarray]]
# A site -> a mask of its scans that have a label.
Sites = Mapping[str, np.ndarray]

_MOST_CLASSES_NAMED = 10


def roc_curves(target: Target, predicted: Predicted, sites: Sites) -> Figure:
    figure, panels = _panels(sites, "false positive rate", "true positive rate", above=0.4)
    for axes, rows in panels:
        for name, values, style in _lines(predicted):
            false, true, _ = roc_curve(target.values[rows], values[rows, 1])
            axes.plot(false, true, label=name, **style)
        _draw_reference(axes, [0, 1], [0, 1])
    return _on_the_unit_square(figure)


def precision_recall_curves(target: Target, predicted: Predicted, sites: Sites) -> Figure:
    figure, panels = _panels(sites, "recall (sensitivity)", "precision (PPV)", above=0.4)
    for axes, rows in panels:
        for name, values, style in _lines(predicted):
            precision, recall, _ = precision_recall_curve(target.values[rows], values[rows, 1])
            # scikit-learn ends on a precision of 1 at no recall, which no threshold gave.
            axes.plot(recall, [*precision[:-1], precision[-2]], drawstyle="steps-post", label=name, **style)
        _draw_reference(axes, [0, 1], [target.values[rows].mean()] * 2)
    return _on_the_unit_square(figure)


def scatter(target: Target, predicted: np.ndarray, sites: Sites) -> Figure:
    figure, panels = _panels(sites, f"true {wrapped(target.name)}", "predicted")
    both = np.concatenate([target.values[target.known], predicted[target.known]])
    for axes, rows in panels:
        _draw_reference(axes, [both.min(), both.max()], [both.min(), both.max()])
        axes.scatter(target.values[rows], predicted[rows], s=5, color=BLUE, alpha=0.6, linewidths=0, rasterized=True)
    return figure


def confusion(target: Target, predicted: np.ndarray, sites: Sites) -> Figure:
    figure, panels = _panels(sites, "true", "predicted", above=0.3)
    size = len(target.classes)
    for axes, rows in panels:
        counts = np.zeros((size, size), int)
        np.add.at(counts, (predicted[rows].argmax(1), target.values[rows].astype(int)), 1)
        axes.imshow(counts, cmap="Blues", vmin=0, vmax=1.8 * counts.max())
        if size * _columns(len(sites)) <= _MOST_CLASSES_NAMED:
            for (row, column), count in np.ndenumerate(counts):
                axes.text(column, row, str(count), ha="center", va="center", fontsize=7)
            axes.set_xticks(range(size), [wrapped(name, 12) for name in target.classes], rotation=90)
            axes.set_yticks(range(size), [wrapped(name, 12) for name in target.classes])
    return figure


def calibration(curve: Record, name: str) -> Figure:
    figure, axes = in_a_column(2.7)
    both = [*curve["predicted"], *curve["observed"]]
    _draw_reference(axes, [min(both), max(both)], [min(both), max(both)])
    axes.plot(curve["predicted"], curve["observed"], "o-", color=BLUE, markersize=4, linewidth=1.2)
    axes.set(xlabel=f"mean predicted, for {wrapped(name)}", ylabel="mean observed")
    return figure


def _columns(panels: int) -> int:
    if panels <= 4:
        return min(panels, 2)
    return 3 if panels <= 18 else 4


def _panels(sites: Sites, across: str, up: str, above: float = 0) -> tuple[Figure, list[tuple[Axes, np.ndarray]]]:
    """Return a figure, and each site's panel and mask. The axes are named once, and only outer panels have numbers."""
    columns = _columns(len(sites))
    rows = math.ceil(len(sites) / columns)
    side = min(2.4, (COLUMN - 0.5) / columns)
    figure = Figure((COLUMN, rows * (side + 0.18) + 0.45 + above))
    titles = {site: wrapped(site, 48 // columns - 2) for site in sites}
    make_taller(figure, rows * lines_in(titles.values()))
    panels = []
    for at, (site, mask) in enumerate(sites.items()):
        axes = figure.add_subplot(rows, columns, at + 1)
        axes.set(title=f"{titles[site]}\nn = {mask.sum():,}", box_aspect=1)
        is_lowest = at + columns >= len(sites)
        axes.tick_params(labelbottom=is_lowest, labelleft=at % columns == 0, length=2)
        panels.append((axes, mask))
    figure.supylabel(up, fontsize=7.5)
    lowest_row = panels[(rows - 1) * columns :]
    for axes, _ in lowest_row if columns <= 2 else [lowest_row[(len(lowest_row) - 1) // 2]]:
        axes.set_xlabel(across)
    return figure, panels


def _lines(predicted: Predicted) -> Iterator[tuple[str, np.ndarray, Record]]:
    for at, (score, values) in enumerate(predicted):
        colour, _, line = look_of(score["model"])
        width = 0.7 if at else 1.4
        yield marked(score), values, {"color": colour, "linestyle": line, "linewidth": width, "zorder": 2 + width}


def _draw_reference(axes: Axes, across: list[float], up: list[float]) -> None:
    axes.plot(across, up, color="#bbbbbb", linestyle="-", linewidth=0.7, zorder=1)


def _on_the_unit_square(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        axes.set_yticks([0, 0.5, 1], ["0", "0.5", "1"])
    add_legend(figure, figure.axes[0])
    return figure
