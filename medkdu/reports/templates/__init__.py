"""The Jinja templates of every page and of the manuscript's texts, and the functions that fill them in.

Every value is escaped, so that a name from a user's table is never read as HTML or Markdown.
"""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from medkdu.evaluation.model_ids import budget_name
from medkdu.reports import findings, names


def fill(template: str, **values: object) -> str:
    """Return the page or text that a template gives with these values."""
    return _environment(is_markdown=template.endswith(".md.j2")).get_template(template).render(values)


def paragraphs(template: str, **values: object) -> dict[str, str]:
    """Return the text of each public macro of a Markdown template, joined into one line."""
    module = _environment(is_markdown=True).get_template(template).make_module(values)
    return {name: _one_line(macro()) for name, macro in vars(module).items() if not name.startswith("_")}


def markdown_text(value: object) -> Markup:
    """Escape a value for Markdown. An underscore inside a word means nothing there, and is left for the reader."""
    if isinstance(value, Markup):  # a macro's text, or a citation
        return value
    return Markup(re.sub(r"[\\`*\[\]<>|$@&~^]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split())))


@cache
def _environment(is_markdown: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("medkdu.reports"),
        autoescape=True,
        # It sees each value first, and the `Markup` that it returns is not escaped for HTML too.
        finalize=markdown_text if is_markdown else None,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=is_markdown,
    )
    environment.globals["say"] = findings
    environment.globals["names"] = names
    environment.filters |= {
        "budget_name": budget_name,
        "counted": findings.counted,
        "joined": findings.joined,
        "listed": _listed,
        "thousands": "{:,}".format,
        "trimmed": "{:g}".format,
    }
    return environment


def _one_line(text: str) -> str:
    """Join lines with a space. A line that starts with a punctuation mark gets none."""
    return " ".join(re.sub(r"\s*\n\s*(?=[,.;)])", "", text).split())


def _listed(lines: str) -> str:
    """Join a block's lines as "a, b and c"."""
    return findings.joined(line.strip() for line in lines.splitlines()) + "\n"
