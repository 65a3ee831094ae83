"""A table as CSV and as LaTeX, and users' text as plain text in LaTeX and Markdown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from medkdu.evaluation.records import Limits
from medkdu.reports.findings import POOLED_NAMES, number, span

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "−": "$-$",
    "²": "$^2$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "σ": r"$\sigma$",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",
    "*": "{*}",
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
}
_HEADINGS = {f"pooled_{key}": f"Pooled {name}" for key, name in POOLED_NAMES.items()}
_MOST_ROWS_ON_A_PAGE = 40
_MOST_COLUMNS = 8


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval: three columns of a CSV file, and one of a printed table."""

    value: float | None
    ci95: Limits
    metric: str
    signed: bool = False

    def __str__(self) -> str:
        if self.value is None:
            return "–"
        return f"{number(self.value, self.metric, self.signed)} ({span(self.ci95, self.metric)})"


@dataclass(frozen=True)
class Table:
    """Every row has the same keys. Those in `unprinted` go into the CSV file alone."""

    caption: str
    rows: Sequence[dict[str, object]]
    unprinted: tuple[str, ...] = ()


def as_cells(table: Table, is_simulated: bool) -> tuple[list[str], list[list[object]]]:
    """Return the header and rows for a CSV file, with every digit."""
    rows = [dict(_flattened(row)) | ({"simulated": "yes"} if is_simulated else {}) for row in table.rows]
    return list(rows[0]), [list(row.values()) for row in rows]


def _flattened(row: dict[str, object]) -> Iterator[tuple[str, object]]:
    for name, cell in row.items():
        if not isinstance(cell, Estimate):
            yield name, cell
            continue
        low, high = cell.ci95 or (None, None)
        prefix = "" if name == "value" else f"{name}_"
        yield from ((name, cell.value), (f"{prefix}low", low), (f"{prefix}high", high))


def as_latex(table: Table, is_simulated: bool) -> str:
    """A table that is longer than a page breaks across pages, and one that is too wide is transposed or shrunk."""
    columns = [name for name in table.rows[0] if name not in table.unprinted]
    columns = [name for name in columns if any(row[name] not in (None, "") for row in table.rows)]
    header = [_heading(name, table.rows[0][name]) for name in columns]
    grid = [header, *([_printed(row[name]) for name in columns] for row in table.rows)]
    if len(columns) > max(_MOST_COLUMNS, len(table.rows)):
        grid = [list(column) for column in zip(*grid, strict=True)]
    top = [r"\toprule", latex_row(grid[0]), r"\midrule"]
    body = [latex_row(cells) for cells in grid[1:]]
    caption = rf"\caption{{{latex_text(table.caption + (' These data are simulated.' if is_simulated else ''))}}}"
    layout = "{" + "l" * len(grid[0]) + "}"
    lines = [r"% It needs \usepackage{booktabs,longtable,adjustbox}."]
    if len(body) > _MOST_ROWS_ON_A_PAGE:
        lines += [r"{\scriptsize", rf"\begin{{longtable}}{layout}", rf"{caption} \\", *top, r"\endfirsthead"]
        lines += [*top, r"\endhead", *body, r"\bottomrule", r"\end{longtable}", "}"]
    else:
        lines += [r"\begin{table}", r"\centering", caption, r"\begin{adjustbox}{max width=\linewidth}"]
        lines += [rf"\begin{{tabular}}{layout}", *top, *body, r"\bottomrule", r"\end{tabular}"]
        lines += [r"\end{adjustbox}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _heading(name: str, example: object) -> str:
    words = _HEADINGS.get(name) or name[:1].upper() + name[1:].replace("_", " ")
    return f"{words} (95% interval)" if isinstance(example, Estimate) else words


def _printed(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:#.3g}".rstrip(".").replace("-", "−") if abs(cell) < 1000 else f"{cell:,.0f}"
    return "" if cell is None else str(cell)


def latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(latex_text, cells)) + r" \\"


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def markdown_text(text: object) -> str:
    """An underscore inside a word means nothing in Markdown, and is left for the reader's sake."""
    return re.sub(r"[\\`*\[\]<>|$@&~^]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(text).split()))
