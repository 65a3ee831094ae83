"""What all figures share: their style and sizes, each model's colour, and the step from a figure to bytes."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from medkdu.evaluation.model_ids import ModelId, Variant
from medkdu.evaluation.records import Score
from medkdu.reports.thumbnails import data_uri

P = ParamSpec("P")

# Okabe and Ito's colours, which stay apart under colour blindness. Their yellow is too pale for a line.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#000000")
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK = COLOURS
GREY = "#808080"
DAGGER = "†"
# One column of a journal, in inches.
COLUMN = 3.45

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
FOR_A_COLUMN: dict[Any, Any] = {
    "font.size": 7.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 7.5,
    "axes.linewidth": 0.6,
    "figure.labelsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.4,
    # Text stays text, which journals ask for, and an SVG is the same every time.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "medkdu",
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


def embedded(draw: Callable[P, Figure]) -> Callable[P, str]:
    """Make a function that draws a figure return it as a PNG for a page."""

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        with styled():
            return data_uri(saved(draw(*args, **kwargs), "png", dpi=140), "image/png")

    return render


def short(name: str, most: int = 22) -> str:
    """Return a user's name for a label. matplotlib would leave one that starts with _ out of a legend."""
    name = "".join(character if character.isprintable() else " " for character in name)
    if len(name) > most:
        name = f"{name[: (most - 1) // 2]}…{name[-(most // 2) :]}"
    return f" {name}" if name.startswith("_") else name


def in_a_column(height: float) -> tuple[Figure, Axes]:
    """Return a figure as wide as one column of a journal."""
    figure = Figure((COLUMN, height))
    return figure, figure.add_subplot()


def add_legend(figure: Figure, axes: Axes) -> None:
    """Put a legend above the plot, in as many columns as its longest name allows."""
    handles, names = axes.get_legend_handles_labels()
    columns = min(len(names), max(1, 56 // (max(map(len, names)) + 6)))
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


def marked(score: Score) -> str:
    """Return a model's name, with a dagger if a note belongs to its score."""
    return score["model"] + (f" {DAGGER}" if score["marks"] else "")
