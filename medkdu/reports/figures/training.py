"""What the encoder was given, how its loss fell, and where it looks."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from medkdu.reports.canvas import COLUMN, short
from medkdu.reports.figures.scores import add_legend
from medkdu.reports.thumbnails import cuts

_MOST_FITS_NAMED = 9


def views(pictures: Mapping[str, Sequence[np.ndarray]]) -> Figure:
    """A row for each site: a scan, then two views of it."""
    height, width = next(iter(pictures.values()))[0].shape[:2]
    figure = Figure((COLUMN, 0.4 + len(pictures) * (0.08 + min(0.85, height / width))))
    grid = figure.subplots(len(pictures), 3, squeeze=False)
    for row, (site, images) in zip(grid, pictures.items(), strict=True):
        row[0].set_ylabel(short(site, 12), rotation=0, ha="right", va="center", fontsize=7)
        for axes, image in zip(row, images, strict=True):
            axes.imshow(image, cmap="gray", vmin=images[0].min(), vmax=images[0].max(), interpolation="none")
            axes.set(xticks=[], yticks=[])
    for axes, name in zip(grid[0], ("prepared", "view 1", "view 2"), strict=True):
        axes.set_title(name)
    return figure


def losses(curves: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    figure = Figure((COLUMN, 0.5 + 1.5 * len(curves)))
    panels = figure.subplots(len(curves), squeeze=False)[:, 0]
    for axes, (objective, fits) in zip(panels, curves.items(), strict=True):
        for name, values in fits.items():
            axes.plot(range(1, len(values) + 1), values, marker=".", markersize=3, linewidth=0.9, label=name)
        axes.set(title=short(objective, 40), xlabel="epoch", ylabel="training loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if 1 < len(fits) <= _MOST_FITS_NAMED:
        add_legend(figure, panels[-1])
    return figure


def mean_map(background: np.ndarray, values: np.ndarray) -> Figure:
    """A volume is cut through the middle of the map's highest box."""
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
