"""The participant flow diagram: from the scans that were listed to those that were scored."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from medkdu.reports.canvas import COLUMN

# In inches.
_LINE = 0.135
_PADDING = 0.07
_GAP = 0.2
_STEM = 0.45
_INDENT = 0.85
_CHARACTERS_AN_INCH = 16


class Box(NamedTuple):
    """A box that is `aside` leaves the flow. One that `begins` has no arrow into it."""

    title: str
    lines: Sequence[str] = ()
    aside: bool = False
    begins: bool = False


def diagram(boxes: Sequence[Box]) -> Figure:
    texts = [_wrapped(box) for box in boxes]
    heights = [2 * _PADDING + _LINE * (len(title) + len(lines)) for title, lines in texts]
    total = sum(heights) + _GAP * (len(boxes) - 1) + 0.04
    figure = Figure((COLUMN, total + 0.2))
    axes = figure.add_subplot()
    axes.set(xlim=(0, COLUMN), ylim=(total, 0))
    axes.set_axis_off()
    arrow = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.7, "shrinkA": 0, "shrinkB": 0}

    top = stem_from = 0.02
    for box, (title, lines), height in zip(boxes, texts, heights, strict=True):
        left = _INDENT if box.aside else 0.02
        fill = "white" if box.aside else "#eef2f6"
        axes.add_patch(Rectangle((left, top), COLUMN - left - 0.02, height, fc=fill, ec="black", linewidth=0.6))
        for at, line in enumerate([*title, *lines]):
            weight = "bold" if at < len(title) else "normal"
            axes.text(left + _PADDING, top + _PADDING + _LINE * (at + 0.5), line, va="center", size=7, weight=weight)
        if box.aside:
            axes.annotate("", (left, top + height / 2), (_STEM, top + height / 2), arrowprops=arrow)
        else:
            if not box.begins:
                axes.annotate("", (_STEM, top), (_STEM, stem_from), arrowprops=arrow)
            stem_from = top + height
        top += height + _GAP
    return figure


def _wrapped(box: Box) -> tuple[list[str], list[str]]:
    width = int(_CHARACTERS_AN_INCH * (COLUMN - (_INDENT if box.aside else 0) - 2 * _PADDING))
    lines = [part for line in box.lines for part in textwrap.wrap(line, width, subsequent_indent="   ")]
    return textwrap.wrap(box.title, int(0.88 * width)), lines
