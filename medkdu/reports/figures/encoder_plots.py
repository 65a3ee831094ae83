"""Plots of the encoder: its inputs, its training, where it looks, and its features."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.utils.extmath import randomized_svd

from medkdu.reports.figures import canvas
from medkdu.reports.figures.canvas import COLOURS, COLUMN, add_legend, wrapped
from medkdu.reports.thumbnails import cuts, data_uri

_MOST_FITS_NAMED = 9
_GROUP_LOOKS = [(colour, marker) for marker, colour in product("o^s", COLOURS)]
_PALE = "#d0d0d0"


def sample_views(pictures: Mapping[str, Sequence[np.ndarray]]) -> str:
    """Draw a row for each site, with a scan and two views of it, and return that as a data URI."""
    height, width = next(iter(pictures.values()))[0].shape[:2]
    with canvas.styled(canvas.FOR_A_COLUMN):
        figure = Figure((COLUMN, 0.4 + len(pictures) * (0.08 + min(0.85, height / width))))
        grid = figure.subplots(len(pictures), 3, squeeze=False)
        for row, (site, images) in zip(grid, pictures.items(), strict=True):
            row[0].set_ylabel(wrapped(site, 12), rotation=0, ha="right", va="center", fontsize=7)
            for axes, image in zip(row, images, strict=True):
                axes.imshow(image, cmap="gray", vmin=images[0].min(), vmax=images[0].max(), interpolation="none")
                axes.set(xticks=[], yticks=[])
        for axes, name in zip(grid[0], ("prepared", "view 1", "view 2"), strict=True):
            axes.set_title(name)
        return data_uri(canvas.saved(figure, "png", dpi=260), "image/png")


def training(curves: Mapping[tuple[str, str], Mapping[str, Mapping[float, float]]]) -> Figure:
    """Draw a panel for each title and unit, with each fit's values by epoch."""
    figure = Figure((COLUMN, 0.5 + 1.5 * len(curves)))
    panels = figure.subplots(len(curves), squeeze=False)[:, 0]
    for axes, ((title, unit), fits) in zip(panels, curves.items(), strict=True):
        for name, values in fits.items():
            axes.plot(list(values), list(values.values()), marker=".", markersize=3, linewidth=0.9, label=name)
        axes.set(title=wrapped(title, 40), xlabel="epoch", ylabel=unit, xlim=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if 1 < len(fits) <= _MOST_FITS_NAMED:
        add_legend(figure, panels[-1])
    return figure


def mean_map(background: np.ndarray, values: np.ndarray) -> Figure:
    """Draw an occlusion map over the mean scan. A volume is cut through the middle of the map's highest box."""
    top = np.abs(values).max() or 1
    pairs = {"": (background, values)}
    if values.ndim == 3:
        peak = tuple(np.median(np.argwhere(values == values.max()), axis=0).astype(int).tolist())
        names = ("sagittal\nback to front", "coronal\nleft to right", "axial\nleft to right")
        pairs = dict(zip(names, zip(cuts(background, peak), cuts(values, peak), strict=True), strict=True))
    figure = Figure((COLUMN, 2.4 if values.ndim == 3 else 2.9), layout="compressed")
    panels = figure.subplots(1, len(pairs), squeeze=False)[0]
    for axes, (name, (under, over)) in zip(panels, pairs.items(), strict=True):
        axes.imshow(under, cmap="gray", interpolation="bilinear")
        opacity = 0.8 * np.abs(over) / top
        shown = axes.imshow(over, cmap="bwr", vmin=-top, vmax=top, alpha=opacity, interpolation="bilinear")
        axes.set_title(name)
        axes.set_axis_off()
    figure.colorbar(shown, ax=list(panels), location="bottom", shrink=0.7, label="change in the score")
    return figure


class Plane(NamedTuple):
    """Each scan's two coordinates, and the share of the variance along each."""

    points: np.ndarray
    shares: np.ndarray


def plane_of(features: np.ndarray) -> Plane | None:
    """Project features on their first two principal components. Return None where they do not span a plane."""
    centred = features - features.mean(0)
    total = np.square(centred).sum(dtype=float)
    if min(centred.shape) < 2 or not total:
        return None
    directions, lengths, _ = randomized_svd(centred, 2, random_state=0)
    return Plane(directions * lengths, lengths**2 / total)


def plane_by_group(plane: Plane, groups: np.ndarray) -> Figure:
    """Colour the scans by group. Those without one, and those of the smallest of very many, are pale."""
    named = sorted(name for name, _ in Counter(filter(None, groups.tolist())).most_common(len(_GROUP_LOOKS)))
    figure, axes = _plane_axes(plane, ~np.isin(groups, named), 2.9)
    for name, (colour, marker) in zip(named, _GROUP_LOOKS, strict=False):
        _draw_scans(axes, plane.points[groups == name], color=colour, marker=marker, label=wrapped(name))
    if named:
        add_legend(figure, axes)
    return figure


def plane_by_value(plane: Plane, values: np.ndarray, name: str) -> Figure:
    """Colour the scans by a value. Those without it are pale."""
    known = ~np.isnan(values)
    figure, axes = _plane_axes(plane, ~known, 2.8)
    _draw_scans(axes, plane.points[known], c=values[known], cmap="viridis")
    figure.colorbar(axes.collections[-1], label=wrapped(name))
    return figure


def _plane_axes(plane: Plane, is_pale: np.ndarray, height: float) -> tuple[Figure, Axes]:
    figure, axes = canvas.in_a_column(height)
    _draw_scans(axes, plane.points[is_pale], color=_PALE)
    across, up = (f"component {at + 1} ({share:.0%} of the variance)" for at, share in enumerate(plane.shares))
    axes.set(xlabel=across, ylabel=up, xticks=[], yticks=[])
    return figure, axes


def _draw_scans(axes: Axes, points: np.ndarray, **style: Any) -> None:
    axes.scatter(points[:, 0], points[:, 1], s=9, alpha=0.75, linewidths=0, rasterized=True, **style)
