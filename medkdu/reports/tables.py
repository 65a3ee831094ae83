"""The tables of a report, and how a table is written as CSV and as LaTeX."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from medkdu.evaluation.records import Limits, Results, Score
from medkdu.reports import findings
from medkdu.reports.content import Content
from medkdu.reports.findings import METRIC_NAMES, OPERATING_NAMES, POOLED_NAMES, number, span
from medkdu.reports.names import MARKS, describe, label, name_of

Row = dict[str, object]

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
class Named:
    """A cell that a CSV file has by its `id`, and a printed table by its `name`."""

    id: str
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Table:
    """A caption, and rows that all have the same keys. Those in `unprinted` go into the CSV file alone."""

    caption: str
    rows: Sequence[Row]
    unprinted: Sequence[str] = ()


def all_tables(content: Content) -> dict[str, Table]:
    """Return the tables that have a row, by the names of their files."""
    results = content.results
    leading = describe(results["headline"], results)
    tables = {
        "scores": _scores(results),
        "comparisons": Table(
            "Each model's score minus each baseline's, paired over subjects, and not corrected for their number.",
            list(_comparisons(results)),
        ),
        "permutation": Table(
            f"One-sided tests of {leading} against chance, by permuting whole subjects within each site and fold.",
            list(_permutation_tests(results)),
        ),
        "sites": Table("Each site's own score, and its weight in the mean.", list(_by_site(results))),
        "cohort": Table(
            "The cohort. Numbers are mean ± standard deviation, and uncertain labels count as missing.",
            list(_cohort(content)),
        ),
        "confounds": Table(
            "How well the site, pooled, or one covariate, held out, predicts each target by itself.",
            [dict(confound) for confound in results["confounds"]],
        ),
        "calibration": Table(f"Calibration of {leading}, over all held-out scans.", list(_calibration(results))),
        "operating-points": Table(
            f"Errors of {leading}, at thresholds that were chosen on its training scans. Each is a mean over sites, "
            "and predictive values hold only at this prevalence.",
            list(_operating_points(content)),
        ),
        "groups": Table(f"Scores of {leading}, by sex and age.", list(_groups(results))),
        "stack-weights": Table("Each member's share of the stack's weight.", list(_stack_weights(results))),
        "site-probes": Table(
            "Balanced accuracy in naming the site from the features.",
            list(_site_probes(results)),
            [] if content.shows_openbhb_score else ["openbhb"],
        ),
        "training": Table("What each encoder was trained on, and its kernel.", list(_fits(results))),
        "selection": Table(
            "The candidate that was chosen inside each fold.",
            [{"fold": fold, "candidate": name} for fold, name in results.get("choices", {}).items()],
        ),
        "brain-age": Table(
            "Each group's brain-age gap minus the controls', within sites and at equal age.", list(_brain_age(results))
        ),
        "local-scans": Table(
            f"How {leading} does at a held-out site, after calibrating on so many of its people. The error is the MAE "
            "or the Brier score of the site's other people, and the offset is the size of their mean error. Each is a "
            "mean over sites.",
            list(_local_scans(content)),
        ),
        "expected": Table(
            "What the model's own study estimated.",
            [
                _named(score) | {"model": Named(score["model"], "The saved model"), "value": _estimate(score)}
                for score in results.get("expected", ())
            ],
        ),
    }
    return {name: _with_names(table, results) for name, table in tables.items() if table.rows}


def _with_names(table: Table, results: Results) -> Table:
    """Give each model and metric of a table the reader's name."""

    def named(column: str, cell: Any) -> object:
        if column in ("model", "baseline", "member") and isinstance(cell, str):
            return Named(cell, name_of(cell, results))
        return Named(cell, METRIC_NAMES[cell]) if column == "metric" else cell

    return replace(table, rows=[{column: named(column, cell) for column, cell in row.items()} for row in table.rows])


def _pick(record: Mapping[str, Any], *keys: str) -> Row:
    return {key: record[key] for key in keys}


def _named(record: Mapping[str, Any]) -> Row:
    return _pick(record, "target", "metric", "model")


def _estimate(score: Mapping[str, Any]) -> Estimate:
    return Estimate(score["value"], score["ci95"], score["metric"])


def _marks(score: Score) -> str:
    return "; ".join(MARKS[mark] for mark in score["marks"])


def _scores(results: Results) -> Table:
    rows = []
    for score in results["scores"]:
        low, high = score["ci95_over_sites"] or (None, None)
        rows.append(
            {
                **_named(score),
                "value": _estimate(score),
                "over_sites_low": low,
                "over_sites_high": high,
                "sites": len(score["by_site"]),
                **_pick(score, "site_mean", "fold_mean", "fold_sd"),
                **{f"pooled_{name}": score["pooled"].get(name) for name in POOLED_NAMES},
                "marks": _marks(score),
            }
        )
    unprinted = ["over_sites_low", "over_sites_high", "sites", "fold_sd"]
    if not findings.within_sites(results):
        caption = "Held-out scores."
        unprinted.append("site_mean")
    elif results["rules"].weights_sites:
        caption = "Weighted means of within-site scores. In the site mean, every site counts equally."
    else:
        caption = "Means of within-site scores."
    if results["rules"].weights_sites:
        caption += " Pooled scores are of all held-out scans together."
    return Table(caption, rows, unprinted)


