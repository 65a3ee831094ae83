"""What all plots share."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

P = ParamSpec("P")

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are users' text, and may hold a $
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def embedded(draw: Callable[P, Figure]) -> Callable[P, str]:
    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        buffer = io.BytesIO()
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still show such names
            draw(*args, **kwargs).savefig(buffer, format="png", dpi=140)
        return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()

    return render


def short(name: str) -> str:
    return name if len(name) <= 22 else f"{name[:10]}…{name[-11:]}"


def panels(count: int, height: float = 2.6) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4 if count != 5 else 3)
    rows = math.ceil(count / columns)
    figure = Figure((9, height * rows + 0.3))
    return figure, [figure.add_subplot(rows, columns, at + 1) for at in range(count)]
