"""A map of the encoder's features: their first two principal components."""

from collections import Counter
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.utils.extmath import randomized_svd

from medkdu.reports.canvas import COLOURS, in_a_column, short
from medkdu.reports.figures.scores import add_legend

_LOOKS = [(colour, marker) for marker, colour in product("o^s", COLOURS)]
_PALE = "#d0d0d0"


class Plane(NamedTuple):
    """Each scan's two coordinates, and the share of the variance along each."""

    points: np.ndarray
    shares: np.ndarray


def plane_of(features: np.ndarray) -> Plane | None:
    """Return None where the features do not span a plane."""
    centred = features - features.mean(0)
    total = np.square(centred).sum(dtype=float)
    if min(centred.shape) < 2 or not total:
        return None
    directions, lengths, _ = randomized_svd(centred, 2, random_state=0)
    return Plane(directions * lengths, lengths**2 / total)


def by_group(plane: Plane, groups: np.ndarray) -> Figure:
    """Scans without a group, and those of the smallest of very many, are pale."""
    named = sorted(name for name, _ in Counter(filter(None, groups.tolist())).most_common(len(_LOOKS)))
    figure, axes = _axes(plane, ~np.isin(groups, named), 2.8 + 0.05 * len(named))
    for name, (colour, marker) in zip(named, _LOOKS, strict=False):
        _draw(axes, plane.points[groups == name], color=colour, marker=marker, label=short(name, 13))
    if named:
        add_legend(figure, axes)
    return figure


def by_value(plane: Plane, values: np.ndarray, name: str) -> Figure:
    known = ~np.isnan(values)
    figure, axes = _axes(plane, ~known, 2.8)
    _draw(axes, plane.points[known], c=values[known], cmap="viridis")
    figure.colorbar(axes.collections[-1], label=short(name))
    return figure


def _axes(plane: Plane, is_pale: np.ndarray, height: float) -> tuple[Figure, Axes]:
    figure, axes = in_a_column(height)
    _draw(axes, plane.points[is_pale], color=_PALE)
    across, up = (f"component {at + 1} ({share:.0%} of the variance)" for at, share in enumerate(plane.shares))
    axes.set(xlabel=across, ylabel=up, xticks=[], yticks=[])
    return figure, axes


def _draw(axes: Axes, points: np.ndarray, **style: Any) -> None:
    axes.scatter(points[:, 0], points[:, 1], s=9, alpha=0.75, linewidths=0, rasterized=True, **style)
