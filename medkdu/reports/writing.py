"""Writes a report into a folder: the page, and everything for a paper."""

from collections.abc import Collection
from pathlib import Path

from markupsafe import Markup

from medkdu import upgrade
from medkdu.evaluation.scores import MEAN
from medkdu.files import write_bytes, write_csv, write_text
from medkdu.recipe.schema import TRAITS
from medkdu.reports import diagnosis, templates
from medkdu.reports.answers import actions, main_score
from medkdu.reports.content import Content
from medkdu.reports.manuscript import manuscript_texts
from medkdu.reports.privacy import shared_content
from medkdu.reports.tables import all_tables, as_cells, as_latex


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
        has_many_targets=content.has_many_targets,
        answers=content.answers,
        actions=actions(results),
        first_figures=_first_figures(content, figures),
    )
    write_text(folder / "report.html", page)


def _first_figures(content: Content, figures: Collection[str]) -> list[str]:
    """Return the names of the plots that the page opens with: one for each target, or of many targets just one."""
    from medkdu.reports.figures.gallery import figure_name

    results = content.results
    names = []
    for target in [MEAN] if content.has_a_mean else results["targets"]:
        score = main_score(results, target, results["headline"])
        assert score is not None, "the headline is scored for every target"
        names.append(figure_name("scores", target, score["metric"]))
    if content.has_many_targets and not content.has_a_mean:
        return [name for name in figures if name.startswith("targets-")][:1] or names[:1]
    return names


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
