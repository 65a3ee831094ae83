"""What all figures share: their style and sizes, each model's colour, and the step from a figure to bytes."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from medkdu.evaluation.model_ids import ModelId, Variant
from medkdu.evaluation.records import Score
from medkdu.reports.names import MARKS

# Okabe and Ito's colours, which stay apart under colour blindness. Their yellow is too pale for a line.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#000000")
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK = COLOURS
GREY = "#808080"
DAGGER = "†"
# One column of a journal, in inches.
COLUMN = 3.45
INCHES_A_LINE = 0.13
_MOST_LINES = 6
_LETTERS_IN_A_COLUMN = 62

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are users' text, and may hold a $
    "text.usetex": False,
    "font.size": 9,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
# Text stays text, which journals ask for, and an SVG is the same every time.
FOR_A_FILE: dict[Any, Any] = {
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "figure.labelsize": 7,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "medkdu",
}
FOR_A_COLUMN: dict[Any, Any] = FOR_A_FILE | {
    "font.size": 7.5,
    "axes.titlesize": 7.5,
    "axes.linewidth": 0.6,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.4,
}
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@contextmanager
def styled(more: dict[Any, Any] | None = None) -> Iterator[None]:
    """Draw in the style of the pages, with `more` of matplotlib's settings."""
    with mpl.rc_context(_STYLE | (more or {})), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still show such names
        yield


def saved(figure: Figure, kind: str, dpi: int) -> bytes:
    """Return a figure as "png", "svg" or "pdf"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=dpi, metadata=_UNDATED.get(kind))
    figure.set_layout_engine("none")  # the next format keeps this layout
    return buffer.getvalue()


def wrapped(name: str, width: int = 24) -> str:
    """Return a user's name whole, in lines of about this width. They break after a space, a dash or an underscore."""
    printable = "".join(character if character.isprintable() else " " for character in name)
    lines = [""]
    for word in re.findall(rf"[^ _-]{{1,{width}}}[ _-]*|[ _-]+", printable):
        if lines[-1] and len((lines[-1] + word).rstrip()) > width:
            lines.append("")
        lines[-1] += word
    if len(lines) > _MOST_LINES:  # which is no name, and would leave the plot no room
        lines[_MOST_LINES - 1 :] = ["…" + lines[-1]]
    text = "\n".join(line.rstrip() for line in lines)
    return f" {text}" if text.startswith("_") else text  # or matplotlib would leave it out of a legend


def lines_in(labels: Iterable[str]) -> int:
    """Return how many lines the longest of these labels has."""
    return max((label.count("\n") + 1 for label in labels), default=1)


def make_taller(figure: Figure, lines: int) -> None:
    """Add room for so many further lines of text."""
    figure.set_figheight(figure.get_figheight() + INCHES_A_LINE * max(0, lines))


def add_notes(figure: Figure, scores: Iterable[Mapping[str, Any]], sign: str, is_simulated: bool) -> None:
    """Write what a reader must know into the figure itself, which travels without its caption.

    That is each mark of the `scores`, after the `sign` that points to it, and whether the data are simulated.
    """
    marks = dict.fromkeys(mark for score in scores for mark in score["marks"])
    notes = [f"{sign} {MARKS[mark]}" for mark in marks]
    if is_simulated:
        notes.append("Simulated data")
    if notes:
        figure.supxlabel("\n".join(notes), x=0.99, ha="right", style="italic")
        make_taller(figure, len(notes))


def in_a_column(height: float) -> tuple[Figure, Axes]:
    """Return a figure as wide as one column of a journal."""
    figure = Figure((COLUMN, height))
    return figure, figure.add_subplot()


def add_legend(figure: Figure, axes: Axes) -> None:
    """Put a legend above the plot, in as many columns as its longest name allows. A figure has room for two rows."""
    handles, names = axes.get_legend_handles_labels()
    widest = max(len(line) for name in names for line in name.splitlines())
    columns = min(len(names), max(1, _LETTERS_IN_A_COLUMN // (widest + 6)))
    make_taller(figure, math.ceil(len(names) / columns) * lines_in(names) - 2)
    figure.legend(handles, names, loc="outside upper center", ncols=columns, handlelength=1.6)


class Look(NamedTuple):
    """How a model is drawn, which is the same in every figure."""

    colour: str
    marker: str
    line: str


# There are more models than safe colours, so two of one colour differ in their markers and lines.
_LOOKS = {
    "initial": Look(SKY, "h", "--"),
    "random": Look(GREY, "s", "--"),
    "prior": Look(GREEN, "D", "-."),
    "raw": Look(VERMILION, "^", "-"),
    "demographics": Look(PURPLE, "v", ":"),
    "regions": Look(ORANGE, "p", "--"),
    "features": Look(ORANGE, "<", "-"),
    "knn": Look(SKY, "P", "-"),
    "finetuned": Look(BLACK, "X", "--"),
    "stack": Look(BLACK, "*", "-"),
    "selected": Look(GREEN, ">", "-"),
    "best": Look(BLACK, "o", "-"),
    "covariates": Look(SKY, "d", "-."),
}
_METHOD = Look(BLUE, "o", "-")


def look_of(name: str) -> Look:
    model = ModelId.parse(name)
    if model.variant == Variant.ADAPTED:
        return Look(look_of(model.base).colour, "x", ":")
    return _LOOKS.get(model.variant or model.base, _METHOD)


def marked(score: Score, width: int = 26) -> str:
    """Return a model's name, with a dagger if a note belongs to its score."""
    return wrapped(score["name"], width) + (f" {DAGGER}" if score["marks"] else "")
