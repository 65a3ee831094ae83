"""Writes a report into a folder: the page, and everything for a paper."""

from pathlib import Path

from markupsafe import Markup

from medkdu import upgrade
from medkdu.evaluation.scores import MEAN
from medkdu.files import write_bytes, write_csv, write_text
from medkdu.recipe.schema import TRAITS
from medkdu.reports import diagnosis, templates
from medkdu.reports.content import Content
from medkdu.reports.manuscript import manuscript_texts
from medkdu.reports.privacy import shared_content
from medkdu.reports.tables import all_tables, as_cells, as_latex

# With more targets, the page opens with a table of them, and each one's sentences stand in its own section.
_MOST_TARGETS_IN_WORDS = 3


def write_report(content: Content, folder: Path) -> None:
    """Write the figures, tables and texts, and last report.html, which marks a run as finished."""
    from medkdu.reports.figures.gallery import draw_all, figure_name

    content = shared_content(content)
    results = content.results

    figures = draw_all(content)
    upgrade.remove_sample_views(folder)
    for name, figure in figures.items():
        write_bytes(folder / "figures" / f"{name}.svg", figure.svg)
        write_bytes(folder / "figures" / f"{name}.pdf", figure.pdf)
    write_text(folder / "figures/captions.md", templates.fill("captions.md.j2", figures=figures))

    tables = all_tables(content)
    for name, table in tables.items():
        write_csv(folder / "tables" / f"{name}.csv", *as_cells(table, results["simulated"]))
        write_text(folder / "tables" / f"{name}.tex", as_latex(table, results["simulated"]))
    write_csv(folder / "scores.csv", *as_cells(tables["scores"], results["simulated"]))

    for name, text in manuscript_texts(content).items():
        write_text(folder / name, text)

    page = templates.fill(
        "report.html.j2" if content.config else "validation.html.j2",
        content=content,
        results=results,
        traits=TRAITS[results["modality"]],
        figures=figures,
        figure_name=figure_name,
        diagnosis=diagnosis.section(content.diagnosis) if content.diagnosis else Markup(),
        MEAN=MEAN,
        has_many_targets=content.has_a_mean or len(results["targets"]) > _MOST_TARGETS_IN_WORDS,
    )
    write_text(folder / "report.html", page)


def write_check_page(content: Content, folder: Path) -> None:
    """Write a validation's private page, with the bad rows and the whole warnings."""
    results = content.results
    html = templates.fill(
        "check.html.j2",
        cohort=content.cohort_rows,
        confounds=results["confounds"],
        faults=results["skipped"],
        warnings=results["warnings"],
        galleries=[],
        simulated=results["simulated"],
    )
    write_text(folder / "check.html", html)
