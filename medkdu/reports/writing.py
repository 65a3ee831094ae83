"""Writes a report into a folder: the page, and everything for a paper."""

from pathlib import Path

from medkdu.files import write_bytes, write_csv, write_text
from medkdu.reports import page
from medkdu.reports.content import Content
from medkdu.reports.figures.gallery import draw_all
from medkdu.reports.manuscript import texts
from medkdu.reports.manuscript.formats import as_cells, as_latex
from medkdu.reports.manuscript.references import bibtex
from medkdu.reports.manuscript.tables import all_tables
from medkdu.reports.privacy import shared_content


def write_check_page(content: Content, folder: Path) -> None:
    """Write a validation's private page, with the bad rows and the whole warnings."""
    results = content.results
    html = page.fill(
        "check.html.j2",
        cohort=content.cohort_rows,
        confounds=results["confounds"],
        faults=results["skipped"],
        warnings=results["warnings"],
        galleries=[],
        simulated=results["simulated"],
    )
    write_text(folder / "check.html", html)


def write_all(content: Content, folder: Path) -> None:
    """report.html comes last, since it marks a run as finished."""
    content = shared_content(content)
    figures = draw_all(content)
    for single_scans in folder.glob("figures/views.*"):  # which an earlier release left in a run that is scored again
        single_scans.unlink()
    for name, figure in figures.items():
        write_bytes(folder / "figures" / f"{name}.svg", figure.svg)
        write_bytes(folder / "figures" / f"{name}.pdf", figure.pdf)
    write_text(folder / "figures/captions.md", texts.captions(figures))

    is_simulated = content.results["simulated"]
    tables = all_tables(content)
    for name, table in tables.items():
        write_csv(folder / "tables" / f"{name}.csv", *as_cells(table, is_simulated))
        write_text(folder / "tables" / f"{name}.tex", as_latex(table, is_simulated))
    write_csv(folder / "scores.csv", *as_cells(tables["scores"], is_simulated))

    facts = texts.facts_of(content)
    methods = texts.methods(content, facts)
    checklists = texts.checklists(content, facts)
    write_text(folder / "methods.md", methods)
    write_text(folder / "checklists.md", checklists)
    write_text(folder / "references.bib", bibtex(methods + checklists))
    write_text(folder / "report.html", page.render(content, figures))
