"""Shows what comparison.json holds, for a terminal, a spreadsheet, a paper and a browser."""

from itertools import groupby
from operator import itemgetter

from markupsafe import Markup

from medkdu.evaluation.scores import Record
from medkdu.reports import templates
from medkdu.reports.findings import METRIC_NAMES, POOLED_NAMES, SWEEP_CAUTION, aligned, number, span
from medkdu.reports.names import in_brackets
from medkdu.reports.tables import latex_row
from medkdu.reports.thumbnails import data_uri

_HEADER = [
    "Target",
    "Metric",
    "Model",
    "Seeds",
    "Score (95% interval)",
    "SD over seeds",
    "Minus the first",
    "p",
    "Holm's p",
    "Plain mean",
    "Pooled",
]
_CSV_KEYS = ("target", "metric", "model", "seeds", "value", "seed_sd", "difference", "p", "p_holm")


def _shown(row: Record, by: str = "name") -> list[str]:
    """Return a row's printed cells, in the order of the header. Its model goes `by` its name, or by its id."""
    metric, paired = row["metric"], row["difference"] is not None
    return [
        row["target"],
        METRIC_NAMES[metric],
        row[by] + in_brackets(row["marks"]),
        str(row["seeds"]),
        f"{number(row['value'], metric)} ({span(row['ci95'], metric)})",
        "" if row["seed_sd"] is None else f"{row['seed_sd']:.3f}",
        f"{number(row['difference'], metric, True)} ({span(row['difference_ci95'], metric)})" if paired else "",
        *("" if row[key] is None else f"{row[key]:.2g}" for key in ("p", "p_holm")),
        number(row["site_mean"], metric),
        "".join(f"{POOLED_NAMES[name]} {number(value, name)}" for name, value in row["pooled"].items()),
    ]


def _groups(content: Record) -> list[list[Record]]:
    """Split the rows by target, metric and budget of labels. Each group's rows are held against its first."""
    return [list(rows) for _, rows in groupby(content["rows"], itemgetter("target", "metric", "labels"))]


def as_text(content: Record) -> str:
    lines = ["These data are simulated."] if content["simulated"] else []
    lines += [aligned([_HEADER, *(_shown(row, by="model") for row in content["rows"])]), ""]
    lines += [f"Warning: {text}" for text in content["warnings"]]
    if len(content["runs"]) > 1:
        lines.append(SWEEP_CAUTION)
    return "\n".join(lines).rstrip()


def as_cells(content: Record) -> tuple[list[str], list[list[object]]]:
    """Return the header and rows for a CSV file, with every digit."""
    rows = []
    for row in content["rows"]:
        cells = {key: row[key] for key in _CSV_KEYS}
        cells["low"], cells["high"] = row["ci95"] or (None, None)
        cells["difference_low"], cells["difference_high"] = row["difference_ci95"] or (None, None)
        cells["marks"] = " ".join([*row["marks"], "simulated"] if content["simulated"] else row["marks"])
        cells["site_mean"] = row["site_mean"]
        rows.append(cells | {f"pooled_{name}": row["pooled"].get(name) for name in POOLED_NAMES})
    return list(rows[0]), [list(row.values()) for row in rows]


def as_latex(content: Record) -> str:
    lines = [r"% It needs \usepackage{booktabs}.", r"\begin{tabular}{lllrlrlrrrl}", r"\toprule", latex_row(_HEADER)]
    for rows in _groups(content):
        lines += [r"\midrule", *(latex_row(_shown(row)) for row in rows)]
    lines.append(r"\bottomrule")
    if content["simulated"]:
        lines.append(r"\multicolumn{11}{l}{These data are simulated.} \\")
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"


def as_figures(content: Record) -> dict[str, bytes]:
    """Return the forest plot as "svg" and as "pdf"."""
    from medkdu.reports.figures import canvas, forest_plots

    with canvas.styled(canvas.FOR_A_FILE):
        figure = forest_plots.of_comparison(_groups(content))
        canvas.add_notes(figure, content["rows"], "*", content["simulated"])
        return {kind: canvas.saved(figure, kind, dpi=300) for kind in ("svg", "pdf")}


def as_html(content: Record, svg: bytes) -> str:
    rows = [(_shown(row), row["difference"] is None) for row in content["rows"]]
    figure = data_uri(svg, "image/svg+xml")
    body = templates.fill("comparison.html.j2", found=content, header=_HEADER, rows=rows, figure=figure)
    return templates.fill("alone.html.j2", title="Comparison", simulated=content["simulated"], body=Markup(body))
