"""One self-contained HTML page."""

from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from medkdu.evaluation.model_ids import budget_name
from medkdu.evaluation.scores import MEAN
from medkdu.recipe.traits import TRAITS
from medkdu.reports import findings
from medkdu.reports.content import Content
from medkdu.reports.figures.gallery import Drawing, figure_name

# With more targets, the page opens with a table of them, and each one's sentences stand in its own section.
_MOST_TARGETS_IN_WORDS = 3


def fill(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("medkdu.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(say=findings, budget_name=budget_name, **values)


def render(content: Content, figures: Mapping[str, Drawing]) -> str:
    return fill(
        "report.html.j2" if content.config else "validation.html.j2",
        content=content,
        results=content.results,
        traits=TRAITS[content.results["modality"]],
        figures=figures,
        figure_name=figure_name,
        MEAN=MEAN,
        has_many_targets=content.has_a_mean or len(content.results["targets"]) > _MOST_TARGETS_IN_WORDS,
    )