def _permutation_tests(results: Results) -> Iterator[Row]:
    for target, details in results["details"].items():
        if details["permutation"]:
            yield {"target": target, **_pick(details["permutation"], "metric", "permutations", "p")}


def _comparisons(results: Results) -> Iterator[Row]:
    for each in results["comparisons"]:
        difference = Estimate(each["difference"], each["ci95"], each["metric"], signed=True)
        yield {**_named(each), "baseline": each["baseline"], "difference": difference}


def _by_site(results: Results) -> Iterator[Row]:
    for score in results["scores"] if findings.within_sites(results) else ():
        for site, value in score["by_site"].items():
            estimate = Estimate(value, score["by_site_ci95"][site], score["metric"])
            weight = score["site_weights"].get(site)
            yield _named(score) | {"site": site, "value": estimate, "weight": weight, "marks": _marks(score)}


def _cohort(content: Content) -> Iterator[Row]:
    for row in content.cohort_rows:
        counts = _pick(row, "site", "fold", "scans", "subjects")
        yield counts | {f"{name} (column)" if name in counts else name: text for name, text in row["columns"].items()}


def _calibration(results: Results) -> Iterator[Row]:
    for target, details in results["details"].items():
        yield {"target": target, **_pick(details["calibration"], "error", "bias", "brier")}


def _operating_points(content: Content) -> Iterator[Row]:
    for target in content.held_out.targets:
        operating = content.operating_point(target) or {}
        for key, name in OPERATING_NAMES.items():
            if operating.get(key):
                own = operating[key]
                estimate = Estimate(own["value"], own["ci95"], "accuracy")
                yield {"target": target.name, "measure": name, "value": estimate, **_pick(own, "scans", "sites")}


def _groups(results: Results) -> Iterator[Row]:
    for target, details in results["details"].items():
        for group in details["groups"]:
            names = {"target": target, **_pick(group, "metric", "group")}
            yield {**names, "value": _estimate(group), **_pick(group, "scans", "sites")}


def _stack_weights(results: Results) -> Iterator[Row]:
    for target, folds in results.get("stack_weights", {}).items():
        for fold, shares in folds.items():
            for member, share in shares.items():
                yield {"target": target, "fold": fold, "member": member, "share": share}


def _site_probes(results: Results) -> Iterator[Row]:
    for probe in results["site_probes"]:
        model = Named(label(_pick(probe, "model", "marks")), label(probe))
        yield {"model": model, **_pick(probe, "linear", "nonlinear", "chance", "openbhb")}


def _fits(results: Results) -> Iterator[Row]:
    for fit in results["provenance"]["fits"]:
        kernel = fit["kernel"] or {}
        if fit["scans"]:
            sizes = {"fit": fit["name"], "scans": fit["scans"], "sites": len(fit["sites"])}
            yield sizes | {"sigma": kernel.get("sigma"), "kept_share": kernel.get("share")}


def _brain_age(results: Results) -> Iterator[Row]:
    for group in results["brain_age"]["groups"] if "brain_age" in results else ():
        difference = Estimate(group["difference"], group["ci95"], "mae", signed=True)
        yield {**_pick(group, "group", "subjects", "controls"), "difference": difference}


def _local_scans(content: Content) -> Iterator[Row]:
    for target in content.held_out.targets:
        for row in content.local_calibration[target.name]:
            figures = _pick(row, "people", "sites", "error_before", "error", "offset_before", "offset")
            yield {"target": target.name, **figures, "coverage": None if target.classes else row["coverage"]}


def as_cells(table: Table, is_simulated: bool) -> tuple[list[str], list[list[object]]]:
    """Return the header and rows for a CSV file, with every digit."""
    rows = [dict(_flattened(row)) | ({"simulated": "yes"} if is_simulated else {}) for row in table.rows]
    return list(rows[0]), [list(row.values()) for row in rows]


def _flattened(row: Row) -> Iterator[tuple[str, object]]:
    for name, cell in row.items():
        if not isinstance(cell, Estimate):
            yield name, cell.id if isinstance(cell, Named) else cell
            continue
        low, high = cell.ci95 or (None, None)
        prefix = "" if name == "value" else f"{name}_"
        yield from ((name, cell.value), (f"{prefix}low", low), (f"{prefix}high", high))


def as_latex(table: Table, is_simulated: bool) -> str:
    """Return a table for LaTeX. A long one breaks across pages, and a wide one is transposed or shrunk."""
    columns = [name for name in table.rows[0] if name not in table.unprinted]
    columns = [name for name in columns if any(row[name] not in (None, "") for row in table.rows)]
    header = [_heading(name, table.rows[0][name]) for name in columns]
    grid = [header, *([_printed(row[name]) for name in columns] for row in table.rows)]
    if len(columns) > max(_MOST_COLUMNS, len(table.rows)):
        grid = [list(column) for column in zip(*grid, strict=True)]
    top = [r"\toprule", latex_row(grid[0]), r"\midrule"]
    body = [latex_row(cells) for cells in grid[1:]]
    caption = rf"\caption{{{_latex_text(table.caption + (' These data are simulated.' if is_simulated else ''))}}}"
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
    """Return one row of a LaTeX table, in which users' text stays text."""
    return " & ".join(map(_latex_text, cells)) + r" \\"


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
